"""Interpolate resizes a tensor one axis after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import Choice, Choices, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.interpreter import HostTensor, check_size
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.convolution.windows import require_between
from twinfer.runtime.ops.image import resampling
from twinfer.runtime.ops.image.resampling import AxisResize
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal, uniform
from twinfer.runtime.shapes import Dim, Shape, axes_of, choose, greatest, identical, least, require

Mode = Literal["nearest", "linear", "linear_onnx", "cubic", "bilinear_pillow", "bicubic_pillow", "area"]
Transform = Literal["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]

_NO_ANTIALIAS = "unlike its reference, it ignores antialias below rank 5"
_GRAIN = 1024
"""Blends of integers are first rounded to 1 / _GRAIN, so that a tie is one in every precision."""


class _Geometry(NamedTuple):
    pads: list[tuple[int, int]]
    resizes: list[AxisResize]
    shape: Shape


@op()
class _Resize(Op):
    mode: Mode
    antialias: bool = False
    pads_begin: tuple[int, ...] = ()
    pads_end: tuple[int, ...] = ()
    nearest_mode: Rounding = "round_prefer_floor"
    cube_coeff: float = -0.75

    types = (*FLOATS, DType.u8, DType.i8, DType.i32)
    choices: ClassVar[Choices] = (
        "A scale is read as the simplest fraction that rounds to it in f32, and pixels are chosen exactly.",
        Choice("Blends of integers round to nearest and saturate.", When.INTEGERS),
        (
            "`area` weighs pixels by how much of them is covered. As in OpenVINO, an axis whose length does not "
            "change is not resampled, whatever the scale and the mode."
        ),
    )

    def validate(self) -> None:
        require_between(0, pads_begin=self.pads_begin, pads_end=self.pads_end)

    def compute_geometry(self, x: Operand, *rest: Any) -> _Geometry:
        raise NotImplementedError

    def fit_axes(self, x: Operand, axes: Sequence[Dim], target: Operand, is_scale: bool, transform: str) -> _Geometry:
        require(target.size == len(axes), f"there are {target.size} sizes or scales for {len(axes)} axes")
        pads = list(zip(*(self.expand_pads(side, x.rank) for side in (self.pads_begin, self.pads_end)), strict=True))
        shape = [dim + sum(pad) for dim, pad in zip(x.shape, pads, strict=True)]
        resizes = []
        if self.mode == "area" or self._is_pillow:
            transform = "half_pixel"
        targets: list[Any] = _read_scales(target) if is_scale else target.ints()
        for axis, wanted in zip(axes_of(axes, x.rank), targets, strict=True):
            length = shape[axis]
            size = shape[axis] = _scale_length(length, *wanted) if is_scale else wanted
            require(size >= 0, f"axis {axis} cannot be resized to {size}")
            require((length > 0) | (size == 0), f"axis {axis} is empty, so cannot be resized to {size}")
            up, down = wanted if is_scale and not self._is_pillow else _reduce_ratio(size, length)
            resizes.append(AxisResize(axis, length, size, up, down, transform))
        return _Geometry(pads, sorted(resizes, key=lambda resize: -resize.axis), tuple(shape))

    def expand_pads(self, stated: Sequence[int], rank: int) -> list[int]:
        return [*stated, *[0] * rank][:rank]

    def is_antialiased(self, rank: int) -> bool:
        return self.mode == "linear" and self.antialias

    @property
    def _is_pillow(self) -> bool:
        return self.mode.endswith("pillow")

    def _list_passes(self, geometry: _Geometry) -> list[tuple[AxisResize, tuple[Dim, Dim] | None]]:
        """Return the axes that change, each with the ratio by which its filter widens, if it has one that does."""
        smooths = self.is_antialiased(len(geometry.shape)) and any(s.up < s.down for s in geometry.resizes)
        changing = [s for s in geometry.resizes if s.size != s.length]
        if self._is_pillow:
            return [(s, (greatest(s.down, s.up), s.up)) for s in changing]
        return [(s, (s.down, s.up) if smooths or self.mode == "area" else None) for s in changing]

    def reference(self, x: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        dtype = DType.of(x)
        geometry = self.compute_geometry(*(HostTensor(array, DType.of(array)) for array in (x, *rest)))
        check_size([dim + sum(pad) for dim, pad in zip(x.shape, geometry.pads, strict=True)], dtype)
        x = np.pad(x, geometry.pads) if x.ndim else x
        for resize, width in self._list_passes(geometry):
            source = _compute_coordinates(resize)
            if self.mode == "nearest":
                x = x.take(
                    self._round_nearest(source, bool(resize.up < resize.down)).astype(int), resize.axis, mode="clip"
                )
                continue
            x = np.moveaxis(self._blend(np.moveaxis(x, resize.axis, -1), source, width), -1, resize.axis)
            if self._is_pillow and dtype.is_integer:
                x = dtype.cast(np.trunc(np.rint(x * _GRAIN) / _GRAIN + np.copysign(0.5, x)))
        return np.rint(np.rint(x * _GRAIN) / _GRAIN) if dtype.is_integer and x.dtype.kind == "f" else x

    def _round_nearest(self, source: np.ndarray, shrinks: bool) -> np.ndarray:
        return {
            "round_prefer_floor": np.ceil(source - 0.5),
            "round_prefer_ceil": np.floor(source + 0.5),
            "floor": np.floor(source),
            "ceil": np.ceil(source),
            "simple": np.ceil(source) if shrinks else np.trunc(source),
        }[self.nearest_mode]

    def _blend(self, x: np.ndarray, source: np.ndarray, width: tuple[Any, Any] | None) -> Any:
        """Resample the last axis."""
        ratio = 1 if width is None else width[0] / width[1]
        radius = math.ceil(ratio * (2 if "cubic" in self.mode else 1))
        taps = np.floor(source).astype(int) + np.arange(1 - radius, 1 + radius)[:, None]
        weights = self._filter(np.abs(taps - source), ratio)
        if width is None:
            return sum(w * x.take(tap, -1, mode="clip") for w, tap in zip(weights, taps, strict=True))
        weights[(taps < 0) | (taps >= x.shape[-1]) | (np.abs(weights) < 1e-12)] = 0
        terms = (np.where(w, w * x.take(tap, -1, mode="clip"), 0) for w, tap in zip(weights, taps, strict=True))
        return sum(terms) / np.where(weights.any(0), weights.sum(0), 1)

    def _filter(self, distance: np.ndarray, ratio: float) -> np.ndarray:
        if self.mode == "area":
            return np.maximum(np.minimum(distance + 0.5, ratio / 2) - np.maximum(distance - 0.5, -ratio / 2), 0)
        t = distance / ratio
        return evaluate_cubic(t, self.cube_coeff) if "cubic" in self.mode else np.maximum(1 - t, 0)

    def lower(self, k: Builder, x: Tensor, *rest: Tensor) -> Tensor:
        geometry = self.compute_geometry(x, *rest)
        y = _pad(k, x, geometry.pads)
        passes = self._list_passes(geometry)
        if self.mode == "nearest" or not passes:
            for resize, _ in passes:
                y = resampling.resample_nearest(k, y, resize, self.nearest_mode)
            return y
        working = DType.f64 if x.dtype.bits > (32 if x.dtype.is_float else 16) else DType.f32
        kind = "cubic" if "cubic" in self.mode else self.mode
        for resize, width in passes:
            y = k.convert(y, working)
            if width is None:
                y = resampling.resample_blend(k, y, resize, self.cube_coeff if kind == "cubic" else None)
            else:
                y = resampling.resample_filtered(k, y, resize, kind, width, self.cube_coeff)
            if self._is_pillow and x.dtype.is_integer:
                y = k.convert(k.elementwise(lambda v: _snap(v) + fn.where(v < 0, -0.5, 0.5).to(v.type), y), x.dtype)
        return y if x.dtype.is_float or self._is_pillow else k.elementwise(lambda v: fn.rint(_snap(v)), y)


@op(1, name="Interpolate")
class Interpolate1(_Resize):
    axes: tuple[int, ...]
    align_corners: bool = True
    nearest_mode: Rounding = field(default="simple", metadata={"xml": None})

    promoted_inputs = (0,)
    choices = (
        _Resize.choices,
        Choice(
            "Version 1 follows OpenVINO too: sizes go with the axes in ascending order, and `linear` has no "
            "antialiasing below rank 5.",
            When.VERSION_1,
        ),
        "Without align_corners and pads it uses half-pixel coordinates, except on axes 2 and 3 of a rank of 4.",
    )

    def dtypes(self, x: DType, sizes: DType) -> DType:
        require_integers(sizes=sizes)
        return common_type(x, among=NUMBERS)

    def shapes(self, x: Operand, sizes: Operand) -> Shape:
        return self.compute_geometry(x, sizes).shape

    def compute_geometry(self, x: Operand, *rest: Any) -> _Geometry:
        axes = sorted(axes_of(self.axes, x.rank))
        is_plain_image = x.rank == 4 and axes == [2, 3]
        is_padded = any(self.pads_begin + self.pads_end)
        if self.align_corners:
            transform = "align_corners"
        elif self.mode in ("linear", "linear_onnx") and not is_plain_image and not is_padded:
            transform = "half_pixel"
        else:
            transform = "asymmetric"
        return self.fit_axes(x, axes, rest[0], False, transform)

    def is_antialiased(self, rank: int) -> bool:
        return rank >= 5 and super().is_antialiased(rank)

    def expand_pads(self, stated: Sequence[int], rank: int) -> list[int]:
        """Return a pad for each axis. A single number pads every resized axis."""
        if len(stated) != 1:
            return super().expand_pads(stated, rank)
        return list(placed([0] * rank, axes_of(self.axes, rank), [stated[0]] * len(self.axes)))

    samples = (
        Sample(normal(1, 2, 4, 7), fixed([9, 5]), axes=(2, 3), mode="linear", types=FLOATS),
        *(
            Sample(normal(1, 2, 4, 7), fixed([9, 5]), axes=(2, 3), mode=mode, align_corners=aligned, types=F32_ONLY)
            for mode, aligned in (("nearest", True), ("nearest", False), ("linear", False), ("cubic", False))
        ),
        Sample(
            normal(1, 2, 4, 7), fixed([9, 3]), axes=(2, 3), mode="area", types=F32_ONLY, differs="it has no area mode"
        ),
        Sample(
            normal(1, 2, 4, 3),
            fixed([9, 5]),
            axes=(2, 3),
            mode="linear",
            pads_begin=(1,),
            types=F32_ONLY,
            differs="it pads the batch axis with a single number, against the shape that it declares",
        ),
        Sample(normal(1, 2, 6, 7), fixed([3, 4]), axes=(3, 2), mode="linear", antialias=True, types=F32_ONLY),
        Sample(
            normal(1, 2, 3, 4, 2), fixed([5, 7, 3]), axes=(2, 3, 4), mode="linear", align_corners=False, types=F32_ONLY
        ),
    )


@op()
class _Transformed(_Resize):
    mode: Mode = "nearest"
    shape_calculation_mode: Literal["sizes", "scales"] = "sizes"
    coordinate_transformation_mode: Transform = "half_pixel"

    def infer_type(self, x: DType, target: DType, axes: DType | None = None) -> DType:
        if self.shape_calculation_mode == "scales":
            require(target.is_float, f"scales must be of a float type, not {target}")
        else:
            require_integers(sizes=target)
        require_integers(axes=axes)
        return common_type(x, among=NUMBERS)

    def fit_target(self, x: Operand, target: Operand, axes: Operand | None = None) -> _Geometry:
        chosen = range(x.rank) if axes is None else axes.ints()
        is_scale = self.shape_calculation_mode == "scales"
        return self.fit_axes(x, chosen, target, is_scale, self.coordinate_transformation_mode)


@op(4, name="Interpolate")
class Interpolate4(_Transformed):
    def _choose_target(self, sizes: Any, scales: Any) -> Any:
        return sizes if self.shape_calculation_mode == "sizes" else scales

    def dtypes(self, x: DType, sizes: DType, scales: DType, axes: DType | None = None) -> DType:
        return self.infer_type(x, self._choose_target(sizes, scales), axes)

    def shapes(self, x: Operand, sizes: Operand, scales: Operand, axes: Operand | None = None) -> Shape:
        return self.compute_geometry(x, sizes, scales, axes).shape

    def compute_geometry(self, x: Operand, *rest: Any) -> _Geometry:
        return self.fit_target(x, self._choose_target(*rest[:2]), *rest[2:])

    samples = (
        Sample(
            normal(1, 2, 4, 5),
            fixed([7, 3]),
            fixed([1, 1], DType.f32),
            fixed([2, 3]),
            mode="linear_onnx",
            shape_calculation_mode="sizes",
            types=FLOATS,
        ),
        Sample(
            normal(1, 2, 4, 5),
            fixed([1, 1, 1, 1]),
            fixed([1, 1, 2, 1.5], DType.f32),
            mode="nearest",
            shape_calculation_mode="scales",
        ),
    )


def _sample(mode: str, target: Sequence[float], transform: str = "half_pixel", **rest: Any) -> Sample:
    """Return a sample that resizes the two last axes of an image, by scales if they are floats."""
    is_scale = isinstance(target[0], float)
    return Sample(
        uniform(0, 100, 1, 2, 6, 10),
        fixed(target, DType.f32) if is_scale else given(target, DType.i64),
        fixed([2, 3]),
        mode=mode,
        shape_calculation_mode="scales" if is_scale else "sizes",
        coordinate_transformation_mode=transform,
        **{"types": F32_ONLY, **rest},
    )


@op(11)
class Interpolate(_Transformed):
    dtypes = _Transformed.infer_type

    def shapes(self, x: Operand, target: Operand, axes: Operand | None = None) -> Shape:
        return self.fit_target(x, target, axes).shape

    def compute_geometry(self, x: Operand, *rest: Any) -> _Geometry:
        return self.fit_target(x, *rest)

    samples = (
        _sample("nearest", [2.0, 2.0], "asymmetric", nearest_mode="floor", types=NUMBERS),
        _sample("nearest", [3, 16], nearest_mode="round_prefer_floor"),
        _sample("nearest", [11, 4], "align_corners", nearest_mode="round_prefer_ceil"),
        _sample("nearest", [1, 7], "pytorch_half_pixel", nearest_mode="ceil"),
        _sample("nearest", [1.7, 0.7], "tf_half_pixel_for_nn", nearest_mode="simple"),
        _sample("linear_onnx", [13, 7], types=None),
        _sample("linear_onnx", [1, 19], "align_corners"),
        _sample("linear", [0.6, 2.5], "asymmetric", pads_begin=(0, 0, 1, 0), pads_end=(0, 0, 2, 1)),
        _sample("linear", [4, 3], antialias=True, differs=_NO_ANTIALIAS),
        _sample("linear", [0.5, 2.5], "asymmetric", antialias=True, differs=_NO_ANTIALIAS),
        _sample("cubic", [9, 7], types=None),
        _sample("cubic", [0.8, 1.5], "pytorch_half_pixel", cube_coeff=-0.5),
        _sample("bilinear_pillow", [11, 3], types=(DType.f32, DType.u8)),
        _sample("bicubic_pillow", [0.5, 1.5], cube_coeff=-0.5, types=(DType.f32, DType.u8)),
        Sample(
            normal(1, 2, 3, 4, 5),
            fixed([7, 2, 6]),
            fixed([4, 2, 3]),
            mode="linear_onnx",
            shape_calculation_mode="sizes",
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 2, 7, 4, 9),
            fixed([3, 9, 4]),
            fixed([2, 3, 4]),
            mode="linear",
            antialias=True,
            shape_calculation_mode="sizes",
            types=F32_ONLY,
        ),
        Sample(normal(9), fixed([4]), mode="linear", shape_calculation_mode="sizes", types=F32_ONLY),
        Sample(normal(0, 2, 3), fixed([5]), fixed([2]), mode="nearest", shape_calculation_mode="sizes", types=F32_ONLY),
        _sample("cubic", [1.125, 1.5]),
        _sample("linear_onnx", [6, 15], "tf_half_pixel_for_nn"),
    )


def evaluate_cubic(t: np.ndarray, a: float) -> np.ndarray:
    """Return Keys' cubic convolution kernel, at distances that are not negative."""
    inner, outer = np.polyval([a + 2, -a - 3, 0, 1], t), a * np.polyval([1, -5, 8, -4], t)
    return np.select([t <= 1, t < 2], [inner, outer])


