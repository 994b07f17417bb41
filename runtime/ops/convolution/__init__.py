"""These ops slide a window over the spatial axes."""
