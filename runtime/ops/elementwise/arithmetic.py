"""Arithmetic on two tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import WRAPS, Choice, Choices, When
from twinfer.runtime.dtypes import FLOATS, INTEGERS, NUMBERS, SIGNED, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import op
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS, Binary
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal, uniform, wide
from twinfer.runtime.traits import Trait


@op()
class _Arithmetic(Binary):
    accepts = ANY_NUMBER
    types = NUMBERS
    choices: ClassVar[Choices] = WRAPS


@op(1)
class Add(_Arithmetic):
    traits = Trait.ALL_DATA | Trait.ADDS
    formula, element = np.add, operator.add

    samples = (
        *Binary.samples,
        Sample(normal(), normal(), types=F32_ONLY),
        Sample(normal(2, 0, 3), normal(1, 3), types=F32_ONLY),
        Sample(normal(2, 1, 2, 1, 2, 1, 2, 1, 3), normal(2, 1, 2, 1, 2, 1, 2, 1).const(), types=F32_ONLY),
        Sample(normal(2, 3, 4, 5), normal(4, 5), auto_broadcast="pdpd", broadcast_axis=-1, types=F32_ONLY),
        Sample(normal(2, 3, 4, 5), normal(3, 1), auto_broadcast="pdpd", broadcast_axis=1, types=F32_ONLY),
    )


@op(1)
class Subtract(_Arithmetic):
    traits = Trait.ALL_DATA | Trait.ADDS
    formula, element = np.subtract, operator.sub


@op(1)
class Multiply(_Arithmetic):
    traits = Trait.ALL_DATA
    formula, element = np.multiply, operator.mul


@op(1)
class SquaredDifference(_Arithmetic):
    traits = Trait.GROWS | Trait.ALL_DATA

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.square(a - b)

    def element(self, a: Expr, b: Expr) -> Expr:
        return (a - b) * (a - b)


@op(1)
class Maximum(_Arithmetic):
    traits = Trait.EXACT | Trait.ALL_DATA
    formula, element = np.maximum, staticmethod(fn.maximum)
    choices = Choice("NaN on either side gives NaN.", When.NAN)


@op(1)
class Minimum(_Arithmetic):
    traits = Trait.EXACT | Trait.ALL_DATA
    formula, element = np.minimum, staticmethod(fn.minimum)
    choices = Maximum.choices


@op()
class _Division(_Arithmetic):
    choices = (
        Choice("An integer divided by zero gives 0, with a remainder of 0.", When.ZERO_DIVISOR),
        Choice("The least integer divided by -1 wraps.", When.LEAST_INTEGER),
    )

    samples: ClassVar[Sequence[Sample]] = (
        Sample(normal(2, 1, 19), uniform(1, 4, 3, 1)),
        Sample(given([7, -7, 7, -7, 6, 0]), given([2, 2, -2, -2, -3, -5]), types=[DType.f32, *SIGNED]),
        Sample(wide(67), wide(67), auto_broadcast="none", differs=AT_THE_LIMITS),
        Sample(wide(11, 1), given([0, -1, 3]), types=SIGNED, differs="division by zero is undefined"),
    )


@op(1)
class Divide(_Division):
    m_pythondiv: bool = True

    traits = Trait.ALL_DATA

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind == "f":
            return a / b
        return (a if self.m_pythondiv else a - np.fmod(a, b)) // b

    def element(self, a: Expr, b: Expr) -> Expr:
        return a // b if self.m_pythondiv and a.type.is_integer else a / b

    samples = (
        *_Division.samples,
        Sample(given([7, -7, 7, -7, 6]), given([2, 2, -2, -2, -3]), m_pythondiv=False, types=SIGNED),
        Sample(wide(11, 1), wide(11), m_pythondiv=False, types=INTEGERS, differs=AT_THE_LIMITS),
    )


@op(1)
class Mod(_Division):
    traits = Trait.EXACT | Trait.CONFINES
    formula, element = np.fmod, staticmethod(fn.rem)


@op(1)
class FloorMod(_Division):
    traits = Trait.EXACT | Trait.CONFINES
    formula, element = np.mod, operator.mod


@op(1)
class Power(_Arithmetic):
    traits = Trait.GROWS
    choices = (WRAPS, Choice("An integer to a negative power gives 0, unless it is 1 or -1.", When.NEGATIVE_ARGUMENT))

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind == "f":
            return np.float_power(a, b)
        return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        is_float = operands[0].dtype.is_float
        return k.elementwise(
            real_power if is_float else lambda a, b: _raise_integer(k, a, b), *self.align_operands(k, *operands)
        )

    samples = (
        Sample(uniform(1, 4, 2, 1, 19), uniform(0, 4, 3, 1)),
        Sample(wide(67), wide(67), auto_broadcast="none", differs=AT_THE_LIMITS),
        Sample(normal(9, 1), given([-3, -2, 0, 1]), types=SIGNED, differs="zero to a negative power is undefined"),
        Sample(normal(19), fixed(3, None)),
        *(Sample(wide(19), fixed([[n]], None), types=FLOATS[:1], differs=AT_THE_LIMITS) for n in (0.5, -0.5, -1)),
    )


def real_power(base: Expr, exponent: Expr) -> Expr:
    """Raise a float to a power. The exponents that norms and activations use cost no call of pow."""
    known = exponent.value if exponent.is_const else None
    if known in (0.5, -0.5):
        root = fn.where(base.eq(-math.inf), math.inf, abs(fn.sqrt(base)))
        return root if known == 0.5 else 1 / root
    if known == 3:
        return base * base * base
    return 1 / base if known == -1 else fn.power(base, exponent)


def _raise_integer(k: Builder, base: Expr, exponent: Expr) -> Expr:
    def step(_: object, result: Expr, square: Expr, rest: Expr) -> list[Expr]:
        return [fn.where((rest & 1).ne(0), result * square, result), square * square, rest >> 1]

    values = [fn.as_expr(1, base.type), base, exponent]
    if exponent.is_const:  # without a loop, the host can follow it through shape arithmetic
        for bit in range(exponent.value.bit_length()):
            values = step(bit, *values)
    else:
        values = k.fold(base.type.bits, values, step)
    return fn.where((exponent < 0) & abs(base).ne(1), 0, values[0])
