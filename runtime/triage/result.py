"""What a triage returns. Jobs store it, so fields may be added but not changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from twinfer.runtime.diff.report import PartedVariable, TokenAgreement

Finding = Literal["none", "rounding", "precision", "op", "interaction", "crash", "unsupported", "conversion"]
Outlier = Literal["device", "baseline", "expected", "reference"]


@dataclass
class BaselineTrial:
    """This is what the user's baseline, such as an earlier release, did with a fault's layers."""

    device: str
    driver: str
    outcome: str
    """It is "right", "wrong", or the status of a device that gave no result."""
    sentence: str


@dataclass
class Fault:
    finding: Finding
    layers: list[str]
    """The layers are named as in the model."""
    ops: list[str]
    """This gives each layer's type and version."""
    cause: str
    """This is one word for the explanation, such as "narrowed" or "layout"."""
    explanation: str
    basis: str
    """This says whether the expected values rest on the specification alone, or on a documented choice."""
    needs: list[str] = field(default_factory=list)
    """The fault shows only with these: "dynamic shapes", "an earlier call", "earlier steps", "reduced precision"."""
    signal: str | None = None
    error: str | None = None
    """This is the device's own message or build log."""
    reproducer: str | None = None
    """The reproducer is in this folder of the bundle; the first is in "."."""
    reproducer_layers: int | None = None
    where: str | None = None
    """This says where the errors lie and by what factor, or how the values were reordered, if that was proved."""
    workaround: dict[str, str] | None = None
    """The whole model was seen to be right with these options."""
    baseline: BaselineTrial | None = None
    """This is there if the baseline is another device than the reference. The trial is of the reproducer, if any."""
    caveat: str | None = None
    """This says why the device's makers may not see it as a fault."""
    inside: list[str] = field(default_factory=list)
    """The layers are in the body of these Loop, TensorIterator or If layers, the outermost first."""
    sources: list[str | None] = field(default_factory=list)
    """For a converted model, this describes the source operator of each layer, or has None where that is unknown."""
    converter: str | None = None
    """This converter, named with its release, is at fault. `layers` and `ops` are then of the source graph."""
    converted_layers: list[str] = field(default_factory=list)
    """The converter made these layers of the source operators at fault."""
    cancelled_by: str | None = None
    """This device makes an opposite error, and so gives the framework's result from the wrong IR."""


@dataclass
class Flakiness:
    """How often the model fails, if it does so only on some runs."""

    failed: int
    runs: int
    repeats: int
    """A trial had to pass this many runs, and so must the reproducer."""


@dataclass
class PrecisionAdvice:
    """Advice on what to keep in f32, for a device that computes in f16 or bf16."""

    first_overflow: str | None
    """This layer is the first to overflow or make a NaN."""
    keep_in_f32: list[str]
    mends: bool | None = None
    """This says whether the device matched once those layers were marked as precise, or is None if untried."""


@dataclass
class DepthPoint:
    """The error that has built up by one layer."""

    layer: str
    op: str
    position: int
    """The position is among the model's layers, producers first."""
    relative_l2: float | None
    """This is None if the difference has no size: a NaN, a truth value or a shape."""
    match: bool


@dataclass
class TriageResult:
    finding: Finding
    """The finding is that of the first fault."""
    layers: list[str]
    """These are the layers of every fault."""
    explanation: str
    device: str
    faults: list[Fault] = field(default_factory=list)
    precision: PrecisionAdvice | None = None
    varies: bool = False
    """Some call, when repeated, gave other outputs."""
    complete: bool = True
    """This is False if the budget ended the work, so that the result is only the best so far."""
    trials: int = 0
    """The device compiled this many graphs."""
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    depth: list[DepthPoint] = field(default_factory=list)
    """The error is given at a sample of the layers, if it was asked for and the device runs the model."""
    computed_in: str | None = None
    """The device really ran the model in this precision. "f32" stands for the model's declared types."""
    options: dict[str, str] = field(default_factory=dict)
    """The request set these plugin options."""
    workaround: dict[str, str] | None = None
    """These options were seen to mend the fault."""
    outlier: Outlier | None = None
    """This side disagrees with the others: the device, the user's baseline or outputs, or the reference."""
    first_mismatch_step: int | None = None
    """The model's outputs are first wrong at this step, counted from 0."""
    variable: PartedVariable | None = None
    flakiness: Flakiness | None = None
    wrong_token: TokenAgreement | None = None
    """On a prompt, this is the first token that the device gets wrong by more than a near tie."""
