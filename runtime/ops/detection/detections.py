"""These ops are the last layers of detectors, which decode a box for each class and keep the best."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I32, I64, INDEX, Expr, const
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.detection.boxes import (
    TIES,
    compute_iou,
    decode_boxes,
    measure_boxes,
    pad_rows,
    random_boxes,
    rank_scores,
    require_shape,
    round_to_f32,
    run_nms,
    terminate_rows,
)
from twinfer.runtime.ops.detection.greedy import Field, KeptBoxes, Suppression
from twinfer.runtime.ops.samples import F32_ONLY, Feed, Sample, given, normal, uniform
from twinfer.runtime.ops.search.selection import Eligibility, select_first, to_sort_key
from twinfer.runtime.shapes import Dim, Shape, greatest, least, require, same


def _priors(batch: int, planes: int, extent: float = 1) -> Feed:
    """Return a sample's ten priors, then their variances. Unnormalised ones start with a batch index."""

    def draw(rng: np.random.Generator, dtype: DType) -> np.ndarray:
        boxes = random_boxes(batch, 10, extent=extent).draw(rng, dtype)
        boxes = (boxes if extent == 1 else np.insert(boxes, 0, 0, 2)).reshape(batch, -1)
        return np.stack([boxes, rng.uniform(0.1, 0.3, boxes.shape)][:planes], 1)

    return Feed(draw)


def _sample(*feeds: Feed, locations: int = 1, **rest: Any) -> Sample:
    usual = {"num_classes": 3, "nms_threshold": 0.4, "keep_top_k": (8,), "normalized": True, "types": F32_ONLY}
    return Sample(normal(2, 40 * locations, scale=0.3), uniform(0, 1, 2, 30), *feeds, **{**usual, **rest})


