"""These ops are the convolutions: forward and transposed, plain and in groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import Choice, Choices, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, common_type, op, require_integers
from twinfer.runtime.ops.convolution.windows import (
    WindowDim,
    Windowed,
    dilate,
    expand_per_axis,
    iter_tap_patches,
    iter_tap_slices,
    locate_tap,
    require_between,
    require_spatial,
)
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, integers, normal, wide
from twinfer.runtime.shapes import Dim, Shape, ceil_div, greatest, require, same
from twinfer.runtime.traits import Trait


@op()
class _GroupedConvolution(Windowed):
    """A plain convolution is treated as one group."""

    is_grouped: ClassVar[bool] = False

    types = (*FLOATS, DType.i32, DType.i64, DType.i8, DType.u8)
    choices: ClassVar[Choices] = Choice("Integer sums wrap.", When.OVERFLOW)

    def split_groups(self, x: Sequence[Dim], w: Sequence[Dim], inputs_at: int) -> tuple[Any, Any]:
        """Return the shapes of the input and the weights, each with an axis for the groups."""
        require_spatial(len(x))
        rank = len(x) + self.is_grouped
        require(len(w) == rank, f"the weights must have rank {rank} for an input of rank {len(x)}, not {len(w)}")
        weights = tuple(w) if self.is_grouped else (1, *w)
        same(x[1], weights[0] * weights[inputs_at], "the channels of the input and of the weights")
        return (x[0], weights[0], weights[inputs_at], *x[2:]), weights


@op()
class _Forward(_GroupedConvolution):
    traits = Trait.PRODUCT | Trait.ALL_DATA

    def dtypes(self, x: DType, w: DType) -> DType:
        return common_type(x, w, among=NUMBERS)

    def shapes(self, x: Operand, w: Operand) -> Shape:
        _, (groups, outputs, _, *window) = self.split_groups(x.shape, w.shape, 2)
        return (x.shape[0], groups * outputs, *(dim.output_length for dim in self.place_window(x.shape[2:], window)))

    def reference(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        x_shape, w_shape = self.split_groups(x.shape, w.shape, 2)
        x, w = x.reshape(x_shape), w.reshape(w_shape)
        y: Any = sum(
            _mix_channels(w[tap], patch)
            for tap, patch in iter_tap_patches(x, self.place_window(x.shape[3:], w.shape[3:]))
        )
        return y.reshape(len(y), -1, *y.shape[3:])

    def lower(self, k: Builder, x: Tensor, w: Tensor) -> Tensor:
        x_shape, w_shape = self.split_groups(x.shape, w.shape, 2)
        dims = self.place_window(x_shape[3:], w_shape[3:])
        y = _convolve(k, k.reshape(x, x_shape), k.reshape(w, w_shape), dims)
        return k.reshape(y, self.shapes(x, w))


@op(1)
class Convolution(_Forward):
    samples = (
        Sample(normal(2, 3, 7, 6), normal(5, 3, 3, 2).const(), pads_begin=(1, 0), pads_end=(2, 1), strides=(2, 1)),
        Sample(normal(1, 19, 5, 7), normal(37, 19, 1, 1).const(), types=F32_ONLY),
        Sample(normal(1, 16, 9, 9), normal(32, 16, 3, 3).const(), pads_begin=(1, 1), pads_end=(1, 1), types=F32_ONLY),
        Sample(normal(2, 2, 17), normal(3, 2, 4), dilations=(2,), strides=(3,), auto_pad="same_upper", types=F32_ONLY),
        Sample(normal(1, 2, 6, 7), normal(4, 2, 2, 4).const(), auto_pad="same_lower", strides=(1, 2), types=F32_ONLY),
        Sample(normal(1, 2, 4, 5, 6), normal(3, 2, 2, 3, 2), auto_pad="valid", pads_begin=(1, 1, 1), types=F32_ONLY),
        Sample(normal(1, 2, 1), normal(1, 2, 2), pads_begin=(4,), pads_end=(3,), types=F32_ONLY),
        Sample(normal(0, 3, 5, 5), normal(4, 3, 3, 3).const(), types=F32_ONLY),
        Sample(normal(2, 0, 5), normal(4, 0, 3), types=F32_ONLY, differs="it leaves a sum over no channels unwritten"),
    )


@op(1)
class GroupConvolution(_Forward):
    is_grouped = True

    samples = (
        Sample(normal(2, 6, 7, 6), normal(2, 5, 3, 3, 2).const(), pads_begin=(1, 0), pads_end=(2, 1), strides=(2, 1)),
        Sample(
            normal(1, 19, 8, 9), normal(19, 1, 1, 3, 3).const(), auto_pad="same_upper", strides=(2, 2), types=F32_ONLY
        ),
        Sample(normal(2, 3, 11), normal(3, 2, 1, 3), dilations=(3,), auto_pad="same_lower", types=F32_ONLY),
        Sample(normal(1, 4, 3, 4, 5), normal(2, 1, 2, 2, 2, 2), types=F32_ONLY),
        Sample(normal(0, 4, 5), normal(2, 3, 2, 3).const(), types=F32_ONLY),
    )


@op(1)
class BinaryConvolution(Windowed):
    mode: Literal["xnor-popcount"] = "xnor-popcount"
    pad_value: float = 0.0

    choices = (
        "An input above 0 counts as +1, and any other as -1. As OpenVINO's converters write them and its CPU plugin "
        "reads them, and unlike its reference, the weights start at the lowest bit of each byte, so must fill whole "
        "bytes, and padding counts as the sign of pad_value, so as nothing if that is 0."
    )

    def dtypes(self, x: DType, w: DType) -> DType:
        require(w is DType.u1, f"the weights must be u1, not {w}")
        return common_type(x, among=NUMBERS)

    def shapes(self, x: Operand, w: Operand) -> Shape:
        require(w.size % 8 == 0, f"{w.size} weights of one bit do not fill whole bytes")
        plain = Convolution(**{field.name: getattr(self, field.name) for field in fields(Windowed)})
        return plain.shapes(x, w)

    def reference(self, x: np.ndarray, w: np.ndarray) -> Any:
        bits = np.unpackbits(np.packbits(w), bitorder="little").reshape(w.shape)
        x_signs = np.where(x > 0, 1.0, -1.0)[:, None]
        w_signs = np.where(bits, 1.0, -1.0)[None]
        taps = iter_tap_patches(x_signs, self.place_window(x.shape[2:], w.shape[2:]), np.sign(self.pad_value))
        return sum(_mix_channels(w_signs[tap], patch)[:, 0] for tap, patch in taps)

    def lower(self, k: Builder, x: Tensor, w: Tensor) -> Tensor:
        octets = k.reshape(w, (w.size // 8, 8))
        bits = k.map(octets.shape, lambda i: octets.at(i[0], 7 - i[1]))
        x_signs, w_signs = (k.elementwise(lambda v: fn.where(v > 0, 1.0, -1.0), t) for t in (x, bits))
        y = _convolve(
            k,
            k.reshape(x_signs, (x.shape[0], 1, *x.shape[1:])),
            k.reshape(w_signs, (1, *w.shape)),
            self.place_window(x.shape[2:], w.shape[2:]),
            1 if self.pad_value > 0 else -1 if self.pad_value < 0 else 0,
        )
        return k.reshape(y, self.shapes(x, w))

    samples = tuple(
        Sample(
            given(np.arange(540).reshape(2, 9, 6, 5) ** 2 % 7 % 2),
            integers(0, 2, 4, 9, 3, 2, dtype=DType.u1).const(),
            pads_begin=(1, 2),
            pads_end=(1, 0),
            strides=(2, 1),
            pad_value=value,
            differs="its CPU plugin misreads an input that no FakeQuantize has packed",
        )
        for value in (0.0, 1.0, -1.0)
    )


@op()
class _Transposed(_GroupedConvolution):
    output_padding: tuple[int, ...] = ()

    traits = Trait.PRODUCT
    choices = (
        (
            "As in OpenVINO, an output_shape sets the padding only with same_upper or same_lower. Otherwise "
            "pads_begin holds, and the end is cut. An output_shape larger than the full result adds zeros at the "
            "end."
        ),
        _GroupedConvolution.choices,
    )

    def validate(self) -> None:
        super().validate()
        require_between(0, output_padding=self.output_padding)

    def dtypes(self, x: DType, w: DType, size: DType | None = None) -> DType:
        require_integers(output_shape=size)
        return common_type(x, w, among=NUMBERS)

    def shapes(self, x: Operand, w: Operand, size: Operand | None = None) -> Shape:
        _, (groups, _, outputs, *window) = self.split_groups(x.shape, w.shape, 1)
        dims = self._place_over_output(x.shape[2:], window, None if size is None else size.ints())
        return (x.shape[0], groups * outputs, *(dim.length for dim in dims))

    def _place_over_output(
        self, input_lengths: Sequence[Dim], window: Sequence[Dim], lengths: Sequence[Dim] | None
    ) -> list[WindowDim]:
        """Return the window as it slides over the output, where it takes one place for each element of the input."""
        rank = len(input_lengths)
        dims = []
        require(lengths is None or len(lengths) == rank, f"output_shape must hold {rank} spatial sizes")
        extras = expand_per_axis("output_padding", self.output_padding, rank, 0)
        before: Dim
        for axis, (stride, dilation, before, after) in enumerate(self.list_settings(rank)):
            require(window[axis] > 0, "the window is empty")
            full = (input_lengths[axis] - 1) * stride + dilate(window[axis], dilation) + extras[axis]
            length = full - before - after if lengths is None else lengths[axis]
            require(length >= 0, f"the output would be {length} long")
            if lengths is not None and self.auto_pad in ("same_upper", "same_lower", "auto"):
                total = greatest(full - length, 0)
                before = total // 2 if self.auto_pad == "same_lower" else total - total // 2
            dims.append(WindowDim(length, window[axis], stride, dilation, before, input_lengths[axis]))
        return dims

    def reference(self, x: np.ndarray, w: np.ndarray, size: np.ndarray | None = None) -> np.ndarray:
        x_shape, w_shape = self.split_groups(x.shape, w.shape, 1)
        x = x.reshape(x_shape)
        w = w.reshape(w_shape).swapaxes(1, 2)
        dims = self._place_over_output(x.shape[3:], w.shape[3:], None if size is None else size.ravel().tolist())
        y = np.zeros((len(x), *w.shape[:2], *(dim.length for dim in dims)), x.dtype)
        for tap, sources, targets in iter_tap_slices(dims):
            y[targets] += _mix_channels(w[tap], x[sources])
        return y.reshape(len(y), -1, *y.shape[3:])

    def lower(self, k: Builder, x: Tensor, w: Tensor, size: Tensor | None = None) -> Tensor:
        x_shape, w_shape = self.split_groups(x.shape, w.shape, 1)
        dims = self._place_over_output(x_shape[3:], w_shape[3:], None if size is None else size.ints())
        y = _convolve_transposed(k, k.reshape(x, x_shape), k.reshape(w, w_shape), dims)
        return k.reshape(y, self.shapes(x, w, size))


@op(1)
class ConvolutionBackpropData(_Transposed):
    samples = (
        Sample(normal(2, 3, 4, 5), normal(3, 5, 3, 2).const(), strides=(2, 3), pads_begin=(1, 0), pads_end=(0, 1)),
        Sample(normal(1, 9, 5, 4), normal(9, 7, 4, 4).const(), strides=(2, 2), output_padding=(1, 0), types=F32_ONLY),
        Sample(normal(1, 2, 5, 4), normal(2, 3, 3, 3), strides=(1, 3), dilations=(2, 2), types=F32_ONLY),
        Sample(normal(1, 2, 2, 3, 4), normal(2, 1, 2, 2, 3), strides=(2, 1, 2), auto_pad="same_upper", types=F32_ONLY),
        Sample(
            normal(2, 2, 5),
            normal(2, 3, 3),
            fixed([10], DType.i32),
            strides=(2,),
            auto_pad="same_upper",
            types=F32_ONLY,
        ),
        Sample(normal(2, 2, 5), normal(2, 3, 3), fixed([8]), strides=(2,), auto_pad="same_lower", types=F32_ONLY),
        Sample(
            normal(1, 2, 5),
            normal(2, 3, 3),
            fixed([9]),
            strides=(2,),
            pads_begin=(2,),
            pads_end=(0,),
            types=F32_ONLY,
        ),
        Sample(normal(1, 2, 4), normal(2, 3, 3), fixed([10]), strides=(2,), auto_pad="same_upper", types=F32_ONLY),
        Sample(
            normal(1, 2, 4),
            normal(2, 3, 4),
            given([7], DType.i64),
            strides=(2,),
            auto_pad="same_upper",
            types=F32_ONLY,
            differs="it needs a constant output_shape",
        ),
        Sample(wide(1, 2, 9), normal(2, 5, 3).const(), strides=(2,), types=F32_ONLY, differs="infinities"),
        Sample(normal(0, 2, 5), normal(2, 3, 3).const(), types=F32_ONLY),
    )


@op(1)
class GroupConvolutionBackpropData(_Transposed):
    is_grouped = True

    samples = (
        Sample(normal(2, 6, 4, 3), normal(2, 3, 5, 3, 2).const(), strides=(2, 1), pads_begin=(1, 0), pads_end=(1, 1)),
        Sample(normal(1, 5, 7), normal(5, 1, 1, 4), fixed([14]), strides=(2,), auto_pad="same_lower", types=F32_ONLY),
        Sample(normal(1, 4, 2, 3, 2), normal(2, 2, 1, 2, 2, 2), dilations=(1, 2, 1), types=F32_ONLY),
    )


def _mix_channels(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Apply weights [group, out, in] at each place of x [batch, group, in, ...]."""
    places = x.shape[3:]
    product = np.ascontiguousarray(weights) @ x.reshape(*x.shape[:3], math.prod(places))
    return product.reshape(*product.shape[:3], *places)


