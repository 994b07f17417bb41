"""Ops that sort, search or select by value."""
