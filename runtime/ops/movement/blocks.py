"""Ops that trade blocks of the spatial axes for channels or for batch entries."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.indices import flatten, unflatten
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.movement.base import RANK_8, Movement, edge, one_per_axis
from twinfer.runtime.ops.movement.padding import Pad
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, require
from twinfer.runtime.traits import Trait

T = TypeVar("T")


@op()
class _DepthBlocks(Movement):
    mode: Literal["blocks_first", "depth_first"] = "blocks_first"
    block_size: int = 1

    traits = Trait.VIEW

    def validate(self) -> None:
        require(self.block_size >= 1, f"block_size must be positive, not {self.block_size}")

    def _block_volume(self, x: Operand) -> int:
        require(x.rank >= 3, f"the input must have a batch, channels and a spatial axis, but its rank is {x.rank}")
        return self.block_size ** (x.rank - 2)

    def _order_depth(self, channel: T, block: Iterable[T]) -> list[T]:
        """Return the parts of a position in depth, in the order that the mode gives them."""
        return [*block, channel] if self.mode == "blocks_first" else [channel, *block]

    def _depth_extents(self, channels: Dim, rank: int) -> list[Expr]:
        return [fn.as_expr(dim) for dim in self._order_depth(channels, [self.block_size] * (rank - 2))]


@op(1)
class DepthToSpace(_DepthBlocks):
    def shapes(self, x: Operand) -> Shape:
        count = self._block_volume(x)
        require(x.shape[1] % count == 0, f"{x.shape[1]} channels do not divide into blocks of {count}")
        return (x.shape[0], x.shape[1] // count, *(dim * self.block_size for dim in x.shape[2:]))

    def reference(self, x: np.ndarray) -> np.ndarray:
        (batch, _, *space), n = x.shape, x.ndim - 2
        parts = x.reshape(batch, *self._order_depth(-1, [self.block_size] * n), *space)
        first = 1 if self.mode == "blocks_first" else 2
        spread = np.moveaxis(parts, range(first, first + n), range(3, 2 * n + 2, 2))
        return spread.reshape(batch, -1, *(dim * self.block_size for dim in space))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        shape, size = self.shapes(x), self.block_size

        def element(i: Index) -> Expr:
            depth = flatten(self._order_depth(i[1], (n % size for n in i[2:])), self._depth_extents(shape[1], x.rank))
            return x.at(i[0], depth, *(n // size for n in i[2:]))

        return k.map(shape, element, x.dtype)

    samples = (
        Sample(wide(2, 12, 2, 3), mode="blocks_first", block_size=2),
        edge(normal(1, 18, 3, 2), mode="depth_first", block_size=3),
        edge(normal(2, 16, 1, 2, 3), mode="blocks_first", block_size=2),
        edge(normal(2, 6, 5), mode="depth_first", block_size=2),
        edge(normal(1, 128, 1, 2, 1, 1, 1, 2), mode="depth_first", block_size=2),
        edge(normal(0, 4, 2, 2), mode="blocks_first", block_size=2),
    )


@op(1)
class SpaceToDepth(_DepthBlocks):
    def shapes(self, x: Operand) -> Shape:
        count = self._block_volume(x)
        return (x.shape[0], x.shape[1] * count, *(_count_blocks(dim, self.block_size) for dim in x.shape[2:]))

    def reference(self, x: np.ndarray) -> np.ndarray:
        n, first = x.ndim - 2, 1 if self.mode == "blocks_first" else 2
        parts = _cut_blocks(x, 2, [self.block_size] * n)
        stacked = np.moveaxis(parts, range(3, 2 * n + 2, 2), range(first, first + n))
        return stacked.reshape(len(x), -1, *stacked.shape[-n:])

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        def element(i: Index) -> Expr:
            parts = list(unflatten(i[1], self._depth_extents(x.shape[1], x.rank)))
            channel = parts.pop(-1 if self.mode == "blocks_first" else 0)
            return x.at(i[0], channel, *(n * self.block_size + part for n, part in zip(i[2:], parts, strict=True)))

        return k.map(self.shapes(x), element, x.dtype)

    samples = (
        Sample(wide(2, 3, 4, 6), mode="blocks_first", block_size=2),
        edge(normal(1, 2, 9, 6), mode="depth_first", block_size=3),
        edge(normal(2, 2, 2, 4, 6), mode="blocks_first", block_size=2),
        edge(normal(2, 3, 10), mode="depth_first", block_size=2),
        edge(normal(1, 2, 2, 4, 2, 2, 2, 2), mode="depth_first", block_size=2),
        edge(normal(2, 1, 0, 2), mode="blocks_first", block_size=2),
    )


class _Spatial(NamedTuple):
    """This describes one axis after the batch, with what is cropped from it or padded onto it."""

    extent: Dim
    block: int
    before: Dim
    after: Dim


def _read_spatial_axes(x: Operand, block: Operand, begin: Operand, end: Operand, margins: str) -> list[_Spatial]:
    require(x.rank >= 2, f"the input must have a batch and a spatial axis, but its rank is {x.rank}")
    sizes = [int(size) for size in one_per_axis(block, x, "block_shape")]
    require(sizes[0] == 1 and min(sizes) >= 1, f"block_shape must be positive and start with 1, not {sizes}")
    sides = one_per_axis(begin, x, f"{margins}_begin"), one_per_axis(end, x, f"{margins}_end")
    for side in sides:
        for a, margin in enumerate(side):
            require(margin >= 0 if a else margin == 0, f"{margins} must start with 0 and not be negative: {side}")
    return list(map(_Spatial, x.shape, sizes, *sides))[1:]


def _batch_extents(axes: Sequence[_Spatial], batch: Dim) -> list[Expr]:
    return [fn.as_expr(dim) for dim in (*(axis.block for axis in axes), batch)]


@op(2)
class BatchToSpace(Movement):
    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT

    def shapes(self, x: Operand, block: Operand, begin: Operand, end: Operand) -> Shape:
        axes = _read_spatial_axes(x, block, begin, end, "crops")
        lengths = [axis.extent * axis.block - axis.before - axis.after for axis in axes]
        for length in lengths:
            require(length >= 0, "the crops are longer than their axis")
        return (_count_blocks(x.shape[0], math.prod(axis.block for axis in axes)), *lengths)

    def reference(self, x: np.ndarray, block: np.ndarray, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
        sizes, n = block.tolist()[1:], x.ndim - 1
        spread = np.moveaxis(x.reshape(*sizes, -1, *x.shape[1:]), range(n), range(2, 2 * n + 1, 2))
        whole = spread.reshape(-1, *np.multiply(x.shape[1:], sizes))
        return whole[tuple(slice(a, -b or None) for a, b in zip(begin.tolist(), end.tolist(), strict=True))]

    def lower(self, k: Builder, x: Tensor, block: Tensor, begin: Tensor, end: Tensor) -> Tensor:
        axes, shape = _read_spatial_axes(x, block, begin, end, "crops"), self.shapes(x, block, begin, end)

        def element(i: Index) -> Expr:
            places = [(n + axis.before, axis.block) for n, axis in zip(i[1:], axes, strict=True)]
            entry = flatten([*(n % size for n, size in places), i[0]], _batch_extents(axes, shape[0]))
            return x.at(entry, *(n // size for n, size in places))

        return k.map(shape, element, x.dtype)

    samples = (
        Sample(wide(12, 2, 3, 2), fixed([1, 1, 2, 3]), fixed([0, 0, 1, 0]), fixed([0, 1, 2, 1])),
        edge(normal(10, 2), fixed([1, 5]), given([0, 2], DType.i64), given([0, 1], DType.i64)),
        edge(normal(*RANK_8), fixed([1] * 7 + [2]), fixed([0] * 8), fixed([0] * 8)),
        edge(normal(4, 1), fixed([1, 2]), fixed([0, 1]), fixed([0, 1])),
    )


@op(2)
class SpaceToBatch(Movement):
    traits = Trait.COPY | Trait.BOUNDED_BY_INPUT

    def shapes(self, x: Operand, block: Operand, begin: Operand, end: Operand) -> Shape:
        axes = _read_spatial_axes(x, block, begin, end, "pads")
        lengths = (_count_blocks(axis.before + axis.extent + axis.after, axis.block) for axis in axes)
        return (x.shape[0] * math.prod(axis.block for axis in axes), *lengths)

    def reference(self, x: np.ndarray, block: np.ndarray, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
        n, parts = x.ndim - 1, _cut_blocks(Pad().reference(x, begin, end), 1, block.tolist()[1:])
        stacked = np.moveaxis(parts, range(2, 2 * n + 1, 2), range(n))
        return stacked.reshape(-1, *stacked.shape[-n:])

    def lower(self, k: Builder, x: Tensor, block: Tensor, begin: Tensor, end: Tensor) -> Tensor:
        axes, padded = _read_spatial_axes(x, block, begin, end, "pads"), Pad().lower(k, x, begin, end)

        def element(i: Index) -> Expr:
            *parts, entry = unflatten(i[0], _batch_extents(axes, x.shape[0]))
            return padded.at(entry, *(n * axis.block + part for n, axis, part in zip(i[1:], axes, parts, strict=True)))

        return k.map(self.shapes(x, block, begin, end), element, x.dtype)

    samples = (
        Sample(wide(2, 2, 3, 5), fixed([1, 1, 2, 3]), fixed([0, 0, 1, 0]), fixed([0, 1, 2, 1])),
        edge(normal(2, 7), fixed([1, 5]), given([0, 2], DType.i64), given([0, 1], DType.i64)),
        edge(normal(*RANK_8), fixed([1] * 7 + [3]), fixed([0] * 8), fixed([0] * 8)),
        edge(normal(2, 0), fixed([1, 2]), fixed([0, 1]), fixed([0, 1])),
    )


def _count_blocks(extent: Dim, size: int) -> Dim:
    require(extent % size == 0, f"an axis of {extent} does not divide into blocks of {size}")
    return extent // size


def _cut_blocks(x: np.ndarray, first: int, sizes: Sequence[int]) -> np.ndarray:
    """Cut each axis from `first` on in two: which block an element is in, and where in that block."""
    pairs = zip(x.shape[first:], sizes, strict=True)
    return x.reshape(*x.shape[:first], *(dim for extent, size in pairs for dim in (extent // size, size)))
