"""Ops that pick the best elements of each row, in order."""

from __future__ import annotations

from typing import Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I32, I64, INDEX, TRUE, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.movement.base import RANK_8, edge, require_index_types
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, uniform, wide
from twinfer.runtime.ops.search.searching import count_leading
from twinfer.runtime.shapes import Dim, Shape, axis_of, ceil_div, identical, least, require, same_shape
from twinfer.runtime.traits import Trait

_FIRST_RUN, _FAN_IN = 64, 16
"""Rows are sorted in runs of the first size, which are then merged so many at a time."""


def best_positions(k: Builder, x: Tensor, count: Dim, descending: bool) -> Tensor:
    """Return where the first `count` elements of each row are, in a stable merge sort with NaN lowest.

    Each pass finds every element's rank by bisecting its neighbouring runs, and drops those ranked
    beyond `count`. So the work is parallel, and a new row length needs new kernels only if it needs another pass.
    """
    keys = k.elementwise(lambda value: ~_sort_key(value) if descending else _sort_key(value), x)
    if identical(count, 1):
        return _argmin(k, keys)
    runs = _merge_runs(k, keys, k.map((*x.shape, 1), lambda i: i[-2]), 1, _FIRST_RUN, count)
    width = _FIRST_RUN
    while width < x.shape[-1]:
        runs = _merge_runs(k, keys, runs, width, _FAN_IN, count)
        width *= _FAN_IN
    return k.map((*x.shape[:-1], count), lambda i: runs.at(*i[:-1], 0, i[-1]))


def _sort_key(value: Expr) -> Expr:
    """Return an integer that sorts as the value does."""
    if not value.type.is_float:
        return value
    bits = fn.bitcast(abs(value), I32 if value.type is F32 else I64)
    return fn.where(fn.isnan(value), bits.type.least, fn.where(value < 0, -bits, bits))


def _argmin(k: Builder, keys: Tensor) -> Tensor:
    last = [keys.rank - 1]
    lowest = k.broadcast(k.reduce_axes("min", keys, last), keys.shape)
    places = k.map(keys.shape, lambda i: fn.where(keys.at(*i).eq(lowest.at(*i)), i[-1].to(I64), I64.greatest))
    return k.reduce_axes("min", places, last)


def _merge_runs(k: Builder, keys: Tensor, runs: Tensor, width: int, fan_in: int, count: Dim) -> Tensor:
    """Make one merge pass. `runs` holds the best positions, in order, from each segment of `width` elements."""
    *rows, total, kept = runs.shape
    length = keys.shape[-1]
    shape = (*rows, ceil_div(length, width * fan_in), least(width * fan_in, count))

    def count_filled(run: Expr) -> Expr:
        return fn.clamp(length - run * width, 0, kept)

    def write(_: Tensor, p: Index, __: Index) -> Write:
        *row, run, slot = p
        own, group = runs.at(*p).to(INDEX), run // fan_in
        key = keys.at(*row, own)

        def is_ahead(other: Expr, n: Expr | int, exists: Expr) -> Expr:
            rival = keys.at(*row, runs.at(*row, other, n, where=exists).to(INDEX), where=exists)
            return (rival < key) | rival.eq(key) & ((other < run) | other.eq(run) & (n < slot))

        def add_run(step: Expr, rank: Expr) -> list[Expr]:
            other = group * fan_in + step
            if width == 1:
                return [rank + fn.where(is_ahead(other, 0, TRUE), 1, 0)]
            return [rank + count_leading(k, count_filled(other), kept, lambda n, exists: is_ahead(other, n, exists))]

        (rank,) = k.fold(fn.minimum(total - group * fan_in, fan_in), [0], add_run)
        return Write((*row, group, rank), own, (slot < count_filled(run)) & (rank < shape[-1]))

    return k.update(k.map(shape, lambda _: 0, DType.i64), runs.shape, (), write)


def _argsort_stably(x: np.ndarray, descending: bool) -> np.ndarray:
    if descending:
        return x.shape[-1] - 1 - _argsort_stably(x[..., ::-1], False)[..., ::-1]
    return np.lexsort((x, x == x))


