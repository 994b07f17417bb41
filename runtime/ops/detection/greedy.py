"""The lowering of non-maximum suppression (NMS): each row takes its candidates in order, and keeps a list of boxes.

A candidate is measured against the kept boxes a block at a time. Nothing here is shared with the references.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, F64, I32, I64, INDEX, Expr, Like, Scalar, const
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.ops.search import selection
from twinfer.runtime.shapes import Dim, ceil_div

_BLOCK = 32
_BLOCKS_BETWEEN_EXITS = 4
_COUNT, _CURSOR, _IS_EXHAUSTED, _HEADER = 0, 1, 2, 16
_DROPPED = -1


class Field(IntEnum):
    """A kept box has these fields. The first four are its corners, and its position is an integer."""

    X1 = 0
    Y1 = 1
    X2 = 2
    Y2 = 3
    AREA = 4
    SCORE = 5
    POSITION = 6


@dataclass(frozen=True)
class KeptBoxes:
    """This is a view of the state of a suppression: a tensor of integers, which holds floats as their bits.

    A row has the number of kept boxes, the number of candidates seen, and an array for each field. Its spare boxes are
    zeros, which overlap nothing.
    """

    state: Tensor
    most: Dim

    @staticmethod
    def count_slots(most: Dim) -> Dim:
        return _HEADER + len(Field) * ceil_div(most, _BLOCK) * _BLOCK

    @property
    def real(self) -> Scalar:
        return F64 if self.state.scalar is I64 else F32

    def locate(self, row: Sequence[Expr], field: int, n: Expr) -> Index:
        return (*row, n + _HEADER + field * ceil_div(self.most, _BLOCK) * _BLOCK)

    def count(self, row: Sequence[Expr]) -> Expr:
        return fn.clamp(self.state.at(*row, _COUNT).to(INDEX), 0, self.most)

    def count_seen(self, row: Sequence[Expr]) -> Expr:
        return fn.maximum(self.state.at(*row, _CURSOR).to(INDEX), 0)

    def read(self, row: Sequence[Expr], field: int, n: Expr, where: Like = True) -> Expr:
        bits = self.state.at(*self.locate(row, field, n), where=where)
        return bits.to(I32) if field == Field.POSITION else fn.bitcast(bits, self.real)

    def append(self, row: Index, box: Sequence[Expr], score: Expr, position: Expr, where: Expr) -> list[Write]:
        count, whole = self.count(row), self.state.scalar
        values = [*(fn.bitcast(value, whole) for value in (*box, score)), position.to(whole)]
        slot = fn.minimum(count, self.most - 1)
        writes = [Write(self.locate(row, field, slot), value, where) for field, value in enumerate(values)]
        return [*writes, Write((*row, _COUNT), count + 1, where)]

    def compute_iou(self, row: Index, n: Expr, box: Sequence[Expr]) -> Expr:
        """Return the intersection over union of a kept box and another, which is given with its area."""
        kept = [self.read(row, field, n) for field in range(len(box))]

        def overlap(low: int, high: int) -> Expr:
            end = fn.where(kept[high] < box[high], kept[high], box[high])
            return end - fn.where(box[low] < kept[low], kept[low], box[low])

        width = overlap(Field.X1, Field.X2)
        shared = width * overlap(Field.Y1, Field.Y2)
        return fn.where((width > 0) & (shared > 0), shared / (kept[Field.AREA] + box[Field.AREA] - shared), 0)


@dataclass(frozen=True)
class Suppression:
    """Greedy NMS, in which a candidate is kept unless it overlaps a kept box by more than the limit."""

    k: Builder
    candidates: Tensor
    """Along its last axis are the positions of a row's candidates, best first, and then -1s."""
    boxes: Dim
    """The positions are below this number."""
    read_corners: Callable[[Index, Expr], Sequence[Expr]]
    read_score: Callable[[Index, Expr], Expr]
    real: Scalar
    most: Dim
    """A row stops at this many kept boxes, which is at least 1."""
    limit: Expr
    is_inclusive: bool = False
    """An IoU that equals the limit suppresses too."""

    def start(self) -> Tensor:
        """Return the state before the first step."""
        shape = (*self.candidates.shape[:-1], KeptBoxes.count_slots(self.most))
        return self.k.map(shape, lambda _: 0, DType.i64 if self.real is F64 else DType.i32)

    def advance(self, state: Tensor, steps: Dim) -> KeptBoxes:
        """Take up to this many steps in each row. There is one for each candidate."""

        def step(current: Tensor, row: Index, _: Index) -> list[Write]:
            return self._take_step(KeptBoxes(current, self.most), row)

        def proceeds(current: Tensor, row: Index, _: Index) -> Expr:
            return self.is_unfinished(KeptBoxes(current, self.most), row)

        advanced = self.k.update(state, state.shape[:-1], [steps], step, proceeds=proceeds)
        return KeptBoxes(self.k.row_major(advanced), self.most)

    def is_unfinished(self, kept: KeptBoxes, row: Index) -> Expr:
        return (kept.count(row) < self.most) & (self._read_candidate(row, kept.count_seen(row)) >= 0)

    def _take_step(self, kept: KeptBoxes, row: Index) -> list[Write]:
        cursor = kept.count_seen(row)
        position = self._clamp(self._read_candidate(row, cursor))
        box, score = self._read_box(row, position), self.read_score(row, position).to(self.real)
        stays = kept.count(row).eq(0) | ~self._is_suppressed(kept, row, box)
        return [*kept.append(row, box, score, position, stays), Write((*row, _CURSOR), cursor + 1)]

    def _read_candidate(self, row: Sequence[Expr], n: Expr) -> Expr:
        return self.candidates.at(*row, n, where=n < self.candidates.shape[-1], other=-1)

    def _clamp(self, position: Expr) -> Expr:
        return fn.clamp(position.to(INDEX), 0, self.boxes - 1)

    def _read_box(self, row: Index, position: Expr) -> list[Expr]:
        x1, y1, x2, y2 = (corner.to(self.real) for corner in self.read_corners(row, position))
        return [x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]

    def _is_suppressed(self, kept: KeptBoxes, row: Index, box: Sequence[Expr]) -> Expr:
        k, blocks = self.k, (kept.count(row) + _BLOCK - 1) // _BLOCK

        def suppresses(bits: Expr) -> Expr:
            iou = fn.bitcast(bits, F32)
            return ~(iou < self.limit) if self.is_inclusive else iou > self.limit

        def measure(block: Expr, r: Index) -> Expr:  # positive floats have the order of their bits
            iou = kept.compute_iou(row, block * _BLOCK + r[0], box).to(F32)
            return fn.bitcast(fn.where(iou > 0, iou, 0), I32)

        def add_group(group: Expr, highest: Expr) -> list[Expr]:
            first = group * _BLOCKS_BETWEEN_EXITS

            def add_block(n: Expr, bits: Expr) -> list[Expr]:
                return [fn.maximum(bits, k.reduce("max", [_BLOCK], partial(measure, first + n)))]

            left = fn.where(suppresses(highest), 0, fn.minimum(blocks - first, _BLOCKS_BETWEEN_EXITS))
            return k.fold(left, [highest], add_block)

        groups = (blocks + _BLOCKS_BETWEEN_EXITS - 1) // _BLOCKS_BETWEEN_EXITS
        return suppresses(k.fold(groups, [const(0, I32)], add_group)[0])


