"""Runs a framework's own operator samples through a converter, to find its faults with no model."""

from twinfer.runtime.conversion.probe.run import probe_converter

__all__ = ["probe_converter"]
