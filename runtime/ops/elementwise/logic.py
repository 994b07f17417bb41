"""Comparisons, logical and bitwise ops, and Select."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import BOOL, Expr
from twinfer.runtime.choices import Choice, Choices, When
from twinfer.runtime.dtypes import INTEGERS, PLAIN, DType
from twinfer.runtime.op import Operand, common_type, op
from twinfer.runtime.ops.elementwise.base import ANY_INTEGER, ANY_NUMBER, AT_THE_LIMITS, Binary, Broadcasting, Unary
from twinfer.runtime.ops.samples import Feed, Sample, given, normal, uniform, wide
from twinfer.runtime.shapes import Shape, require
from twinfer.runtime.traits import Trait

_BOOLEAN = (DType.boolean,)
_SPECIALS = given([0.0, -0.0, 1.5, math.inf, -math.inf, math.nan, -60000.0])


@op()
class _Comparison(Binary):
    traits = Trait.EXACT
    accepts = (*ANY_NUMBER, DType.boolean)
    types = PLAIN

    def dtypes(self, *operands: DType) -> DType:
        super().dtypes(*operands)
        return DType.boolean

    samples = (
        Sample(normal(2, 1, 19), normal(3, 1)),
        Sample(wide(11, 1), wide(11), differs=AT_THE_LIMITS),
        Sample(given([[2**62], [2**62 + 1]]), given([2**62 + 1]), types=[DType.i64, DType.u64], differs=AT_THE_LIMITS),
    )


@op(1)
class Equal(_Comparison):
    formula, element = np.equal, staticmethod(Expr.eq)


@op(1)
class NotEqual(_Comparison):
    formula, element = np.not_equal, staticmethod(Expr.ne)


@op(1)
class Less(_Comparison):
    formula, element = np.less, operator.lt


@op(1)
class LessEqual(_Comparison):
    formula, element = np.less_equal, operator.le


@op(1)
class Greater(_Comparison):
    formula, element = np.greater, operator.gt


@op(1)
class GreaterEqual(_Comparison):
    formula, element = np.greater_equal, operator.ge


@op()
class _FloatTest(Unary):
    traits = Trait.EXACT

    def dtypes(self, *operands: DType) -> DType:
        super().dtypes(*operands)
        return DType.boolean

    samples: ClassVar[Sequence[Sample]] = (Sample(_SPECIALS), Sample(wide(3, 19)))


@op(10)
class IsNaN(_FloatTest):
    formula, element = np.isnan, staticmethod(fn.isnan)


@op(10)
class IsFinite(_FloatTest):
    formula = np.isfinite

    def element(self, x: Expr) -> Expr:
        return abs(x) < math.inf


@op(10)
class IsInf(_FloatTest):
    detect_negative: bool = True
    detect_positive: bool = True

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.isneginf(x) & self.detect_negative | np.isposinf(x) & self.detect_positive

    def element(self, x: Expr) -> Expr:
        return x.eq(-math.inf) & self.detect_negative | x.eq(math.inf) & self.detect_positive

    samples = (
        *_FloatTest.samples,
        Sample(_SPECIALS, detect_negative=False),
        Sample(_SPECIALS, detect_positive=False),
        Sample(_SPECIALS, detect_negative=False, detect_positive=False),
    )


@op()
class _Logical(Binary):
    traits = Trait.EXACT
    accepts = types = _BOOLEAN
    samples = (Sample(normal(2, 1, 19), normal(3, 1)), Sample(normal(67), normal(67), auto_broadcast="none"))


@op(1)
class LogicalAnd(_Logical):
    formula, element = np.logical_and, operator.and_


@op(1)
class LogicalOr(_Logical):
    formula, element = np.logical_or, operator.or_


@op(2)
class LogicalXor(_Logical):
    formula, element = np.logical_xor, operator.xor


@op(1)
class Xor(LogicalXor):
    pass


@op(1)
class LogicalNot(Unary):
    traits = Trait.EXACT
    formula = np.logical_not
    accepts, types = (*_BOOLEAN, *ANY_NUMBER), _BOOLEAN
    choices = "A number gives 1 in its own type if it is zero, and 0 otherwise."

    def element(self, x: Expr) -> Expr:
        return ~x if x.type is BOOL else x.eq(0)

    samples = (
        Sample(normal(3, 37)),
        Sample(normal()),
        Sample(given([0, 1, 3]), types=[DType.i32, DType.f32, DType.u8]),
    )


@op()
class _Bitwise(Binary):
    traits = Trait.EXACT
    accepts = ANY_INTEGER + _BOOLEAN
    types = INTEGERS + _BOOLEAN


@op(13)
class BitwiseAnd(_Bitwise):
    traits = Trait.EXACT | Trait.CONFINES
    formula, element = np.bitwise_and, operator.and_


@op(13)
class BitwiseOr(_Bitwise):
    formula, element = np.bitwise_or, operator.or_


@op(13)
class BitwiseXor(_Bitwise):
    formula, element = np.bitwise_xor, operator.xor


@op(13)
class BitwiseNot(Unary):
    traits = Trait.EXACT
    formula, element = np.invert, operator.invert
    accepts, types = _Bitwise.accepts, _Bitwise.types
    samples = Unary.samples[:2]


_SHIFTS_OUT = Choice("A count that is negative, or the width or more, shifts every bit out.", When.BAD_SHIFT)


@op()
class _Shift(Binary):
    traits = Trait.EXACT | Trait.SHIFTS
    accepts, types = ANY_INTEGER, INTEGERS
    choices: ClassVar[Choices] = _SHIFTS_OUT

    samples = (
        Sample(uniform(0, 8, 2, 1, 19), uniform(0, 4, 3, 1)),
        Sample(wide(11, 1), given([0, 1, 7, 8, 15, 16, 31, 32, 40, 63, 64, 65, -1]), differs=AT_THE_LIMITS),
    )


@op(15)
class BitwiseLeftShift(_Shift):
    formula, element = np.left_shift, operator.lshift


@op(15)
class BitwiseRightShift(_Shift):
    formula, element = np.right_shift, operator.rshift
    choices = (_SHIFTS_OUT, Choice("It keeps the sign.", When.NEGATIVE_INTEGER))


def _mask(*shape: int) -> Feed:
    return normal(*shape).typed(DType.boolean)


@op(1)
class Select(Broadcasting):
    traits = Trait.EXACT
    formula, element = staticmethod(np.where), staticmethod(fn.where)
    leader = 1
    types = PLAIN
    widens = False
    choices = "The condition may also widen the other two inputs, as exporters expect."

    def dtypes(self, *operands: DType) -> DType:
        condition, *sides = operands
        require(condition is DType.boolean, f"the condition must be boolean, not {condition}")
        return common_type(*sides)

    def shapes(self, condition: Operand, if_true: Operand, if_false: Operand) -> Shape:
        return self.joint_shape(condition, if_true, if_false)

    samples = (
        Sample(_mask(3, 1), normal(2, 1, 19), normal(3, 19)),
        Sample(_mask(41), wide(41), wide(41), auto_broadcast="none", differs=AT_THE_LIMITS),
        Sample(_mask(2, 5), normal(), normal(1).const(), types=[DType.f32]),
        Sample(_mask(4), normal(2, 3, 4), normal(3, 4), auto_broadcast="pdpd", broadcast_axis=-1, types=[DType.f32]),
    )
