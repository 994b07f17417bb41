"""Ops that join tensors along an axis, or cut one into pieces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime import limits
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, common_type, op
from twinfer.runtime.ops.movement.base import RANK_8, Movement, axis_in, edge, listed, presume, require_controls
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, axis_of, least, require, same_shape
from twinfer.runtime.traits import Trait

_MOST_PIECES = 48
_PIECES_IN_A_GROUP = 16
"""More pieces are joined in groups first, since a GPU's compiler takes minutes over a kernel with hundreds of them."""
_MOST_TERMS = 8


def _hide_terms(total: Dim) -> Dim:
    """Return a sum of lengths as one size, which the host works out and index arithmetic does not multiply out."""
    return total if isinstance(total, int) else least(total, 2**62)


@op(1)
class Concat(Movement):
    axis: int = 0

    traits = Trait.COPY | Trait.ALL_DATA

    def dtypes(self, x: DType, *controls: DType) -> DType:
        return common_type(x, *controls)

    def shapes(self, first: Operand, *rest: Operand) -> Shape:
        axis = axis_of(self.axis, first.rank)
        shape = first.shape
        for x in rest:
            require(x.rank == first.rank, f"the inputs' ranks differ: {first.rank} and {x.rank}")
            so_far, own = (s[:axis] + s[axis + 1 :] for s in (shape, x.shape))
            across = same_shape(so_far, own, f"the sizes off axis {axis}")
            shape = (*across[:axis], shape[axis] + x.shape[axis], *across[axis:])
        return placed(shape, [axis], [_hide_terms(shape[axis])]) if len(rest) >= _MOST_TERMS else shape

    def reference(self, *pieces: np.ndarray) -> np.ndarray:
        return np.concatenate(pieces, self.axis)

    def lower(self, k: Builder, *pieces: Tensor) -> Tensor:
        shape = self.shapes(*pieces)
        axis = axis_of(self.axis, len(shape))
        filled = [x for x in pieces if presume(x.shape[axis] != 0)]
        if len(filled) > _MOST_PIECES:
            groups = (filled[n : n + _PIECES_IN_A_GROUP] for n in range(0, len(filled), _PIECES_IN_A_GROUP))
            return self.lower(k, *(self.lower(k, *group) for group in groups))
        starts = _find_starts([x.shape[axis] for x in filled])
        if len(filled) > _MOST_TERMS:
            starts = list(map(_hide_terms, starts))

        def select_piece(i: Index, low: int, high: int) -> Expr:
            if high - low > 1:
                middle = (low + high) // 2
                return fn.where(i[axis] < starts[middle], select_piece(i, low, middle), select_piece(i, middle, high))
            offset = i[axis] - starts[low]
            return filled[low].at(*placed(i, [axis], [offset]), where=fn.inside(offset, filled[low].shape[axis]))

        return k.map(shape, lambda i: select_piece(i, 0, len(filled)), pieces[0].dtype)

    samples = (
        Sample(wide(2, 3, 4), wide(2, 1, 4), wide(2, 5, 4).const(), axis=1),
        edge(*(normal(3, n) for n in (1, 17, 0, 2, 9, 1, 4)), axis=-1),
        edge(normal(*RANK_8), normal(*RANK_8), axis=0),
        edge(normal(5), axis=0),
        edge(normal(0, 2), normal(0, 3), axis=1),
    )


@op()
class _Splitting(Movement):
    """A subclass says how many pieces there are, and how long each one is."""

    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT

    @property
    def _count(self) -> int:
        raise NotImplementedError

    def _find_lengths(self, total: Dim, *stated: Operand) -> list[Dim]:
        raise NotImplementedError

    def validate(self) -> None:
        require(0 < self._count <= limits.LAYERS, f"cannot split into {self._count} pieces")

    def dtypes(self, x: DType, *controls: DType) -> Any:
        require_controls(controls, first=1)
        return [x] * self._count

    def _piece_shapes(self, x: Operand, axis: Operand, *stated: Operand) -> list[Shape]:
        a = axis_in(axis, x)
        return [placed(x.shape, [a], [length]) for length in self._find_lengths(x.shape[a], *stated)]

    def lower(self, k: Builder, x: Tensor, axis: Tensor, *stated: Tensor) -> list[Tensor]:
        a, shapes = axis_in(axis, x), self._piece_shapes(x, axis, *stated)

        def piece(shape: Shape, start: Dim) -> Tensor:
            return k.map(shape, lambda i: x.at(*placed(i, [a], [i[a] + start])), x.dtype)

        return list(map(piece, shapes, _find_starts([shape[a] for shape in shapes])))


@op(1)
class Split(_Splitting):
    num_splits: int

    @property
    def _count(self) -> int:
        return self.num_splits

    def _find_lengths(self, total: Dim, *stated: Operand) -> list[Dim]:
        require(total % self.num_splits == 0, f"an axis of {total} does not divide into {self.num_splits} equal pieces")
        return [total // self.num_splits] * self.num_splits

    def shapes(self, x: Operand, axis: Operand) -> list[Shape]:
        return self._piece_shapes(x, axis)

    def reference(self, x: np.ndarray, axis: np.ndarray) -> list[np.ndarray]:
        return np.split(x, self.num_splits, axis.item())

    samples = (
        Sample(wide(2, 6, 3), fixed(1), num_splits=3),
        edge(normal(*RANK_8), fixed(-1, DType.i32), num_splits=3),
        edge(normal(4, 3), given(0, DType.i64), num_splits=1),
        edge(normal(0, 4), fixed(1), num_splits=2),
    )


@op(1)
class VariadicSplit(_Splitting):
    output_count: int = field(metadata={"xml": None})

    cast_inputs = ((1, DType.i64), (2, DType.i64))

    @property
    def _count(self) -> int:
        return self.output_count

    def _find_lengths(self, total: Dim, *stated: Operand) -> list[Dim]:
        lengths = listed(stated[0], "the lengths")
        require(len(lengths) == self.output_count, f"{len(lengths)} lengths are given for {self.output_count} outputs")
        free = [n for n, length in enumerate(lengths) if not presume(length >= 0)]
        require(
            len(free) <= 1 and all(lengths[n] == -1 for n in free),
            f"the lengths {lengths} may hold one -1 and no other negative length",
        )
        spare = total - sum(length for n, length in enumerate(lengths) if n not in free)
        require(spare >= 0 if free else spare == 0, f"the lengths {lengths} do not add up to the axis's {total}")
        return [spare if n in free else length for n, length in enumerate(lengths)]

    def shapes(self, x: Operand, axis: Operand, lengths: Operand) -> list[Shape]:
        return self._piece_shapes(x, axis, lengths)

    def reference(self, x: np.ndarray, axis: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        sizes = lengths.astype(np.int64).reshape(-1)
        sizes[sizes < 0] = x.shape[axis.item()] - sizes[sizes >= 0].sum()
        return np.split(x, np.cumsum(sizes)[:-1], axis.item())

    samples = (
        Sample(wide(2, 7, 3), fixed(1), fixed([2, -1, 1]), output_count=3),
        edge(normal(3, 6), fixed([-1]), given([1, 0, 5], DType.i32), output_count=3),
        edge(normal(*RANK_8), fixed(2), fixed([3, -1]), output_count=2),
        edge(normal(0, 4), fixed(1), fixed([1, 3]), output_count=2),
    )


def _find_starts(lengths: Sequence[Dim]) -> list[Dim]:
    return list(itertools.accumulate(lengths[:-1], initial=0))
