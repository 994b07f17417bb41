"""A served model as workers read it: its files, and the changes that its serving options make to its graph."""
