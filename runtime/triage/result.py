"""What a triage returns. Jobs store it, so fields may be added but not changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Finding = Literal["none", "rounding", "op", "interaction", "crash", "unsupported"]


@dataclass
class Fault:
    finding: Finding
    layers: list[str]
    """Named as in the model."""
    ops: list[str]
    """Each layer's type and version."""
    cause: str
    """One word for the explanation, such as "narrowed" or "layout"."""
    explanation: str
    basis: str
    """Whether the expected values rest on the specification alone, or on a documented choice."""
    needs: list[str] = field(default_factory=list)
    """What else it takes to show: "dynamic shapes", "an earlier call", "reduced precision"."""
    signal: str | None = None
    error: str | None = None
    """The device's own message or build log."""
    reproducer: str | None = None
    """Its folder in the bundle; "." for the first."""
    reproducer_layers: int | None = None


@dataclass
class PrecisionAdvice:
    """For a device that was asked for f16 or bf16."""

    first_overflow: str | None
    """The first layer to overflow or make a NaN."""
    keep_in_f32: list[str]
    mends: bool | None = None
    """Whether the model matched once those layers were marked as precise. None if that was not tried."""


@dataclass
class DepthPoint:
    """The error that has built up by one layer."""

    layer: str
    op: str
    position: int
    """Among the model's layers, producers first."""
    relative_l2: float | None
    """None if the difference has no size: a NaN, a truth value or a shape."""
    match: bool


@dataclass
class TriageResult:
    finding: Finding
    """That of the first fault."""
    layers: list[str]
    """Those of every fault."""
    explanation: str
    device: str
    faults: list[Fault] = field(default_factory=list)
    precision: PrecisionAdvice | None = None
    varies: bool = False
    """Some call, when repeated, gave other outputs."""
    complete: bool = True
    """False if the budget ended the work, so that this is only the best so far."""
    trials: int = 0
    """How many graphs the device compiled."""
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    depth: list[DepthPoint] = field(default_factory=list)
    """At a sample of the layers, if it was asked for and the device runs the model."""
