"""What a diff returns."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from twinfer.runtime.diff.compare import Comparison, Noise, Tolerance
from twinfer.runtime.errors import DeadlineError, TwinferError, UnsupportedError
from twinfer.runtime.workers import CrashError

Status = Literal["ok", "unsupported", "failed", "crashed", "timeout"]
Verdict = Literal["match", "mismatch", "error"]

EXPECTED = "expected"
"""Stands for a device's id where the baseline is the caller's own tensors."""

_STATUSES: dict[type[TwinferError], Status] = {
    CrashError: "crashed",
    DeadlineError: "timeout",
    UnsupportedError: "unsupported",
}


def status_of(error: TwinferError) -> Status:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), "failed")


@dataclass(frozen=True)
class DeviceResult:
    device: str
    """As the request spelled it."""
    status: Status
    error: str | None = None
    signal: str | None = None
    emulated: bool = False
    fallback_layers: int = 0
    seconds: float | None = None
    """One inference, after compiling."""
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    """By the model's own names for them, in the order asked for."""
    comparisons: tuple[Comparison, ...] = ()
    bounds: dict[str, Tolerance | Noise] = field(default_factory=dict)
    """What each output was held to."""


@dataclass(frozen=True)
class DiffReport:
    baseline: str
    results: tuple[DeviceResult, ...]
    inputs: dict[str, np.ndarray]
    generated: tuple[str, ...] = ()
    """The names of the inputs that were made up."""
    warnings: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        if any(not comparison.match for result in self.results for comparison in result.comparisons):
            return "mismatch"
        return "match" if all(result.status == "ok" for result in self.results) else "error"

    def summary(self) -> dict[str, Any]:
        """Everything but the tensors, in types that strict JSON can hold."""
        results = [
            {key: value for key, value in vars(result).items() if key not in ("outputs", "bounds")}
            | {"comparisons": [asdict(comparison) for comparison in result.comparisons]}
            for result in self.results
        ]
        return json_safe(
            {
                "verdict": self.verdict,
                "baseline": self.baseline,
                "generated": {name: self.inputs[name].shape for name in self.generated},
                "warnings": self.warnings,
                "results": results,
            }
        )


def json_safe(value: Any) -> Any:
    """Spells out the floats that JSON has no numbers for."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
