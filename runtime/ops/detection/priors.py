"""These ops lay a set of prior boxes over every cell of a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.samples import Sample, fixed, given, normal
from twinfer.runtime.shapes import Dim, Shape, require, same_shape

_MOST_PRIORS = 2**16
_SAME_RATIO = 1e-6


class _Prior(NamedTuple):
    """A prior is a box whose centre lies (x, y) pixels from its cell's."""

    width: float
    height: float
    x: float = 0.0
    y: float = 0.0
    is_relative: bool = False
    """If this is set, the size is a share of the image's height."""
    is_clipped: bool = False


@op()
class _Priors(Op):
    offset: float = 0.0
    step: float = 0.0
    clip: bool = False
    variance: tuple[float, ...] = ()

    types = (DType.i64, DType.i32)

    def validate(self) -> None:
        require(len(self.variance) in (0, 1, 4), f"variance must have 0, 1 or 4 values, not {len(self.variance)}")
        require(len(self.priors) <= _MOST_PRIORS, f"a cell may have at most {_MOST_PRIORS} priors")

    def generate_priors(self) -> Iterator[_Prior]:
        raise NotImplementedError

    def compute_spacing(self, grid: Sequence[Any], image: Sequence[Any]) -> tuple[float, list[Any]]:
        """Return where a cell's centre lies in it, and the cells' height and width in pixels."""
        raise NotImplementedError

    @cached_property
    def priors(self) -> list[_Prior]:
        return list(itertools.islice(self.generate_priors(), _MOST_PRIORS + 1))

    def dtypes(self, grid: DType, image: DType | None = None) -> DType:
        require_integers(output_size=grid, image_size=image)
        return DType.f32

    def shapes(self, grid: Operand, image: Operand | None = None) -> Shape:
        for size in (grid, image or grid):
            same_shape(size.shape, (2,), "the shape of a size and the one needed")
        rows, columns = grid.ints()
        require((rows >= 0) & (columns >= 0), f"the grid cannot be {rows} x {columns}")
        return (2, 4 * rows * columns * len(self.priors))

    def reference(self, grid: np.ndarray, image: np.ndarray | None = None) -> np.ndarray:
        pixels = (grid if image is None else image).astype(np.float64)
        offset, steps = self.compute_spacing(list(grid), list(pixels))
        cells = (np.moveaxis(np.indices(grid.tolist()), 0, 2) + offset) * steps
        table = np.array(self.priors)
        centres = cells[:, :, None, ::-1] + table[:, 2:4]
        halves = table[:, :2] * np.where(table[:, 4:5], pixels[0], 1) / 2
        low, high = (centres - halves) / pixels[::-1], (centres + halves) / pixels[::-1]
        boxes = np.concatenate([low, high], -1)
        boxes = np.where(table[:, 5:], np.concatenate([np.maximum(low, 0), np.minimum(high, 1)], -1), boxes)
        variances = np.broadcast_to(self.variance or 0.1, boxes.shape)
        return np.stack([boxes.clip(0, 1) if self.clip else boxes, variances]).reshape(2, -1)

    def lower(self, k: Builder, grid: Tensor, image: Tensor | None = None) -> Tensor:
        table = k.constant(np.array(self.priors), DType.f32)
        variances = k.constant(np.broadcast_to(self.variance or 0.1, 4).reshape(2, 2), DType.f32)
        counts, pixels = ([size.at(a).to(F32) for a in (0, 1)] for size in (grid, image or grid))
        offset, steps = self.compute_spacing(counts, pixels)

        def element(i: Index) -> Expr:
            plane, row, column, prior, is_high, is_y = i
            across, down = ((n.to(F32) + offset) * step for n, step in ((column, steps[1]), (row, steps[0])))
            half = table.at(prior, is_y) * fn.where(table.at(prior, 4) > 0, pixels[0], 1) * 0.5
            edge = fn.pick(is_y, [across, down]) + table.at(prior, 2 + is_y) + fn.pick(is_high, [-half, half])
            edge /= fn.pick(is_y, pixels[::-1])
            edge = fn.where(table.at(prior, 5) > 0, fn.pick(is_high, [fn.maximum(edge, 0), fn.minimum(edge, 1)]), edge)
            return fn.pick(plane, [fn.clamp(edge, 0, 1) if self.clip else edge, variances.at(is_high, is_y)])

        return k.reshape(k.map((2, *grid.ints(), len(self.priors), 2, 2), element), self.shapes(grid, image))


