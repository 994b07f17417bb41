"""Ops that read a tensor at indices that come from data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.movement.base import (
    LARGEST,
    RANK_8,
    SMALLEST,
    Movement,
    axis_in,
    blank,
    edge,
    position,
    positions,
)
from twinfer.runtime.ops.samples import Sample, fixed, given, integers, normal, wide
from twinfer.runtime.shapes import Shape, axis_of, broadcast, require, same_shape, volume
from twinfer.runtime.traits import Trait

Address = Callable[[Index], tuple[Index, Expr]]
"""An Address maps an index of what is gathered or scattered to its place in the data, and whether that place exists."""

_OUTSIDE_IS_ZERO = Choice(
    "A negative index counts from the end, and one that is out of range gives zero, in every version.",
    When.NEGATIVE_OR_BAD_INDEX,
)
_UNCHECKED = "indices out of range"


@op(1, 7, 8)
class Gather(Movement):
    batch_dims: int = 0

    cast_inputs = ((1, DType.i64), (2, DType.i64))
    traits = Trait.COPY | Trait.BOUNDED_BY_INPUT | Trait.INDEXES | Trait.AXIS_IS_LAST_INPUT
    choices = _OUTSIDE_IS_ZERO

    def choose_operand_types(self, inputs: Sequence[DType]) -> tuple[DType, ...]:
        """Convert indices in version 1 alone: OpenVINO requires integers of the later ones."""
        return super().choose_operand_types(inputs) if self.version == 1 else tuple(inputs)

    def _count_batch_axes(self, rank: int) -> int:
        return self.batch_dims + rank if self.batch_dims < 0 else self.batch_dims

    def shapes(self, x: Operand, indices: Operand, axis: Operand) -> Shape:
        a, b = axis_in(axis, x), self._count_batch_axes(indices.rank)
        require(
            0 <= b <= min(a, indices.rank),
            f"batch_dims {self.batch_dims} does not suit axis {a} and indices of rank {indices.rank}",
        )
        batch = same_shape(x.shape[:b], indices.shape[:b], "the batch sizes of the data and the indices")
        return (*batch, *x.shape[b:a], *indices.shape[b:], *x.shape[a + 1 :])

    def reference(self, x: np.ndarray, indices: np.ndarray, axis: np.ndarray) -> np.ndarray:
        a, b = axis.item() % x.ndim, self._count_batch_axes(indices.ndim)
        shape = x.shape[:a] + indices.shape[b:] + x.shape[a + 1 :]
        if not x.size:
            return np.full(shape, blank(x))
        blocks = x.reshape(math.prod(x.shape[:b]), math.prod(x.shape[b:a]), x.shape[a], -1)
        found, valid = positions(indices.reshape(len(blocks), 1, -1, 1), x.shape[a])
        return np.where(valid, np.take_along_axis(blocks, found, 2), blank(x)).reshape(shape)

    def lower(self, k: Builder, x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
        a, b = axis_in(axis, x), self._count_batch_axes(indices.rank)
        return _gather(k, x, self.shapes(x, indices, axis), by_slices(x, indices, a, b))

    samples = (
        Sample(wide(3, 5, 4), integers(0, 5, 2, 3), fixed(1)),
        Sample(normal(5, 3).const(), given([4, -5, 5, -6, -1], DType.i32), fixed([0]), versions=[8]),
        edge(normal(5), given([LARGEST, SMALLEST, 2**32 + 1, 1], DType.i64), fixed(0), differs="64-bit indices"),
        edge(normal(5, 3), fixed(SMALLEST), fixed(0), differs="64-bit indices"),
        edge(normal(5, 3), fixed(2**64 - 1, DType.u64), fixed(0), differs="64-bit indices"),
        edge(normal(5), given([2**64 - 1, 3], DType.u64), fixed(0), differs="64-bit indices"),
        edge(normal(300), given([255, 0, 128], DType.u8), fixed(-1, DType.i32)),
        edge(normal(3, 4), integers(0, 3, 5), given(0, DType.i32), differs="it needs a constant axis"),
        edge(normal(2, 3, 5, 4), integers(0, 5, 2, 6), fixed(2), batch_dims=1, versions=[7, 8]),
        edge(normal(2, 3, 5), integers(-5, 5, 2, 3, 4).const(), fixed(-1), batch_dims=-1, versions=[8]),
        edge(normal(*RANK_8), fixed(2), fixed(7)),
        edge(normal(4), fixed(-1), fixed(0), versions=[8]),
        edge(normal(3, 4), integers(0, 4, 0), fixed(1)),
        edge(normal(0, 4), given([0, -1], DType.i64), fixed(0), differs="it leaves the output unwritten"),
    )


@op(6)
class GatherElements(Movement):
    axis: int = 0

    traits = Trait.COPY | Trait.BOUNDED_BY_INPUT | Trait.INDEXES
    choices = (
        Choice("An index that is out of range gives zero.", When.BAD_INDEX),
        Choice("Off the axis, the indices may be shorter than the data.", When.SHORT_INDICES),
    )

    def shapes(self, x: Operand, indices: Operand) -> Shape:
        axis = axis_of(self.axis, x.rank)
        message = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)} off axis {axis}"
        require(indices.rank == x.rank, message)
        for a in range(x.rank):
            require(a == axis or indices.shape[a] <= x.shape[a], message)
        return indices.shape

    def reference(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if not x.size:
            return np.full(indices.shape, blank(x))
        index: list[np.ndarray] = [*np.indices(indices.shape, sparse=True)]
        index[self.axis], valid = positions(indices, x.shape[self.axis])
        return np.where(valid, x[tuple(index)], blank(x))

    def lower(self, k: Builder, x: Tensor, indices: Tensor) -> Tensor:
        return _gather(k, x, indices.shape, by_elements(x, indices, axis_of(self.axis, x.rank)))

    samples = (
        Sample(wide(3, 5, 4), integers(-5, 5, 3, 7, 4), axis=1),
        edge(normal(*RANK_8), integers(0, 3, *RANK_8, dtype=DType.i32).const(), axis=-1),
        edge(normal(4, 5), integers(0, 4, 2, 3), axis=0, differs="it refuses shorter indices"),
        edge(normal(4), given([4, -5, LARGEST, SMALLEST, 1], DType.i64), axis=0, differs=_UNCHECKED),
        edge(normal(2, 0), integers(0, 2, 2, 3), axis=1, differs=_UNCHECKED),
        edge(normal(2, 3), integers(0, 2, 0, 3), axis=0),
    )


@op(5, 8)
class GatherND(Movement):
    batch_dims: int = 0

    traits = Trait.COPY | Trait.BOUNDED_BY_INPUT | Trait.INDEXES | Trait.INDEXES_BY_TUPLES
    choices = _OUTSIDE_IS_ZERO

    def _unmerged_shape(self, x: Operand, indices: Operand) -> Shape:
        b = self.batch_dims
        require(0 <= b < min(x.rank, indices.rank), f"batch_dims {b} must be below the ranks of both inputs")
        depth = int(indices.shape[-1])
        require(b + depth <= x.rank, f"an index of {depth} places does not fit the data's rank {x.rank}")
        return (*broadcast(x.shape[:b], indices.shape[:b]), *indices.shape[b:-1], *x.shape[b + depth :])

    def shapes(self, x: Operand, indices: Operand) -> Shape:
        shape, b = self._unmerged_shape(x, indices), self.batch_dims
        return (volume(shape[:b]), *shape[b:]) if self.version == 5 and b else shape

    def reference(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        b, depth = self.batch_dims, indices.shape[-1]
        batch = np.broadcast_shapes(x.shape[:b], indices.shape[:b])
        indices = np.broadcast_to(indices, batch + indices.shape[b:])
        index: list[np.ndarray] = [*np.indices(indices.shape[:-1])[:b]]
        valid = np.ones(indices.shape[:-1], bool)
        for place in range(depth):
            found, inside = positions(indices[..., place], x.shape[b + place])
            index, valid = [*index, found], valid & inside
        result = np.full(valid.shape + x.shape[b + depth :], blank(x))
        if valid.any():
            result[valid] = np.broadcast_to(x, batch + x.shape[b:])[tuple(n[valid] for n in index)]
        return result.reshape(-1, *result.shape[b:]) if self.version == 5 and b else result

    def lower(self, k: Builder, x: Tensor, indices: Tensor) -> Tensor:
        shape, b = self._unmerged_shape(x, indices), self.batch_dims
        data, tuples = (k.broadcast(t, (*shape[:b], *t.shape[b:])) for t in (x, indices))
        return k.reshape(_gather(k, data, shape, by_tuples(data, tuples, b)), self.shapes(x, indices))

    samples = (
        Sample(wide(4, 5, 3), integers(-4, 4, 2, 3, 2)),
        edge(normal(2, 3, 4, 5), integers(0, 4, 2, 3, 6, 1, dtype=DType.i32), batch_dims=2),
        edge(normal(2, 1, 4), integers(0, 4, 1, 3, 1), batch_dims=2, versions=[8], differs="it refuses to broadcast"),
        edge(normal(*RANK_8), fixed([1, 0, 2, 0, 1, 1, 0, 2])),
        edge(normal(3, 4), given([[3, 0], [0, -5], [SMALLEST, LARGEST], [1, 1]], DType.i64), differs=_UNCHECKED),
        edge(normal(3, 4), integers(0, 3, 0, 1)),
        edge(normal(3, 4), integers(0, 3, 2, 0), differs="an index of no places"),
    )


def by_slices(x: Tensor, indices: Tensor, axis: int, batches: int = 0) -> Address:
    after = axis + indices.rank - batches

    def address(i: Index) -> tuple[Index, Expr]:
        n = position(indices.at(*i[:batches], *i[axis:after]), x.shape[axis])
        return (*i[:axis], n, *i[after:]), fn.inside(n, x.shape[axis])

    return address


def by_elements(x: Tensor, indices: Tensor, axis: int) -> Address:
    def address(i: Index) -> tuple[Index, Expr]:
        n = position(indices.at(*i), x.shape[axis])
        return placed(i, [axis], [n]), fn.inside(n, x.shape[axis])

    return address


def by_tuples(x: Tensor, indices: Tensor, batches: int = 0) -> Address:
    lead, extents = indices.rank - 1, x.shape[batches : batches + int(indices.shape[-1])]

    def address(i: Index) -> tuple[Index, Expr]:
        found = [position(indices.at(*i[:lead], place), extent) for place, extent in enumerate(extents)]
        return (*i[:batches], *found, *i[lead:]), fn.every(map(fn.inside, found, extents))

    return address


def _gather(k: Builder, x: Tensor, shape: Shape, address: Address) -> Tensor:
    def element(i: Index) -> Expr:
        source, exists = address(i)
        return x.at(*source, where=exists)

    return k.map(shape, element, x.dtype)
