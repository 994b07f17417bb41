"""Reads and writes OpenVINO IR."""
