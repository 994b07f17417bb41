"""Ops that resize, warp or recolour images."""