@op(1, 8)
class PriorBox(_Priors):
    min_size: tuple[float, ...] = ()
    max_size: tuple[float, ...] = ()
    aspect_ratio: tuple[float, ...] = ()
    flip: bool = False
    scale_all_sizes: bool = True
    fixed_ratio: tuple[float, ...] = ()
    fixed_size: tuple[float, ...] = ()
    density: tuple[float, ...] = ()
    min_max_aspect_ratios_order: bool = True

    choices = (
        "Without scale_all_sizes, min_size and step are shares of the image's height. The default variance is 0.1. "
        "As in OpenVINO, a fixed_size loses its fraction in placing its boxes, and in sizing the default square."
    )

    def validate(self) -> None:
        for name in ("min_size", "max_size", "aspect_ratio", "fixed_ratio", "fixed_size", "density"):
            values = getattr(self, name)
            require(all(0 < v < math.inf for v in values), f"{name} must hold positive numbers, not {list(values)}")
        require(len(self.density) in (0, len(self.fixed_size)), "density must have a value for each fixed_size")
        require(all(1 <= value**2 <= _MOST_PRIORS for value in self.density), "a density is out of range")
        super().validate()

    def compute_spacing(self, grid: Sequence[Any], image: Sequence[Any]) -> tuple[float, list[Any]]:
        if not self.step:
            return 0.5, [image[a] / grid[a] for a in (0, 1)]
        if self.scale_all_sizes:
            return self.offset, [self.step] * 2
        return self.offset, [image[0] / grid[0] if self.step == -1 else image[0] * self.step] * 2

    def generate_priors(self) -> Iterator[_Prior]:
        ratios = [1.0]
        for ratio in self.aspect_ratio:
            if all(abs(ratio - known) >= _SAME_RATIO for known in ratios):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        for size, density in zip(self.fixed_size, self.density or itertools.repeat(1), strict=False):
            pitch = size // int(density)
            shifts = [(n + 0.5) * pitch - int(size) / 2 for n in range(int(density))]
            for ratio, y, x in itertools.product(self.fixed_ratio or ratios, shifts, shifts):
                side = size if self.fixed_ratio or ratio != 1 else int(size)
                yield _Prior(side * math.sqrt(ratio), side / math.sqrt(ratio), x, y, is_clipped=True)
        for n in range(len(self.min_size)):
            for size, ratio in self._list_shapes(n, ratios[1:]):
                yield _Prior(size * math.sqrt(ratio), size / math.sqrt(ratio), is_relative=not self.scale_all_sizes)

    def _list_shapes(self, n: int, ratios: Sequence[float]) -> list[tuple[float, float]]:
        """Return the sizes and aspect ratios that go with one min_size."""
        size = self.min_size[n]
        if not self.scale_all_sizes:
            return [(size, 1.0), *((self.min_size[0], ratio) for ratio in ratios if n == len(self.min_size) - 1)]
        large = [(math.sqrt(size * top), 1.0) for top in self.max_size[n : n + 1]]
        oblong = [(size, r) for r in ratios]
        return [(size, 1.0), *(large + oblong if self.min_max_aspect_ratios_order else oblong + large)]

    samples = (
        Sample(
            given([3, 5]),
            given([90, 160]),
            min_size=(16.0, 30.0),
            max_size=(38.5, 60.0),
            aspect_ratio=(2.0, 3.0, 0.5),
            flip=True,
            offset=0.4,
            step=31.0,
            variance=(0.1, 0.1, 0.2, 0.3),
        ),
        Sample(
            fixed([2, 3], None),
            given([90, 160]),
            min_size=(70.0,),
            max_size=(90.0,),
            aspect_ratio=(2.0,),
            clip=True,
            offset=0.1,
            min_max_aspect_ratios_order=False,
            versions=(8,),
        ),
        Sample(
            given([2, 3]),
            given([90, 160]),
            min_size=(0.2, 0.3),
            aspect_ratio=(2.0, 0.5),
            scale_all_sizes=False,
            step=-1.0,
            offset=0.5,
            variance=(0.2,),
        ),
        Sample(
            given([2, 3]),
            given([90, 160]),
            fixed_size=(33.0, 64.0),
            density=(4.0, 2.0),
            fixed_ratio=(2.0,),
            step=40.0,
            offset=0.5,
        ),
        Sample(
            given([2, 2]),
            given([90, 160]),
            fixed_size=(32.0,),
            density=(2.0,),
            aspect_ratio=(2.0,),
            step=40.0,
            offset=0.5,
        ),
        Sample(given([0, 2]), given([90, 160]), min_size=(16.0,), offset=0.5),
    )


