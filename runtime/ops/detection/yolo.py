"""These two layers are peculiar to YOLO networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.reduction.softmax import softmax
from twinfer.runtime.ops.samples import Sample, normal
from twinfer.runtime.shapes import Dim, Shape, axis_of, require, same, volume
from twinfer.runtime.traits import Trait


@op(1)
class RegionYolo(Op):
    coords: int
    classes: int
    num: int
    axis: int = 0
    end_axis: int
    do_softmax: bool = False
    mask: tuple[int, ...] = ()
    anchors: tuple[float, ...] = ()

    choices = "A region's centre and objectness pass through a sigmoid, as do its classes without do_softmax."

    def validate(self) -> None:
        require_between(2, coords=self.coords)
        require_between(0, classes=self.classes, num=self.num)

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=FLOATS)

    def _split_regions(self, shape: Sequence[Dim]) -> Any:
        regions = self.num if self.do_softmax else len(self.mask)
        return shape[0], regions, self.coords + 1 + self.classes, shape[2] * shape[3]

    def _flatten(self, shape: Sequence[Dim]) -> Any:
        if not self.do_softmax:
            return tuple(shape)
        first, last = axis_of(self.axis, 4), axis_of(self.end_axis, 4)
        require(first <= last, f"axis {self.axis} comes after end_axis {self.end_axis}")
        return (*shape[:first], volume(shape[first : last + 1]), *shape[last + 1 :])

    def shapes(self, x: Operand) -> Shape:
        require(x.rank == 4, f"the input must have rank 4, not {x.rank}")
        same(x.shape[1], volume(self._split_regions(x.shape)[1:3]), "the input's channels and those of its regions")
        return self._flatten(x.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        centre, rest, objectness, classes = np.split(
            x.reshape(self._split_regions(x.shape)), [2, self.coords, self.coords + 1], 2
        )
        classes = (
            scipy.special.softmax(classes, 2) if self.do_softmax and self.classes else scipy.special.expit(classes)
        )
        y = np.concatenate([scipy.special.expit(centre), rest, scipy.special.expit(objectness), classes], 2)
        return y.reshape(self._flatten(x.shape))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        regions = k.reshape(x, self._split_regions(x.shape))
        first = self.coords + 1
        shape = (*regions.shape[:2], self.classes, regions.shape[3])
        classes = softmax(k, k.map(shape, lambda i: regions.at(*i[:2], first + i[2], i[3])), 2)

        def element(i: Index) -> Expr:
            value = regions.at(*i)
            value = fn.where((i[2] >= 2) & (i[2] < self.coords), value, 1 / (1 + fn.exp(-value)))
            return classes.at(*i[:2], i[2] - first, i[3], where=(i[2] >= first) & self.do_softmax, other=value)

        return k.reshape(k.map(regions.shape, element), self.shapes(x))

    samples = (
        Sample(normal(2, 16, 3, 5), coords=4, classes=3, num=2, axis=1, end_axis=3, do_softmax=True),
        Sample(normal(2, 21, 3, 5), coords=4, classes=2, num=6, axis=1, end_axis=3, do_softmax=False, mask=(3, 4, 5)),
        Sample(normal(0, 6, 2, 2), coords=4, classes=1, num=1, axis=2, end_axis=-1, do_softmax=True, types=[DType.f32]),
    )


@op(2)
class ReorgYolo(Op):
    stride: tuple[int, ...]

    types = (*FLOATS, DType.i32, DType.i64, DType.u8)
    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT
    widens = False
    choices = "Elements move as in Darknet, which reads each image as if it were `stride` times taller and wider."

    def validate(self) -> None:
        require(self.stride, "stride is empty")
        require_between(1, stride=self.stride)

    def shapes(self, x: Operand) -> Shape:
        require(x.rank == 4, f"the input must have rank 4, not {x.rank}")
        batch, channels, height, width = x.shape
        step = self.stride[0]
        require(channels >= step**2, f"a stride of {step} needs {step**2} channels, but there are {channels}")
        require((height % step == 0) & (width % step == 0), f"the stride {step} does not divide {height} x {width}")
        return (batch, channels * step**2, height // step, width // step)

    def reference(self, x: np.ndarray) -> np.ndarray:
        batch, channels, height, width = x.shape
        step = self.stride[0]
        corners = np.arange(channels // step**2 * height * width * step**2).reshape(-1, height * step, width * step)
        corners = corners[:, ::step, ::step]
        phases = [corners + n // step * width * step + n % step for n in range(-(-channels // len(corners)))]
        return x.reshape(batch, -1)[:, np.concatenate(phases)[:channels]].reshape(
            batch, -1, height // step, width // step
        )

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        step = self.stride[0]
        flat = k.reshape(x, (batch, channels * height * width))
        planes = channels // step**2

        def element(i: Index) -> Expr:
            phase = i[1] // planes
            row = (i[1] % planes * height + i[2]) * step + phase // step
            return flat.at(i[0], (row * width + i[3]) * step + phase % step)

        return k.reshape(k.map(x.shape, element, x.dtype), self.shapes(x))

    samples = (
        Sample(normal(2, 8, 4, 6), stride=(2, 2)),
        Sample(normal(1, 11, 3, 6), stride=(3, 3), types=[DType.f32]),
        Sample(normal(0, 4, 2, 2), stride=(2,), types=[DType.f32]),
    )
