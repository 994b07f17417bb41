"""Ops that make a tensor from its indices or from random numbers."""
