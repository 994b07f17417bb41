"""Reductions, scans, and the normalisations that are built on them."""
