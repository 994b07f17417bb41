"""GridSample and DeformableConvolution sample an image wherever another tensor says."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import Any, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.convolution.windows import Windowed, require_between
from twinfer.runtime.ops.image.interpolation import evaluate_cubic
from twinfer.runtime.ops.image.pixels import Plane, read_pixels, sample_bilinear, sample_clamped
from twinfer.runtime.ops.image.resampling import compute_cubic_weights
from twinfer.runtime.ops.samples import F32_ONLY, Sample, given, normal, uniform
from twinfer.runtime.shapes import Dim, Shape, greatest, require, same, same_shape
from twinfer.runtime.traits import Trait

_CUBE = -0.75
_FAR = 2.0**22
"""Coordinates are clamped to this, where f32 can still tell neighbouring pixels apart."""


@op(9)
class GridSample(Op):
    align_corners: bool = False
    mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"

    traits = Trait.ALL_DATA
    choices = (
        (
            "align_corners puts -1 and 1 on the centres of the outermost pixels. `nearest` finds its pixel in f32, "
            "with ties to even."
        ),
        Choice("A NaN coordinate lies far before the image.", When.NAN),
        Choice("Blends of integers drop their fraction.", When.INTEGERS),
    )

    def dtypes(self, x: DType, grid: DType) -> DType:
        require(grid.is_float, f"the grid must be of a float type, not {grid}")
        return common_type(x, among=(*NUMBERS, DType.boolean))

    def shapes(self, x: Operand, grid: Operand) -> Shape:
        require(x.rank == grid.rank == 4, f"the image and the grid must have rank 4, not {x.rank} and {grid.rank}")
        require(grid.shape[3] == 2, f"the grid must hold pairs, but its shape is {list(grid.shape)}")
        return (same(x.shape[0], grid.shape[0], "the batch sizes"), x.shape[1], *grid.shape[1:3])

    def reference(self, x: np.ndarray, grid: np.ndarray) -> Any:
        rows, columns = (
            self._compute_taps(grid[:, None, ..., 1], x.shape[2]),
            self._compute_taps(grid[:, None, ..., 0], x.shape[3]),
        )
        leading = np.ogrid[: len(x), : x.shape[1], :1, :1][:2]
        if self.mode == "nearest":
            return read_pixels(x, rows[0][0], columns[0][0], *leading)
        return sum(a * b * read_pixels(x, r, c, *leading) for (r, a), (c, b) in itertools.product(rows, columns))

    def _compute_taps(self, grid: np.ndarray, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the pixels that count along one axis, each with its weight."""
        grid = grid.astype(np.float32) if self.mode == "nearest" else grid
        at = (grid + 1) / 2 * (length - 1) if self.align_corners else ((grid + 1) * length - 1) / 2
        at = np.nan_to_num(at, nan=-_FAR).clip(-_FAR, _FAR)
        steps = {"bilinear": (0, 1), "bicubic": (-1, 0, 1, 2)}
        taps = [np.rint(at)] if self.mode == "nearest" else [np.floor(at) + step for step in steps[self.mode]]
        weights = [
            evaluate_cubic(abs(at - tap), _CUBE) if self.mode == "bicubic" else 1 - abs(at - tap) for tap in taps
        ]
        if self.padding_mode == "border":
            taps = [tap.clip(0, length - 1) for tap in taps]
        elif self.padding_mode == "reflection" and length:
            there = np.arange(length)
            cycle = np.concatenate([there, there[-2:0:-1] if self.align_corners else there[::-1]])
            taps = [cycle[tap.astype(int) % len(cycle)] for tap in taps]
        return list(zip(taps, weights, strict=True))

    def lower(self, k: Builder, x: Tensor, grid: Tensor) -> Tensor:
        is_wide = grid.dtype is DType.f64 or x.dtype.bits > (32 if x.dtype.is_float else 16)
        points = k.convert(grid, DType.f64 if is_wide and self.mode != "nearest" else DType.f32)

        def element(i: Index) -> Expr:
            plane = Plane(x, *i[:2])
            y, across = (self._unnormalise(points.at(i[0], *i[2:], 3 - axis), x.shape[axis]) for axis in (2, 3))
            if self.mode == "nearest":
                return plane.at(self._pad_index(fn.rint(y), x.shape[2]), self._pad_index(fn.rint(across), x.shape[3]))
            pairs = itertools.product(self._lower_taps(y, x.shape[2]), self._lower_taps(across, x.shape[3]))
            return reduce(Expr.__add__, (a * b * plane.at(r, c).to(a.type) for (r, a), (c, b) in pairs))

        return k.map(self.shapes(x, grid), element)

    def _unnormalise(self, value: Expr, length: Dim) -> Expr:
        at = (value + 1) * 0.5 * (length - 1) if self.align_corners else ((value + 1) * length - 1) * 0.5
        return fn.where(fn.isnan(at), -_FAR, fn.clamp(at, -_FAR, _FAR))

    def _lower_taps(self, at: Expr, length: Dim) -> list[tuple[Expr, Expr]]:
        left = fn.floor(at)
        t = at - left
        weights = enumerate(compute_cubic_weights(t, _CUBE), -1) if self.mode == "bicubic" else enumerate([1 - t, t])
        return [(self._pad_index(left + step, length), weight) for step, weight in weights]

    def _pad_index(self, whole: Expr, length: Dim) -> Expr:
        index = whole.to(INDEX)
        if self.padding_mode != "reflection":
            return fn.clamp(index, 0, length - 1) if self.padding_mode == "border" else index
        period = greatest(2 * (length - 1 if self.align_corners else length), 1)
        mirror = period if self.align_corners else period - 1
        return fn.minimum(index % period, mirror - index % period)

    samples = (
        Sample(normal(2, 3, 5, 7), uniform(-1.2, 1.2, 2, 4, 9, 2)),
        *(
            Sample(
                normal(2, 2, 4, 5),
                uniform(-3, 3, 2, 3, 7, 2),
                mode=mode,
                padding_mode=padding,
                align_corners=aligned,
                types=F32_ONLY,
            )
            for mode, padding, aligned in (
                ("bilinear", "border", True),
                ("bilinear", "reflection", False),
                ("bicubic", "zeros", True),
                ("bicubic", "border", False),
                ("bicubic", "reflection", True),
                ("nearest", "zeros", False),
                ("nearest", "reflection", True),
            )
        ),
        Sample(
            normal(1, 2, 1, 5),
            uniform(-2, 2, 1, 3, 3, 2).typed(DType.f32),
            mode="nearest",
            padding_mode="border",
            types=[DType.i32, DType.u8, DType.i64],
        ),
        Sample(
            normal(1, 2, 3, 3),
            given([[[[np.nan, 0], [np.inf, 0.5], [0, -1e30]]]]),
            padding_mode="reflection",
            types=F32_ONLY,
            differs="coordinates that are not finite",
        ),
        Sample(normal(1, 2, 0, 3), uniform(-1, 1, 1, 2, 2, 2), padding_mode="border", types=F32_ONLY),
    )


