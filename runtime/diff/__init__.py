"""Runs one model on several devices, and says where their outputs disagree."""

from twinfer.runtime.diff.bounds import Noise, Tolerance
from twinfer.runtime.diff.compare import Comparison, Element, compare
from twinfer.runtime.diff.report import EXPECTED, DeviceResult, DiffReport
from twinfer.runtime.diff.request import DiffRequest, Step
from twinfer.runtime.diff.run import diff

__all__ = [
    "EXPECTED",
    "Comparison",
    "DeviceResult",
    "DiffReport",
    "DiffRequest",
    "Element",
    "Noise",
    "Step",
    "Tolerance",
    "compare",
    "diff",
]