@op(1)
class PriorBoxClustered(_Priors):
    width: tuple[float, ...] = (1.0,)
    height: tuple[float, ...] = (1.0,)
    clip: bool = True
    step_w: float = 0.0
    step_h: float = 0.0

    choices = (
        "Without image_size, the image is as large as the grid. The default variance is 0.1. As in OpenVINO, `step` "
        "stands in for a step_h or step_w of 0, and steps come from the sizes only if both are still 0."
    )

    def validate(self) -> None:
        require(
            len(self.width) == len(self.height), f"there are {len(self.width)} widths but {len(self.height)} heights"
        )
        super().validate()

    def compute_spacing(self, grid: Sequence[Any], image: Sequence[Any]) -> tuple[float, list[Any]]:
        stated = [self.step_h or self.step, self.step_w or self.step]
        return self.offset, stated if any(stated) else [image[a] / grid[a] for a in (0, 1)]

    def generate_priors(self) -> Iterator[_Prior]:
        return map(_Prior, self.width, self.height)

    samples = (
        Sample(
            given([3, 5]),
            given([90, 160]),
            width=(86.0, 13.0),
            height=(44.0, 10.0),
            offset=0.5,
            step=31.0,
            clip=False,
            variance=(0.1, 0.1, 0.2, 0.3),
        ),
        Sample(given([3, 5]), given([90, 160]), width=(86.0,), height=(44.0,), offset=0.3),
        Sample(fixed([2, 2], None), given([90, 160]), offset=0.5, step_w=20.0, step_h=30.0, variance=(0.2,)),
        Sample(given([2, 2]), given([90, 160]), offset=0.5, step=16.0, step_w=20.0),
    )


@op(6)
class ExperimentalDetectronPriorGridGenerator(Op):
    flatten: bool = False
    h: int = 0
    w: int = 0
    stride_x: float = 0.0
    stride_y: float = 0.0

    choices = "A grid smaller than the feature map is packed at the start of the output, and the rest is 0."

    def validate(self) -> None:
        require_between(0, h=self.h, w=self.w)

    def dtypes(self, priors: DType, features: DType, image: DType) -> DType:
        return common_type(priors, among=FLOATS)

    def shapes(self, priors: Operand, features: Operand, image: Operand) -> Shape:
        same_shape(priors.shape[1:], (4,), "the shape of a prior and the one needed")
        require(features.rank == image.rank == 4, "the feature map and the image must have rank 4")
        height, width = features.shape[2:]
        require((self.h <= height) & (self.w <= width), f"h and w exceed the feature map's {height} x {width}")
        return (height * width * priors.shape[0], 4) if self.flatten else (height, width, *priors.shape)

    def _get_grid(self, shape: Sequence[Dim]) -> tuple[Any, Any]:
        return self.h or shape[2], self.w or shape[3]

    def reference(self, priors: np.ndarray, features: np.ndarray, image: np.ndarray) -> np.ndarray:
        rows, columns = self._get_grid(features.shape)
        steps = [self.stride_y or image.shape[2] / rows, self.stride_x or image.shape[3] / columns]
        centres = (np.moveaxis(np.indices((rows, columns)), 0, 2).reshape(-1, 1, 2) + 0.5) * steps
        boxes = np.zeros((math.prod(features.shape[2:]), *priors.shape))
        boxes[: len(centres)] = priors + centres[..., [1, 0, 1, 0]]
        return boxes.reshape(-1, 4) if self.flatten else boxes.reshape(*features.shape[2:], *priors.shape)

    def lower(self, k: Builder, priors: Tensor, features: Tensor, image: Tensor) -> Tensor:
        rows, columns = self._get_grid(features.shape)

        def centre(n: Expr, stride: float, pixels: Dim, cells: Dim) -> Expr:
            return (n.to(priors.scalar) + 0.5) * (stride or fn.as_expr(pixels, priors.scalar) / cells)

        def element(i: Index) -> Expr:
            x = centre(i[0] % columns, self.stride_x, image.shape[3], columns)
            y = centre(i[0] // columns, self.stride_y, image.shape[2], rows)
            return fn.where(i[0] < rows * columns, priors.at(*i[1:]) + fn.pick(i[2] % 2, [x, y]), 0)

        boxes = k.map((features.shape[2] * features.shape[3], *priors.shape), element)
        return k.reshape(boxes, self.shapes(priors, features, image))

    samples = (
        Sample(normal(3, 4), normal(1, 2, 3, 5), normal(1, 2, 12, 22), stride_x=4.0, stride_y=8.0, flatten=True),
        Sample(normal(2, 4), normal(1, 1, 3, 5), normal(1, 1, 12, 22), flatten=False),
        Sample(
            normal(2, 4),
            normal(1, 1, 3, 5),
            normal(1, 1, 12, 22),
            h=2,
            w=3,
            flatten=True,
            differs="it leaves the rest unwritten",
        ),
    )
