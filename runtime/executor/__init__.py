"""Runs a graph on a back end: the compiled model, which is shared, and its execution contexts."""