@op(1, 8)
class DetectionOutput(Op):
    keep_top_k: tuple[int, ...]
    nms_threshold: float = 0.0
    num_classes: int | None = None
    background_label_id: int = 0
    top_k: int = -1
    variance_encoded_in_target: bool = False
    code_type: Literal["caffe.PriorBoxParameter.CORNER", "caffe.PriorBoxParameter.CENTER_SIZE"] = (
        "caffe.PriorBoxParameter.CORNER"
    )
    share_location: bool = True
    confidence_threshold: float = 0.0
    clip_after_nms: bool = False
    clip_before_nms: bool = False
    decrease_label_id: bool = False
    normalized: bool = False
    input_height: int = 1
    input_width: int = 1
    objectness_score: float = 0.0

    promoted_inputs = (0, 1, 2, 3, 4)
    choices = (
        "Rows go by image, then class, then score. Spare rows are zeros, after the -1 that ends them. As on OpenVINO's "
        f"CPU plugin, priors that are not normalised end at the batch index -1 that Proposal leaves. {TIES}"
    )

    def validate(self) -> None:
        require(self.keep_top_k, "keep_top_k is empty")

    def dtypes(self, *operands: DType) -> DType:
        require(len(operands) != 4, "takes 3 or 5 inputs, not 4")
        return common_type(*operands, among=FLOATS)

    def _count(self, scores: Sequence[Dim], priors: Sequence[Dim]) -> tuple[Any, Any, Any]:
        """Return how many priors, classes and output rows there are."""
        count = priors[2] // (4 if self.normalized else 5)
        classes = self.num_classes if self.version == 1 and self.num_classes else scores[1] // greatest(count, 1)
        if self.keep_top_k[0] > 0:
            return count, classes, scores[0] * self.keep_top_k[0]
        per_class = self.top_k if self.keep_top_k[0] == -1 and self.top_k > 0 else count
        return count, classes, scores[0] * classes * per_class

    def shapes(
        self,
        deltas: Operand,
        scores: Operand,
        priors: Operand,
        objectness: Operand | None = None,
        first_deltas: Operand | None = None,
    ) -> Shape:
        require_shape("the class predictions", scores, None, None)
        require_shape("the priors", priors, None, None if self.variance_encoded_in_target else 2, None)
        batch = scores.shape[0]
        count, classes, rows = self._count(scores.shape, priors.shape)
        require((priors.shape[0] == 1) | (priors.shape[0] == batch), f"the priors' batch must be 1 or {batch}")
        require(priors.shape[1] > 0, "the priors are empty")
        same(priors.shape[2], count * (4 if self.normalized else 5), "the priors' length and that of whole boxes")
        same(scores.shape[1], count * classes, "the number of class predictions and that of priors times classes")
        for given_deltas in filter(None, (deltas, first_deltas)):
            require_shape(
                "the box predictions", given_deltas, batch, count * 4 * (1 if self.share_location else classes)
            )
        if objectness:
            require_shape("the additional class predictions", objectness, batch, count * 2)
        return (1, 1, rows, 7)

    def reference(
        self,
        deltas: np.ndarray,
        scores: np.ndarray,
        priors: np.ndarray,
        objectness: np.ndarray | None = None,
        first_deltas: np.ndarray | None = None,
    ) -> np.ndarray:
        count, classes, rows = self._count(scores.shape, priors.shape)
        scores = scores.reshape(len(scores), count, classes)
        found = [np.empty((0, 7))]
        if objectness is not None:
            is_background = objectness[:, 1::2, None] < round_to_f32(self.objectness_score)
            scores = np.where(is_background, np.arange(classes) == self.background_label_id, scores)
        if not self.normalized:
            is_padding = np.logical_or.accumulate(priors[:, 0, ::5] == -1, axis=1)
            scores = np.where(is_padding[..., None], -np.inf, scores)
        steps = [step for step in (first_deltas, deltas) if step is not None]
        boxes = self._decode(priors, count, steps) if count else 0
        for n, own in enumerate(np.broadcast_to(boxes, (*scores.shape, 4))):
            box, label = self._select(own, scores[n])
            corners = own[box, label].clip(0, 1) if self.clip_after_nms else own[box, label]
            found.append(
                np.column_stack(
                    [np.full(len(box), n), label - int(self.decrease_label_id), scores[n, box, label], corners]
                )
            )
        return terminate_rows(np.vstack(found), rows)[None, None]

    def _decode(self, priors: np.ndarray, count: int, steps: Sequence[np.ndarray]) -> np.ndarray:
        boxes = priors[:, 0].reshape(len(priors), count, 1, -1)[..., -4:]
        variances = 1 if self.variance_encoded_in_target else priors[:, 1, : 4 * count].reshape(boxes.shape)
        if not self.normalized:
            boxes = boxes / ([self.input_width, self.input_height] * 2)
        for step in steps:
            deltas = step.reshape(len(step), count, -1, 4) * variances
            boxes = boxes + deltas if self.code_type.endswith("CORNER") else decode_boxes(boxes, deltas, 0)
            boxes = boxes.clip(0, 1) if self.clip_before_nms else boxes
        return boxes

    def _select(self, boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the priors and classes of one image's detections."""
        lowest = round_to_f32(self.confidence_threshold)
        labels = [c for c in range(int(self.decrease_label_id), scores.shape[1]) if c != self.background_label_id]
        if self.decrease_label_id and labels:  # each prior competes only as its best class
            best = np.take(labels, scores[:, labels].argmax(1))
            top = scores[:, labels].max(1)
            order = rank_scores(top, top >= lowest, self.top_k)
            orders = {c: order[best[order] == c] for c in labels}
        else:
            orders = {c: rank_scores(scores[:, c], scores[:, c] > lowest, self.top_k) for c in labels}
        box, label = _join_classes({c: run_nms(boxes[:, c], order, self.nms_threshold) for c, order in orders.items()})
        stays = np.sort(_rank_detections(scores, box, label, self.keep_top_k[0]))
        return box[stays], label[stays]

    def lower(self, k: Builder, deltas: Tensor, scores: Tensor, priors: Tensor, *refinement: Tensor) -> Tensor:
        count, classes, rows = self._count(scores.shape, priors.shape)
        if scores.is_empty or self.top_k == 0 or self.keep_top_k[0] == 0:
            return k.map((1, 1, rows, 7), lambda i: fn.where(i[2].eq(0) & i[3].eq(0), -1, 0))
        confidences = self._lower_confidences(
            k, k.reshape(scores, (scores.shape[0], count, classes)), priors, refinement
        )
        keys = k.unstored(k.elementwise(lambda score: to_sort_key(score, descending=True), confidences))
        per_class = least(count, self.top_k) if self.top_k > 0 else count
        ranked = select_first(k, [keys], 1, per_class, self._lower_eligibility(k, confidences, per_class))
        suppression = Suppression(
            k,
            k.transpose(ranked, [0, 2, 1]),
            count,
            partial(self._lower_corners, priors, [*refinement[1:], deltas], classes),
            lambda row, prior: confidences.at(row[0], prior, row[1]),
            scores.scalar,
            least(per_class, self.keep_top_k[0]) if self.keep_top_k[0] > 0 else per_class,
            const(self.nms_threshold, F32),
        )
        kept = suppression.advance(suppression.start(), per_class)
        return k.reshape(self._list_detections(k, kept, rows), (1, 1, rows, 7))

    def _lower_confidences(self, k: Builder, scores: Tensor, priors: Tensor, refinement: Sequence[Tensor]) -> Tensor:
        def count_priors(i: Index) -> Expr:
            def end_at(r: Index) -> Expr:
                return fn.where(priors.at(i[0], 0, 5 * r[0]).eq(-1), r[0].to(I64), I64.greatest)

            return k.reduce("min", scores.shape[1:2], end_at)

        ends = None if self.normalized else k.map(priors.shape[:1], count_priors)

        def element(i: Index) -> Expr:
            image, prior, label = i
            score = scores.at(*i)
            if refinement:
                is_background = refinement[0].at(image, 2 * prior + 1) < const(self.objectness_score, F32).to(
                    score.type
                )
                score = fn.where(is_background, label.eq(self.background_label_id).to(score.type), score)
            if ends is not None:
                score = fn.where(prior.to(I64) < ends.at(fn.minimum(image, ends.shape[0] - 1)), score, -np.inf)
            return score

        return k.unstored(k.map(scores.shape, element))

    def _lower_eligibility(self, k: Builder, confidences: Tensor, per_class: Dim) -> Eligibility:
        images, count, classes = confidences.shape
        lowest = const(self.confidence_threshold, F32).to(confidences.scalar)

        def is_label(label: Expr) -> Expr:
            return label.ne(self.background_label_id) & (label >= int(self.decrease_label_id))

        if not self.decrease_label_id:
            return lambda i, inside: is_label(i[2]) & (confidences.at(*i, where=inside) > lowest)

        def find_top(i: Index) -> Expr:
            return k.reduce("max", [classes], lambda r: fn.where(is_label(r[0]), confidences.at(*i, *r), -np.inf))

        def find_best_label(i: Index) -> Expr:
            def if_best(r: Index) -> Expr:
                return fn.where(is_label(r[0]) & confidences.at(*i, *r).eq(top.at(*i)), r[0].to(I32), I32.greatest)

            return k.reduce("min", [classes], if_best)

        def enter(_: Tensor, p: Index, __: Index) -> Write:
            prior = ranked.at(*p).to(INDEX)
            return Write((p[0], prior), best.at(p[0], prior, where=prior >= 0), prior >= 0)

        top = k.map((images, count), find_top)
        best = k.map(top.shape, find_best_label)
        keys = k.elementwise(lambda score: to_sort_key(score, descending=True), top)
        ranked = select_first(k, [keys], 1, per_class, lambda i, inside: top.at(*i, where=inside) >= lowest)
        entered = k.update(k.map(top.shape, lambda _: -1, DType.i32), ranked.shape, (), enter)
        return lambda i, inside: entered.at(*i[:2], where=inside).eq(i[2].to(I32))

    def _lower_corners(self, priors: Tensor, steps: Sequence[Tensor], classes: Dim, row: Index, prior: Expr) -> Any:
        """Decode one prior's box for one class of one image."""
        image, label = row
        plane = fn.minimum(image, priors.shape[0] - 1)
        if self.normalized:
            box = [priors.at(plane, 0, 4 * prior + n) for n in range(4)]
        else:
            box = [
                priors.at(plane, 0, 5 * prior + 1 + n) / (self.input_width, self.input_height)[n % 2] for n in range(4)
            ]
        for step in steps:
            first = 4 * (prior if self.share_location else prior * classes + label)
            moves = [step.at(image, first + n) for n in range(4)]
            if not self.variance_encoded_in_target:
                moves = [move * priors.at(plane, 1, 4 * prior + n) for n, move in enumerate(moves)]
            if self.code_type.endswith("CORNER"):
                box = [corner + move for corner, move in zip(box, moves, strict=True)]
            else:
                centres = [(box[n] + box[n + 2]) * 0.5 + moves[n] * (box[n + 2] - box[n]) for n in range(2)]
                halves = [fn.exp(moves[n + 2]) * (box[n + 2] - box[n]) * 0.5 for n in range(2)]
                box = [*map(Expr.__sub__, centres, halves), *map(Expr.__add__, centres, halves)]
            if self.clip_before_nms:
                box = [fn.clamp(corner, 0, 1) for corner in box]
        return box

    def _list_detections(self, k: Builder, kept: KeptBoxes, rows: Dim) -> Tensor:
        """Return the output's rows. A detection is named by its place among all that the images' classes could keep."""
        images, classes, _ = kept.state.shape
        places = classes * kept.most

        def locate(place: Expr) -> tuple[Index, Expr]:
            return (place // places, place // kept.most % classes), place % kept.most

        def map_places(element: Callable[[Index, Expr], Expr]) -> Tensor:
            return k.map((images, places), lambda i: element((i[0], i[1] // kept.most), i[1] % kept.most))

        exists = map_places(lambda row, n: n < kept.count(row))
        if self.keep_top_k[0] > 0:
            most = least(self.keep_top_k[0], places)
            by_score = map_places(lambda row, n: to_sort_key(kept.read(row, Field.SCORE, n), descending=True))
            by_prior = map_places(lambda row, n: kept.read(row, Field.POSITION, n))
            best = select_first(k, [by_score, by_prior], 1, most, lambda i, inside: exists.at(*i, where=inside))
        else:
            best = k.map(exists.shape, lambda i: fn.where(exists.at(*i), i[1], -1), DType.i32)
        named = k.map(
            best.shape, lambda i: fn.where(best.at(*i) < 0, -1, best.at(*i).to(I64) + (i[0] * places).to(I64))
        )
        named = k.reshape(named, [best.size])
        listed = least(rows, best.size)
        order = select_first(k, [named], 0, listed, lambda i, inside: named.at(*i, where=inside) >= 0)

        def is_filled(n: Expr) -> Expr:
            return order.at(n, where=fn.inside(n, listed), other=-1) >= 0

        def write(_: Tensor, p: Index, __: Index) -> list[Write]:
            place = named.at(order.at(*p).to(INDEX), where=is_filled(p[0])).to(INDEX)
            row, n = locate(fn.clamp(place, 0, images * places - 1))
            corners = [kept.read(row, field, n) for field in range(4)]
            corners = [fn.clamp(corner, 0, 1) for corner in corners] if self.clip_after_nms else corners
            values = row[0], row[1] - int(self.decrease_label_id), kept.read(row, Field.SCORE, n), *corners
            return [Write((*p, column), value, is_filled(p[0])) for column, value in enumerate(values)]

        def mark_end(_: Tensor, p: Index, __: Index) -> Write:
            return Write((*p, 0), -1, ~is_filled(p[0]) & (p[0].eq(0) | is_filled(p[0] - 1)))

        empty = k.map((rows, 7), lambda _: const(0, kept.real))
        return k.update(k.update(empty, [listed], (), write), [least(listed + 1, rows)], (), mark_end)

    samples = (
        _sample(
            _priors(1, 2),
            code_type="caffe.PriorBoxParameter.CENTER_SIZE",
            confidence_threshold=0.2,
            top_k=6,
            types=None,
        ),
        _sample(
            _priors(2, 2),
            locations=3,
            share_location=False,
            keep_top_k=(-1,),
            background_label_id=-1,
            clip_before_nms=True,
        ),
        _sample(
            _priors(2, 1, 50),
            normalized=False,
            input_height=40,
            input_width=50,
            variance_encoded_in_target=True,
            clip_after_nms=True,
            keep_top_k=(-1,),
            top_k=4,
        ),
        _sample(_priors(1, 2), decrease_label_id=True, top_k=7, confidence_threshold=0.3),
        _sample(
            _priors(2, 2),
            uniform(0, 1, 2, 20),
            normal(2, 40, scale=0.3),
            objectness_score=0.4,
            code_type="caffe.PriorBoxParameter.CENTER_SIZE",
        ),
        _sample(_priors(1, 2), confidence_threshold=2.0),
        _sample(
            given([[[0, 2, 3, 30, 20, 0, 25, 15, 45, 35, -1, *[0] * 39]]]),
            normalized=False,
            input_height=40,
            input_width=50,
            variance_encoded_in_target=True,
        ),
    )


@op(6)
class ExperimentalDetectronDetectionOutput(Op):
    score_threshold: float = 0.0
    nms_threshold: float = 0.0
    num_classes: int
    post_nms_count: int = 0
    max_detections_per_image: int = 0
    max_delta_log_wh: float = 0.0
    deltas_weights: tuple[float, ...]
    class_agnostic_box_regression: bool = False

    choices = (
        "As in OpenVINO, and against the specification, class 0 is never a detection, whatever "
        "class_agnostic_box_regression says, and boxes are clipped at 0 but not to the image. Regions with no area "
        f"are skipped. Rows go by class, or by score if there were too many. Spare rows are zeros. {TIES}"
    )

    def validate(self) -> None:
        require(len(self.deltas_weights) == 4, f"deltas_weights must have 4 values, not {len(self.deltas_weights)}")
        require_between(0, num_classes=self.num_classes, max_detections_per_image=self.max_detections_per_image)

    def dtypes(self, *operands: DType) -> list[DType]:
        dtype = common_type(*operands, among=FLOATS)
        return [dtype, DType.i32, dtype]

    def shapes(self, rois: Operand, deltas: Operand, scores: Operand, image: Operand) -> list[Shape]:
        require_shape("the regions", rois, None, 4)
        require_shape("the deltas", deltas, rois.shape[0], 4 * self.num_classes)
        require_shape("the scores", scores, rois.shape[0], self.num_classes)
        require_shape("im_info", image, 1, 3)
        most = self.max_detections_per_image
        return [(most, 4), (most,), (most,)]

    def reference(
        self, rois: np.ndarray, deltas: np.ndarray, scores: np.ndarray, image: np.ndarray
    ) -> list[np.ndarray]:
        boxes = decode_boxes(
            rois[:, None], deltas.reshape(*scores.shape, 4) / self.deltas_weights, 1, self.max_delta_log_wh
        )
        boxes = np.maximum(boxes, 0)
        most = self.max_detections_per_image
        eligible = (scores > round_to_f32(self.score_threshold)) & (measure_boxes(rois, 0) > 0).all(1, keepdims=True)

        def suppress(c: int) -> np.ndarray:
            order = rank_scores(scores[:, c], eligible[:, c])
            return run_nms(boxes[:, c], order, self.nms_threshold, partial(compute_iou, pixel=1), self.post_nms_count)

        box, label = _join_classes({c: suppress(c) for c in range(1, self.num_classes)})
        stays = _rank_detections(scores, box, label, most) if len(box) > most else np.arange(len(box))
        return [pad_rows(column[stays], most) for column in (boxes[box, label], label, scores[box, label])]

    samples = tuple(
        Sample(
            random_boxes(10, extent=50),
            normal(10, 12),
            uniform(0, 1, 10, 3),
            given([[size, size + 10, 1]]),
            score_threshold=0.2,
            nms_threshold=0.4,
            num_classes=3,
            post_nms_count=4,
            max_detections_per_image=most,
            max_delta_log_wh=0.2,
            deltas_weights=(10.0, 10.0, 5.0, 5.0),
            class_agnostic_box_regression=is_agnostic,
        )
        for size, most, is_agnostic in ((90, 5, True), (90, 12, True), (30, 12, False))
    )


def _rank_detections(scores: np.ndarray, box: np.ndarray, label: np.ndarray, most: int) -> np.ndarray:
    """Return the positions of the best detections, best first. Of equal scores, the earlier box wins."""
    by_box = np.argsort(box, kind="stable")
    return by_box[rank_scores(scores[box, label][by_box], most=most)]


def _join_classes(by_class: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return every selected box, and its class."""
    labels = np.repeat(np.array(list(by_class), int), [len(kept) for kept in by_class.values()])
    return np.concatenate([np.empty(0, int), *by_class.values()]), labels
