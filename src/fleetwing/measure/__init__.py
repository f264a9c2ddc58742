"""Measurements of quality and speed, taken on the machine at hand."""