@op(1, 3, 11)
class TopK(Op):
    axis: int = 0
    mode: Literal["max", "min"] = "max"
    sort: Literal["value", "index", "none"] = "none"
    stable: bool = False
    index_element_type: DType = DType.i32

    promoted_inputs = (0,)
    traits = Trait.EXACT | Trait.BOUNDED_BY_INPUT
    types = NUMBERS
    choices = (
        'It is always stable, and sort="none" sorts by value.',
        Choice("NaN is below every number, in both modes.", When.NAN),
        Choice("A k above the length of the axis takes the whole axis.", When.LARGE_COUNT),
    )

    def validate(self) -> None:
        require_index_types(index_element_type=self.index_element_type)

    def dtypes(self, x: DType, count: DType) -> list[DType]:
        require(x.is_number, f"takes numbers, not {x}")
        require_integers(k=count)
        return [x, self.index_element_type]

    def shapes(self, x: Operand, count: Operand) -> list[Shape]:
        axis, wanted = axis_of(self.axis, x.rank), count.item()
        require(wanted >= 0, f"k is {wanted}, but cannot be negative")
        return [(*x.shape[:axis], least(wanted, x.shape[axis]), *x.shape[axis + 1 :])] * 2

    def reference(self, x: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
        chosen = _argsort_stably(np.moveaxis(x, self.axis, -1), self.mode == "max")[..., : count.item()]
        indices = np.moveaxis(np.sort(chosen) if self.sort == "index" else chosen, -1, self.axis)
        return [np.take_along_axis(x, indices, self.axis), indices]

    def lower(self, k: Builder, x: Tensor, count: Tensor) -> list[Tensor]:
        axis, wanted = axis_of(self.axis, x.rank), count.item()
        if not identical(wanted, 1):  # the axis is not empty here, even if its size alone does not show it
            wanted = least(wanted, x.shape[axis])
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        rows = k.transpose(x, order)
        chosen = best_positions(k, rows, wanted, self.mode == "max")
        if self.sort == "index" and not identical(wanted, 1):
            chosen = _take(k, chosen, best_positions(k, chosen, wanted, descending=False))
        return [k.transpose(result, np.argsort(order).tolist()) for result in (_take(k, rows, chosen), chosen)]

    samples = (
        Sample(normal(3, 19), fixed(5), axis=1, mode="max", sort="value", stable=True, versions=[11]),
        Sample(wide(70, 2), given(9, DType.i32), axis=0, mode="min", sort="value", differs="NaN and 64-bit values"),
        Sample(wide(2, 33), fixed(1), axis=-1, mode="max", sort="none", differs="NaN and 64-bit values"),
        Sample(normal(2, 9, 3), fixed(4), axis=-2, mode="min", sort="index", types=[DType.f32]),
        edge(uniform(0, 40, 2, 1100), fixed(70), axis=1, mode="max", sort="index", index_element_type=DType.i64),
        edge(normal(*RANK_8), fixed(3), axis=2, mode="min", sort="value"),
        edge(normal(5), given(9, DType.i64), axis=0, mode="max", sort="value", differs="k is out of range"),
        edge(normal(2, 5), fixed(0), axis=1, mode="max", sort="value"),
        edge(normal(0, 5), fixed(2), axis=1, mode="max", sort="value"),
    )


def _take(k: Builder, rows: Tensor, positions: Tensor) -> Tensor:
    return k.map(positions.shape, lambda i: rows.at(*i[:-1], positions.at(*i).to(INDEX)), rows.dtype)


@op(6)
class ExperimentalDetectronTopKROIs(Op):
    max_rois: int = 0

    traits = Trait.EXACT | Trait.BOUNDED_BY_INPUT
    choices = "Regions of equal probability keep their order, NaN comes last, and rows that are left over are zero."

    def validate(self) -> None:
        require(self.max_rois >= 0, f"max_rois is {self.max_rois}, but cannot be negative")

    def dtypes(self, regions: DType, scores: DType) -> DType:
        return common_type(regions, scores, among=FLOATS)

    def shapes(self, regions: Operand, scores: Operand) -> Shape:
        require(scores.rank == 1, f"the probabilities must be a list, not of shape {list(scores.shape)}")
        same_shape(regions.shape, (*scores.shape, 4), "the shapes of the regions given and needed")
        return (self.max_rois, 4)

    def reference(self, regions: np.ndarray, scores: np.ndarray) -> np.ndarray:
        best = regions[_argsort_stably(scores, descending=True)[: self.max_rois]]
        return np.pad(best, ((0, self.max_rois - len(best)), (0, 0)))

    def lower(self, k: Builder, regions: Tensor, scores: Tensor) -> Tensor:
        shape, count = self.shapes(regions, scores), least(self.max_rois, scores.shape[0])
        if scores.is_empty:
            return k.map(shape, lambda _: 0.0)
        chosen = best_positions(k, scores, count, descending=True)

        def element(i: Index) -> Expr:
            exists = i[0] < count
            return regions.at(chosen.at(i[0], where=exists).to(INDEX), i[1], where=exists)

        return k.map(shape, element, regions.dtype)

    samples = (
        Sample(normal(70, 4), normal(70), max_rois=9),
        Sample(normal(3, 4), normal(3), max_rois=5, types=[DType.f32], differs="it leaves the last rows unwritten"),
        Sample(normal(0, 4), normal(0), max_rois=2, types=[DType.f32]),
    )
