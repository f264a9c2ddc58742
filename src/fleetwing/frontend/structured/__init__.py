"""Guides, which steer what the engine draws: grammars, thinking budgets and the endings of beams."""
