"""ROIAlign and its kin pool each region from a regular grid of bilinear samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I32, INDEX, Expr, const
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.image.pixels import Plane, sample_clamped
from twinfer.runtime.ops.samples import F32_ONLY, Sample, given, integers, normal, uniform
from twinfer.runtime.shapes import Shape, greatest, require, same_shape
from twinfer.runtime.traits import Trait

_BOXES = [[0.3, 1.2, 7.6, 6.1], [-3.1, -2.2, 4.4, 3.3], [5.2, 4.1, 5.6, 4.4], [2.6, 0.4, 17.2, 12.3]]
_WILD = [[np.nan, 0, 3, 3], [0, 0, np.inf, 2], [-1e4, 0, 1e4, 3], [4, 4, 1, 1], [1, 1, 3, 3], [1, 1, 3, 3]]
_CHOICES = (
    "A sample more than a pixel outside the map or at NaN reads 0, as does a region whose batch index is out of range. "
    "An adaptive sampling_ratio stops at the map's height plus its width, or at 64 if that is more."
)
_MOST_SAMPLES = 1024


def require_regions(x: Operand, rois: Operand, columns: int) -> None:
    require(x.rank == 4, f"the feature map must have rank 4, not {x.rank}")
    message = f"the regions must have the shape [count, {columns}], not {list(rois.shape)}"
    require(rois.rank == 2, message)
    require(rois.shape[1] == columns, message)


def require_samples(**attributes: int) -> None:
    for name, value in attributes.items():
        require(0 <= value <= _MOST_SAMPLES, f"{name} must be from 0 to {_MOST_SAMPLES}, not {value}")


@dataclass(frozen=True)
class _SamplingGrid:
    """A grid divides a region into bins, and takes `ratio` samples each way in every one. Pairs are (y, x).

    `rotate` takes a point from the region's frame to the map's. An adaptive ratio comes from the size
    rounded to f32, so that every device counts alike.
    """

    bins: tuple[int, int]
    ratio: int
    mode: str = "avg"

    def pool(self, image: np.ndarray, start: np.ndarray, size: np.ndarray, rotate: Any = lambda y, x: (y, x)) -> Any:
        most = max(sum(image.shape[1:]), 64)
        adaptive = np.nan_to_num(np.ceil(size.astype(np.float32) / np.array(self.bins))).clip(0, most)
        counts = [self.ratio or int(count) for count in adaptive]
        if not all(counts):
            return 0
        rows, columns = (
            origin + extent / bins * (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count)
            for origin, extent, bins, count in zip(start, size, self.bins, counts, strict=True)
        )
        pooled = []
        pool = np.max if self.mode == "max" else np.mean
        for row in rows.T:
            y, x = rotate(row[:, None, None], columns)
            near = (y >= -1) & (y <= image.shape[1]) & (x >= -1) & (x <= image.shape[2])
            pooled.append(pool(sample_clamped(image, y, x, near), -1))
        return np.max(pooled, 0, initial=0) if self.mode == "max" else np.mean(pooled, 0)

    def lower_bin(
        self,
        k: Builder,
        plane: Plane,
        bin_: Index,
        start: Sequence[Expr],
        size: Sequence[Expr],
        rotate: Callable[[Expr, Expr], tuple[Expr, Expr]] = lambda y, x: (y, x),
    ) -> Expr:
        scalar = plane.x.scalar
        height, width = plane.x.shape[2:]
        most = greatest(height + width, 64)

        def count_samples(extent: Expr, bins: int) -> Expr:
            pixels = fn.clamp(fn.ceil(extent.to(F32)).to(INDEX), 0, most * bins)
            return fn.as_expr(self.ratio or (pixels + bins - 1) // bins)

        counts = list(map(count_samples, size, self.bins))
        kind = "max" if self.mode == "max" else "sum"
        total = counts[0] * counts[1]

        def coordinate(a: int, n: Expr) -> Expr:
            within = (n.to(scalar) + 0.5) / counts[a].to(scalar)
            return start[a] + size[a] / self.bins[a] * (bin_[a].to(scalar) + within)

        def sample(row: Expr, column: Expr) -> Expr:
            y, x = rotate(coordinate(0, row), coordinate(1, column))
            return plane.sample_clamped(y, x, (y >= -1) & (y <= height) & (x >= -1) & (x <= width))

        def fold_samples(count: Expr, value: Callable[[Expr], Expr]) -> Expr:
            return k.fold(count, [const(0, scalar)], lambda n, so_far: [fn.combine(kind, so_far, value(n))])[0]

        rows = fn.where(plane.exists, counts[0], 0)
        pooled = fold_samples(rows, lambda row: fold_samples(counts[1], lambda column: sample(row, column)))
        return fn.where(plane.exists & (total > 0), pooled if kind == "max" else pooled / total.to(scalar), 0)


@op()
class _Aligned(Op):
    pooled_h: int
    pooled_w: int
    sampling_ratio: int = 0
    spatial_scale: float = 0.0

    choices = _CHOICES

    def validate(self) -> None:
        require_between(1, pooled_h=self.pooled_h, pooled_w=self.pooled_w)
        require_samples(sampling_ratio=self.sampling_ratio)

    def dtypes(self, x: DType, rois: DType, batches: DType) -> DType:
        require_integers(batch_indices=batches)
        return common_type(x, rois, among=FLOATS)

    def infer_pooled_shape(self, x: Operand, rois: Operand, batches: Operand, columns: int) -> Shape:
        require_regions(x, rois, columns)
        same_shape(batches.shape, rois.shape[:1], "the shape of the batch indices and the one needed")
        return (rois.shape[0], x.shape[1], self.pooled_h, self.pooled_w)

    def pool(self, image: np.ndarray, box: np.ndarray) -> Any:
        raise NotImplementedError

    def lower_bin(self, k: Builder, plane: Plane, bin_: Index, box: Sequence[Expr]) -> Expr:
        raise NotImplementedError

    def reference(self, x: np.ndarray, rois: np.ndarray, batches: np.ndarray) -> np.ndarray:
        y = np.zeros((len(rois), x.shape[1], self.pooled_h, self.pooled_w))
        for n in np.flatnonzero((batches >= 0) & (batches < len(x))):
            y[n] = self.pool(x[batches[n]], rois[n])
        return y

    def lower(self, k: Builder, x: Tensor, rois: Tensor, batches: Tensor) -> Tensor:
        def element(i: Index) -> Expr:
            image = batches.at(i[0]).to(INDEX)
            box = [rois.at(i[0], c) for c in range(rois.shape[1])]
            return self.lower_bin(k, Plane(x, image, i[1], fn.inside(image, x.shape[0])), i[2:], box)

        return k.map(self.shapes(x, rois, batches), element)


@op(3, 9)
class ROIAlign(_Aligned):
    mode: Literal["avg", "max"] = "avg"
    aligned_mode: Literal["asymmetric", "half_pixel_for_nn", "half_pixel"] = "asymmetric"

    choices = f"As in OpenVINO, a maximum is never below 0. {_CHOICES}"

    def shapes(self, x: Operand, rois: Operand, batches: Operand) -> Shape:
        return self.infer_pooled_shape(x, rois, batches, 4)

    @property
    def _grid(self) -> _SamplingGrid:
        return _SamplingGrid((self.pooled_h, self.pooled_w), self.sampling_ratio, self.mode)

    def pool(self, image: np.ndarray, box: np.ndarray) -> Any:
        low, high = box[1::-1], box[:1:-1]
        size = (high - low) * self.spatial_scale
        if self.aligned_mode == "asymmetric":
            return self._grid.pool(image, low * self.spatial_scale, np.maximum(size, 1))
        start = low + 0.5 if self.aligned_mode == "half_pixel" else low
        return self._grid.pool(image, start * self.spatial_scale - 0.5, size)

    def lower_bin(self, k: Builder, plane: Plane, bin_: Index, box: Sequence[Expr]) -> Expr:
        shift = {"asymmetric": 0.0, "half_pixel_for_nn": -0.5, "half_pixel": self.spatial_scale / 2 - 0.5}
        start = [box[a] * self.spatial_scale + shift[self.aligned_mode] for a in (1, 0)]
        size = [(box[a + 2] - box[a]) * self.spatial_scale for a in (1, 0)]
        if self.aligned_mode == "asymmetric":
            size = [fn.maximum(extent, 1) for extent in size]
        return self._grid.lower_bin(k, plane, bin_, start, size)

    samples = (
        Sample(
            normal(2, 3, 8, 9),
            given(_BOXES),
            integers(0, 2, 4),
            pooled_h=2,
            pooled_w=3,
            sampling_ratio=2,
            spatial_scale=1.0,
        ),
        Sample(
            normal(2, 3, 8, 9),
            given(_BOXES),
            integers(0, 2, 4, dtype=DType.i32),
            pooled_h=3,
            pooled_w=2,
            sampling_ratio=0,
            spatial_scale=0.7,
            aligned_mode="half_pixel",
            versions=(9,),
            types=F32_ONLY,
        ),
        Sample(
            uniform(0, 1, 1, 2, 8, 9),
            given(_BOXES),
            integers(0, 1, 4),
            pooled_h=2,
            pooled_w=2,
            sampling_ratio=0,
            spatial_scale=0.5,
            mode="max",
            aligned_mode="half_pixel_for_nn",
            versions=(9,),
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 2, 8, 9),
            given(_BOXES),
            integers(0, 1, 4),
            pooled_h=2,
            pooled_w=2,
            sampling_ratio=2,
            spatial_scale=1.0,
            mode="max",
            types=F32_ONLY,
        ),
        Sample(
            normal(2, 2, 5, 5),
            given(_WILD),
            given([0, 0, 1, 1, -1, 2**40], DType.i64),
            pooled_h=2,
            pooled_w=2,
            sampling_ratio=0,
            spatial_scale=1.0,
            types=F32_ONLY,
            differs="regions and batch indices that make no sense",
        ),
        Sample(
            normal(1, 2, 5, 5),
            normal(0, 4),
            integers(0, 1, 0),
            pooled_h=2,
            pooled_w=2,
            sampling_ratio=1,
            spatial_scale=1.0,
            types=F32_ONLY,
        ),
    )


@op(15)
class ROIAlignRotated(_Aligned):
    clockwise_mode: bool = False

    def shapes(self, x: Operand, rois: Operand, batches: Operand) -> Shape:
        return self.infer_pooled_shape(x, rois, batches, 5)

    @property
    def _grid(self) -> _SamplingGrid:
        return _SamplingGrid((self.pooled_h, self.pooled_w), self.sampling_ratio)

    def pool(self, image: np.ndarray, box: np.ndarray) -> Any:
        centre = complex(*box[:2] * self.spatial_scale - 0.5)
        size = box[3:1:-1] * self.spatial_scale

        def rotate(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points = centre + (x + 1j * y) * np.exp(1j * box[4] * (1 if self.clockwise_mode else -1))
            return points.imag, points.real

        return self._grid.pool(image, -size / 2, size, rotate)

    def lower_bin(self, k: Builder, plane: Plane, bin_: Index, box: Sequence[Expr]) -> Expr:
        left, top, width, height = (value * self.spatial_scale for value in box[:4])
        cos, sin = fn.cos(box[4]), fn.sin(-box[4] if self.clockwise_mode else box[4])

        def rotate(y: Expr, x: Expr) -> tuple[Expr, Expr]:
            return y * cos - x * sin + (top - 0.5), y * sin + x * cos + (left - 0.5)

        return self._grid.lower_bin(k, plane, bin_, [height * -0.5, width * -0.5], [height, width], rotate)

    samples = (
        Sample(
            normal(2, 3, 8, 9),
            uniform(0, 8, 5, 5),
            integers(0, 2, 5),
            pooled_h=2,
            pooled_w=3,
            sampling_ratio=2,
            spatial_scale=1.0,
        ),
        Sample(
            normal(2, 3, 8, 9),
            uniform(0, 6, 5, 5),
            integers(0, 2, 5),
            pooled_h=3,
            pooled_w=2,
            sampling_ratio=0,
            spatial_scale=1.5,
            clockwise_mode=True,
            types=F32_ONLY,
        ),
    )


@op(6)
class ExperimentalDetectronROIFeatureExtractor(Op):
    output_size: int
    sampling_ratio: int = 0
    pyramid_scales: tuple[int, ...]
    aligned: bool = False

    traits = Trait.ALL_DATA
    choices = (
        "A region with no area gives zeros. As in OpenVINO, and against the specification, the second output is the "
        "regions in the order given, so that its rows match those of the features."
    )

    def validate(self) -> None:
        require_between(1, output_size=self.output_size, pyramid_scales=self.pyramid_scales)
        require_samples(sampling_ratio=self.sampling_ratio)

    def dtypes(self, rois: DType, *levels: DType) -> list[DType]:
        return [common_type(rois, *levels, among=FLOATS)] * 2

    def shapes(self, rois: Operand, first: Operand, *others: Operand) -> list[Shape]:
        count = len(self.pyramid_scales)
        require(len(others) < count, f"there are {len(others) + 1} levels, but {count} pyramid_scales")
        for level in (first, *others):
            require_regions(level, rois, 4)
            same_shape(level.shape[:2], (1, first.shape[1]), "a level's batch and channels and those needed")
        return [(rois.shape[0], first.shape[1], self.output_size, self.output_size), rois.shape]

    @property
    def _grid(self) -> _SamplingGrid:
        return _SamplingGrid((self.output_size, self.output_size), self.sampling_ratio)

    def reference(self, rois: np.ndarray, *levels: np.ndarray) -> list[np.ndarray]:
        y = np.zeros((len(rois), levels[0].shape[1], self.output_size, self.output_size))
        areas = np.prod(rois[:, 2:] - rois[:, :2], 1)
        fitting = np.clip(2 + np.log2(np.sqrt(areas) / 224 + 1e-6), 0, len(levels) - 1)
        chosen = np.where(areas > 0, fitting, len(levels)).astype(int)
        for n in np.flatnonzero(areas > 0):
            level = chosen[n]
            low, high = rois[n].reshape(2, 2)[:, ::-1] / self.pyramid_scales[level]
            y[n] = self._grid.pool(levels[level][0], low - 0.5 if self.aligned else low, np.maximum(high - low, 1))
        return [y, rois]

    def lower(self, k: Builder, rois: Tensor, *levels: Tensor) -> list[Tensor]:
        least_areas = [(224 * (2.0 ** (level - 2) - 1e-6)) ** 2 for level in range(1, min(len(levels), 64))]

        def choose_level(i: Index) -> Expr:
            area = (rois.at(*i, 2) - rois.at(*i, 0)) * (rois.at(*i, 3) - rois.at(*i, 1))
            return fn.where(
                area > 0, sum(((area >= least).to(I32) for least in least_areas), const(0, I32)), len(levels)
            )

        chosen = k.map(rois.shape[:1], choose_level)

        def pool_level(i: Index, level: int) -> Expr:
            box = [rois.at(i[0], c) / self.pyramid_scales[level] for c in range(4)]
            start = [box[a] - (0.5 if self.aligned else 0.0) for a in (1, 0)]
            size = [fn.maximum(box[a + 2] - box[a], 1) for a in (1, 0)]
            return self._grid.lower_bin(k, Plane(levels[level], 0, i[1], chosen.at(i[0]).eq(level)), i[2:], start, size)

        def element(i: Index) -> Expr:
            return reduce(Expr.__add__, (pool_level(i, level) for level in range(len(levels))))

        return [k.map(self.shapes(rois, *levels)[0], element), rois]

    samples = tuple(
        Sample(
            given(
                np.array(
                    [[30, 30, 141, 141], [9, 9, 12, 11], [100, 60, 212, 172], [10, 20, 400, 300], [50, 50, 40, 90]]
                )[::step]
            ),
            normal(1, 2, 12, 16),
            normal(1, 2, 6, 8),
            normal(1, 2, 3, 4),
            output_size=3,
            pyramid_scales=(32, 64, 128, 256),
            sampling_ratio=ratio,
            aligned=not ratio,
        )
        for ratio, step in ((2, 1), (0, 1), (1, -1))
    )
