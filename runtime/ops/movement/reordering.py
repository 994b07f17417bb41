"""Ops that put the elements along an axis in another order."""

from __future__ import annotations

from typing import Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.movement.base import LARGEST, RANK_8, SMALLEST, Movement, as_signed, edge, listed, one_per_axis
from twinfer.runtime.ops.samples import Sample, fixed, given, integers, normal, wide
from twinfer.runtime.shapes import Dim, Shape, axes_of, axis_of, require, same_shape
from twinfer.runtime.traits import Trait


@op(1)
class Reverse(Movement):
    mode: Literal["index", "mask"] = "index"

    traits = Trait.VIEW
    choices = Choice(
        "A negative axis counts from the end, and an axis that is named twice is reversed once.", When.NEGATIVE_ARGUMENT
    )

    def dtypes(self, x: DType, *controls: DType) -> DType:
        if self.mode == "index":
            return super().dtypes(x, *controls)
        require(controls[0] is DType.boolean, f"the mask must be boolean, not {controls[0]}")
        return x

    def _find_reversed_axes(self, x: Operand, axes: Operand) -> set[int]:
        if self.mode == "mask":
            return {a for a, flag in enumerate(one_per_axis(axes, x, "the mask")) if flag}
        return {axis_of(axis, x.rank) for axis in listed(axes, "the axes")}

    def shapes(self, x: Operand, axes: Operand) -> Shape:
        self._find_reversed_axes(x, axes)
        return x.shape

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        named = np.flatnonzero(axes) if self.mode == "mask" else axes.flat
        return np.flip(x, tuple({int(axis) % x.ndim for axis in named}))

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        named = self._find_reversed_axes(x, axes)
        return k.map(
            x.shape, lambda i: x.at(*(x.shape[a] - 1 - n if a in named else n for a, n in enumerate(i))), x.dtype
        )

    samples = (
        Sample(wide(3, 4, 5), fixed([0, 2]), mode="index"),
        edge(normal(*RANK_8), fixed([1, 0, 1, 0, 0, 1, 0, 1], DType.boolean), mode="mask"),
        edge(normal(3, 19), given([-1, 1], DType.i32), mode="index"),
        edge(normal(3, 4), given([False, True], DType.boolean), mode="mask"),
        edge(normal(), fixed([]), mode="index"),
        edge(normal(0, 3), fixed([0]), mode="index"),
    )


@op(1)
class ReverseSequence(Movement):
    batch_axis: int = 0
    seq_axis: int = 1

    traits = Trait.VIEW
    choices = "A length is clamped between 0 and the size of the sequence axis."

    def dtypes(self, x: DType, *controls: DType) -> DType:
        require(controls[0].is_number, f"the lengths must be numbers, not {controls[0]}")
        return x

    def shapes(self, x: Operand, lengths: Operand) -> Shape:
        batch, _ = axes_of((self.batch_axis, self.seq_axis), x.rank)
        same_shape(lengths.shape, [x.shape[batch]], "the shape of the lengths and the batch size")
        return x.shape

    def reference(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        result = x.copy()
        counts = as_signed(lengths) if lengths.dtype.kind in "iu" else DType.i64.cast(lengths)
        rows = np.moveaxis(result, (self.batch_axis, self.seq_axis), (0, 1))
        for row, count in zip(rows, counts.clip(0), strict=True):
            row[:count] = row[:count][::-1].copy()
        return result

    def lower(self, k: Builder, x: Tensor, lengths: Tensor) -> Tensor:
        batch, axis = axes_of((self.batch_axis, self.seq_axis), x.rank)

        def element(i: Index) -> Expr:
            length = fn.minimum(lengths.at(i[batch]).to(INDEX), x.shape[axis])
            return x.at(*placed(i, [axis], [fn.where(i[axis] < length, length - 1 - i[axis], i[axis])]))

        return k.map(x.shape, element, x.dtype)

    samples = (
        Sample(wide(3, 5, 2), given([1, 5, 3], DType.i32)),
        edge(normal(*RANK_8), integers(1, 4, 3).const(), batch_axis=-1, seq_axis=2),
        edge(normal(4, 2), given([2.0, 4.0], DType.f32), batch_axis=1, seq_axis=0),
        edge(normal(4, 3), given([0, SMALLEST, 4, LARGEST], DType.i64), differs="lengths out of range"),
        edge(normal(0, 3), integers(1, 3, 0)),
    )


@op(7)
class Roll(Movement):
    traits = Trait.VIEW

    def _sum_shifts(self, x: Operand, shift: Operand, axes: Operand) -> list[Dim]:
        named, shifts = listed(axes, "the axes"), listed(shift, "the shift")
        require(len(shifts) in (1, len(named)), f"{len(shifts)} shifts are given for {len(named)} axes")
        totals: list[Dim] = [0] * x.rank
        for n, axis in enumerate(named):
            totals[axis_of(axis, x.rank)] += shifts[n % len(shifts)]
        return totals

    def shapes(self, x: Operand, shift: Operand, axes: Operand) -> Shape:
        self._sum_shifts(x, shift, axes)
        return x.shape

    def reference(self, x: np.ndarray, shift: np.ndarray, axes: np.ndarray) -> np.ndarray:
        for places, axis in np.broadcast(shift, axes):
            x = np.roll(x, int(places) % x.shape[axis], axis)
        return x

    def lower(self, k: Builder, x: Tensor, shift: Tensor, axes: Tensor) -> Tensor:
        starts = [-total % dim for total, dim in zip(self._sum_shifts(x, shift, axes), x.shape, strict=True)]
        return k.map(
            x.shape,
            lambda i: x.at(*((n + start) % dim for n, start, dim in zip(i, starts, x.shape, strict=True))),
            x.dtype,
        )

    samples = (
        Sample(wide(4, 3, 5), fixed([1, -7, 2]), fixed([0, -1, 0])),
        edge(normal(*RANK_8), given(2, DType.i32), fixed([2, 7]), differs="it refuses one shift for two axes"),
        edge(normal(7, 5), given([LARGEST, SMALLEST], DType.i64), fixed([0, 1]), differs="64-bit shifts"),
        edge(normal(0, 3), fixed(1), fixed(0)),
    )


@op(1)
class ShuffleChannels(Movement):
    axis: int = 1
    group: int = 1

    traits = Trait.VIEW

    def validate(self) -> None:
        require(self.group >= 1, f"group must be positive, not {self.group}")

    def shapes(self, x: Operand) -> Shape:
        channels = x.shape[axis_of(self.axis, x.rank)]
        require(channels % self.group == 0, f"{channels} channels do not divide into {self.group} groups")
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.take(np.arange(x.shape[self.axis]).reshape(self.group, -1).T.reshape(-1), self.axis)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        a = axis_of(self.axis, x.rank)
        members = x.shape[a] // self.group
        return k.map(
            x.shape, lambda i: x.at(*placed(i, [a], [i[a] % self.group * members + i[a] // self.group])), x.dtype
        )

    samples = (
        Sample(wide(2, 12, 3), group=3),
        edge(normal(*RANK_8[:-1], 6), axis=-1, group=2),
        edge(normal(5), axis=0),
        edge(normal(0, 4), group=2),
    )
