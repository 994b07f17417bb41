"""This is the geometry of a window that slides over the spatial axes, for convolutions and pooling."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.lowering.tensors import Index
from twinfer.runtime.op import Op, op
from twinfer.runtime.shapes import Dim, ceil_div, choose, greatest, identical, require

LONGEST = 2**31 - 1
"""This bounds the attributes that indices are multiplied by, so that no index overflows."""


class WindowDim(NamedTuple):
    """A window dimension says how a window of `taps` elements moves along one padded axis."""

    length: Dim
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    output_length: Dim
    """The window takes this many places."""

    def locate(self, place: Any, tap: Any) -> Any:
        """Return where a tap falls in the unpadded input, when the window is at this place."""
        return place * self.stride + tap * self.dilation - self.before

    @property
    def stays_inside(self) -> bool:
        """Tell whether no tap falls outside the input, in any call."""
        room = self.length - dilate(self.taps, self.dilation)
        return identical(self.before, 0) and identical(self.output_length, room // self.stride + 1)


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

    def list_settings(self, rank: int) -> list[tuple[int, int, int, int]]:
        """Return the stride, the dilation and the two stated pads of each spatial axis."""
        columns = (
            expand_per_axis("strides", self.strides, rank, 1),
            expand_per_axis("dilations", self.dilations, rank, 1),
            expand_per_axis("pads_begin", self.pads_begin if self.is_explicit else (), rank, 0),
            expand_per_axis("pads_end", self.pads_end if self.is_explicit else (), rank, 0),
        )
        return list(zip(*columns, strict=True))

    def place_window(self, lengths: Sequence[Dim], window: Sequence[Dim], rounding: str = "floor") -> list[WindowDim]:
        axes = zip(lengths, window, self.list_settings(len(lengths)), strict=True)
        return [self._place_dim(length, taps, *settings, rounding=rounding) for length, taps, settings in axes]

    def _place_dim(
        self, length: Dim, taps: Dim, stride: int, dilation: int, before: Dim, after: Dim, *, rounding: str
    ) -> WindowDim:
        require(taps > 0, "the window is empty")
        width = dilate(taps, dilation)
        if not self.is_explicit and self.auto_pad != "valid":
            output_length = ceil_div(length, stride)
            total = greatest((output_length - 1) * stride + width - length, 0)
            before = total - total // 2 if self.auto_pad == "same_lower" else total // 2
            if rounding == "floor":
                return WindowDim(length, taps, stride, dilation, before, output_length)
            after = total - before
        room = length + before + after - width
        require(room >= 0, f"the window spans {width}, but the padded input only {length + before + after}")
        output_length = (room // stride if rounding == "floor" else ceil_div(room, stride)) + 1
        if rounding == "ceil_torch":  # the last window may not start in the padding
            output_length = choose((output_length - 1) * stride >= length + before, output_length - 1, output_length)
        return WindowDim(length, taps, stride, dilation, before, output_length)


def dilate(taps: Dim, dilation: int) -> Dim:
    return (taps - 1) * dilation + 1


def require_between(low: int, **attributes: int | Sequence[int]) -> None:
    for name, value in attributes.items():
        values = [value] if isinstance(value, int) else value
        require(all(low <= v <= LONGEST for v in values), f"{name} must be from {low} to {LONGEST}, not {value}")


def require_spatial(rank: int) -> None:
    require(3 <= rank <= 5, f"the input must have a batch, channels and 1 to 3 spatial axes, but its rank is {rank}")


def expand_per_axis(name: str, values: Sequence[int], rank: int, default: int) -> Sequence[int]:
    require(len(values) in (0, rank), f"{name} has {len(values)} values for {rank} spatial axes")
    return values or (default,) * rank


def locate_tap(dims: Sequence[WindowDim], places: Index, taps: Index) -> tuple[Index, Expr]:
    """Return the input position of a tap, and whether there is such an element."""
    position = tuple(dim.locate(place, tap) for dim, place, tap in zip(dims, places, taps, strict=True))
    pairs = zip(dims, position, strict=True)
    return position, fn.every(fn.inside(p, dim.length) for dim, p in pairs if not dim.stays_inside)


def iter_tap_slices(dims: Sequence[WindowDim]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]]:
    """Yield NumPy indices of each tap in row-major order, the outputs at which it is inside, and the inputs it reads.

    References use this, and lowerings `locate_tap`. The two share no arithmetic, so a diff sees a fault in either.
    """
    for tap in np.ndindex(*(int(dim.taps) for dim in dims)):
        outputs, inputs = zip(*map(_slice_tap, dims, tap), strict=True)
        yield (..., *tap), (..., *outputs), (..., *inputs)


def _slice_tap(dim: WindowDim, tap: int) -> tuple[slice, slice]:
    reads = range(tap * dim.dilation - dim.before, dim.length, dim.stride)[: dim.output_length]
    skipped = bisect.bisect_left(reads, 0)
    inside = reads[skipped:]
    inputs = slice(inside[0], inside[-1] + 1, dim.stride) if inside else slice(0)
    return slice(skipped, len(reads)), inputs


def iter_tap_patches(
    x: np.ndarray, dims: Sequence[WindowDim], fill: Any = 0
) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Yield each tap with what it reads for every output: im2col, one tap at a time."""
    for tap, outputs, inputs in iter_tap_slices(dims):
        patch = np.full((*x.shape[: -len(dims)], *(dim.output_length for dim in dims)), fill, x.dtype)
        patch[outputs] = x[inputs]
        yield tap, patch