def _read_scales(scales: Operand) -> list[tuple[Dim, Dim]]:
    fractions = scales.fractions()
    for n, (up, _) in enumerate(fractions):
        if up < 0:
            raise OperandError(f"a scale must be finite and not negative, but one is {scales.array().flat[n]}")
    return [(greatest(up, 0), down) for up, down in fractions]


def _scale_length(length: Dim, up: Dim, down: Dim) -> Dim:
    """Scale a length and round down, but forgive a scale such as 0.333333 its missing millionth."""
    # With a small denominator, so little could not carry the product over a whole number.
    return (length * up + choose(down < 100, 0, least(length, 10**4) * down // 10**6)) // down


def _reduce_ratio(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    if isinstance(a, int) and isinstance(b, int) and a and b:
        return Fraction(a, b).as_integer_ratio()
    return (1, 1) if identical(a, b) else (a, b)


def _compute_coordinates(resize: AxisResize) -> np.ndarray:
    """Return each output's input coordinate. It is one division of whole numbers, so that a tie is exact."""
    _, length, size, up, down = map(int, resize[:5])
    n = np.arange(size, dtype=np.float64)
    centres = (n + 0.5) * down / up
    return {
        "half_pixel": centres - 0.5,
        "pytorch_half_pixel": centres - 0.5 if size > 1 else n,
        "asymmetric": n * down / up,
        "tf_half_pixel_for_nn": centres,
        "align_corners": n * (length - 1) / (size - 1) if size > 1 else n,
    }[resize.transform]


def _pad(k: Builder, x: Tensor, pads: Sequence[tuple[int, int]]) -> Tensor:
    def element(i: Index) -> Expr:
        index = [n - before for n, (before, _) in zip(i, pads, strict=True)]
        return x.at(*index, where=fn.every(map(fn.inside, index, x.shape)))

    shape = [dim + sum(pad) for dim, pad in zip(x.shape, pads, strict=True)]
    return k.map(shape, element, x.dtype) if any(map(sum, pads)) else x


def _snap(value: Expr) -> Expr:
    return fn.rint(value * _GRAIN) * (1 / _GRAIN)
