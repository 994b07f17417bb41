"""Turns a partition of a graph into kernels: tracing, fusion and layout."""