def _convolve(k: Builder, x: Tensor, w: Tensor, dims: Sequence[WindowDim], padding: int = 0) -> Tensor:
    """Convolve x [batch, group, in, ...] with w [group, out, in, ...] as an implicit GEMM, with no im2col buffer."""

    def element(i: Index) -> Expr:
        def pixel(r: Index) -> Expr:
            position, inside = locate_tap(dims, i[3:], r[1:])
            return x.at(*i[:2], r[0], *position, where=inside, other=padding)

        return k.dot(w.shape[2:], pixel, lambda r: w.at(*i[1:3], *r))

    return k.map((x.shape[0], *w.shape[:2], *(dim.output_length for dim in dims)), element)


def _convolve_transposed(k: Builder, x: Tensor, w: Tensor, dims: Sequence[WindowDim]) -> Tensor:
    """Lower the transpose of `_convolve`, with w as [group, in, out, ...].

    Outputs that lie a whole stride apart meet the same taps. So each phase of the stride is a forward
    convolution with a smaller window, and no time goes on the zeros that a strided input would hold.
    """
    rank = len(dims)
    inner = [_place_phase(dim) for dim in dims]

    def phased(i: Index) -> Expr:
        def taps(r: Index) -> tuple[list[Expr], Expr]:
            """Return the taps and whether they exist. Mask both sides by that, lest an infinity meet a zero."""
            found, exists = [], []
            for dim, part, phase, tap in zip(dims, inner, i[3 : 3 + rank], r[1:], strict=True):
                offset = (part.taps - 1 - tap) * part.dilation * dim.stride + phase
                found.append(offset // dim.dilation)
                exists += [(offset % dim.dilation).eq(0), found[-1] < dim.taps]
            return found, fn.every(exists)

        def pixel(r: Index) -> Expr:
            position, inside = locate_tap(inner, i[3 + rank :], r[1:])
            return x.at(*i[:2], r[0], *position, where=inside & taps(r)[1])

        def weight(r: Index) -> Expr:
            position, exists = taps(r)
            return w.at(i[1], r[0], i[2], *position, where=exists)

        return k.dot([w.shape[1], *(part.taps for part in inner)], pixel, weight)

    y = k.map(
        (*x.shape[:2], w.shape[2], *(dim.stride for dim in dims), *(part.output_length for part in inner)), phased
    )

    def element(i: Index) -> Expr:
        places = [(o + dim.before % dim.stride, dim.stride) for o, dim in zip(i[3:], dims, strict=True)]
        return y.at(*i[:3], *(p % stride for p, stride in places), *(p // stride for p, stride in places))

    return k.map((*y.shape[:3], *(dim.length for dim in dims)), element)


def _place_phase(dim: WindowDim) -> WindowDim:
    """Return the forward window that gives every `stride`th element of a transposed convolution's output."""
    dilation = dim.dilation if dim.stride == 1 else 1
    taps = ceil_div(dilate(dim.taps, dim.dilation), dim.stride * dilation)
    before = (taps - 1) * dilation - dim.before // dim.stride
    output_length = ceil_div(dim.length + dim.before % dim.stride, dim.stride)
    return WindowDim(dim.output_length, taps, 1, dilation, before, output_length)
