"""How a device runs NonMaxSuppression: the host reads back only the counts that size the next kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, F64, I32, INDEX, TRUE, Expr, Scalar, const
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, op
from twinfer.runtime.ops.detection.greedy import Field, KeptBoxes, SoftSuppression, Suppression
from twinfer.runtime.ops.search.selection import select_first, to_sort_key
from twinfer.runtime.shapes import Shape, volume

_WORTH_COUNTING = 1 << 15
"""Counting the candidates first takes less time than making room for more boxes than this."""
_SHORTLIST = 4
"""At first only this many candidates are ranked for each box to be kept. All are, if a row gets to their end."""
_MEASURES_A_LAUNCH = 1 << 26
"""A kernel cannot be interrupted, so each stops after about this many IoUs, and the next goes on from its state."""


def run_suppression(
    machine: Machine, suppress: SuppressBoxes, boxes: Held, scores: Held, most: int, thresholds: Sequence[Held]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the selected rows of [image, class, box], and of [image, class, score], as the kernels wrote them.

    The thresholds are those of the IoU and of the score, and Soft-NMS's sigma.
    """
    rows, candidates = math.prod(scores.shape[:2]), scores.shape[2]

    def suppress_among(ranked: int) -> tuple[int, tuple[np.ndarray, np.ndarray]]:
        """Rank this many candidates in each row. Return the most that a row got to, and the selections."""
        if (kept := min(most, ranked)) <= 0 or not rows:
            return 0, (np.empty((0, 3), int), np.empty((0, 3)))
        steps = max(_MEASURES_A_LAUNCH // (rows * (ranked if suppress.is_soft else kept)), 1)
        sizes = machine.hold(np.array([ranked, kept, steps if suppress.is_soft else min(steps, ranked)]), DType.i64)
        carried: list[Held] = []
        is_unfinished = True
        while is_unfinished:
            progress, indices, scored, *made = machine.apply(
                suppress, boxes, scores, sizes, *thresholds, *carried, fixed=range(2, 6)
            )
            carried[: len(made)] = made
            total, is_unfinished, seen = progress.array().tolist()
        return seen, (indices.array()[:total], scored.array()[:total])

    if 0 < 2 * (shortlist := _SHORTLIST * most) <= candidates and rows * most <= _WORTH_COUNTING:
        seen, selections = suppress_among(shortlist)
        if seen < shortlist:
            return selections
    if rows * candidates > _WORTH_COUNTING:
        counted = machine.apply(CountCandidates(), scores, thresholds[1], fixed=[1])[0].array().item()
        candidates = counted and min(candidates, 1 << (counted - 1).bit_length())  # so that few plans are made
    return suppress_among(candidates)[1]


def _choose_real(*dtypes: DType) -> Scalar:
    return F64 if DType.f64 in dtypes else F32


def _read_scalar(x: Tensor) -> Expr:
    return x.at(*[0] * x.rank)


def _is_candidate(scores: Tensor, lowest: Tensor, index: Index, inside: Expr = TRUE) -> Expr:
    real = _choose_real(scores.dtype, lowest.dtype)
    return scores.at(*index, where=inside).to(real) > _read_scalar(lowest).to(real)


@op()
class CountCandidates(Op):
    """This op gives the largest number of scores above the threshold that any class of any image has."""

    def dtypes(self, scores: DType, lowest: DType) -> DType:
        return DType.i32

    def shapes(self, scores: Operand, lowest: Operand) -> Shape:
        return ()

    def lower(self, k: Builder, scores: Tensor, lowest: Tensor) -> Tensor:
        counts = k.reduce_axes(
            "sum", k.map(scores.shape, partial(_is_candidate, scores, lowest), DType.i32), [2], keep=False
        )
        return k.reduce_axes("max", counts, [0, 1], keep=False)


@op()
class SuppressBoxes(Op):
    """This op takes some steps of the suppression. Its sizes are the most candidates, kept boxes and steps of a row.

    It gives its progress, the two lists of selections with room to spare, the state, and the first time the ranked
    candidates. The progress is the total kept, whether any row is unfinished, and the most candidates seen in a row.
    """

    is_centred: bool
    is_inclusive: bool
    is_soft: bool
    has_limit: bool
    sorts: bool
    output_type: DType

    def dtypes(self, boxes: DType, scores: DType, *rest: DType) -> list[DType]:
        whole = DType.i64 if _choose_real(boxes, scores) is F64 else DType.i32
        return [DType.i32, self.output_type, DType.f32, whole, *([] if rest[4:] else [DType.i32])]

    def shapes(self, boxes: Operand, scores: Operand, sizes: Operand, *rest: Operand) -> list[Shape]:
        rows, (candidates, most, _) = scores.shape[:2], sizes.ints()
        state = (*rows, KeptBoxes.count_slots(most) + (2 * candidates if self.is_soft else 0))
        listed = (volume(rows) * most, 3)
        return [(3,), listed, listed, state, *([] if rest[3:] else [(*rows, candidates)])]

    def lower(self, k: Builder, boxes: Tensor, scores: Tensor, sizes: Tensor, *rest: Tensor) -> list[Tensor]:
        iou, lowest, sigma, *carried = rest
        count, most, steps = sizes.ints()
        if carried:
            candidates = carried[1]
        else:
            keys = k.unstored(k.elementwise(lambda score: to_sort_key(score, descending=True), scores))
            candidates = select_first(k, [keys], 2, count, partial(_is_candidate, scores, lowest), is_sparse=True)
        real = _choose_real(boxes.dtype, scores.dtype)

        def read_corners(row: Index, position: Expr) -> list[Expr]:
            a, b, c, d = (boxes.at(row[0], position, n).to(real) for n in range(4))
            if self.is_centred:
                a, b, c, d = a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5
            return [fn.minimum(a, c), fn.minimum(b, d), fn.maximum(a, c), fn.maximum(b, d)]

        def read_score(row: Index, position: Expr) -> Expr:
            return scores.at(*row, position)

        limit = _read_scalar(iou).to(F32) if self.has_limit else const(math.inf, F32)
        parts: Any = k, candidates, scores.shape[2], read_corners, read_score, real, most, limit, self.is_inclusive
        if self.is_soft:
            method: Suppression = SoftSuppression(*parts, sigma=_read_scalar(sigma), lowest=_read_scalar(lowest))
        else:
            method = Suppression(*parts)
        kept = method.advance(carried[0] if carried else method.start(), steps)
        unfinished = k.map(scores.shape[:2], lambda row: method.is_unfinished(kept, row), DType.i32)

        total, *lists = self._list_selections(k, kept)
        is_unfinished = k.reduce("max", unfinished.shape, lambda row: unfinished.at(*row))
        seen = k.reduce("max", unfinished.shape, lambda row: kept.count_seen(row).to(I32))
        progress = k.map((3,), lambda i: fn.pick(i[0], [total.at(), is_unfinished, seen]))
        return [progress, *lists, kept.state, *([] if carried else [candidates])]

    def _list_selections(self, k: Builder, kept: KeptBoxes) -> list[Tensor]:
        """Return the number of kept boxes, and the two lists, of which only that many rows mean anything."""
        images, classes, _ = kept.state.shape
        rows, room = images * classes, images * classes * kept.most

        def add_row(starts: Tensor, _: Index, step: Index) -> Write:
            row = step[0]
            return Write((row + 1,), starts.at(row) + kept.count((row // classes, row % classes)).to(I32))

        def note_box(_: Tensor, row: Index, step: Index) -> list[Write]:
            place = fn.clamp(starts.at(row[0] * classes + row[1]).to(INDEX) + step[0], 0, room - 1)
            values = (
                *row,
                *(kept.state.at(*kept.locate(row, field, step[0])) for field in (Field.POSITION, Field.SCORE)),
            )
            return [Write((column, place), value) for column, value in enumerate(values)]

        def read_field(place: Expr, field: Field) -> Expr:
            return boxes.at(2, place) if field is Field.POSITION else fn.bitcast(boxes.at(3, place), kept.real)

        def is_kept(i: Index, *_: object) -> Expr:
            return i[0] < total.at().to(INDEX)

        def list_rows(field: Field, dtype: DType) -> Tensor:
            def write(_: Tensor, __: Index, step: Index) -> list[Write]:
                place = fn.clamp(order.at(*step).to(INDEX), 0, room - 1) if order else step[0]
                values = boxes.at(0, place), boxes.at(1, place), read_field(place, field)
                return [Write((*step, column), value) for column, value in enumerate(values)]

            return k.update(k.map((room, 3), lambda _: -1, dtype), (), [room], write, proceeds=lambda *x: is_kept(x[2]))

        starts = k.update(k.map((rows + 1,), lambda _: 0, DType.i32), (), [rows], add_row)
        total = k.map((), lambda _: starts.at(rows))
        empty = k.map((4, room), lambda _: 0, kept.state.dtype)
        boxes = k.update(empty, (images, classes), [kept.most], note_box, proceeds=lambda _, p, s: s[0] < kept.count(p))
        order = None
        if self.sorts:
            keys = k.map((room,), lambda i: to_sort_key(read_field(i[0], Field.SCORE), descending=True))
            order = select_first(k, [k.unstored(keys)], 0, room, is_kept)
        return [total, list_rows(Field.POSITION, self.output_type), list_rows(Field.SCORE, DType.f32)]
