"""What a mend returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

MendOutcome = Literal["mended", "not_needed", "not_precision", "marks_ignored", "not_mended", "error"]


@dataclass
class MendResult:
    outcome: MendOutcome
    explanation: str
    device: str
    computed_in: str | None = None
    """The device really computed the original model in this precision."""
    output: str | None = None
    """The model was written here. Only one that matched on the device is ever left."""
    keep_in_f32: list[str] = field(default_factory=list)
    """The written model marks these layers, beside any that the original marked."""
    layer_count: int = 0
    """The search chose among this many layers, constants and inputs."""
    error_before: float | None = None
    """The worst float output had this relative error, which is infinite if numbers were lost to NaN or infinity."""
    error_after: float | None = None
    workaround: dict[str, str] | None = None
    """Where no marks mend the model, it was seen to match with these plugin options."""
    complete: bool = True
    """This is false if the budget ended the search."""
    notes: list[str] = field(default_factory=list)
    trials: int = 0
    seconds: float = 0.0
