"""The geometry of a window that slides over the spatial axes, for convolutions and pooling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.lowering.tensors import Index
from twinfer.runtime.op import Op, op
from twinfer.runtime.shapes import Dim, ceil_div, choose, greatest, identical, require

LONGEST = 2**31 - 1
"""Bounds the attributes that indices are multiplied by, so that no index overflows."""


class Slide(NamedTuple):
    """How the window moves along one axis."""

    length: Dim
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    stops: Dim
    """How many places the window takes."""

    def position(self, stop: Any, tap: Any) -> Any:
        """Where a tap falls in the unpadded input."""
        return stop * self.stride + tap * self.dilation - self.before

    @property
    def stays_inside(self) -> bool:
        """Whether no tap falls outside the input, in any call."""
        room = self.length - span(self.taps, self.dilation)
        return identical(self.before, 0) and identical(self.stops, room // self.stride + 1)

    def overlap(self, tap: int) -> tuple[slice, slice]:
        """The stops at which a tap falls inside the input, and the elements that it falls on."""
        first = max(ceil_div(-self.position(0, tap), self.stride), 0)
        end = max(min(ceil_div(self.length - self.position(0, tap), self.stride), self.stops), first)
        return slice(first, end), slice(self.position(first, tap), self.position(end, tap), self.stride)


@op()
class Windowed(Op):
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads_begin: tuple[int, ...] = ()
    pads_end: tuple[int, ...] = ()
    auto_pad: Literal["explicit", "notset", "same_upper", "same_lower", "auto", "valid"] = "explicit"

    def validate(self) -> None:
        require_between(1, strides=self.strides, dilations=self.dilations)
        require_between(-LONGEST, pads_begin=self.pads_begin, pads_end=self.pads_end)

    def fill_defaults(self, rank: int) -> None:
        """Spell out the lists that were left empty, because other readers of a written model have no defaults."""
        for name, default in (("strides", 1), ("dilations", 1), ("pads_begin", 0), ("pads_end", 0)):
            object.__setattr__(self, name, getattr(self, name) or (default,) * rank)

    @property
    def is_explicit(self) -> bool:
        return self.auto_pad in ("explicit", "notset")

    def steps(self, rank: int) -> list[tuple[int, int, int, int]]:
        """The stride, the dilation and the two stated pads of each spatial axis."""
        columns = (
            per_axis("strides", self.strides, rank, 1),
            per_axis("dilations", self.dilations, rank, 1),
            per_axis("pads_begin", self.pads_begin if self.is_explicit else (), rank, 0),
            per_axis("pads_end", self.pads_end if self.is_explicit else (), rank, 0),
        )
        return list(zip(*columns, strict=True))

    def slides(self, lengths: Sequence[Dim], window: Sequence[Dim], rounding: str = "floor") -> list[Slide]:
        axes = zip(lengths, window, self.steps(len(lengths)), strict=True)
        return [self._slide(length, taps, *steps, rounding=rounding) for length, taps, steps in axes]

    def _slide(
        self, length: Dim, taps: Dim, stride: int, dilation: int, before: Dim, after: Dim, *, rounding: str
    ) -> Slide:
        require(taps > 0, "the window is empty")
        width = span(taps, dilation)
        if not self.is_explicit and self.auto_pad != "valid":
            stops = ceil_div(length, stride)
            total = greatest((stops - 1) * stride + width - length, 0)
            before = total - total // 2 if self.auto_pad == "same_lower" else total // 2
            if rounding == "floor":
                return Slide(length, taps, stride, dilation, before, stops)
            after = total - before
        room = length + before + after - width
        require(room >= 0, f"the window spans {width}, but the padded input only {length + before + after}")
        stops = (room // stride if rounding == "floor" else ceil_div(room, stride)) + 1
        if rounding == "ceil_torch":  # the last window may not start in the padding
            stops = choose((stops - 1) * stride >= length + before, stops - 1, stops)
        return Slide(length, taps, stride, dilation, before, stops)


def span(taps: Dim, dilation: int) -> Dim:
    return (taps - 1) * dilation + 1


def require_between(low: int, **attributes: int | Sequence[int]) -> None:
    for name, value in attributes.items():
        values = [value] if isinstance(value, int) else value
        require(all(low <= v <= LONGEST for v in values), f"{name} must be from {low} to {LONGEST}, not {value}")


def require_spatial(rank: int) -> None:
    require(3 <= rank <= 5, f"the input must have a batch, channels and 1 to 3 spatial axes, but its rank is {rank}")


def per_axis(name: str, values: Sequence[int], rank: int, default: int) -> Sequence[int]:
    require(len(values) in (0, rank), f"{name} has {len(values)} values for {rank} spatial axes")
    return values or (default,) * rank


def under_window(slides: Sequence[Slide], stops: Index, taps: Index) -> tuple[Index, Expr]:
    """The input position of a tap, and whether there is such an element."""
    position = tuple(slide.position(stop, tap) for slide, stop, tap in zip(slides, stops, taps, strict=True))
    pairs = zip(slides, position, strict=True)
    return position, fn.every(fn.inside(p, slide.length) for slide, p in pairs if not slide.stays_inside)


def overlaps(slides: Sequence[Slide]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap in row-major order, NumPy indices of: the tap, the stops where it is inside, what it meets."""
    for tap in np.ndindex(*(int(slide.taps) for slide in slides)):
        stops, elements = zip(*(slide.overlap(t) for slide, t in zip(slides, tap, strict=True)), strict=True)
        yield (..., *tap), (..., *stops), (..., *elements)


def shifted(x: np.ndarray, slides: Sequence[Slide], fill: Any = 0) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Each tap, with what it meets at every stop."""
    for tap, stops, elements in overlaps(slides):
        met = np.full((*x.shape[: -len(slides)], *(slide.stops for slide in slides)), fill, x.dtype)
        met[stops] = x[elements]
        yield tap, met
