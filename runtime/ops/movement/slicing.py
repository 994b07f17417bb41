"""Ops that address a strided box inside a tensor, nearly by Python's rules for slices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, common_type, op
from twinfer.runtime.ops.movement.base import (
    ENDLESS,
    LARGEST,
    RANK_8,
    SMALLEST,
    Movement,
    clamp_distance,
    edge,
    listed,
    presume,
    require_controls,
)
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, axes_of, ceil_div, choose, greatest, least, require, same_shape
from twinfer.runtime.traits import Trait


class Run(NamedTuple):
    """A Run gives the positions that a slice takes from one axis."""

    length: Dim
    start: Dim = 0
    step: Dim = 1


def _resolve_run(extent: Dim, start: Dim | None, stop: Dim | None, step: Dim) -> Run:
    """Return the positions that bounds take. Only the step's sign is decided, so the same guards serve every length."""
    require(step != 0, "a step is 0")
    is_forward = presume(step > 0)
    stride = clamp_distance(step if is_forward else -step, extent + 1)
    # Unlike in Python, a start before the axis means its first element even when going backwards.
    begin = None if start is None else greatest(_from_start(start, extent), 0)
    if is_forward:
        first = 0 if begin is None else begin
        span = (extent if stop is None else least(_from_start(stop, extent), extent)) - first
    else:
        first = extent - 1 if begin is None else least(begin, extent - 1)
        span = first - (-1 if stop is None else greatest(_from_start(stop, extent), -1))
    return Run(greatest(ceil_div(span, stride), 0), first, stride if is_forward else -stride)


def _from_start(bound: Dim, extent: Dim) -> Dim:
    if isinstance(bound, int) and abs(bound) >= ENDLESS and presume(extent < abs(bound)):
        return extent if bound > 0 else -1
    return choose(bound < 0, bound + extent, bound)


def _resolve_runs(x: Operand, start: Operand, stop: Operand, step: Operand, axes: Operand | None) -> list[Run]:
    starts, stops, steps = listed(start, "start"), listed(stop, "stop"), listed(step, "step")
    named = axes_of(range(len(starts)) if axes is None else listed(axes, "the axes"), x.rank)
    require(len(starts) == len(stops) == len(steps) == len(named), "start, stop, step and axes differ in length")
    bounds = dict(zip(named, zip(starts, stops, steps, strict=True), strict=True))
    return [_resolve_run(dim, *bounds[a]) if a in bounds else Run(dim) for a, dim in enumerate(x.shape)]


def _build_slices(
    shape: tuple[int, ...], start: np.ndarray, stop: np.ndarray, step: np.ndarray, axes: np.ndarray | None
) -> tuple[slice, ...]:
    found = [slice(None)] * len(shape)
    for n, axis in enumerate(range(start.size) if axes is None else axes.flat):
        found[axis] = slice(max(start.item(n), -shape[axis]), stop.item(n), step.item(n))
    return tuple(found)


@op(8)
class Slice(Movement):
    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT
    choices = (
        "As in OpenVINO and unlike in Python, going backwards from a start before the axis takes its first element."
    )

    def shapes(self, x: Operand, start: Operand, stop: Operand, step: Operand, axes: Operand | None = None) -> Shape:
        return tuple(run.length for run in _resolve_runs(x, start, stop, step, axes))

    def reference(
        self, x: np.ndarray, start: np.ndarray, stop: np.ndarray, step: np.ndarray, axes: np.ndarray | None = None
    ) -> np.ndarray:
        return x[_build_slices(x.shape, start, stop, step, axes)]

    def lower(
        self, k: Builder, x: Tensor, start: Tensor, stop: Tensor, step: Tensor, axes: Tensor | None = None
    ) -> Tensor:
        runs = _resolve_runs(x, start, stop, step, axes)
        return k.map(
            [run.length for run in runs],
            lambda i: x.at(*(n * run.step + run.start for n, run in zip(i, runs, strict=True))),
            x.dtype,
        )

    samples = (
        Sample(wide(5, 3, 8), fixed([1, -1]), fixed([LARGEST, SMALLEST]), fixed([2, -3]), fixed([0, -1])),
        edge(normal(6, 7), *(fixed(bound, DType.i32) for bound in ([-100, 100], [100, -100], [1, -1]))),
        edge(
            normal(6, 7),
            *(given(bound, DType.i64) for bound in ([-2, 1], [SMALLEST, LARGEST], [-2, 4], [1, 0])),
            differs="64-bit bounds that are not constant",
        ),
        edge(normal(*RANK_8), fixed([-2]), fixed([ENDLESS]), fixed([1]), fixed([7])),
        edge(normal(5, 4), fixed([1, -1]), fixed([5, 0]), fixed([LARGEST, -LARGEST]), differs="64-bit steps"),
        edge(normal(5, 2), fixed([3]), fixed([1]), fixed([1])),
        edge(normal(4), fixed([-9]), fixed([-9]), fixed([-1])),
        edge(normal(0, 2), fixed([-1]), fixed([SMALLEST]), fixed([-1])),
    )


