"""What a diff returns."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from twinfer.runtime.diff.bounds import Bound
from twinfer.runtime.diff.compare import Comparison
from twinfer.runtime.diff.sweep import SweptInputs
from twinfer.runtime.errors import DeadlineError, TwinferError, UnsupportedError
from twinfer.runtime.workers import CrashError

Status = Literal["ok", "unsupported", "failed", "crashed", "timeout"]
Verdict = Literal["match", "mismatch", "error"]
TokenOutcome = Literal["same", "near_tie", "wrong"]

EXPECTED = "expected"
"""This stands for a device's id where the baseline is the caller's own tensors."""

_STATUSES: dict[type[TwinferError], Status] = {
    CrashError: "crashed",
    DeadlineError: "timeout",
    UnsupportedError: "unsupported",
}


def status_of(error: TwinferError) -> Status:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), "failed")


@dataclass(frozen=True)
class PartedVariable:
    """The first variable whose value differs from the baseline's."""

    id: str
    step: int
    """It differs in this step, which may be before the outputs do."""


@dataclass(frozen=True)
class StepAgreement:
    step: int
    match: bool
    relative_error: float | None
    """This is of the output that is furthest off, and is None where that output's comparison has none."""
    healthy_error: float | None
    """Honest rounding gave this error at that output, if it was measured."""


@dataclass(frozen=True)
class PromptSummary:
    text: str
    tokens: int
    """The prompt has this many tokens, those of a chat template included."""
    max_tokens: int


@dataclass(frozen=True)
class TokenAgreement:
    """The token that a device chooses after the baseline's answer so far, beside the baseline's own choice."""

    position: int
    """Tokens count from 0, as steps do."""
    outcome: TokenOutcome
    """A near tie is another token, but one that a healthy device might choose too."""
    expected: str
    actual: str
    expected_id: int
    actual_id: int | None
    """This is None if the device's logits have the wrong shape."""
    match: bool
    """This step's logits are within their bound."""
    margin: float | None = None
    """The baseline's logit for its own token is this far above its logit for the device's."""
    relative_error: float | None = None
    kl_divergence: float | None = None


@dataclass(frozen=True)
class Answer:
    """What a device says to a prompt."""

    text: str | None
    """The device writes this when it is fed its own tokens. It is None if the device fails on those."""
    pieces: list[str]
    """The text has a piece for each token."""
    tokens: list[TokenAgreement] = field(default_factory=list)
    """There is one for each token of the baseline's answer. The baseline itself has none."""
    first_wrong_token: int | None = None


@dataclass(frozen=True)
class DeviceResult:
    device: str
    """The id is spelled as in the request."""
    status: Status
    error: str | None = None
    signal: str | None = None
    emulated: bool = False
    fallback_layers: int = 0
    seconds: float | None = None
    """One inference took this long, after compiling."""
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    """The outputs go by the model's own names, in the order asked for."""
    comparisons: tuple[Comparison, ...] = ()
    bounds: dict[str, Bound] = field(default_factory=dict)
    """Each output was held to its bound here."""
    precision: str | None = None
    """The device really computed in this precision. "f32" stands for the model's declared types."""
    options: dict[str, str] = field(default_factory=dict)
    """The request set these plugin options."""
    varies: bool = False
    """Another run on the same inputs gave other outputs."""
    step: int = 0
    """The outputs and the comparisons are of this step."""
    expected: dict[str, np.ndarray] = field(default_factory=dict)
    """The baseline gave these outputs at that step."""
    first_mismatch_step: int | None = None
    """Steps count from 0."""
    variable: PartedVariable | None = None
    repeats: int = 0
    """The device ran all of the steps this many times."""
    mismatched_repeats: int = 0
    agreement: tuple[StepAgreement, ...] = ()
    """A diff of several steps has an entry for each that the baseline has outputs for."""
    answer: Answer | None = None
    """A diff on a prompt has this."""


@dataclass(frozen=True)
class DiffReport:
    baseline: str
    results: tuple[DeviceResult, ...]
    inputs: dict[str, np.ndarray]
    """These are the inputs of the first step."""
    generated: tuple[str, ...] = ()
    """The inputs of these names were made up."""
    warnings: tuple[str, ...] = ()
    compared_nothing: bool = False
    """Every device ran, but there was no value to compare. A warning says why."""
    later_steps: tuple[dict[str, np.ndarray], ...] = ()
    """These are the inputs of the steps after the first."""
    swept: tuple[SweptInputs, ...] = ()
    """A sweep tried these inputs. The report is of the last if that failed, and else of the first."""
    prompt: PromptSummary | None = None

    @property
    def verdict(self) -> Verdict:
        if any(not comparison.match for result in self.results for comparison in result.comparisons):
            return "mismatch"
        return "error" if self.compared_nothing or any(result.status != "ok" for result in self.results) else "match"

    def summary(self) -> dict[str, Any]:
        """Return everything but the tensors, in types that strict JSON can hold."""
        results = [
            {key: value for key, value in vars(result).items() if key not in ("outputs", "bounds", "expected")}
            | {"variable": result.variable and asdict(result.variable)}
            | {"agreement": [asdict(step) for step in result.agreement]}
            | {"answer": result.answer and asdict(result.answer)}
            | {"comparisons": [asdict(comparison) for comparison in result.comparisons]}
            for result in self.results
        ]
        return json_safe(
            {
                "verdict": self.verdict,
                "baseline": self.baseline,
                "generated": {name: self.inputs[name].shape for name in self.generated},
                "steps": 1 + len(self.later_steps),
                "swept": [asdict(inputs) for inputs in self.swept],
                "prompt": self.prompt and asdict(self.prompt),
                "warnings": self.warnings,
                "results": results,
            }
        )


def json_safe(value: Any) -> Any:
    """Spell out the floats that JSON has no numbers for."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