@dataclass(frozen=True, kw_only=True)
class SoftSuppression(Suppression):
    """Soft-NMS, in which each kept box also scales down the scores of those that it overlaps.

    A score is brought up to date only when it might be the best. So the state also holds each candidate's score, and a
    stamp: one more than the number of kept boxes that the score allows for, or -1 once the candidate is gone.
    """

    sigma: Expr
    lowest: Expr
    """A candidate is dropped unless its score stays above this."""

    def start(self) -> Tensor:
        *rows, count = self.candidates.shape
        whole = I64 if self.real is F64 else I32

        def element(i: Index) -> Expr:
            *row, slot = i
            past = slot - KeptBoxes.count_slots(self.most)
            candidate = self._read_candidate(row, fn.maximum(fn.where(past < count, past, past - count), 0))
            score = fn.bitcast(self.read_score(tuple(row), self._clamp(candidate)).to(self.real), whole)
            stamp = fn.where(candidate < 0, const(_DROPPED, whole), 0)
            return fn.where(past < 0, 0, fn.where(past < count, score, stamp))

        return self.k.map((*rows, KeptBoxes.count_slots(self.most) + 2 * count), element)

    def is_unfinished(self, kept: KeptBoxes, row: Index) -> Expr:
        return (kept.count(row) < self.most) & kept.state.at(*row, _IS_EXHAUSTED).eq(0)

    def _locate(self, row: Index, n: Expr) -> tuple[Index, Index]:
        """Return where a candidate's score is, and its stamp."""
        slot = n + KeptBoxes.count_slots(self.most)
        return (*row, slot), (*row, slot + self.candidates.shape[-1])

    def _find_best(self, kept: KeptBoxes, row: Index) -> Expr:
        """Return the candidate whose score may be the highest, of those seen and the next one, or -1."""
        window = fn.minimum(kept.count_seen(row) + 1, self.candidates.shape[-1])

        def read_entry(first: Expr, offset: Expr) -> selection.Entry:
            n = first + offset
            bits, stamp = (kept.state.at(*index, where=n < window) for index in self._locate(row, n))
            score = fn.bitcast(bits, self.real)
            bound = fn.where(stamp.to(INDEX) > kept.count(row), score, fn.maximum(score, 0))  # negative scores rise
            return selection.make_entry([selection.to_sort_key(bound, descending=True)], n, (n < window) & (stamp >= 0))

        def add_block(block: Expr, *best: Expr) -> selection.Entry:
            own = selection.find_first_entry(self.k, _BLOCK, partial(read_entry, block * _BLOCK))
            return selection.order_entries(best, own)[0]

        absent = [selection.ABSENT] * (self.real.bits // 32)
        return selection.read_position(self.k.fold((window + _BLOCK - 1) // _BLOCK, absent, add_block))

    def _take_step(self, kept: KeptBoxes, row: Index) -> list[Write]:
        """Keep the best candidate if its score is up to date, or bring that up to date, or note that none is left."""
        k, count, whole = self.k, kept.count(row), kept.state.scalar
        found = self._find_best(kept, row)
        best, exists = fn.clamp(found.to(INDEX), 0, self.candidates.shape[-1] - 1), found >= 0
        position = self._clamp(self._read_candidate(row, best))
        given = self._read_box(row, position)
        box = [fn.where(fn.isnan(given[Field.AREA]), 0, value) for value in given]
        score_at, stamp_at = self._locate(row, best)
        is_fresh = kept.state.at(*stamp_at).to(INDEX) > count

        def add_block(block: Expr, total: Expr) -> list[Expr]:
            def square(r: Index) -> Expr:
                iou = kept.compute_iou(row, block * _BLOCK + r[0], box)
                is_kept = block * _BLOCK + r[0] < count
                return fn.where(is_kept & (iou.to(F32) > self.limit), float("nan"), iou * iou)  # NaN drops it

            return [total + k.reduce("sum", [_BLOCK], square)]

        blocks = fn.where(is_fresh, 0, (count + _BLOCK - 1) // _BLOCK)
        (squares,) = k.fold(blocks, [const(0, self.real)], add_block)
        score = self.read_score(row, position).to(self.real) * fn.exp(-0.5 * squares / self.sigma.to(self.real))
        stays = ~is_fresh & (score > self.lowest.to(self.real))
        return [
            *kept.append(row, box, fn.bitcast(kept.state.at(*score_at), self.real), position, exists & is_fresh),
            Write(score_at, fn.bitcast(score, whole)),
            Write(stamp_at, fn.where(exists & stays, count + 1, _DROPPED)),
            Write((*row, _CURSOR), fn.maximum(kept.count_seen(row), best + 1), exists),
            Write((*row, _IS_EXHAUSTED), (~exists).to(whole)),
        ]
