"""Turns requests of token ids into steps for a model runner. Start with `core.py`."""
