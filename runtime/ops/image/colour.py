"""These ops convert between RGB and the YUV formats that keep one chroma pair for each 2 x 2 pixels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import I32, Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.samples import Sample, uniform
from twinfer.runtime.shapes import Dim, Shape, require, same_shape
from twinfer.runtime.traits import Trait

# In thousandths, so that bytes are converted exactly.
_TO_RGB = ((1164, 0, 1596), (1164, -391, -813), (1164, 2018, 0))
_TO_YUV = ((257, 504, 98), (-148, -291, 439), (439, -368, -71))
_ZERO_YUV = (16, 128, 128)


@op()
class _Colour(Op):
    channel_step: ClassVar[int] = 1
    """The step through the channels is 1 for RGB, and -1 for BGR."""

    types = (*FLOATS, DType.u8)
    choices = "Bytes round to nearest, ties up."


@op()
class _FromYuv(_Colour):
    chroma_planes: ClassVar[int]

    traits = Trait.ALL_DATA

    def dtypes(self, *planes: DType) -> DType:
        counts = (1, 1 + self.chroma_planes)
        require(len(planes) in counts, f"takes {counts[0]} or {counts[1]} inputs, not {len(planes)}")
        return common_type(*planes, among=self.types)

    def shapes(self, y: Operand, *chroma: Operand) -> Shape:
        batch, height, width = _check_image(y, 1)
        if not chroma:
            require(height % 3 == 0, f"a single plane's height must be a multiple of 3, not {height}")
            height = height // 3 * 2
        _require_even(height, width)
        for plane in chroma:
            needed = (batch, height // 2, width // 2, 2 // self.chroma_planes)
            same_shape(plane.shape, needed, "the shape of a chroma plane and the one needed")
        return (batch, height, width, 3)

    def reference(self, y: np.ndarray, *chroma: np.ndarray) -> np.ndarray:
        if not chroma:
            y, rest = np.split(y, [y.shape[1] // 3 * 2], 1)
            chroma = tuple(
                rest.reshape(len(y), self.chroma_planes, y.shape[1] // 2, y.shape[2] // 2, -1).swapaxes(0, 1)
            )
        yuv = np.concatenate([y, np.concatenate(chroma, 3).repeat(2, 1).repeat(2, 2)], 3)
        return _round_levels((yuv - np.array(_ZERO_YUV)) @ np.transpose(_TO_RGB) / 1000, y)[..., :: self.channel_step]

    def lower(self, k: Builder, y: Tensor, *chroma: Tensor) -> Tensor:
        batch, height, width, _ = shape = self.shapes(y, *chroma)
        flat = k.reshape(y, (batch, y.shape[1] * width))
        each = 2 // self.chroma_planes

        def read_chroma(n: Expr, row: Expr, column: Expr) -> list[Expr]:
            places = [divmod(which, each) for which in (0, 1)]
            if chroma:
                return [chroma[plane].at(n, row, column, component) for plane, component in places]
            rows = [(plane * (height // 2) + row, component) for plane, component in places]
            return [
                flat.at(n, height * width + (r * (width // 2) + column) * each + component) for r, component in rows
            ]

        def element(i: Index) -> Expr:
            values = [y.at(*i[:3], 0), *read_chroma(i[0], i[1] // 2, i[2] // 2)]
            yuv = [_widen(value) - zero for value, zero in zip(values, _ZERO_YUV, strict=True)]
            return _lower_level(fn.pick(i[3], [_mix(yuv, row) for row in _TO_RGB[:: self.channel_step]]), 1000)

        return k.map(shape, element)


@op(8)
class NV12toRGB(_FromYuv):
    chroma_planes = 1

    samples = (
        Sample(uniform(0, 256, 2, 9, 10, 1)),
        Sample(uniform(0, 256, 2, 2, 6, 1), uniform(0, 256, 2, 1, 3, 2)),
        Sample(uniform(0, 256, 0, 3, 2, 1), types=[DType.u8]),
    )


@op(8)
class NV12toBGR(NV12toRGB):
    channel_step = -1


@op(8)
class I420toRGB(_FromYuv):
    chroma_planes = 2

    samples = (
        Sample(uniform(0, 256, 2, 9, 10, 1)),
        Sample(uniform(0, 256, 2, 2, 6, 1), uniform(0, 256, 2, 1, 3, 1), uniform(0, 256, 2, 1, 3, 1)),
    )


@op(8)
class I420toBGR(I420toRGB):
    channel_step = -1


@op(17)
class RGBtoNV12(_Colour):
    single_plane: bool = True

    choices = f"Chroma is the mean over its four pixels. {_Colour.choices}"

    def dtypes(self, x: DType) -> list[DType]:
        return [common_type(x, among=self.types)] * (1 if self.single_plane else 2)

    def shapes(self, x: Operand) -> list[Shape]:
        batch, height, width = _check_image(x, 3)
        _require_even(height, width)
        if self.single_plane:
            return [(batch, height + height // 2, width, 1)]
        return [(batch, height, width, 1), (batch, height // 2, width // 2, 2)]

    def reference(self, x: np.ndarray) -> list[np.ndarray]:
        batch, height, width, _ = x.shape
        yuv = _round_levels(x[..., :: self.channel_step] @ np.transpose(_TO_YUV) / 1000 + _ZERO_YUV, x)
        y = yuv[..., :1]
        uv = _round_levels(yuv[..., 1:].reshape(batch, height // 2, 2, width // 2, 2, 2).mean((2, 4)), x)
        return [np.concatenate([y, uv.reshape(batch, -1, width, 1)], 1)] if self.single_plane else [y, uv]

    def lower(self, k: Builder, x: Tensor) -> list[Tensor]:
        batch, height, width, _ = x.shape

        def yuv(n: Expr, row: Expr, column: Expr) -> list[Expr]:
            rgb = [_widen(x.at(n, row, column, c)) for c in range(3)[:: self.channel_step]]
            return [
                _lower_level(_mix(rgb, weights) + zero * 1000, 1000)
                for weights, zero in zip(_TO_YUV, _ZERO_YUV, strict=True)
            ]

        def chroma(i: Index) -> Expr:
            block = (fn.pick(i[3], yuv(i[0], 2 * i[1] + dy, 2 * i[2] + dx)[1:]) for dy, dx in np.ndindex(2, 2))
            return _lower_level(reduce(Expr.__add__, block), 4)

        y = k.map((batch, height, width, 1), lambda i: yuv(*i[:3])[0])
        uv = k.map((batch, height // 2, width // 2, 2), chroma)

        def stack_planes(i: Index) -> Expr:
            below = uv.at(i[0], i[1] - height, i[2] // 2, i[2] % 2, where=i[1] >= height)
            return y.at(*i, where=i[1] < height, other=below)

        return [k.map(self.shapes(x)[0], stack_planes)] if self.single_plane else [y, uv]

    samples = tuple(
        Sample(uniform(0, 256, 2, 6, 10, 3), single_plane=single, differs="its CPU plugin cannot run this op")
        for single in (True, False)
    )


@op(17)
class BGRtoNV12(RGBtoNV12):
    channel_step = -1


def _check_image(x: Operand, channels: int) -> Shape:
    message = f"the image must have the shape [N, H, W, {channels}], not {list(x.shape)}"
    require(x.rank == 4, message)
    require(x.shape[3] == channels, message)
    return x.shape[:3]


def _require_even(height: Dim, width: Dim) -> None:
    require((height % 2 == 0) & (width % 2 == 0), f"the image's size must be even, not {height} x {width}")


def _round_levels(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.clip(values if like.dtype.kind == "f" else np.floor(values.round(6) + 0.5), 0, 255)


def _widen(value: Expr) -> Expr:
    return value if value.type.is_float else value.to(I32)


def _mix(values: Sequence[Expr], weights: Sequence[int]) -> Expr:
    return reduce(Expr.__add__, (value * weight for value, weight in zip(values, weights, strict=True)))


def _lower_level(scaled: Expr, unit: int) -> Expr:
    return fn.clamp(scaled / unit if scaled.type.is_float else (scaled + unit // 2) // unit, 0, 255)
