"""These ops propose regions: they move anchors by predicted deltas, then thin them out by NMS."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.convolution.pooling import check_index_type
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.detection.boxes import (
    TIES,
    clip_boxes,
    compute_iou,
    decode_boxes,
    measure_boxes,
    pad_rows,
    random_boxes,
    rank_scores,
    require_shape,
    run_nms,
    terminate_rows,
)
from twinfer.runtime.ops.samples import Feed, Sample, given, normal, uniform
from twinfer.runtime.shapes import Shape, require, volume

_MOST_GROWTH = math.log(1000 / 16)
_KEEPS_SMALL = "As in OpenVINO, a box below min_size is not removed, but scores 0."
_TIED = "it orders the boxes that score 0 as its unstable sort leaves them"


def _proposal(image: list[float], **rest: Any) -> Sample:
    anchors = {"base_size": 16, "feat_stride": 16, "ratio": (0.5, 2.0), "scale": (1.0, 2.0)}
    limits = {"pre_nms_topn": 20, "post_nms_topn": 6, "nms_thresh": 0.5, "min_size": 2}
    scores = Feed(lambda rng, _: (rng.permutation(192).reshape(2, 8, 3, 4) + 1) / 256)  # no two are equal in any type
    return Sample(scores, normal(2, 16, 3, 4, scale=0.3), given(image), **{**anchors, **limits, **rest})


def _generation(**rest: Any) -> Sample:
    limits = {"min_size": 6.0, "nms_threshold": 0.4, "pre_nms_count": 18, "post_nms_count": 7}
    maps = normal(2, 8, 3, 4, scale=0.3), uniform(0, 1, 2, 2, 3, 4)
    return Sample(given([[40, 50, 1], [30, 45, 2]]), random_boxes(3, 4, 2, extent=50), *maps, **{**limits, **rest})


@op(1, 4)
class Proposal(Op):
    base_size: int = 0
    pre_nms_topn: int = 0
    post_nms_topn: int = 0
    nms_thresh: float = 0.0
    feat_stride: int = 1
    min_size: int = 1
    ratio: tuple[float, ...]
    scale: tuple[float, ...]
    clip_before_nms: bool = True
    clip_after_nms: bool = False
    normalize: bool = False
    box_size_scale: float = 1.0
    box_coordinate_scale: float = 1.0
    framework: str = ""

    promoted_inputs = (0, 1, 2)
    choices = f"{_KEEPS_SMALL} Spare rows are zeros, after the -1 that ends an image's proposals. {TIES}"

    def validate(self) -> None:
        require_between(
            0,
            base_size=self.base_size,
            pre_nms_topn=self.pre_nms_topn,
            post_nms_topn=self.post_nms_topn,
            feat_stride=self.feat_stride,
        )

    def _list_outputs(self, rois: Any, scores: Any) -> list[Any]:
        return [rois] if self.version == 1 else [rois, scores]

    def dtypes(self, *operands: DType) -> list[DType]:
        return self._list_outputs(*[common_type(*operands, among=FLOATS)] * 2)

    def shapes(self, scores: Operand, deltas: Operand, image: Operand) -> list[Shape]:
        anchors = len(self.ratio) * len(self.scale)
        require_shape("the scores", scores, None, 2 * anchors, None, None)
        require_shape("the deltas", deltas, scores.shape[0], 4 * anchors, *scores.shape[2:])
        require((image.size == 3) | (image.size == 4), f"the image's size must be 3 or 4 values, not {image.size}")
        rows = scores.shape[0] * self.post_nms_topn
        return self._list_outputs((rows, 5), (rows,))

    @property
    def _pixel(self) -> int:
        """Return 1 if boxes include their far edge. TensorFlow's do not, and they list y before x."""
        return int(self.framework != "tensorflow")

    def _generate_anchors(self, grid: tuple[int, ...]) -> np.ndarray:
        def round_side(side: np.ndarray) -> np.ndarray:
            return np.floor(side + 0.5) if self._pixel else side

        ratios = np.array(self.ratio)
        widths = round_side(self.base_size / np.sqrt(ratios))
        shapes = np.stack([widths, round_side(widths * ratios)], -1)[:, None] * np.array(self.scale)[:, None]
        halves = (shapes.reshape(-1, 2) - self._pixel) / 2
        cells = np.moveaxis(np.indices(grid), 0, 2).reshape(-1, 1, 2) * self.feat_stride
        centres = cells[..., ::-1] + (self.base_size - 1) / 2 if self._pixel else cells
        return np.concatenate([centres - halves, centres + halves], -1).reshape(-1, 4)

    def reference(self, scores: np.ndarray, deltas: np.ndarray, image: np.ndarray) -> list[np.ndarray]:
        image = image.ravel()
        pixel = self._pixel
        count = self.post_nms_topn
        size = image[1::-1] if pixel else image[:2]
        anchors = self._generate_anchors(scores.shape[2:])
        anchors = anchors if pixel else clip_boxes(anchors, *size)
        rois, best = [], []
        for n in range(len(scores)):
            own, shifts = _flatten_anchors(scores[n, scores.shape[1] // 2 :], deltas[n])
            boxes = decode_boxes(
                anchors, shifts / np.repeat([self.box_coordinate_scale, self.box_size_scale], 2), pixel
            )
            boxes[:, 2:] += pixel  # unlike its successors, this op does not take the last pixel off again
            if self.clip_before_nms:
                boxes = clip_boxes(boxes, *size - pixel)
            own = np.where(_is_large(boxes, pixel, self.min_size * image[[-1, 2]]), own, 0)
            order = rank_scores(own, most=self.pre_nms_topn)
            kept = run_nms(boxes, order, self.nms_thresh, partial(compute_iou, pixel=pixel), count)
            boxes = clip_boxes(boxes[kept], *size) if self.clip_after_nms else boxes[kept]
            rois.append(
                terminate_rows(np.insert(boxes / np.tile(size, 2) if self.normalize else boxes, 0, n, 1), count)
            )
            best.append(pad_rows(own[kept], count))
        return self._list_outputs(np.concatenate(rois), np.concatenate(best))

    samples = (
        _proposal([48, 64, 1]),
        _proposal([48, 64, 1, 1.5], clip_before_nms=False, clip_after_nms=True, normalize=True),
        _proposal([48, 64, 1], framework="tensorflow", box_size_scale=5.0, box_coordinate_scale=10.0, normalize=True),
        _proposal([48, 64, 1], post_nms_topn=25, versions=(1,)),
        _proposal([48, 64, 2], min_size=12, post_nms_topn=25, differs=_TIED),
        _proposal([48, 64, 2], min_size=6, pre_nms_topn=48, post_nms_topn=8),
    )


@op()
class _FromAnchors(Op):
    min_size: float = 0.0
    nms_threshold: float = 0.0
    pre_nms_count: int = 0
    post_nms_count: int = 0

    choices = f"A box grows to at most 62.5 times its anchor. {TIES}"

    def validate(self) -> None:
        require_between(0, pre_nms_count=self.pre_nms_count, post_nms_count=self.post_nms_count)

    def propose(
        self, image: np.ndarray, anchors: np.ndarray, deltas: np.ndarray, scores: np.ndarray, pixel: int
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, deltas = _flatten_anchors(scores, deltas)
        return clip_boxes(
            decode_boxes(anchors.reshape(-1, 4), deltas, pixel, _MOST_GROWTH), *image[1::-1] - pixel
        ), scores


@op(9)
class GenerateProposals(_FromAnchors):
    normalized: bool = True
    nms_eta: float = 1.0
    roi_num_type: DType = DType.i64

    promoted_inputs = (0, 1, 2, 3)

    def dtypes(self, *operands: DType) -> list[DType]:
        return [*[common_type(*operands, among=FLOATS)] * 2, check_index_type(self.roi_num_type)]

    def shapes(self, images: Operand, anchors: Operand, deltas: Operand, scores: Operand) -> list[Any]:
        require_shape("the scores", scores, None, None, None, None)
        batch, count, *grid = scores.shape
        require_shape("the deltas", deltas, batch, 4 * count, *grid)
        require_shape("the anchors", anchors, *grid, count, 4)
        require_shape("im_info", images, batch, None)
        require((images.shape[1] == 3) | (images.shape[1] == 4), "im_info must have 3 or 4 columns")
        return [(None, 4), (None,), (batch,)]

    def reference(
        self, images: np.ndarray, anchors: np.ndarray, deltas: np.ndarray, scores: np.ndarray
    ) -> list[np.ndarray]:
        pixel = int(not self.normalized)
        parts = []
        for n, image in enumerate(images):
            boxes, own = self.propose(image, anchors, deltas[n], scores[n], pixel)
            order = rank_scores(own, most=self.pre_nms_count)
            order = order[_is_large(boxes[order], pixel, self.min_size * image[[-1, 2]])]
            kept = run_nms(
                boxes, order, self.nms_threshold, partial(compute_iou, pixel=pixel), self.post_nms_count, self.nms_eta
            )
            parts.append(np.column_stack([boxes[kept], own[kept]]))
        rows = np.vstack([np.empty((0, 5)), *parts])
        return [rows[:, :4], rows[:, 4], np.array([len(part) for part in parts], int)]

    samples = (
        _generation(),
        _generation(normalized=False, roi_num_type=DType.i32, post_nms_count=50),
        _generation(nms_threshold=0.9, nms_eta=0.5, differs="it refuses an nms_eta other than 1"),
        _generation(min_size=99.0),
    )


@op(6)
class ExperimentalDetectronGenerateProposalsSingleImage(_FromAnchors):
    choices = f"{_KEEPS_SMALL} {_FromAnchors.choices}"

    def dtypes(self, *operands: DType) -> list[DType]:
        return [common_type(*operands, among=FLOATS)] * 2

    def shapes(self, image: Operand, anchors: Operand, deltas: Operand, scores: Operand) -> list[Shape]:
        require_shape("the scores", scores, None, None, None)
        require_shape("the deltas", deltas, 4 * scores.shape[0], *scores.shape[1:])
        require_shape("the anchors", anchors, volume(scores.shape), 4)
        require_shape("im_info", image, 3)
        return [(self.post_nms_count, 4), (self.post_nms_count,)]

    def reference(
        self, image: np.ndarray, anchors: np.ndarray, deltas: np.ndarray, scores: np.ndarray
    ) -> list[np.ndarray]:
        boxes, scores = self.propose(image, anchors, deltas, scores, 1)
        scores = np.where(_is_large(boxes, 1, self.min_size), scores, 0)
        order = rank_scores(scores, most=self.pre_nms_count)
        kept = run_nms(boxes, order, self.nms_threshold, most=self.post_nms_count)
        return [pad_rows(boxes[kept], self.post_nms_count), pad_rows(scores[kept], self.post_nms_count)]

    samples = tuple(
        Sample(
            given([40, 50, 1]),
            random_boxes(24, extent=50),
            normal(8, 3, 4, scale=0.3),
            uniform(0, 1, 2, 3, 4),
            min_size=size,
            nms_threshold=0.4,
            pre_nms_count=18,
            post_nms_count=count,
            differs=differs,
        )
        for size, count, differs in ((2.0, 5, ""), (2.0, 20, ""), (20.0, 20, _TIED))
    )


def _flatten_anchors(scores: np.ndarray, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one image's maps as a score and four deltas for each anchor of each cell."""
    return np.moveaxis(scores, 0, 2).ravel(), np.moveaxis(deltas, 0, 2).reshape(-1, 4)


def _is_large(boxes: np.ndarray, pixel: int, smallest: Any) -> np.ndarray:
    return np.asarray((measure_boxes(boxes, pixel) >= smallest).all(-1))
