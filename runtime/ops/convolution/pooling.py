"""These ops give the greatest or the mean value of each window, whether the windows slide or tile the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, Literal

import ml_dtypes
import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import I64, U64, ZERO, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.convolution.windows import (
    LONGEST,
    WindowDim,
    Windowed,
    iter_tap_patches,
    locate_tap,
    require_between,
    require_spatial,
)
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, axis_of, ceil_div, choose, least, require
from twinfer.runtime.traits import Trait

_MAX_CHOICES = "NaN beats every number, and the first of equal values is taken."


@op()
class _Pool(Windowed):
    kernel: tuple[int, ...]
    rounding_type: Literal["floor", "ceil", "ceil_torch"] = "floor"

    types = (*FLOATS, DType.i32, DType.i64, DType.i8, DType.u8)
    promoted_inputs = (0,)

    def validate(self) -> None:
        super().validate()
        require_between(1, kernel=self.kernel)
        require_between(0, pads_begin=self.pads_begin, pads_end=self.pads_end)
        require(math.prod(self.kernel) <= LONGEST, f"the kernel {list(self.kernel)} is too large")
        self.fill_defaults(len(self.kernel))

    def place_kernel(self, shape: Sequence[Dim]) -> list[WindowDim]:
        require_spatial(len(shape))
        rank = len(shape) - 2
        require(len(self.kernel) == rank, f"kernel has {len(self.kernel)} values for {rank} spatial axes")
        return self.place_window(shape[2:], self.kernel, self.rounding_type)

    def infer_pooled_shape(self, shape: Sequence[Dim]) -> Shape:
        return (*shape[:2], *(dim.output_length for dim in self.place_kernel(shape)))


@op(1, 8, 14)
class MaxPool(_Pool):
    index_element_type: DType = DType.i64
    axis: int = 0

    traits = Trait.EXACT | Trait.SELECTS | Trait.BOUNDED_BY_INPUT
    widens = False
    choices = (
        f"{_MAX_CHOICES} As in OpenVINO, a window of only padding gives the type's least finite value, at the first "
        "index of its channel."
    )

    def validate(self) -> None:
        super().validate()
        if self._may_miss_input:  # the value of such a window is not one of the input's
            object.__setattr__(self, "traits", Trait.EXACT)

    @property
    def _may_miss_input(self) -> bool:
        """Tell whether some size of input leaves a window that holds only padding."""
        overhang = [stride - 1 if self.rounding_type == "ceil" else 0 for stride in self.strides]
        columns = zip(self.kernel, self.dilations, self.pads_begin, self.pads_end, overhang, strict=False)
        return any(step > 1 or max(before, after + extra) >= taps for taps, step, before, after, extra in columns)

    def _list_outputs(self, values: Any, positions: Any) -> list[Any]:
        return [values] if self.version == 1 else [values, positions]

    def dtypes(self, x: DType) -> list[DType]:
        return self._list_outputs(common_type(x, among=NUMBERS), check_index_type(self.index_element_type))

    def shapes(self, x: Operand) -> list[Shape]:
        axis_of(self.axis, x.rank)
        return self._list_outputs(self.infer_pooled_shape(x.shape), self.infer_pooled_shape(x.shape))

    def reference(self, x: np.ndarray) -> list[np.ndarray]:
        dims = self.place_kernel(x.shape)
        dtype = DType.of(x)
        lowest = -np.inf if dtype.is_float else dtype.limits[0]
        x = x.astype(np.float64) if dtype.is_float else x
        numbers = np.broadcast_to(np.arange(math.prod(x.shape[self.axis :])).reshape(x.shape[self.axis :]), x.shape)
        top, chosen = np.array(lowest, x.dtype), np.array(-1)
        for (_, patch), (_, number) in zip(
            iter_tap_patches(x, dims, lowest), iter_tap_patches(numbers, dims, -1), strict=True
        ):
            wins = (chosen < 0) | (patch > top) | (np.isnan(patch) & ~np.isnan(top))
            top, chosen = np.where(wins, patch, top), np.where(wins, number, chosen)
        first = numbers.min(tuple(range(2, x.ndim)), keepdims=True) if x.size else 0
        return self._list_outputs(
            np.where(chosen < 0, _get_least_finite(dtype), top), np.where(chosen < 0, first, chosen)
        )

    def lower(self, k: Builder, x: Tensor) -> list[Tensor]:
        dims = self.place_kernel(x.shape)

        def tap(i: Index, r: Index) -> tuple[Index, Expr]:
            return locate_tap(dims, i[2:], r)

        top, positions = _lower_max(
            k, x, self.infer_pooled_shape(x.shape), self.kernel, tap, axis_of(self.axis, x.rank)
        )

        def value(i: Index) -> Expr:
            meets_input = fn.every(count > 0 for count in map(_count_inside, dims, i[2:]))
            return fn.where(meets_input, top.at(*i), _get_least_finite(x.dtype))

        may_miss = x.dtype.is_float and (self._may_miss_input or x.is_empty)
        return self._list_outputs(k.map(top.shape, value, x.dtype) if may_miss else top, positions)

    samples = (
        Sample(normal(2, 3, 7, 8), kernel=(3, 3), strides=(2, 2), pads_begin=(1, 1), pads_end=(1, 0)),
        Sample(normal(1, 19, 6, 7), kernel=(2, 3), strides=(2, 2), rounding_type="ceil", types=F32_ONLY),
        Sample(normal(2, 2, 11), kernel=(4,), strides=(2,), auto_pad="same_lower", types=F32_ONLY),
        Sample(normal(1, 2, 4, 5, 6), kernel=(2, 2, 3), strides=(1, 2, 2), auto_pad="same_upper", types=F32_ONLY),
        Sample(
            normal(2, 2, 7, 6),
            kernel=(2, 2),
            dilations=(3, 2),
            axis=2,
            index_element_type=DType.i32,
            versions=(8, 14),
            types=F32_ONLY,
        ),
        Sample(
            normal(2, 2, 5, 6),
            kernel=(2, 3),
            strides=(2, 2),
            pads_begin=(1, 1),
            pads_end=(1, 1),
            rounding_type="ceil_torch",
            axis=-3,
            versions=(14,),
            types=F32_ONLY,
        ),
        Sample(
            wide(2, 2, 9),
            kernel=(2,),
            pads_begin=(3,),
            pads_end=(1,),
            versions=(14,),
            differs="NaN and infinities",
        ),
        Sample(normal(1, 2, 3, 4), kernel=(2, 2), strides=(1, 2), pads_end=(0, 1), rounding_type="ceil", types=FLOATS),
        Sample(normal(1, 2, 9), kernel=(2,), strides=(3,), auto_pad="same_upper", rounding_type="ceil", types=F32_ONLY),
        Sample(normal(0, 2, 5), kernel=(2,), auto_pad="valid", types=F32_ONLY),
    )


@op(1, 14, 16)
class AvgPool(_Pool):
    exclude_pad: bool = field(default=True, metadata={"xml": "exclude-pad"})

    traits = Trait.SUMS
    choices = (
        (
            "What a rounded-up window covers beyond the input counts as padding, unless no padding is stated. A "
            "mean of nothing is 0."
        ),
        Choice("Integers are summed in 64 bits, and their mean rounds to nearest, ties to even.", When.INTEGERS),
    )

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=NUMBERS)

    def shapes(self, x: Operand) -> Shape:
        return self.infer_pooled_shape(x.shape)

    @property
    def _counts_padding(self) -> bool:
        is_padded = any(self.pads_begin + self.pads_end) if self.is_explicit else self.auto_pad != "valid"
        return is_padded and not self.exclude_pad

    def reference(self, x: np.ndarray) -> np.ndarray:
        dims = self.place_kernel(x.shape)
        taps = iter_tap_patches(np.ones(x.shape[2:], int), dims, self._counts_padding)
        count = np.maximum(sum(patch for _, patch in taps), 1)
        if x.dtype.kind != "f":
            x = x.astype(f"{x.dtype.kind}8")
        total: Any = sum(patch for _, patch in iter_tap_patches(x, dims))
        if x.dtype.kind == "f":
            return total / count
        whole, rest = np.divmod(total, count.astype(x.dtype))
        return whole + (np.rint(whole % 2 + rest / count) > whole % 2)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        dims = self.place_kernel(x.shape)
        scalar = x.scalar if x.dtype.is_float else I64 if x.scalar.is_signed else U64

        def element(i: Index) -> Expr:
            def tap(r: Index) -> Expr:
                position, inside = locate_tap(dims, i[2:], r)
                return x.at(*i[:2], *position, where=inside).to(scalar)

            total = k.reduce("sum", self.kernel, tap)
            count = fn.maximum(indices.product(map(self._count, dims, i[2:])), 1).to(scalar)
            if scalar.is_float:
                return total / count
            whole = total // count
            return whole + (total % count * 2 + (whole & 1) > count).to(scalar)

        return k.map(self.infer_pooled_shape(x.shape), element)

    def _count(self, dim: WindowDim, place: Expr) -> Expr:
        return fn.as_expr(dim.taps) if self._counts_padding else _count_inside(dim, place)

    samples = (
        Sample(normal(2, 3, 7, 8), kernel=(3, 2), strides=(2, 2), pads_begin=(1, 1), pads_end=(1, 0), exclude_pad=True),
        Sample(normal(1, 19, 7, 7), kernel=(7, 7), types=F32_ONLY),
        Sample(
            normal(1, 2, 6, 7),
            kernel=(3, 3),
            strides=(2, 3),
            pads_begin=(1, 0),
            pads_end=(1, 1),
            rounding_type="ceil",
            exclude_pad=False,
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 2, 6, 8), kernel=(3, 3), strides=(2, 2), rounding_type="ceil", exclude_pad=False, types=F32_ONLY
        ),
        Sample(normal(2, 2, 11), kernel=(4,), strides=(2,), auto_pad="same_lower", exclude_pad=False, types=F32_ONLY),
        Sample(normal(1, 2, 4, 5, 6), kernel=(2, 2, 3), auto_pad="same_upper", exclude_pad=True, types=F32_ONLY),
        Sample(
            normal(2, 2, 5, 6),
            kernel=(2, 3),
            strides=(2, 2),
            pads_begin=(1, 1),
            pads_end=(1, 1),
            rounding_type="ceil_torch",
            versions=(14, 16),
            exclude_pad=False,
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 2, 9),
            kernel=(3,),
            dilations=(2,),
            pads_begin=(1,),
            pads_end=(2,),
            exclude_pad=True,
            versions=(16,),
            types=F32_ONLY,
        ),
        Sample(
            normal(1, 2, 4),
            kernel=(2,),
            pads_begin=(3,),
            pads_end=(0,),
            exclude_pad=True,
            types=F32_ONLY,
            differs="it refuses windows of only padding",
        ),
        Sample(normal(0, 2, 5), kernel=(2,), auto_pad="valid", types=F32_ONLY),
    )


@op()
class _Adaptive(Op):
    """Cell n of m covers the input from n / m to (n + 1) / m of its length, rounded outwards."""

    promoted_inputs = (0,)
    cast_inputs = ((1, DType.i64),)

    def infer_pooled_shape(self, x: Operand, size: Operand) -> Shape:
        require_spatial(x.rank)
        require(size.size == x.rank - 2, f"output_shape must hold {x.rank - 2} spatial sizes, not {size.size}")
        for length, cells in zip(x.shape[2:], size.ints(), strict=True):
            require(cells >= 0, f"output_shape holds {cells}")
            require((length > 0) | (cells == 0), "the input has an empty spatial axis")
        return (*x.shape[:2], *size.ints())

    def infer_pooled_type(self, x: DType, size: DType) -> DType:
        require_integers(output_shape=size)
        return common_type(x, among=FLOATS)


class _Cells:
    """This treats an adaptive pool's cells as windows of one size whose last taps may be masked."""

    def __init__(self, x: Tensor, shape: Shape) -> None:
        self.axes = list(zip(x.shape[2:], shape[2:], strict=True))
        self.window = [
            least(ceil_div(length, cells) + choose(length % cells == 0, 0, 1), length) for length, cells in self.axes
        ]

    def find_bounds(self, i: Index) -> list[tuple[Expr, Expr]]:
        pairs = zip(i[2:], self.axes, strict=True)
        return [(n * length // cells, ((n + 1) * length + cells - 1) // cells) for n, (length, cells) in pairs]

    def locate_tap(self, i: Index, r: Index) -> tuple[Index, Expr]:
        pairs = [(start + tap, end) for (start, end), tap in zip(self.find_bounds(i), r, strict=True)]
        return tuple(position for position, _ in pairs), fn.every(position < end for position, end in pairs)


@op(8)
class AdaptiveAvgPool(_Adaptive):
    traits = Trait.SUMS
    dtypes = _Adaptive.infer_pooled_type
    shapes = _Adaptive.infer_pooled_shape

    def reference(self, x: np.ndarray, size: np.ndarray) -> np.ndarray:
        for axis, cells in enumerate(size.ravel().tolist(), 2):
            x = np.stack([part.mean(axis) for part in _split_cells(x, axis, cells)], axis)
        return x

    def lower(self, k: Builder, x: Tensor, size: Tensor) -> Tensor:
        shape = self.infer_pooled_shape(x, size)
        cells = _Cells(x, shape)

        def element(i: Index) -> Expr:
            def value(r: Index) -> Expr:
                position, inside = cells.locate_tap(i, r)
                return x.at(*i[:2], *position, where=inside)

            count = indices.product(end - start for start, end in cells.find_bounds(i))
            return k.reduce("sum", cells.window, value) / count.to(x.scalar)

        return k.map(shape, element)

    samples = (
        Sample(normal(2, 3, 7, 10), fixed([3, 4])),
        Sample(normal(1, 19, 7, 7), fixed([1, 1]), types=F32_ONLY),
        Sample(normal(2, 2, 3), given([7], DType.i32), types=F32_ONLY),
        Sample(normal(1, 2, 4, 5, 6), fixed([2, 3, 6]), types=F32_ONLY),
        Sample(normal(0, 2, 4), fixed([2]), types=F32_ONLY),
    )


@op(8)
class AdaptiveMaxPool(_Adaptive):
    index_element_type: DType = DType.i64

    traits = Trait.EXACT | Trait.SELECTS | Trait.BOUNDED_BY_INPUT
    choices = _MAX_CHOICES

    def dtypes(self, x: DType, size: DType) -> list[DType]:
        return [self.infer_pooled_type(x, size), check_index_type(self.index_element_type)]

    def shapes(self, x: Operand, size: Operand) -> list[Shape]:
        return [self.infer_pooled_shape(x, size)] * 2

    def reference(self, x: np.ndarray, size: np.ndarray) -> list[np.ndarray]:
        numbers = np.broadcast_to(np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
        # The last axis goes first, so that a tie is won in row-major order.
        for axis, cells in reversed(list(enumerate(size.ravel().tolist(), 2))):
            winners = [part.argmax(axis, keepdims=True) for part in _split_cells(x, axis, cells)]
            x, numbers = (
                np.concatenate(
                    [
                        np.take_along_axis(*pair, axis)
                        for pair in zip(_split_cells(whole, axis, cells), winners, strict=True)
                    ],
                    axis,
                )
                for whole in (x, numbers)
            )
        return [x, numbers]

    def lower(self, k: Builder, x: Tensor, size: Tensor) -> list[Tensor]:
        shape = self.infer_pooled_shape(x, size)
        cells = _Cells(x, shape)
        return _lower_max(k, x, shape, cells.window, cells.locate_tap, 2)

    samples = (
        *(Sample(*s.feeds, types=s.types, index_element_type=DType.i32) for s in AdaptiveAvgPool.samples),
        Sample(wide(2, 2, 5, 3), fixed([2, 2]), types=F32_ONLY, differs="NaN, and it refuses i64 indices"),
    )


def check_index_type(dtype: DType) -> DType:
    require(dtype in (DType.i32, DType.i64), f"index_element_type must be i32 or i64, not {dtype}")
    return dtype


def _get_least_finite(dtype: DType) -> Any:
    return float(ml_dtypes.finfo(dtype.numpy).min) if dtype.is_float else dtype.limits[0]


def _count_inside(dim: WindowDim, place: Expr) -> Expr:
    """Count the taps of one window that fall inside the input, along one axis."""
    if dim.stays_inside:
        return fn.as_expr(dim.taps)
    start = dim.locate(place, 0)
    first, end = (fn.clamp(ceil_div(edge - start, dim.dilation), 0, dim.taps) for edge in (0, dim.length))
    return end - first


def _split_cells(x: np.ndarray, axis: int, cells: int) -> list[np.ndarray]:
    edges = np.arange(cells + 1) * x.shape[axis] / cells
    return [x.take(range(math.floor(start), math.ceil(end)), axis) for start, end in itertools.pairwise(edges)]


def _lower_max(
    k: Builder,
    x: Tensor,
    shape: Shape,
    window: Sequence[Dim],
    tap: Callable[[Index, Index], tuple[Index, Expr]],
    axis: int,
) -> list[Tensor]:
    """Return each window's greatest value, and its row-major position among the axes from `axis` on."""

    def value(i: Index, r: Index) -> Expr:
        position, inside = tap(i, r)
        return x.at(*i[:2], *position, where=inside, other=fn.identity("max", x.scalar))

    top = k.map(shape, lambda i: k.reduce("max", window, lambda r: value(i, r)), x.dtype)
    count = indices.product(x.extents[axis:])

    def winner(i: Index) -> Expr:
        def candidate(r: Index) -> Expr:
            (position, inside), patch = tap(i, r), value(i, r)
            number = indices.flatten((*i[:2], *position), x.extents).to(I64)
            return fn.where(inside & (patch.eq(top.at(*i)) | fn.isnan(patch)), number, I64.greatest)

        first = k.reduce("min", window, candidate)
        channel_start = indices.flatten((*i[:2], *[ZERO] * len(window)), x.extents).to(I64)
        return fn.where(first.eq(I64.greatest), channel_start, first) % fn.maximum(count, 1).to(I64)

    return [top, k.map(shape, winner)]
