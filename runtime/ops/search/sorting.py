"""Ops that pick the best elements of each row, in order."""

from __future__ import annotations

from typing import Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import I64, INDEX, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.movement.base import RANK_8, edge, require_index_types
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, uniform, wide
from twinfer.runtime.ops.search.selection import select_first, to_sort_key
from twinfer.runtime.shapes import Dim, Shape, axis_of, identical, least, require, same_shape
from twinfer.runtime.traits import Trait


def best_positions(k: Builder, x: Tensor, count: Dim, descending: bool, axis: int = -1) -> Tensor:
    """Return where the first `count` elements along an axis are, in a stable order with NaN lowest."""
    axis = axis_of(axis, x.rank)
    keys = k.unstored(k.elementwise(lambda value: to_sort_key(value, descending), x))
    if identical(count, 1) and axis == x.rank - 1:
        return _argmin(k, keys)
    return select_first(k, [keys], axis, count)


def _argmin(k: Builder, keys: Tensor) -> Tensor:
    last = [keys.rank - 1]
    lowest = k.broadcast(k.reduce_axes("min", keys, last), keys.shape)
    places = k.map(keys.shape, lambda i: fn.where(keys.at(*i).eq(lowest.at(*i)), i[-1].to(I64), I64.greatest))
    return k.reduce_axes("min", places, last)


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
        chosen = best_positions(k, x, wanted, self.mode == "max", axis)
        if self.sort == "index" and not identical(wanted, 1):
            chosen = _take(k, chosen, best_positions(k, chosen, wanted, False, axis), axis)
        return [_take(k, x, chosen, axis), chosen]

    samples = (
        Sample(normal(3, 19), fixed(5), axis=1, mode="max", sort="value", stable=True, versions=[11]),
        Sample(wide(70, 2), given(9, DType.i32), axis=0, mode="min", sort="value", differs="NaN and 64-bit values"),
        Sample(wide(2, 33), fixed(1), axis=-1, mode="max", sort="none", differs="NaN and 64-bit values"),
        Sample(normal(2, 9, 3), fixed(4), axis=-2, mode="min", sort="index", types=[DType.f32]),
        edge(uniform(0, 40, 2, 1100), fixed(70), axis=1, mode="max", sort="index", index_element_type=DType.i64),
        edge(normal(2, 40, 9), fixed(20), axis=1, mode="min", sort="value"),
        edge(uniform(0, 40, 2, 4500), fixed(2100), axis=1, mode="min", sort="value", stable=True, versions=[11]),
        edge(normal(*RANK_8), fixed(3), axis=2, mode="min", sort="value"),
        edge(normal(5), given(9, DType.i64), axis=0, mode="max", sort="value", differs="k is out of range"),
        edge(normal(2, 5), fixed(0), axis=1, mode="max", sort="value"),
        edge(normal(0, 5), fixed(2), axis=1, mode="max", sort="value"),
    )


def _take(k: Builder, x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return k.map(positions.shape, lambda i: x.at(*placed(i, [axis], [positions.at(*i).to(INDEX)])), x.dtype)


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
