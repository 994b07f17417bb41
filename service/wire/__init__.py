"""Tensors and messages as they travel: the Open Inference Protocol's JSON and binary forms."""
