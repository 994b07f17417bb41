"""Sparse and segment ops, which every device leaves to the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

import ml_dtypes
import numpy as np

from twinfer.runtime import limits
from twinfer.runtime.choices import Choice, Choices, When
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.movement.base import LARGEST, as_signed, edge, listed, require_single
from twinfer.runtime.ops.movement.gathering import Gather
from twinfer.runtime.ops.samples import Feed, Sample, fixed, given, integers, normal
from twinfer.runtime.shapes import Dim, Shape, require, same_shape
from twinfer.runtime.traits import Trait

_OUTSIDE = "indices out of range"


def _ids(*values: int) -> Feed:
    return given(values, DType.i64)


@op(16)
class SegmentMax(Op):
    fill_mode: Literal["zero", "lowest"] = "zero"

    traits = Trait.EXACT
    promoted_inputs = (0,)
    types = NUMBERS
    widens = False
    choices = "The ids need not be sorted, and a row whose id is out of range is left out."

    def dtypes(self, x: DType, ids: DType, count: DType | None = None) -> DType:
        require_integers(segment_ids=ids, num_segments=count)
        return common_type(x, among=NUMBERS)

    def shapes(self, x: Operand, ids: Operand, count: Operand | None = None) -> tuple[Dim | None, ...]:
        require(x.rank >= 1, "the data cannot be a scalar")
        same_shape(ids.shape, x.shape[:1], "the shape of segment_ids and the number of rows")
        return (None if count is None else count.item(), *x.shape[1:])

    def reference(self, x: np.ndarray, ids: np.ndarray, count: np.ndarray | None = None) -> np.ndarray:
        ids, is_whole = as_signed(ids), x.dtype.kind in "iu"
        shape = (int(ids.max(initial=-1)) + 1 if count is None else count.item(), *x.shape[1:])
        limits.check_tensor(shape, DType.of(x))
        lowest = (np.iinfo if is_whole else ml_dtypes.finfo)(x.dtype).min
        result = np.full(shape, lowest if self.fill_mode == "lowest" else 0, x.dtype)
        counted = (ids >= 0) & (ids < len(result))
        result[ids[counted]] = x[counted]
        np.maximum.at(result, ids[counted], x[counted])
        return result

    samples = (
        Sample(normal(6, 3), _ids(0, 0, 0, 2, 2, 5)),
        edge(normal(4), _ids(1, 1, 2, 2), given(5, DType.i32), fill_mode="lowest"),
        edge(normal(4, 2), _ids(-1, 1, 0, LARGEST), fixed(2), differs=_OUTSIDE),
        edge(normal(0, 2), integers(0, 1, 0)),
    )


@op(16)
class SparseFillEmptyRows(Op):
    traits = Trait.EXACT
    promoted_inputs = (0, 3)
    types = NUMBERS
    widens = False
    choices = "An index outside the dense shape is refused. Entries at one index keep their order."

    def dtypes(self, values: DType, dense: DType, indices: DType, default: DType) -> list[DType]:
        require_integers(dense_shape=dense, indices=indices)
        return [indices, common_type(values, default), DType.boolean]

    def shapes(
        self, values: Operand, dense: Operand, indices: Operand, default: Operand
    ) -> list[tuple[Dim | None, ...]]:
        extents = listed(dense, "dense_shape")
        require(len(extents) == 2 and values.rank == 1, "takes a list of values from a tensor of rank 2")
        same_shape(indices.shape, (*values.shape, 2), "the shapes of the indices given and needed")
        require_single(default_value=default)
        return [(None, 2), (None,), (extents[0],)]

    def reference(
        self, values: np.ndarray, dense: np.ndarray, indices: np.ndarray, default: np.ndarray
    ) -> list[np.ndarray]:
        require(((indices >= 0) & (indices < dense)).all(), f"an index is outside the dense shape {dense.tolist()}")
        limits.check_tensor((dense.item(0) + len(values), 2), DType.i64)
        is_empty = np.ones(dense.item(0), bool)
        is_empty[indices[:, 0]] = False
        added = np.argwhere(is_empty[:, np.newaxis])
        places = np.concatenate([as_signed(indices), added])
        order = np.lexsort(places.T[::-1])
        return [places[order], np.concatenate([values, default.repeat(len(added))])[order], is_empty]

    samples = (
        Sample(normal(4), fixed([5, 6]), given([[0, 1], [0, 3], [2, 0], [3, 1]], DType.i64), normal()),
        edge(normal(3), given([3, 4], DType.i32), given([[2, 3], [0, 1], [2, 0]], DType.i32), normal()),
        edge(normal(0), fixed([2, 2]), integers(0, 1, 0, 2), normal()),
    )


@op()
class _Bags(Op):
    """These ops sum the rows of a table that each bag names."""

    traits = Trait.INDEXES
    types = NUMBERS
    widens = False  # the table may be huge, so only the rows that are named are widened
    choices: ClassVar[Choices] = Choice(
        "A negative index counts from the end, one that is out of range adds zeros, and a mean of integers is "
        "rounded towards zero.",
        When.NEGATIVE_OR_BAD_INDEX,
    )

    def _check_types(self, table: DType, weights: DType | None, **indices: DType | None) -> DType:
        require_integers(**indices)
        require(weights is None or not self._is_mean, "a mean takes no per_sample_weights")
        return common_type(table, weights, among=NUMBERS)

    @property
    def _is_mean(self) -> bool:
        return getattr(self, "reduction", "sum") == "mean"

    def _check_shapes(self, table: Operand, indices: Operand, rank: int, count: Dim, weights: Operand | None) -> Shape:
        require(table.rank >= 1, "the table cannot be a scalar")
        require(indices.rank == rank, f"the indices must have rank {rank}, not {indices.rank}")
        if weights is not None:
            same_shape(weights.shape, indices.shape, "the shapes of the weights and the indices")
        return (count, *table.shape[1:])

    def _pool(
        self,
        table: np.ndarray,
        indices: np.ndarray,
        bags: np.ndarray,
        count: int,
        default: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> np.ndarray:
        """Return the sum or the mean of each bag's rows. `bags` says which bag each index is in."""
        counted, per_row = (bags >= 0) & (bags < count), (-1, *[1] * (table.ndim - 1))
        rows = _gather_rows(table, indices[counted])
        if weights is not None:
            rows *= weights[counted].astype(rows.dtype).reshape(per_row)
        totals, sizes = np.zeros((count, *table.shape[1:]), rows.dtype), np.bincount(bags[counted], minlength=count)
        np.add.at(totals, bags[counted], rows)
        if self._is_mean:
            n = sizes.clip(1).astype(rows.dtype).reshape(per_row)
            totals = totals / n if rows.dtype.kind == "f" else (totals - np.fmod(totals, n)) // n
        if default is not None and default.item() >= 0:
            totals[sizes == 0] = _gather_rows(table, default.reshape(1))
        return totals


