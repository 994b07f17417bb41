"""Recurrent networks, and the decoding of their sequences."""
