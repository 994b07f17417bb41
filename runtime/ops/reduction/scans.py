"""Running sums and histograms."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, F64, INDEX, Expr
from twinfer.runtime.choices import WRAPS, Choice, When
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal, uniform, wide
from twinfer.runtime.shapes import Shape, axis_of, require
from twinfer.runtime.traits import Trait


@op(3)
class CumSum(Op):
    exclusive: bool = False
    reverse: bool = False

    traits = Trait.SUMS
    promoted_inputs = (0,)
    types = NUMBERS
    choices = (WRAPS, Choice("Narrow floats are summed in f32.", When.NARROW_FLOAT_RESULT))

    def dtypes(self, x: DType, axis: DType | None = None) -> DType:
        require_integers(axis=axis)
        return common_type(x, among=ANY_NUMBER)

    def shapes(self, x: Operand, axis: Operand | None = None) -> Shape:
        axis_of(axis.item() if axis else 0, x.rank)
        return x.shape

    def reference(self, x: np.ndarray, axis: np.ndarray | None = None) -> np.ndarray:
        along = 0 if axis is None else axis.item()
        order = slice(None, None, -1 if self.reverse else 1)
        rows = np.moveaxis(x, along, 0)[order]
        terms = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]]) if self.exclusive else rows
        return np.moveaxis(np.cumsum(terms, 0)[order], 0, along)

    def lower(self, k: Builder, x: Tensor, axis: Tensor | None = None) -> Tensor:
        along = axis_of(axis.item() if axis else 0, x.rank)
        length = x.shape[along]
        back = 1 if self.reverse else -1

        def previous(source: Tensor, i: Index) -> Expr:
            return source.at(*placed(i, [along], [i[along] + back]), where=fn.inside(i[along] + back, length))

        def writes(current: Tensor, row: Index, step: Index) -> Write:
            i = placed(row, [along], [length - 1 - step[0] if self.reverse else step[0]])
            return Write(i, previous(current, i) + current.at(*i))

        terms = k.map(x.shape, lambda i: previous(x, i) if self.exclusive else x.at(*i))
        return k.update(terms, placed(x.shape, [along], [1]), [length], writes)

    samples = (
        Sample(normal(3, 19), fixed(-1)),
        Sample(normal(5, 3, 2), exclusive=True, types=F32_ONLY, differs="it needs the axis"),
        Sample(normal(2, 7, 3), fixed(1, DType.i32), reverse=True, types=F32_ONLY),
        Sample(normal(2, 7, 3), given(1, DType.i64), reverse=True, exclusive=True, types=F32_ONLY),
        Sample(uniform(0, 2, 4099), fixed(0), types=[DType.f16]),
        Sample(wide(4, 5), fixed(0), exclusive=True, differs=AT_THE_LIMITS),
        Sample(normal(2, 0), fixed(1), types=F32_ONLY),
    )


def _binning_type(dtype: DType) -> DType:
    return DType.f32 if dtype.is_float and dtype is not DType.f64 else DType.f64


@op(17)
class Histc(Op):
    bins: int = 100
    min: float = 0.0
    max: float = 0.0
    preserve_input_type: bool = True

    types = NUMBERS
    widens = False
    choices = (
        Choice("Integers are binned in f64, and narrow floats in f32.", When.INTEGERS),
        "A count too large for an integer type wraps.",
    )

    def validate(self) -> None:
        require(self.bins >= 1, f"bins must be positive, not {self.bins}")
        require(-math.inf < self.min <= self.max < math.inf, f"the range from {self.min} to {self.max} is not valid")

    def dtypes(self, x: DType) -> DType:
        own = common_type(x, among=ANY_NUMBER)
        return own if self.preserve_input_type else DType.i32

    def shapes(self, x: Operand) -> Shape:
        return (self.bins,)

    def reference(self, x: np.ndarray) -> np.ndarray:
        values = _binning_type(DType.of(x)).cast(x).reshape(-1)
        found = [values.min(), values.max()] if self.min == self.max and x.size else [self.min, self.max]
        low, high = self._widen_range(found, DType.of(x))
        inside = values[(values >= low) & (values <= high)]
        bins = DType.i64.cast((inside - low) * low.dtype.type(self.bins) / (high - low))
        return np.bincount(np.minimum(bins, self.bins - 1), minlength=self.bins)

    def drive(self, machine: Machine, x: Held) -> Held:
        """Count in kernels, after the host has checked the range: a bad one is an error."""
        takes_data = self.min == self.max and 0 not in x.shape
        found = machine.apply(_Extremes(), x)[0].array() if takes_data else [self.min, self.max]
        # They go as bits, since a device without doubles takes no f64 tensor.
        bits = DType.u64 if _binning_type(x.dtype) is DType.f64 else DType.u32
        limits = machine.hold(self._widen_range(found, x.dtype).view(bits.numpy), bits)
        return machine.apply(_Counts(bins=self.bins, output_type=self.dtypes(x.dtype)), x, limits, fixed=[1])[0]

    def _widen_range(self, found: ArrayLike, dtype: DType) -> np.ndarray:
        limits = _binning_type(dtype).cast(found)
        if limits[0] == limits[1] and self.min == self.max:
            outwards = np.array([-1, 1], limits.dtype)
            beside = np.nextafter(limits, outwards * np.inf)
            limits = np.where(np.abs(beside - limits) > 1, beside, limits + outwards)
        is_sound = np.isfinite(limits).all() and limits[0] < limits[1]
        require(is_sound, f"the range must be finite and not empty, but runs from {limits[0]} to {limits[1]}")
        return limits

    samples = (
        Sample(normal(3, 37), bins=7),
        Sample(given([1, 2, 1, 3, 4]), bins=4, min=0.0, max=3.0, preserve_input_type=False),
        Sample(wide(41), bins=5, min=-2.0, max=3.0, types=FLOATS),
        Sample(given(5), bins=3, types=F32_ONLY),
        Sample(given([1e30, 1e30]), bins=4, types=F32_ONLY),
        Sample(normal(0, 3), bins=2, types=F32_ONLY),
    )


@op()
class _Extremes(Op):
    def shapes(self, x: Operand) -> Shape:
        return (2,)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        low, high = (k.reduce_axes(kind, x, range(x.rank), keep=False) for kind in ("min", "max"))
        return k.map([2], lambda i: fn.where(i[0].eq(0), low.at(), high.at()))


@op()
class _Counts(Op):
    bins: int
    output_type: DType

    def dtypes(self, x: DType, limits: DType) -> DType:
        return self.output_type

    def shapes(self, x: Operand, limits: Operand) -> Shape:
        return (self.bins,)

    def lower(self, k: Builder, x: Tensor, limits: Tensor) -> Tensor:
        def bin_of(value: Expr) -> Expr:
            v = value.to(F64 if limits.dtype is DType.u64 else F32)
            low, high = (fn.bitcast(limits.at(end), v.type) for end in (0, 1))
            number = fn.clamp(((v - low) * self.bins / (high - low)).to(INDEX), 0, self.bins - 1)
            return fn.where((v >= low) & (v <= high), number, -1)

        numbers = k.elementwise(bin_of, x)

        def writes(counts: Tensor, _: Index, i: Index) -> Write:
            number = numbers.at(*i).to(INDEX)
            return Write([number], counts.at(number, where=number >= 0) + 1, number >= 0)

        return k.update(k.map([self.bins], lambda _: 0), [], x.shape, writes)