@op(1, 8)
class DeformableConvolution(Windowed):
    group: int = 1
    deformable_group: int = 1
    bilinear_interpolation_pad: bool = False

    types = (*FLOATS, DType.i32)
    promoted_inputs = (0, 1, 2, 3)
    traits = Trait.ALL_DATA
    choices = (
        "A point a whole pixel or more outside the input reads 0, as does one at NaN. "
        "As in OpenVINO, so does any point before the first row or column, unless bilinear_interpolation_pad is set."
    )

    def validate(self) -> None:
        super().validate()
        require_between(1, group=self.group, deformable_group=self.deformable_group)

    def dtypes(self, x: DType, offsets: DType, w: DType, mask: DType | None = None) -> DType:
        return common_type(x, offsets, w, mask, among=NUMBERS)

    def shapes(self, x: Operand, offsets: Operand, w: Operand, mask: Operand | None = None) -> Shape:
        require(x.rank == w.rank == 4, f"the input and the weights must have rank 4, not {x.rank} and {w.rank}")
        same(x.shape[1], w.shape[1] * self.group, "the channels of the input and of the weights")
        require(w.shape[0] % self.group == 0, f"{w.shape[0]} filters do not make {self.group} groups")
        parts = self.deformable_group
        require(x.shape[1] % parts == 0, f"{x.shape[1]} channels do not make {parts} deformable groups")
        output_size = [dim.output_length for dim in self.place_window(x.shape[2:], w.shape[2:])]
        for name, operand, each in (("offsets", offsets, 2), ("mask", mask, 1)):
            if operand is not None:
                needed = (x.shape[0], parts * w.shape[2] * w.shape[3] * each, *output_size)
                same_shape(operand.shape, needed, f"the shape of the {name} and the one needed")
        return (x.shape[0], w.shape[0], *output_size)

    def reference(
        self, x: np.ndarray, offsets: np.ndarray, w: np.ndarray, mask: np.ndarray | None = None
    ) -> np.ndarray:
        batch, channels = x.shape[:2]
        output_size = offsets.shape[2:]
        parts = self.deformable_group
        dims = self.place_window(x.shape[2:], w.shape[2:])
        sample = sample_bilinear if self.bilinear_interpolation_pad else sample_clamped
        images = x.reshape(batch, parts, channels // parts, *x.shape[2:])
        offsets = offsets.reshape(batch, parts, 1, *w.shape[2:], 2, *output_size)
        n, part, channel, *places = np.ogrid[:batch, :parts, : channels // parts, : output_size[0], : output_size[1]]
        origins = [place * dim.stride - dim.before for place, dim in zip(places, dims, strict=True)]
        total = np.zeros((batch, self.group, len(w) // self.group, output_size[0] * output_size[1]), x.dtype)
        for tap in np.ndindex(w.shape[2:]):
            y, across = (origins[a] + tap[a] * dims[a].dilation + offsets[:, :, :, *tap, a] for a in (0, 1))
            least = np.minimum(y, across)
            has_begun = least > -1 if self.bilinear_interpolation_pad else least >= 0
            is_near = has_begun & (y < x.shape[2]) & (across < x.shape[3])
            patch = sample(images, y, across, is_near, n, part, channel).astype(x.dtype)
            if mask is not None:
                patch *= mask.reshape(batch, parts, 1, *w.shape[2:], *output_size)[:, :, :, *tap]
            filters = w[..., *tap].reshape(*total.shape[1:3], w.shape[1])
            total += filters @ patch.reshape(batch, self.group, w.shape[1], total.shape[3])
        return total.reshape(batch, len(w), *output_size)

    def lower(self, k: Builder, x: Tensor, offsets: Tensor, w: Tensor, mask: Tensor | None = None) -> Tensor:
        shape = self.shapes(x, offsets, w, mask)
        dims = self.place_window(x.shape[2:], w.shape[2:])
        batch, _, *output_size = shape
        window = w.shape[2:]
        parts = self.deformable_group
        each = x.shape[1] // parts

        def sample_tap(i: Index) -> Expr:
            n, part, channel, *tap = i[:5]
            plane = Plane(x, n, part * each + channel)
            point = (part * window[0] + tap[0]) * window[1] + tap[1]
            y, across = (
                dims[a].locate(i[5 + a], tap[a]).to(x.scalar if x.dtype.is_float else INDEX)
                + offsets.at(n, 2 * point + a, *i[5:]).to(x.scalar if x.dtype.is_float else INDEX)
                for a in (0, 1)
            )
            if x.dtype.is_float:
                sample = plane.sample_bilinear if self.bilinear_interpolation_pad else plane.sample_clamped
                starts = [v > -1 if self.bilinear_interpolation_pad else v >= 0 for v in (y, across)]
                value = sample(y, across, fn.every([*starts, y < x.shape[2], across < x.shape[3]]))
            else:
                value = plane.at(y, across)
            return value if mask is None else value * mask.at(n, point, *i[5:])

        patch = k.map((batch, parts, each, *window, *output_size), sample_tap)
        patch = k.reshape(patch, (batch, self.group, *w.shape[1:], *output_size))
        filters = k.reshape(w, (self.group, shape[1] // self.group, *w.shape[1:]))

        def element(i: Index) -> Expr:
            return k.dot(w.shape[1:], lambda r: patch.at(*i[:2], *r, *i[3:]), lambda r: filters.at(*i[1:3], *r))

        return k.reshape(k.map((batch, *filters.shape[:2], *output_size), element), shape)

    samples = (
        Sample(
            normal(2, 3, 5, 6),
            normal(2, 12, 5, 3),
            normal(5, 3, 3, 2).const(),
            strides=(1, 2),
            pads_begin=(1, 1),
            pads_end=(1, 0),
            versions=(1,),
        ),
        Sample(normal(1, 2, 4, 4), uniform(0, 2, 1, 8, 3, 3), normal(5, 2, 2, 2).const(), versions=(8,)),
        Sample(
            normal(1, 2, 4, 4),
            normal(1, 8, 3, 3),
            normal(1, 2, 2, 2),
            versions=(8,),
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 4, 5, 5),
            normal(1, 16, 5, 5),
            normal(6, 2, 2, 2).const(),
            uniform(0, 1, 1, 8, 5, 5),
            group=2,
            deformable_group=2,
            dilations=(2, 1),
            auto_pad="same_upper",
            bilinear_interpolation_pad=True,
            versions=(8,),
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 1, 2, 2),
            given([[[[np.nan, 0], [1e30, 0.5]], [[0, -np.inf], [0, 0.5]]]]),
            normal(2, 1, 1, 1),
            types=F32_ONLY,
            differs="offsets that are not finite",
        ),
        Sample(normal(0, 1, 2, 2), normal(0, 2, 2, 2), normal(2, 1, 1, 1), types=F32_ONLY),
    )
