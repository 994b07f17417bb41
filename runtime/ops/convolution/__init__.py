"""Ops that slide a window over the spatial axes."""