@op(15)
class SliceScatter(Movement):
    promoted_inputs = (0, 1)
    choices = Slice.choices

    def dtypes(self, x: DType, *controls: DType) -> DType:
        require_controls(controls[1:], first=2)
        return common_type(x, controls[0])

    def shapes(
        self, x: Operand, updates: Operand, start: Operand, stop: Operand, step: Operand, axes: Operand | None = None
    ) -> Shape:
        lengths = [run.length for run in _resolve_runs(x, start, stop, step, axes)]
        same_shape(lengths, updates.shape, "the shapes of the slice and the updates")
        return x.shape

    def reference(
        self,
        x: np.ndarray,
        updates: np.ndarray,
        start: np.ndarray,
        stop: np.ndarray,
        step: np.ndarray,
        axes: np.ndarray | None = None,
    ) -> np.ndarray:
        result = x.copy()
        result[_build_slices(x.shape, start, stop, step, axes)] = updates
        return result

    def lower(
        self,
        k: Builder,
        x: Tensor,
        updates: Tensor,
        start: Tensor,
        stop: Tensor,
        step: Tensor,
        axes: Tensor | None = None,
    ) -> Tensor:
        runs = _resolve_runs(x, start, stop, step, axes)

        def element(i: Index) -> Expr:
            source, hits = [], []
            for n, run in zip(i, runs, strict=True):
                distance, stride = (n - run.start, run.step) if presume(run.step > 0) else (run.start - n, -run.step)
                source.append(distance // stride)
                hits.append((distance % stride).eq(0) & fn.inside(source[-1], run.length))
            return updates.at(*source, where=fn.every(hits), other=x.at(*i))

        return x if updates.is_empty else k.map(x.shape, element, x.dtype)

    samples = (
        Sample(wide(5, 8), wide(2, 3), fixed([1, -1]), fixed([LARGEST, SMALLEST]), fixed([2, -3])),
        edge(
            normal(4, 7),
            normal(4, 3),
            *(given([bound], DType.i32) for bound in (-25, 25, 3, -1)),
            differs="it needs constant bounds",
        ),
        edge(normal(*RANK_8), normal(1, *RANK_8[1:]), fixed([1]), fixed([2]), fixed([1])),
        edge(normal(4, 7), normal(4, 3), fixed([-25]), fixed([25]), fixed([3]), fixed([-1])),
        edge(normal(4, 2), normal(0, 2), fixed([2]), fixed([2]), fixed([1])),
    )


class _Entry(NamedTuple):
    """An entry is one place in a subscript. It takes no input axis if it is new, and gives no output axis if shrunk."""

    run: Run
    is_new: bool = False
    is_shrunk: bool = False


@op(1)
class StridedSlice(Movement):
    begin_mask: tuple[int, ...] = ()
    end_mask: tuple[int, ...] = ()
    new_axis_mask: tuple[int, ...] = ()
    shrink_axis_mask: tuple[int, ...] = ()
    ellipsis_mask: tuple[int, ...] = ()

    cast_inputs = ((3, DType.i64),)
    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT
    choices = (
        "As in NumPy, equal bounds take nothing, and a masked end takes the first element of a reversed axis too. "
        "A shrunk axis must have the element that begin names."
    )

    def validate(self) -> None:
        require(sum(map(bool, self.ellipsis_mask)) <= 1, "ellipsis_mask has more than one bit set")

    def _build_subscript(self, begins: list[Any], ends: list[Any], strides: list[Any] | None) -> list[Any]:
        """Return the masks and bounds as what would stand between NumPy's brackets."""
        strides = [1] * len(begins) if strides is None else strides
        require(len(begins) == len(ends) == len(strides), "begin, end and stride differ in length")
        parts: list[Any] = []
        for n, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
            start = None if _is_set(self.begin_mask, n) else begin
            if _is_set(self.ellipsis_mask, n):
                parts.append(...)
            elif _is_set(self.new_axis_mask, n):
                parts.append(np.newaxis)
            elif _is_set(self.shrink_axis_mask, n):
                parts.append(0 if start is None else start)
            else:
                parts.append(slice(start, None if _is_set(self.end_mask, n) else end, stride))
        return parts if any(part is ... for part in parts) else [*parts, ...]

    def _resolve_entries(self, x: Operand, begin: Operand, end: Operand, stride: Operand | None) -> list[_Entry]:
        strides = None if stride is None else listed(stride, "stride")
        parts = self._build_subscript(listed(begin, "begin"), listed(end, "end"), strides)
        sliced = sum(part is not ... and part is not np.newaxis for part in parts)
        require(sliced <= x.rank, f"{sliced} axes are sliced, but the input has rank {x.rank}")
        extents, entries = iter(x.shape), []
        for part in parts:
            if part is ...:
                entries += [_Entry(Run(next(extents))) for _ in range(x.rank - sliced)]
            elif part is np.newaxis:
                entries.append(_Entry(Run(1), is_new=True))
            elif isinstance(part, slice):
                extent = next(extents)
                entries.append(_Entry(_resolve_run(extent, part.start, part.stop, part.step)))
            else:
                extent = next(extents)
                require((part >= -extent) & (part < extent), f"index {part} is outside a shrunk axis of {extent}")
                entries.append(_Entry(Run(1, _from_start(part, extent)), is_shrunk=True))
        return entries

    def shapes(self, x: Operand, begin: Operand, end: Operand, stride: Operand | None = None) -> Shape:
        return tuple(entry.run.length for entry in self._resolve_entries(x, begin, end, stride) if not entry.is_shrunk)

    def reference(
        self, x: np.ndarray, begin: np.ndarray, end: np.ndarray, stride: np.ndarray | None = None
    ) -> np.ndarray:
        strides = None if stride is None else stride.reshape(-1).tolist()
        parts = self._build_subscript(begin.reshape(-1).tolist(), end.reshape(-1).tolist(), strides)
        taking = [n for n, part in enumerate(parts) if part is not np.newaxis]
        for axis, n in enumerate(taking):
            if isinstance(part := parts[n], slice) and part.start is not None:
                extent = x.shape[axis if ... in parts[n:] else axis - len(taking)]
                parts[n] = slice(max(part.start, -extent), part.stop, part.step)
        return x[tuple(parts)]

    def lower(self, k: Builder, x: Tensor, begin: Tensor, end: Tensor, stride: Tensor | None = None) -> Tensor:
        entries = self._resolve_entries(x, begin, end, stride)

        def element(i: Index) -> Expr:
            counters = iter(i)
            source = [e.run.start if e.is_shrunk else next(counters) * e.run.step + e.run.start for e in entries]
            return x.at(*(n for n, entry in zip(source, entries, strict=True) if not entry.is_new))

        return k.map([entry.run.length for entry in entries if not entry.is_shrunk], element, x.dtype)

    samples = (
        Sample(wide(4, 5, 6), fixed([1, -1]), fixed([LARGEST, 0]), fixed([2, -2])),
        edge(
            normal(3, 4, 5),
            fixed([1, 1, 9]),
            fixed([0, 3, 2]),
            fixed([1, 1, -1]),
            begin_mask=(0, 1, 1),
            end_mask=(1, 0, 1),
        ),
        edge(
            normal(*RANK_8),
            *(fixed(bound, DType.i32) for bound in ([-1, 7, 7, 1], [0, 7, 7, 3], [1, 1, 1, 1])),
            begin_mask=(0, 0, 0, 0),
            shrink_axis_mask=(1, 0, 0, 0),
            new_axis_mask=(0, 1, 0, 0),
            ellipsis_mask=(0, 0, 1, 0),
        ),
        edge(
            normal(5, 6),
            *(given(bound, DType.i64) for bound in ([-2, 99], [-1, -99], [1, -2])),
            begin_mask=(0, 0),
            shrink_axis_mask=(1, 0),
        ),
        edge(
            normal(5, 2),
            fixed([2, 1]),
            fixed([3, 0]),
            shrink_axis_mask=(1,),
            end_mask=(0, 1, 1),
            differs="it refuses masks of unequal lengths",
        ),
        edge(normal(), fixed([0]), fixed([0]), fixed([1]), begin_mask=(0,), new_axis_mask=(1,)),
        edge(normal(4, 3), fixed([2]), fixed([2])),
        edge(normal(4, 3), fixed([0, -9]), fixed([0, -9]), fixed([1, -1]), begin_mask=(0, 0), ellipsis_mask=(1, 0)),
    )


def _is_set(mask: tuple[int, ...], place: int) -> bool:
    return place < len(mask) and bool(mask[place])
