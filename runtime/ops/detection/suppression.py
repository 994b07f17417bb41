"""These ops are the several forms of non-maximum suppression (NMS)."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np

from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.interpreter import HostTensor
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.convolution.pooling import check_index_type
from twinfer.runtime.ops.detection.boxes import (
    TIES,
    compute_iou,
    compute_rotated_iou,
    exceeds,
    pad_rows,
    random_boxes,
    rank_scores,
    require_shape,
    round_to_f32,
    run_nms,
)
from twinfer.runtime.ops.detection.suppression_steps import SuppressBoxes, run_suppression
from twinfer.runtime.ops.samples import F32_ONLY, Feed, Sample, fixed, given, uniform, wide
from twinfer.runtime.shapes import Dim, Shape, greatest, least, require

_BOXES, _SCORES = random_boxes(2, 12), uniform(0, 1, 2, 3, 12)
_HALF_COVERED = given([[[0, 0, 2, 2], [0, 0, 2, 1]]]), given([[[0.5, 0.75]]])

Selection = tuple[np.ndarray, np.ndarray]
"""A selection holds the positions of the selected boxes of one class, and their scores."""


def _limits(most: int, *thresholds: float) -> list[Feed]:
    return [fixed(most), *(fixed(value, DType.f32) for value in thresholds)]


@lru_cache(256)
def _infer_shapes(nms: NonMaxSuppression, most: int, *shapes: tuple[int, ...]) -> list[Any]:
    """Apply the shape rule, which reads no values but `most`. It takes as long as suppressing a few hundred boxes."""
    return nms.shapes(*(HostTensor(np.broadcast_to(most, shape), DType.i64) for shape in shapes))


@op()
class _PerClass(Op):
    """These ops give rows of [batch, class, box]."""

    sort_result_descending: bool = True
    output_type: DType = DType.i64

    choices = (
        "As in OpenVINO, a score must exceed score_threshold. selected_scores is f32 whatever the thresholds' type, as "
        f"files declare it. {TIES}"
    )

    def dtypes(self, boxes: DType, scores: DType, most: DType | None = None, *thresholds: DType) -> list[DType]:
        require_integers(max_output_boxes_per_class=most)
        require(all(t.is_float for t in (boxes, scores, *thresholds)), "boxes, scores and thresholds must be floats")
        whole = check_index_type(self.output_type)
        return [whole] if self.version < 5 else [whole, DType.f32, whole]

    def infer_selected_shapes(
        self, boxes: Operand, scores: Operand, columns: int, *limits: Operand | None
    ) -> list[Any]:
        require_shape("boxes", boxes, None, None, columns)
        require_shape("scores", scores, boxes.shape[0], None, boxes.shape[1])
        for limit in filter(None, limits):
            require(limit.size == 1, f"a limit must be one value, but its shape is {list(limit.shape)}")
        return [(None, 3), (None, 3), (1,)]

    def gather_selections(self, shape: tuple[int, ...], select: Callable[[int, int], Selection]) -> list[np.ndarray]:
        rows = _stack_rows((image, label, select(image, label)) for image, label in np.ndindex(shape[:2]))
        if self.sort_result_descending:
            rows = rows[rank_scores(rows[:, 3])]
        return [rows[:, :3], rows[:, [0, 1, 3]], np.array([len(rows)])]


@op(1, 3, 4, 5, 9)
class NonMaxSuppression(_PerClass):
    box_encoding: Literal["corner", "center"] = "corner"

    promoted_inputs = (0, 1, 3, 4, 5)
    cast_inputs = ((2, DType.i64),)
    choices = (
        f"{_PerClass.choices} Also as in OpenVINO, an absent iou_threshold is 0, and before version 9 an IoU equal "
        "to the threshold suppresses."
    )

    def shapes(
        self,
        boxes: Operand,
        scores: Operand,
        most: Operand | None = None,
        iou: Operand | None = None,
        lowest: Operand | None = None,
        sigma: Operand | None = None,
    ) -> list[Any]:
        shapes = self.infer_selected_shapes(boxes, scores, 4, most, iou, lowest, sigma)
        return shapes if self.version >= 5 else [(self._count_rows(scores.shape, most.item() if most else 0), 3)]

    def _count_rows(self, shape: Shape, most: Dim) -> Any:
        images, classes, count = shape
        most = least(greatest(most, 0), count)
        return most * images * classes if self.version == 4 else least(count, most * classes)

    def reference(self, boxes: np.ndarray, scores: np.ndarray, *limits: np.ndarray) -> list[np.ndarray]:
        most, iou, lowest, sigma = [limit.item() for limit in limits] + [0] * (4 - len(limits))
        first, second = np.split(boxes, 2, -1)
        if self.box_encoding == "center":
            first, second = first - second / 2, first + second / 2
        boxes = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)

        def select(image: int, label: int) -> Selection:
            own = scores[image, label]
            if sigma > 0:
                return _run_soft_nms(boxes[image], own.copy(), most, iou if self.version < 9 else np.inf, lowest, sigma)
            kept = run_nms(
                boxes[image], rank_scores(own, own > lowest), iou, most=max(most, 0), inclusive=self.version < 9
            )
            return kept, own[kept]

        outputs = self.gather_selections(scores.shape, select)
        return outputs if self.version >= 5 else [pad_rows(outputs[0], self._count_rows(scores.shape, most), -1)]

    def drive(self, machine: Machine, boxes: Held, scores: Held, *limits: Held) -> list[Held]:
        most = int(limits[0].array().flat[0]) if limits and 0 not in limits[0].shape else 0
        shapes = _infer_shapes(self, most, *[x.shape for x in (boxes, scores, *limits)])
        thresholds = [*limits[1:], *(machine.hold(np.zeros(()), DType.f32) for _ in range(3 - len(limits[1:])))]
        is_soft = thresholds[2].array().item() > 0
        suppress = SuppressBoxes(
            is_centred=self.box_encoding == "center",
            is_inclusive=self.version < 9,
            is_soft=is_soft,
            has_limit=self.version < 9 or not is_soft,
            sorts=self.sort_result_descending,
            output_type=self.output_type,
        )
        indices, scored = run_suppression(machine, suppress, boxes, scores, most, thresholds)
        if self.version < 5:
            padding = np.full((max(shapes[0][0] - len(indices), 0), 3), -1)
            return [machine.hold(np.vstack([indices[: shapes[0][0]], padding]), self.output_type)]
        outputs = indices, scored, np.array([len(indices)])
        return list(map(machine.hold, outputs, (self.output_type, DType.f32, self.output_type)))

    samples = (
        Sample(_BOXES, _SCORES, *_limits(4, 0.4, 0.3), versions=(5, 9)),
        Sample(
            _BOXES,
            _SCORES,
            *_limits(2**40, 0.3, 0.1),
            box_encoding="center",
            sort_result_descending=False,
            output_type=DType.i32,
            versions=(5, 9),
            types=F32_ONLY,
        ),
        Sample(_BOXES, _SCORES, *_limits(9, 0.5, 0.2, 0.5), versions=(9,), types=F32_ONLY),
        Sample(
            _BOXES,
            _SCORES,
            *_limits(9, 0.5, 0.2, 0.5),
            versions=(5,),
            types=F32_ONLY,
            differs="unlike its reference, it ignores iou_threshold in soft suppression, as version 9 does",
        ),
        Sample(random_boxes(1, 12), uniform(0, 1, 1, 2, 12), *_limits(2, 0.5, 0.1), versions=(1, 3, 4), types=F32_ONLY),
        Sample(
            _BOXES,
            _SCORES,
            *_limits(5, 0.2, 0.5),
            versions=(1, 3, 4),
            types=F32_ONLY,
            differs="unlike its GPU plugin, it does not pad its output to the shape that it declares",
        ),
        Sample(_BOXES, _SCORES, versions=(9,), types=F32_ONLY),
        Sample(random_boxes(1, 0), uniform(0, 1, 1, 2, 0), *_limits(3, 0.5, 0), types=F32_ONLY),
        Sample(
            wide(1, 12, 4),
            wide(1, 2, 12),
            *_limits(9, 0.5, 0),
            versions=(9,),
            types=F32_ONLY,
            differs="NaN and infinities",
        ),
        Sample(
            random_boxes(1, 4), given([[[0.5, 0.25, 0, 0.75]]]), *_limits(9, 0.9, 0.25), versions=(5, 9), types=F32_ONLY
        ),
        Sample(given([[[0, 0, 2, 2], [1, 1, 3, 3]]]), given([[[0.5, 0.75]]]), fixed(2), versions=(9,), types=F32_ONLY),
        Sample(*_HALF_COVERED, *_limits(2, 0.5, 0), versions=(5,), types=F32_ONLY),
        Sample(
            *_HALF_COVERED,
            *_limits(2, 0.5, 0),
            versions=(9,),
            types=F32_ONLY,
            differs="unlike its reference, it suppresses at an IoU equal to the threshold",
        ),
    )


@op(13)
class NMSRotated(_PerClass):
    clockwise: bool = True

    def shapes(self, boxes: Operand, scores: Operand, most: Operand, iou: Operand, lowest: Operand) -> list[Any]:
        return self.infer_selected_shapes(boxes, scores, 5, most, iou, lowest)

    def reference(self, boxes: np.ndarray, scores: np.ndarray, *limits: np.ndarray) -> list[np.ndarray]:
        most, iou, lowest = (limit.item() for limit in limits)
        boxes = boxes * [1, 1, 1, 1, 1 if self.clockwise else -1]

        def select(image: int, label: int) -> Selection:
            own = scores[image, label]
            kept = run_nms(boxes[image], rank_scores(own, own > lowest), iou, compute_rotated_iou, max(most, 0))
            return kept, own[kept]

        return self.gather_selections(scores.shape, select)

    samples = (
        Sample(uniform(1, 4, 2, 12, 5), _SCORES, *_limits(9, 0.2, 0.1)),
        Sample(
            uniform(1, 4, 2, 12, 5),
            _SCORES,
            *_limits(5, 0.1, 0.1),
            clockwise=False,
            sort_result_descending=False,
            output_type=DType.i32,
            types=F32_ONLY,
        ),
    )


@op()
class _PerImage(Op):
    """These ops give rows of [class, score, x1, y1, x2, y2], their boxes' positions, and a count for each image."""

    sort_result_type: Literal["classid", "class", "score", "none"] = "none"
    sort_result: Literal["classid", "class", "score", "none"] | None = None
    """This is the specification's name for what files call sort_result_type."""
    sort_result_across_batch: bool = False
    output_type: DType = DType.i64
    score_threshold: float = 0.0
    nms_top_k: int = -1
    keep_top_k: int = -1
    background_class: int = -1
    normalized: bool = True

    choices = f"Unsorted, each image's boxes come best first. {TIES}"

    def dtypes(self, boxes: DType, scores: DType, counts: DType | None = None) -> list[DType]:
        require_integers(roisnum=counts)
        return [common_type(boxes, scores, among=FLOATS), *[check_index_type(self.output_type)] * 2]

    def shapes(self, boxes: Operand, scores: Operand) -> list[Any]:
        require_shape("boxes", boxes, None, None, 4)
        require_shape("scores", scores, boxes.shape[0], None, boxes.shape[1])
        return [(None, 6), (None, 1), (boxes.shape[0],)]

    @property
    def sort_order(self) -> str:
        return self.sort_result or self.sort_result_type

    def select(self, boxes: np.ndarray, scores: np.ndarray) -> Selection:
        raise NotImplementedError

    def reference(self, boxes: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
        rows, counts = self.select_best((itertools.repeat(own), each) for own, each in zip(boxes, scores, strict=True))
        image, _, box = rows[:, :3].T.astype(int)
        return [np.hstack([rows[:, [1, 3]], boxes[image, box]]), (image * boxes.shape[1] + box)[:, None], counts]

    def select_best(self, images: Iterable[tuple[Iterable[np.ndarray], np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """Return sorted rows of [image, class, box, score] and counts, given each image's boxes and scores by class."""
        parts = []
        for image, by_class in enumerate(images):
            classes = enumerate(zip(*by_class, strict=False))
            rows = _stack_rows(
                (image, label, self.select(*pair)) for label, pair in classes if label != self.background_class
            )
            parts.append(rows[rank_scores(rows[:, 3], most=self.keep_top_k)])
        rows = np.vstack([_stack_rows([]), *parts])
        keys = {"score": [-rows[:, 3]], "none": []}.get(self.sort_order, [rows[:, 1]])
        keys = [rows[:, 0], *keys] if self.sort_result_across_batch else [*keys, rows[:, 0]]
        return rows[np.lexsort(keys)], np.array([len(part) for part in parts], int)


@op(8)
class MatrixNms(_PerImage):
    decay_function: Literal["linear", "gaussian"] = "linear"
    gaussian_sigma: float = 2.0
    post_threshold: float = 0.0

    choices = f"As in OpenVINO, rows are sorted by class only with sort_result_across_batch. {_PerImage.choices}"

    @property
    def sort_order(self) -> str:
        return super().sort_order if self.sort_result_across_batch else "score"

    def select(self, boxes: np.ndarray, scores: np.ndarray) -> Selection:
        order = rank_scores(scores, scores > round_to_f32(self.score_threshold), self.nms_top_k)
        decay, worst = np.ones(len(order)), np.zeros(len(order))
        for n, box in enumerate(order):  # a row of the matrix at a time, as the whole may not fit in memory
            later = compute_iou(boxes[box], boxes[order[n + 1 :]], int(not self.normalized))
            if self.decay_function == "linear":
                factors = (1 - later) / (1 - worst[n])
            else:
                factors = np.exp((worst[n] ** 2 - later**2) * self.gaussian_sigma)
            decay[n + 1 :] = np.fmin(decay[n + 1 :], factors)
            worst[n + 1 :] = np.fmax(worst[n + 1 :], later)
        decayed = scores[order] * decay
        stays = decayed > round_to_f32(self.post_threshold)
        return order[stays], decayed[stays]

    samples = (
        Sample(_BOXES, _SCORES, score_threshold=0.2, post_threshold=0.3, sort_result_type="score"),
        Sample(
            random_boxes(2, 12, extent=20),
            _SCORES,
            decay_function="gaussian",
            gaussian_sigma=1.5,
            normalized=False,
            nms_top_k=5,
            keep_top_k=7,
            background_class=1,
            types=F32_ONLY,
        ),
        Sample(_BOXES, _SCORES, sort_result_type="classid", types=F32_ONLY),
        Sample(
            _BOXES,
            _SCORES,
            post_threshold=0.5,
            sort_result_type="score",
            sort_result_across_batch=True,
            output_type=DType.i32,
            types=F32_ONLY,
        ),
        Sample(_BOXES, _SCORES, score_threshold=2.0, types=F32_ONLY),
    )


@op(8, 9)
class MulticlassNms(_PerImage):
    iou_threshold: float = 0.0
    nms_eta: float = 1.0

    choices = (
        "As in OpenVINO, an IoU equal to iou_threshold suppresses, and a threshold that nms_eta has lowered holds "
        f"against every box kept so far. With roisnum, an index is box * classes + class. {_PerImage.choices}"
    )

    def shapes(self, boxes: Operand, scores: Operand, counts: Operand | None = None) -> list[Any]:
        if counts is None:
            return super().shapes(boxes, scores)
        require_shape("boxes", boxes, None, None, 4)
        require_shape("scores", scores, *boxes.shape[:2])
        require_shape("roisnum", counts, None)
        return [(None, 6), (None, 1), counts.shape]

    def select(self, boxes: np.ndarray, scores: np.ndarray) -> Selection:
        order = rank_scores(scores, scores >= round_to_f32(self.score_threshold), self.nms_top_k)
        measure = partial(compute_iou, pixel=int(not self.normalized), subpixel=True)
        kept = run_nms(boxes, order, self.iou_threshold, measure, eta=self.nms_eta, inclusive=True)
        return kept, scores[kept]

    def reference(self, boxes: np.ndarray, scores: np.ndarray, counts: np.ndarray | None = None) -> list[np.ndarray]:
        if counts is None:
            return super().reference(boxes, scores)
        total = boxes.shape[1]
        require((counts >= 0).all() and sum(counts.tolist()) <= total, f"roisnum does not divide up {total} boxes")
        starts = np.cumsum([0, *counts.tolist()])
        rows, found = self.select_best((boxes[:, a:b], scores[:, a:b]) for a, b in itertools.pairwise(starts))
        image, label, box = rows[:, :3].T.astype(int)
        box += starts[image]
        return [np.hstack([rows[:, [1, 3]], boxes[label, box]]), (box * len(boxes) + label)[:, None], found]

    samples = (
        Sample(_BOXES, _SCORES, iou_threshold=0.4, score_threshold=0.2, sort_result_type="score"),
        Sample(
            random_boxes(2, 12, extent=20),
            _SCORES,
            iou_threshold=0.5,
            normalized=False,
            nms_top_k=6,
            keep_top_k=7,
            background_class=1,
            sort_result_type="classid",
            types=F32_ONLY,
        ),
        Sample(
            _BOXES,
            _SCORES,
            iou_threshold=0.6,
            nms_eta=0.5,
            sort_result_type="classid",
            sort_result_across_batch=True,
            output_type=DType.i32,
            types=F32_ONLY,
        ),
        Sample(
            random_boxes(3, 12),
            uniform(0, 1, 3, 12),
            given([5, 0, 7], DType.i32),
            iou_threshold=0.3,
            versions=(9,),
            types=F32_ONLY,
        ),
        Sample(_BOXES, _SCORES, iou_threshold=0.7, nms_eta=0.8, types=F32_ONLY),
        Sample(_BOXES, _SCORES, iou_threshold=0.4, normalized=False, types=F32_ONLY),
        Sample(*_HALF_COVERED, iou_threshold=0.5, types=F32_ONLY),
    )


def _stack_rows(selections: Iterable[tuple[int, int, Selection]]) -> np.ndarray:
    """Return a row of [image, class, box, score] for each selected box."""
    parts = (np.column_stack(np.broadcast_arrays(image, label, *selection)) for image, label, selection in selections)
    return np.vstack([np.empty((0, 4)), *parts])


def _run_soft_nms(
    boxes: np.ndarray, scores: np.ndarray, most: int, limit: float, lowest: float, sigma: float
) -> Selection:
    """Run Soft-NMS, in which each selected box lowers the scores of those that it overlaps, in place."""
    left = np.flatnonzero(scores > lowest)
    kept: list[int] = []
    while len(left) and len(kept) < most:
        poll_deadline()
        kept.append(left[scores[left].argmax()])
        left = left[left != kept[-1]]
        ious = compute_iou(boxes[kept[-1]], boxes[left])
        scores[left] *= np.exp(-0.5 * ious**2 / sigma)
        left = left[(scores[left] > lowest) & ~exceeds(ious, limit)]
    return np.array(kept, int), scores[kept]
