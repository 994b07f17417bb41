"""What the comparison of a quantised model returns. Every error is a relative L2 error against the float model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Cause = Literal["activations", "weights"]


@dataclass(frozen=True)
class LayerError:
    layer: str
    original: str
    """The layer has this name in the float model."""
    op: str
    paired_by: Literal["name", "structure"]
    own_error: float
    """It made this error when it and the quantisers before it were fed the float model's values."""
    accumulated_error: float
    """Its output had this error when the whole quantised model ran."""
    cause: Cause | None = None
    """Most of its own error comes from this. With None, it has no error, or neither explains it."""
    source: str | None = None
    """This is the quantiser, or the layer that gives the weights, behind the `cause`."""


@dataclass(frozen=True)
class QuantiserError:
    """What a FakeQuantize or a FakeConvert does to the float model's activations."""

    layer: str
    own_error: float
    seen: tuple[float, float]
    """These are the least and the greatest value that it was fed."""
    range: tuple[float, float] | None = None
    """A FakeQuantize has these input limits, or these widest ones if it has some for each channel."""
    clipped: float | None = None
    """This share of the values lay outside the limits by more than half a step."""


@dataclass(frozen=True)
class OutputError:
    """The figures are a diff's, so each row's common offset is taken out of `relative_error`."""

    output: str
    relative_error: float | None
    cosine: float | None
    top1_agreement: float | None
    top5_agreement: float | None
    kl_divergence: float | None
    differing: int
    total: int


@dataclass(frozen=True)
class Unpaired:
    original: list[str]
    quantised: list[str]
    """What these do counts towards the next paired layer's own error. Quantisers are not listed."""


@dataclass(frozen=True)
class QuantisationReport:
    outputs: list[OutputError]
    layers: list[LayerError]
    """The layers and the quantisers are sorted by their own error, worst first."""
    quantisers: list[QuantiserError]
    unpaired: Unpaired
    warnings: list[str]
