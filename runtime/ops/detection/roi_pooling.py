"""These ops pool regions that are rows of [batch index, x1, y1, x2, y2].

Where corners are rounded to whole pixels, that is done in f32 and the bins are cut in integers, so that
every device pools the same pixels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I64, INDEX, Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.detection.roi_align import require_regions, require_samples
from twinfer.runtime.ops.image.pixels import Plane, sample_clamped
from twinfer.runtime.ops.samples import F32_ONLY, Sample, given, normal
from twinfer.runtime.shapes import Dim, Shape, greatest, require, same, same_shape

_FAR = 2.0**24
_IN_PIXELS = given([[0, 0.3, 1.2, 13.6, 12.1], [1, 2.5, 0, 9, 7.5], [1, 10.2, 8.1, 10.6, 8.4], [0, 5, 3, 30, 21]])
_NORMALISED = given([[0, 0.1, 0.2, 0.8, 0.9], [1, 0, 0, 1, 1], [1, 0.7, 0.6, 0.3, 0.2], [0, 0.45, 0.55, 1.4, 1.3]])
_PADDED = given([[0, 0, 0, 0, 0], [0, 2, 1, 9, 7], [-1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
_WILD = given(
    [
        [0, np.nan, 0, 3, 3],
        [0, -np.inf, 0, 1e30, 2],
        [np.nan, 0, 0, 1, 1],
        [2, 0, 0, 1, 1],
        [-1, 0, 0, 1, 1],
        [1, 5, 5, 1, 1],
    ]
)
_NONSENSE = "regions and batch indices that make no sense"


@op()
class _RegionPool(Op):
    spatial_scale: float

    choices = (
        "Corners round half away from zero. "
        "An empty bin or a point outside the map gives 0, as does a region with a NaN or an unknown batch index. "
        "As on OpenVINO's CPU plugin, so do the rows of zeros that follow the batch index -1 that Proposal leaves."
    )

    def dtypes(self, *operands: DType) -> DType:
        return common_type(*operands, among=FLOATS)

    def pool_regions(
        self, x: np.ndarray, rois: np.ndarray, shape: Sequence[int], pool: Callable[..., Any]
    ) -> np.ndarray:
        """Stack `pool(n, image, low, high)`, whose corners are (y, x)."""
        y = np.zeros((len(rois), *shape))
        has_image = (rois[:, 0] > -1) & (np.trunc(rois[:, 0]) < len(x))
        is_padding = np.logical_or.accumulate(rois[:, 0] == -1) & ~rois.any(1)
        for n in np.flatnonzero(has_image & ~is_padding & ~np.isnan(rois).any(1)):
            y[n] = pool(n, x[int(rois[n, 0])], rois[n, 2:0:-1], rois[n, :2:-1])
        return y


class _Region:
    """A region is one row of the second input, as a lowering reads it. Corners are (y, x)."""

    def __init__(self, x: Tensor, rois: Tensor, terminator: Tensor, n: Expr) -> None:
        row = [rois.at(n, c) for c in range(5)]
        self.x = x
        self.image = row[0].to(INDEX)
        self.low, self.high = row[2:0:-1], row[:2:-1]
        is_padding = (terminator.at() < n.to(I64)) & fn.every(value.eq(0) for value in row)
        self.exists = fn.inside(self.image, x.shape[0]) & ~is_padding & fn.every(~fn.isnan(value) for value in row)

    def get_plane(self, channel: Expr) -> Plane:
        return Plane(self.x, self.image, channel, self.exists)


@op(2)
class ROIPooling(_RegionPool):
    pooled_h: int = -1
    pooled_w: int = -1
    output_size: tuple[int, ...] | None = None
    """OpenVINO also reads the height and the width from this attribute, where the other two are left out."""
    method: Literal["max", "bilinear"] = "max"

    def validate(self) -> None:
        for name, size in zip(("pooled_h", "pooled_w"), self.output_size or (), strict=False):
            if getattr(self, name) == -1:
                object.__setattr__(self, name, size)
        require(-1 not in (self.pooled_h, self.pooled_w), "it needs pooled_h and pooled_w, or output_size")
        require_between(0, pooled_h=self.pooled_h, pooled_w=self.pooled_w)

    def shapes(self, x: Operand, rois: Operand) -> Shape:
        require_regions(x, rois, 5)
        return (rois.shape[0], x.shape[1], self.pooled_h, self.pooled_w)

    def reference(self, x: np.ndarray, rois: np.ndarray) -> np.ndarray:
        bins = (self.pooled_h, self.pooled_w)

        def pool_max(_: int, image: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
            low, high = (_round(corner.astype(np.float32) * self.spatial_scale) for corner in (low, high))
            size = np.maximum(high - low + 1, 1)
            rows, columns = (_slice_bins(low[a] + np.arange(bins[a] + 1) * size[a] / bins[a]) for a in (0, 1))
            cells = [[image[:, r, c] for c in columns] for r in rows]
            tops = np.array([[c.max((1, 2)) if c.size else np.zeros(len(c)) for c in row] for row in cells])
            return np.moveaxis(tops, 2, 0)

        def pool_bilinear(_: int, image: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
            y, across = np.ix_(*(_space_points(low[a], high[a], bins[a]) * (image.shape[1 + a] - 1) for a in (0, 1)))
            inside = (y >= 0) & (y <= image.shape[1] - 1) & (across >= 0) & (across <= image.shape[2] - 1)
            return sample_clamped(image, y, across, inside)

        return self.pool_regions(x, rois, (x.shape[1], *bins), pool_max if self.method == "max" else pool_bilinear)

    def lower(self, k: Builder, x: Tensor, rois: Tensor) -> Tensor:
        bins = (self.pooled_h, self.pooled_w)
        terminator = _find_terminator(k, rois)

        def pool_max(i: Index) -> Expr:
            region = _Region(x, rois, terminator, i[0])
            spans = []
            for a in (0, 1):
                low, high = (
                    _lower_round(c[a].to(F32) * self.spatial_scale).to(INDEX) for c in (region.low, region.high)
                )
                size = fn.maximum(high - low + 1, 1)
                spans.append(
                    _find_span([low * bins[a] + n * size for n in (i[2 + a], i[2 + a] + 1)], bins[a], x.shape[2 + a])
                )
            return _reduce_bin(k, "max", region.get_plane(i[1]), spans)

        def pool_bilinear(i: Index) -> Expr:
            region = _Region(x, rois, terminator, i[0])
            point = [
                _lower_point(region.low[a], region.high[a], i[2 + a], bins[a]) * (x.shape[2 + a] - 1) for a in (0, 1)
            ]
            inside = fn.every((point[a] >= 0) & (point[a] <= x.shape[2 + a] - 1) for a in (0, 1))
            return region.get_plane(i[1]).sample_clamped(point[0], point[1], inside)

        return k.map(self.shapes(x, rois), pool_max if self.method == "max" else pool_bilinear)

    samples = (
        Sample(normal(2, 3, 8, 9), _IN_PIXELS, pooled_h=2, pooled_w=3, spatial_scale=0.5),
        Sample(normal(2, 3, 8, 9), _NORMALISED, pooled_h=4, pooled_w=3, spatial_scale=1.0, method="bilinear"),
        Sample(
            normal(2, 3, 8, 9),
            _NORMALISED,
            pooled_h=1,
            pooled_w=1,
            spatial_scale=1.0,
            method="bilinear",
            types=F32_ONLY,
        ),
        *(
            Sample(
                normal(2, 2, 4, 5),
                _WILD,
                pooled_h=2,
                pooled_w=2,
                spatial_scale=1.0,
                method=method,
                types=F32_ONLY,
                differs=_NONSENSE,
            )
            for method in ("max", "bilinear")
        ),
        Sample(normal(1, 2, 4, 5), normal(0, 5), pooled_h=2, pooled_w=2, spatial_scale=1.0, types=F32_ONLY),
        Sample(normal(1, 2, 4, 5), _PADDED, pooled_h=2, pooled_w=2, spatial_scale=0.5, types=F32_ONLY),
    )


@op()
class _PositionSensitive(_RegionPool):
    """In position-sensitive pooling, each bin reads a channel of its own."""

    output_dim: int
    group_size: int = 1
    spatial_bins_x: int = 1
    spatial_bins_y: int = 1

    promoted_inputs = (0, 1, 2)

    def validate(self) -> None:
        require_between(1, output_dim=self.output_dim, group_size=self.group_size)
        require_samples(spatial_bins_x=self.spatial_bins_x, spatial_bins_y=self.spatial_bins_y)

    @property
    def spatial_bins(self) -> tuple[int, int]:
        return max(self.spatial_bins_y, 1), max(self.spatial_bins_x, 1)

    @property
    def region_shape(self) -> tuple[int, int, int]:
        return self.output_dim, self.group_size, self.group_size

    def infer_pooled_shape(self, x: Operand, rois: Operand, bins: int) -> Shape:
        require_regions(x, rois, 5)
        same(x.shape[1], self.output_dim * bins, "the input's channels and output_dim times the bins")
        return (rois.shape[0], *self.region_shape)

    def find_channel(self, i: Index) -> Expr:
        return (i[1] * self.group_size + i[2]) * self.group_size + i[3]


@op(1)
class PSROIPooling(_PositionSensitive):
    mode: Literal["average", "bilinear"] = "average"
    spatial_bins_x: int = 0
    spatial_bins_y: int = 0

    def shapes(self, x: Operand, rois: Operand) -> Shape:
        return self.infer_pooled_shape(
            x, rois, self.group_size**2 if self.mode == "average" else self.spatial_bins[0] * self.spatial_bins[1]
        )

    def reference(self, x: np.ndarray, rois: np.ndarray) -> np.ndarray:
        return self.pool_regions(
            x, rois, self.region_shape, self._pool_average if self.mode == "average" else self._pool_bilinear
        )

    def _pool_average(self, _: int, image: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
        bins = self.group_size
        low, high = _round(low), _round(high) + 1
        steps = np.arange(bins + 1)[:, None]
        edges = (low * (bins - steps) + high * steps).astype(np.float32) * self.spatial_scale / np.float64(bins)
        maps = image.reshape(*self.region_shape, *image.shape[1:])
        y = np.zeros(self.region_shape)
        for (r, rows), (c, columns) in itertools.product(*(enumerate(_slice_bins(axis)) for axis in edges.T)):
            cell = maps[:, r, c, rows, columns]
            y[:, r, c] = cell.mean((1, 2)) if cell.size else 0
        return y

    def _pool_bilinear(self, _: int, image: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
        size = np.array(image.shape[1:])
        maps = image.reshape(*self.spatial_bins, self.output_dim, *size)
        step = (high - low) / self.spatial_bins
        total = 0.0
        for part in np.ndindex(self.spatial_bins):
            start, end = ((low + step * (np.array(part) + n)) * self.spatial_scale * (size - 1) for n in (0, 1))
            y, x = np.ix_(*(_space_points(start[a], end[a], self.group_size) for a in (0, 1)))
            total += sample_clamped(maps[part], y, x, (y >= 0) & (y <= size[0] - 1) & (x >= 0) & (x <= size[1] - 1))
        return total / np.prod(self.spatial_bins)

    def lower(self, k: Builder, x: Tensor, rois: Tensor) -> Tensor:
        bins = self.group_size
        terminator = _find_terminator(k, rois)

        def pool_average(i: Index) -> Expr:
            region = _Region(x, rois, terminator, i[0])
            spans = []
            for a in (0, 1):
                low, high = _lower_round(region.low[a]).to(INDEX), _lower_round(region.high[a]).to(INDEX) + 1
                start, end = ((low * bins + (high - low) * (i[2 + a] + n)).to(F32) * self.spatial_scale for n in (0, 1))
                spans.append(_find_span([fn.floor(start).to(INDEX), fn.ceil(end).to(INDEX)], bins, x.shape[2 + a]))
            area = fn.maximum(spans[0][1] * spans[1][1], 1)
            return _reduce_bin(k, "sum", region.get_plane(self.find_channel(i)), spans) / area.to(x.scalar)

        def pool_bilinear(i: Index) -> Expr:
            region = _Region(x, rois, terminator, i[0])

            def coordinate(a: int, part: Expr) -> Expr:
                step = (region.high[a] - region.low[a]) / self.spatial_bins[a]
                start, end = (region.low[a] + step * n.to(x.scalar) for n in (part, part + 1))
                return _lower_point(start, end, i[2 + a], bins) * self.spatial_scale * (x.shape[2 + a] - 1)

            def sample(r: Index) -> Expr:
                point = [coordinate(a, r[a]) for a in (0, 1)]
                near = fn.every((point[a] >= 0) & (point[a] <= x.shape[2 + a] - 1) for a in (0, 1))
                return region.get_plane((r[0] * self.spatial_bins[1] + r[1]) * self.output_dim + i[1]).sample_clamped(
                    point[0], point[1], near
                )

            return k.reduce("sum", self.spatial_bins, sample) / (self.spatial_bins[0] * self.spatial_bins[1])

        return k.map(self.shapes(x, rois), pool_average if self.mode == "average" else pool_bilinear)

    samples = (
        Sample(normal(2, 8, 8, 9), _IN_PIXELS, output_dim=2, group_size=2, spatial_scale=0.5),
        Sample(
            normal(2, 12, 8, 9),
            _NORMALISED,
            output_dim=2,
            group_size=3,
            spatial_scale=1.0,
            mode="bilinear",
            spatial_bins_x=3,
            spatial_bins_y=2,
        ),
        Sample(
            normal(2, 4, 8, 9),
            _NORMALISED,
            output_dim=2,
            spatial_scale=0.7,
            mode="bilinear",
            spatial_bins_x=2,
            spatial_bins_y=1,
            types=F32_ONLY,
        ),
        *(
            Sample(
                normal(2, 2, 4, 5),
                _WILD,
                output_dim=2,
                spatial_scale=1.0,
                mode=mode,
                spatial_bins_x=1,
                spatial_bins_y=1,
                types=F32_ONLY,
                differs=_NONSENSE,
            )
            for mode in ("average", "bilinear")
        ),
        Sample(normal(1, 8, 4, 5), _PADDED, output_dim=2, group_size=2, spatial_scale=0.5, types=F32_ONLY),
    )


@op(1)
class DeformablePSROIPooling(_PositionSensitive):
    spatial_scale: float = 0.0
    mode: Literal["bilinear_deformable"] = "bilinear_deformable"
    trans_std: float = 1.0
    part_size: int = 1

    def shapes(self, x: Operand, rois: Operand, offsets: Operand | None = None) -> Shape:
        shape = self.infer_pooled_shape(x, rois, self.group_size**2)
        if offsets is not None:
            require(offsets.rank == 4, f"the offsets must have rank 4, not {offsets.rank}")
            classes = greatest(offsets.shape[1] // 2, 1)
            needed = (shape[0], 2 * classes, self.part_size, self.part_size)
            same_shape(offsets.shape, needed, "the shape of the offsets and the one needed")
            require(self.output_dim % classes == 0, f"output_dim {self.output_dim} does not make {classes} classes")
        return shape

    def reference(self, x: np.ndarray, rois: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
        channel, *bin_ = np.indices(self.region_shape)

        def pool(n: int, image: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
            size = np.maximum((_round(high) + 1 - _round(low)) * self.spatial_scale, 0.1)
            start = [_round(low[a]) * self.spatial_scale - 0.5 + bin_[a] * size[a] / self.group_size for a in (0, 1)]
            if offsets is not None:
                pair = channel // (2 * self.output_dim // offsets.shape[1]) * 2
                part = [b * self.part_size // self.group_size for b in bin_]
                start = [start[a] + offsets[n, pair + 1 - a, *part] * self.trans_std * size[a] for a in (0, 1)]
            total, count = 0.0, 0
            for step in np.ndindex(self.spatial_bins):
                y, across = (start[a] + step[a] * size[a] / self.group_size / self.spatial_bins[a] for a in (0, 1))
                near = (y >= -0.5) & (y <= x.shape[2] - 0.5) & (across >= -0.5) & (across <= x.shape[3] - 0.5)
                total += sample_clamped(image, y, across, near, np.arange(len(image)).reshape(self.region_shape))
                count += near
            return total / np.maximum(count, 1)

        return self.pool_regions(x, rois, self.region_shape, pool)

    def lower(self, k: Builder, x: Tensor, rois: Tensor, offsets: Tensor | None = None) -> Tensor:
        terminator = _find_terminator(k, rois)

        def element(i: Index) -> Expr:
            region = _Region(x, rois, terminator, i[0])

            def coordinate(a: int, step: Expr) -> Expr:
                low = _lower_round(region.low[a])
                size = fn.maximum((_lower_round(region.high[a]) + 1 - low) * self.spatial_scale, 0.1)
                along = (
                    (i[2 + a] * self.spatial_bins[a] + step).to(x.scalar)
                    * size
                    / (self.group_size * self.spatial_bins[a])
                )
                if offsets is not None:
                    pair = i[1] * (offsets.shape[1] // 2) // self.output_dim * 2
                    part = [b * self.part_size // self.group_size for b in i[2:]]
                    along += offsets.at(i[0], pair + 1 - a, *part) * self.trans_std * size
                return low * self.spatial_scale - 0.5 + along

            def near(r: Index) -> Expr:
                point = [coordinate(a, r[a]) for a in (0, 1)]
                return fn.every((point[a] >= -0.5) & (point[a] + 0.5 <= x.shape[2 + a]) for a in (0, 1))

            plane = region.get_plane(self.find_channel(i))
            total = k.reduce(
                "sum",
                self.spatial_bins,
                lambda r: plane.sample_clamped(coordinate(0, r[0]), coordinate(1, r[1]), near(r)),
            )
            return total / fn.maximum(k.reduce("sum", self.spatial_bins, lambda r: near(r).to(x.scalar)), 1)

        return k.map(self.shapes(x, rois, offsets), element)

    samples = (
        Sample(
            normal(2, 8, 8, 9),
            _IN_PIXELS,
            output_dim=2,
            group_size=2,
            spatial_scale=0.5,
            spatial_bins_x=2,
            spatial_bins_y=4,
        ),
        Sample(
            normal(2, 36, 8, 9),
            _IN_PIXELS,
            normal(4, 4, 2, 2),
            output_dim=4,
            group_size=3,
            part_size=2,
            spatial_scale=0.5,
            spatial_bins_x=3,
            trans_std=0.2,
        ),
        Sample(normal(2, 2, 4, 5), _WILD, output_dim=2, spatial_scale=1.0, types=F32_ONLY, differs=_NONSENSE),
    )


def _find_terminator(k: Builder, rois: Tensor) -> Tensor:
    """Return the number of the first row whose batch index is -1, or a number beyond every row."""

    def candidate(r: Index) -> Expr:
        return fn.where(rois.at(*r, 0).eq(-1), r[0].to(I64), I64.greatest)

    return k.map((), lambda _: k.reduce("min", rois.shape[:1], candidate))


def _round(corner: np.ndarray) -> np.ndarray:
    corner = corner.astype(np.float64).clip(-_FAR, _FAR)
    return np.trunc(corner + np.copysign(0.5, corner))


def _slice_bins(edges: np.ndarray) -> list[slice]:
    """Return the slice of pixels that each bin touches."""
    edges = np.nan_to_num(edges).clip(0, 2.0**53)
    return [slice(math.floor(start), math.ceil(end)) for start, end in itertools.pairwise(edges)]


def _space_points(start: float, end: float, count: int) -> np.ndarray:
    share = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
    return np.clip(start * (1 - share) + end * share, min(start, end), max(start, end))


def _lower_round(value: Expr) -> Expr:
    value = fn.clamp(value, -_FAR, _FAR)
    whole = fn.trunc(value)
    return whole + fn.trunc((value - whole) * 2)


def _find_span(edges: Sequence[Expr], unit: int, length: Dim) -> tuple[Expr, Expr]:
    """Return the first pixel and the number of pixels between two edges, which count in 1 / unit."""
    start, end = (fn.clamp(edge, 0, length * unit) for edge in edges)
    return start // unit, fn.maximum((end + unit - 1) // unit - start // unit, 0)


def _lower_point(start: Expr, end: Expr, n: Expr, count: int) -> Expr:
    """Return the nth of evenly spaced points. The ends are exact, and rounding takes no other beyond them."""
    if count == 1:
        return (start + end) * 0.5
    share = n.to(start.type) / (count - 1)
    point = start * (1 - share) + end * share
    return fn.clamp(point, fn.minimum(start, end), fn.maximum(start, end))


def _reduce_bin(k: Builder, kind: str, plane: Plane, spans: Sequence[tuple[Expr, Expr]]) -> Expr:
    (top, rows), (left, columns) = spans

    def row(r: Expr, above: Expr) -> list[Expr]:
        return k.fold(columns, [above], lambda c, so_far: [fn.combine(kind, so_far, plane.at(top + r, left + c))])

    return fn.where(rows * columns > 0, k.fold(rows, [fn.identity(kind, plane.x.scalar)], row)[0], 0)
