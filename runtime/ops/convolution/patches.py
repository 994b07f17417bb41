"""These ops cut an image into the patches under a sliding window (im2col), or add such patches up again."""

from __future__ import annotations

from typing import Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.indices import flatten, unflatten
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, common_type, op
from twinfer.runtime.ops.convolution.windows import (
    WindowDim,
    Windowed,
    iter_tap_patches,
    iter_tap_slices,
    locate_tap,
    require_between,
)
from twinfer.runtime.ops.movement.base import Movement, blank, edge, listed, require_controls
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Shape, require, same, volume
from twinfer.runtime.traits import Trait


@op(3)
class ExtractImagePatches(Movement):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    rates: tuple[int, ...]
    auto_pad: Literal["valid", "same_upper", "same_lower"]

    traits = Trait.COPY | Trait.BOUNDED_BY_INPUT

    def validate(self) -> None:
        require(len(self.sizes) == len(self.strides) == len(self.rates) == 2, "sizes, strides and rates are pairs")
        require_between(1, sizes=self.sizes, strides=self.strides, rates=self.rates)

    def _place(self, shape: Shape) -> list[WindowDim]:
        require(len(shape) == 4, f"the input must have rank 4, not {len(shape)}")
        window = Windowed(strides=self.strides, dilations=self.rates, auto_pad=self.auto_pad)
        return window.place_window(shape[2:], self.sizes)

    def shapes(self, x: Operand) -> Shape:
        grid = [dim.output_length for dim in self._place(x.shape)]
        return (x.shape[0], volume(self.sizes) * x.shape[1], *grid)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([patch for _, patch in iter_tap_patches(x, self._place(x.shape), blank(x))], axis=1)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        dims = self._place(x.shape)

        def element(i: Index) -> Expr:
            *taps, channel = unflatten(i[1], [fn.as_expr(extent) for extent in (*self.sizes, x.shape[1])])
            source, exists = locate_tap(dims, i[2:], tuple(taps))
            return x.at(i[0], channel, *source, where=exists)

        return k.map(self.shapes(x), element, x.dtype)

    samples = (
        Sample(wide(2, 3, 7, 6), sizes=(3, 2), strides=(2, 3), rates=(1, 2), auto_pad="valid"),
        edge(normal(1, 2, 6, 7), sizes=(4, 2), strides=(1, 2), rates=(1, 1), auto_pad="same_upper"),
        edge(normal(1, 2, 6, 7), sizes=(2, 2), strides=(1, 2), rates=(3, 1), auto_pad="same_lower"),
        edge(normal(0, 2, 3, 3), sizes=(2, 2), strides=(1, 1), rates=(1, 1), auto_pad="valid"),
    )


@op(15)
class Col2Im(Windowed):
    promoted_inputs = (0,)
    types = NUMBERS

    def validate(self) -> None:
        super().validate()
        self.fill_defaults(2)

    def dtypes(self, x: DType, *controls: DType) -> DType:
        require_controls(controls, first=1)
        return common_type(x, among=NUMBERS)

    def _place(self, size: Operand, kernel: Operand) -> list[WindowDim]:
        lengths, window = listed(size, "output_size"), [int(taps) for taps in listed(kernel, "kernel_size")]
        require(len(lengths) == len(window) == 2, "output_size and kernel_size must have two values each")
        return self.place_window(lengths, window)

    def shapes(self, x: Operand, size: Operand, kernel: Operand) -> Shape:
        require(x.rank in (2, 3), f"the input must have rank 2 or 3, not {x.rank}")
        dims = self._place(size, kernel)
        taps = volume(dim.taps for dim in dims)
        require(x.shape[-2] % taps == 0, f"{x.shape[-2]} rows do not divide into kernels of {taps}")
        same(x.shape[-1], volume(dim.output_length for dim in dims), "the numbers of blocks given and needed")
        return (*x.shape[:-2], x.shape[-2] // taps, *(dim.length for dim in dims))

    def reference(self, x: np.ndarray, size: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        dims = self.place_window(size.tolist(), kernel.tolist())
        blocks = x.reshape(*x.shape[:-2], -1, *kernel.tolist(), *(dim.output_length for dim in dims))
        blocks = np.moveaxis(blocks, (-4, -3), (-2, -1))
        image = np.zeros((*blocks.shape[:-4], *size.tolist()), x.dtype)
        for tap, sources, targets in iter_tap_slices(dims):
            image[targets] += blocks[tap][sources]
        return image

    def lower(self, k: Builder, x: Tensor, size: Tensor, kernel: Tensor) -> Tensor:
        dims = self._place(size, kernel)
        shape = self.shapes(x, size, kernel)
        window = [dim.taps for dim in dims]
        grid = [fn.as_expr(dim.output_length) for dim in dims]

        def share(i: Index, taps: Index) -> Expr:
            block, hits = [], []
            for n, tap, dim in zip(i[-2:], taps, dims, strict=True):
                distance = n - dim.locate(0, tap)
                block.append(distance // dim.stride)
                hits.append((distance % dim.stride).eq(0) & fn.inside(block[-1], dim.output_length))
            row = flatten((i[-3], *taps), [fn.as_expr(extent) for extent in (shape[-3], *window)])
            return x.at(*i[:-3], row, flatten(block, grid), where=fn.every(hits))

        return k.map(shape, lambda i: k.reduce("sum", window, lambda taps: share(i, taps)))

    samples = (
        Sample(normal(2, 12, 12), fixed([4, 6]), fixed([2, 3])),
        edge(
            normal(8, 12),
            given([7, 6], DType.i32),
            fixed([2, 2], DType.i32),
            strides=(2, 3),
            dilations=(2, 1),
            pads_begin=(1, 0),
            pads_end=(1, 2),
        ),
        edge(normal(0, 4, 4), fixed([3, 3]), fixed([2, 2])),
    )
