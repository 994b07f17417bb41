"""Ops on ragged data: segments, sparse tensors and strings."""
