"""Compares a quantised model with its float original, layer by layer, on the reference."""

from twinfer.runtime.quantisation.report import LayerError, QuantisationReport, QuantiserError
from twinfer.runtime.quantisation.run import compare_quantised

__all__ = ["LayerError", "QuantisationReport", "QuantiserError", "compare_quantised"]