def _gather_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    wide = np.dtype(f"{table.dtype.kind}8" if table.dtype.kind in "iu" else np.float64)
    if not indices.size:
        return np.zeros((0, *table.shape[1:]), wide)
    return Gather().reference(table, indices, np.array(0)).astype(wide)


@op(3)
class EmbeddingBagOffsetsSum(_Bags):
    choices = (_Bags.choices, "Each offset is clamped between the one before it and the number of indices.")

    def dtypes(
        self, table: DType, indices: DType, offsets: DType, default: DType | None = None, weights: DType | None = None
    ) -> DType:
        return self._check_types(table, weights, indices=indices, offsets=offsets, default_index=default)

    def shapes(
        self,
        table: Operand,
        indices: Operand,
        offsets: Operand,
        default: Operand | None = None,
        weights: Operand | None = None,
    ) -> Shape:
        require(offsets.rank == 1, f"the offsets must be a list, not of shape {list(offsets.shape)}")
        require_single(default_index=default)
        return self._check_shapes(table, indices, 1, offsets.size, weights)

    def reference(
        self,
        table: np.ndarray,
        indices: np.ndarray,
        offsets: np.ndarray,
        default: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        bags = np.searchsorted(np.maximum.accumulate(as_signed(offsets)), np.arange(len(indices)), "right") - 1
        return self._pool(table, indices, bags, len(offsets), default, weights)

    samples: ClassVar[Sequence[Sample]] = (
        Sample(normal(5, 3), integers(0, 5, 6), _ids(0, 2, 2, 5)),
        edge(normal(5, 2, 3).const(), integers(0, 5, 6), _ids(0, 0, 4), fixed(3), normal(6)),
        edge(normal(5, 3), integers(0, 5, 4), _ids(1, 3, 3), fixed(-1)),
        edge(normal(5, 3), _ids(5, -1, LARGEST, 2), _ids(-1, 3, 1, 9), fixed(7), differs=_OUTSIDE),
        edge(normal(5, 3), integers(0, 5, 0), _ids(0, 0)),
    )


@op(15)
class EmbeddingBagOffsets(EmbeddingBagOffsetsSum):
    reduction: Literal["sum", "mean"] = "sum"

    samples = (
        *EmbeddingBagOffsetsSum.samples[:2],
        Sample(normal(5, 3), integers(0, 5, 6), _ids(0, 2, 2, 5), fixed(1), reduction="mean"),
    )


@op(3)
class EmbeddingBagPackedSum(_Bags):
    def dtypes(self, table: DType, indices: DType, weights: DType | None = None) -> DType:
        return self._check_types(table, weights, indices=indices)

    def shapes(self, table: Operand, indices: Operand, weights: Operand | None = None) -> Shape:
        return self._check_shapes(table, indices, 2, indices.shape[0] if indices.rank else 0, weights)

    def reference(self, table: np.ndarray, indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return self._pool(table, indices, np.indices(indices.shape)[0], len(indices), None, weights)

    samples = (
        Sample(normal(5, 3), integers(0, 5, 4, 3)),
        edge(normal(5, 2, 3).const(), integers(0, 5, 4, 3, dtype=DType.i32), normal(4, 3)),
        edge(normal(5, 3), integers(0, 5, 2, 0)),
    )


@op(15)
class EmbeddingBagPacked(EmbeddingBagPackedSum):
    reduction: Literal["sum", "mean"] = "sum"

    samples = (*EmbeddingBagPackedSum.samples[:2], Sample(normal(5, 3), integers(0, 5, 4, 3), reduction="mean"))


@op(3)
class EmbeddingSegmentsSum(_Bags):
    def dtypes(
        self,
        table: DType,
        indices: DType,
        ids: DType,
        count: DType,
        default: DType | None = None,
        weights: DType | None = None,
    ) -> DType:
        return self._check_types(
            table, weights, indices=indices, segment_ids=ids, num_segments=count, default_index=default
        )

    def shapes(
        self,
        table: Operand,
        indices: Operand,
        ids: Operand,
        count: Operand,
        default: Operand | None = None,
        weights: Operand | None = None,
    ) -> Shape:
        same_shape(ids.shape, indices.shape, "the shapes of segment_ids and the indices")
        require_single(default_index=default)
        return self._check_shapes(table, indices, 1, count.item(), weights)

    def reference(
        self,
        table: np.ndarray,
        indices: np.ndarray,
        ids: np.ndarray,
        count: np.ndarray,
        default: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        return self._pool(table, indices, as_signed(ids), count.item(), default, weights)

    samples = (
        Sample(normal(5, 3), integers(0, 5, 6), _ids(0, 0, 0, 2, 3, 3), fixed(5)),
        edge(normal(5, 2, 3), integers(0, 5, 4), _ids(1, 1, 3, 3), given(4, DType.i64), fixed(2), normal(4)),
        edge(normal(5, 3), _ids(5, -1, 0, 2), _ids(0, 1, -1, LARGEST), fixed(2), differs=_OUTSIDE),
        edge(normal(5, 3), integers(0, 5, 0), integers(0, 1, 0), fixed(2)),
    )
