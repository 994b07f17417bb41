"""Computes one opcode on Python numbers, exactly as a kernel does."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.scalars import BOOL, F64, INDEX, Scalar

_ANY: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
    Opcode.EQ: operator.eq,
}
_ON_INTEGERS: dict[Opcode, Callable[..., Any]] = {
    **_ANY,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.FLOORDIV: lambda a, b: a // b if b else 0,
    Opcode.MOD: lambda a, b: a % b if b else 0,
    Opcode.DIV: lambda a, b: (abs(a) // abs(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0,
    Opcode.REM: lambda a, b: (abs(a) % abs(b)) * (-1 if a < 0 else 1) if b else 0,
    Opcode.SHL: lambda a, b: a << b if 0 <= b < 64 else 0,
    Opcode.SHR: lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
_ON_FLOATS: dict[Opcode, Callable[..., Any]] = {
    **_ANY,
    Opcode.DIV: operator.truediv,
    Opcode.REM: np.fmod,
    Opcode.NEG: operator.neg,
    Opcode.MIN: np.minimum,
    Opcode.MAX: np.maximum,
    Opcode.ERF: math.erf,
    Opcode.ERFC: math.erfc,
    Opcode.FMA: lambda a, b, c: float(a) * float(b) + float(c),
    Opcode.NUMERATOR: lambda x: _find_simplest_fraction(x).numerator,
    Opcode.DENOMINATOR: lambda x: _find_simplest_fraction(x).denominator,
}


def specialise(op: Opcode, result: Scalar, operand: Scalar) -> Callable[..., Any]:
    """Return `apply` for one opcode and its types. On indices and booleans, Python's own operators are exact."""
    is_exact = {result, operand} <= {INDEX, BOOL} and (operand is INDEX or op in (Opcode.AND, Opcode.OR, Opcode.XOR))
    return _ON_INTEGERS[op] if is_exact and op in _ON_INTEGERS else partial(apply, op, result, operand)


def _find_simplest_fraction(single: np.float32) -> Fraction:
    if not 0 <= single < np.inf:
        return Fraction(-1)
    exact = Fraction(float(single))
    candidates = (exact.limit_denominator(1 << bits) for bits in range(32))
    return next((near for near in candidates if np.float32(float(near)) == single), Fraction(0))


def apply(op: Opcode, result: Scalar, operand: Scalar, *values: Any) -> Any:
    """Return the result of an opcode on these values. `operand` is the type of the last one."""
    if op is Opcode.SELECT:
        return values[1] if values[0] else values[2]
    with np.errstate(all="ignore"):
        if op is Opcode.BITCAST:
            return operand.numpy.type(values[0]).view(result.numpy).item()
        if op is Opcode.CAST:
            answer = values[0]
            if operand.is_float and result.is_integer:
                answer = 0 if math.isnan(answer) else min(max(answer, result.least), result.greatest)
            elif result.is_float and operand is not INDEX:
                answer = operand.numpy.type(answer)
        elif operand.is_float:
            answer = (_ON_FLOATS.get(op) or getattr(np, op))(*map(operand.numpy.type, values))
        else:
            answer = _ON_INTEGERS[op](*values)
        if result.is_float:
            return float(answer if result is F64 else result.numpy.type(answer))
    if result is BOOL:
        return bool(answer)
    return int(answer) if result is INDEX else (int(answer) - result.least) % (1 << result.bits) + result.least
