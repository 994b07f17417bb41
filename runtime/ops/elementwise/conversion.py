"""Ops that change the element type."""

from __future__ import annotations

from dataclasses import field

import ml_dtypes
import numpy as np

from twinfer.runtime.choices import WRAPS, Choice, When
from twinfer.runtime.dtypes import NARROW, PLAIN, SIGNED, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, op
from twinfer.runtime.ops.samples import Sample, normal, wide
from twinfer.runtime.shapes import Shape, require
from twinfer.runtime.traits import Trait


@op()
class _Conversion(Op):
    """A conversion has nothing to compute, as every op's results are rounded to their declared type."""

    types = (*PLAIN, *NARROW)
    widens = False
    choices = (
        Choice("Floats round to nearest, ties to even.", When.FLOAT_RESULT),
        WRAPS,
        Choice(
            "A float becomes an integer by dropping its fraction and saturating, with NaN as 0.", When.FLOAT_TO_INTEGER
        ),
        Choice(
            "Too large a value is NaN in f8e4m3, and saturates in f8e8m0, f4e2m1 and nf4. The last two take NaN as 0.",
            When.BYTE_FLOAT_RESULT,
        ),
    )


def _check_conversion(source: DType, target: DType) -> DType:
    require((source is DType.string) == (target is DType.string), "strings cannot be converted")
    return target


@op(1)
class Convert(_Conversion):
    destination_type: DType

    traits = Trait.EXACT | Trait.BOUNDED_BY_INPUT

    def dtypes(self, x: DType) -> DType:
        return _check_conversion(x, self.destination_type)

    def shapes(self, x: Operand) -> Shape:
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return x

    samples = (
        Sample(normal(3, 7), destination_type=DType.f32),
        Sample(wide(5, 13).typed(DType.f32), destination_type=lambda dtype: dtype, differs="overflow and NaN"),
        Sample(wide(5, 13).typed(DType.i64), destination_type=lambda dtype: dtype, differs="integers out of range"),
    )


@op(1)
class ConvertLike(_Conversion):
    traits = Trait.EXACT
    types = PLAIN

    def dtypes(self, x: DType, like: DType) -> DType:
        return _check_conversion(x, like)

    def shapes(self, x: Operand, like: Operand) -> Shape:
        return x.shape

    def reference(self, x: np.ndarray, like: np.ndarray) -> np.ndarray:
        return x

    def lower(self, k: Builder, x: Tensor, like: Tensor) -> Tensor:
        return x

    samples = (Sample(normal(3, 7).typed(DType.i32), normal(2)), Sample(normal(5), normal(0).typed(DType.f64)))


@op(14)
class ConvertPromoteTypes(_Conversion):
    promote_unsafe: bool = False
    pytorch_scalar_promotion: bool = False
    u64_integer_promotion_target: DType = DType.f32
    scalar_inputs: tuple[bool, ...] = field(default=(False, False), metadata={"xml": None})
    """Types are settled before shapes, so the reader says which of the layer's input ports have no dimensions."""

    traits = Trait.EXACT
    types = PLAIN

    def dtypes(self, a: DType, b: DType) -> list[DType]:
        return [self._find_common_type(a, b, self.scalar_inputs)] * 2

    def shapes(self, a: Operand, b: Operand) -> list[Shape]:
        actual, stated = (
            self._find_common_type(a.dtype, b.dtype, s) for s in ((not a.rank, not b.rank), self.scalar_inputs)
        )
        require(actual is stated, f"the inputs' ranks promote to {actual}, but those of the layer's ports to {stated}")
        return [a.shape, b.shape]

    def reference(self, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        return [a, b]

    def lower(self, k: Builder, a: Tensor, b: Tensor) -> list[Tensor]:
        return [a, b]

    def _find_common_type(self, a: DType, b: DType, scalars: tuple[bool, ...]) -> DType:
        if a is b:
            return a
        require(not {a, b} & {DType.string, DType.nf4}, f"{a} and {b} have no common type")
        low, high = sorted((a, b), key=_rank_kind)
        if _rank_kind(low) < _rank_kind(high):
            common, is_safe = high, low is DType.boolean or high.bits >= 2 * low.bits
        elif self.pytorch_scalar_promotion and scalars[0] != scalars[1]:
            common = b if scalars[0] else a
            is_safe = common.bits >= max(a.bits, b.bits) and (common.kind != "unsigned" or a.kind == b.kind)
        else:
            fitting = (dtype for dtype in (a, b, *_WIDER) if _holds(dtype, a) and _holds(dtype, b))
            common = next(fitting, self.u64_integer_promotion_target)
            is_safe = _holds(a, b) or _holds(b, a)
        require(is_safe or self.promote_unsafe, f"promoting {a} and {b} to {common} needs promote_unsafe")
        return common

    samples = (
        Sample(normal(3, 7), normal(2).typed(DType.i16), promote_unsafe=True),
        Sample(normal(3, 7).typed(DType.u8), normal(), types=[DType.f32, DType.i32]),
        Sample(
            normal(),
            normal(5).typed(DType.i8),
            promote_unsafe=True,
            pytorch_scalar_promotion=True,
            scalar_inputs=(True, False),
            types=[DType.i32, DType.f32],
        ),
    )


_WIDER = (DType.i4, *sorted(SIGNED, key=lambda dtype: dtype.bits), DType.f16, DType.bf16, DType.f32, DType.f64)


def _rank_kind(dtype: DType) -> int:
    return dtype.is_number + dtype.is_float


def _holds(outer: DType, inner: DType) -> bool:
    """Tell whether two types are of one kind, and every value of the inner type is one of the outer."""
    if outer.is_float and inner.is_float:
        big, small = ml_dtypes.finfo(outer.numpy), ml_dtypes.finfo(inner.numpy)
        return bool(big.nmant >= small.nmant and big.nexp >= small.nexp)
    is_whole = outer.is_integer and inner.is_integer
    return is_whole and outer.limits[0] <= inner.limits[0] and inner.limits[1] <= outer.limits[1]
