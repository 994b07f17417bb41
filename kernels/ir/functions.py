"""The functions that expressions are built from. Each checks types, folds literals and simplifies.

Both operands of a function have one type; nothing is promoted. Every function is defined everywhere:

- Integers wrap. Dividing one by zero gives 0, and so does its remainder.
- `/` on integers and `rem` round towards zero; `//` and `%` round down.
- A shift by a negative count, or by the width or more, shifts every bit out. `>>` keeps the sign.
- `minimum` and `maximum` give NaN if either side is NaN.
- A float becomes an integer by dropping its fraction, saturating, with NaN as 0.
- A value that becomes an INDEX saturates far outside any tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

from twinfer.kernels.ir.expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    Like,
    as_expr,
    binary,
    const,
    fold_or_build,
    node,
    unary,
    where,
)
from twinfer.kernels.ir.expr import cast as cast
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.scalars import Scalar

_STEPS = {"sum": Opcode.ADD, "prod": Opcode.MUL}


def bitcast(x: Expr, scalar: Scalar) -> Expr:
    """Return the same bits as another type of the same width."""
    if x.op is Opcode.BITCAST:
        x = x.args[0]
    return x if x.type is scalar else fold_or_build(Opcode.BITCAST, scalar, x)


def fma(a: Expr, b: Like, c: Like) -> Expr:
    """Return a * b + c, rounded once where the hardware can. No other multiply and add are ever merged."""
    return fold_or_build(Opcode.FMA, a.type, a, as_expr(b, a.type), as_expr(c, a.type))


def to_fraction(x: Expr) -> tuple[Expr, Expr]:
    """Return the terms of the simplest fraction that rounds to a closed F32, as indices.

    So 0.6 is 3/5, and not a shade more. A value that is negative or not finite gives -1/1.
    """
    if x.is_const:
        return fold_or_build(Opcode.NUMERATOR, INDEX, x), fold_or_build(Opcode.DENOMINATOR, INDEX, x)
    return node(Opcode.NUMERATOR, INDEX, (x,), None, -1), node(Opcode.DENOMINATOR, INDEX, (x,), None, 1)


def clamp(x: Like, low: Like, high: Like) -> Expr:
    return minimum(maximum(x, low), high)


def isnan(x: Expr) -> Expr:
    return x.ne(x) if x.type.is_float else FALSE


def inside(index: Like, extent: Like) -> Expr:
    """Return the condition 0 <= index < extent."""
    return binary(Opcode.LE, 0, index) & binary(Opcode.LT, index, extent)


def every(conditions: Iterable[Like]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)


def pick(index: Expr, choices: Sequence[Like]) -> Expr:
    """Return choices[index], or the first or the last one if the index is outside."""
    if len(choices) == 1:
        return as_expr(choices[0])
    half = len(choices) // 2
    return where(index < half, pick(index, choices[:half]), pick(index - half, choices[half:]))


def identity(kind: str, scalar: Scalar) -> Expr:
    """Return what reducing no values gives."""
    bounds: Any = (-math.inf, math.inf) if scalar.is_float else (scalar.least, scalar.greatest)
    return const({"sum": 0, "prod": 1, "max": bounds[0], "min": bounds[1]}[kind], scalar)


def combine(kind: str, a: Expr, b: Expr) -> Expr:
    """Take one step of a reduction. The kind is "sum", "prod" or the name of a binary opcode."""
    return binary(_STEPS.get(kind) or Opcode(kind), a, b)


minimum = partial(binary, Opcode.MIN)
maximum = partial(binary, Opcode.MAX)
rem = partial(binary, Opcode.REM)
power = partial(binary, Opcode.POW)
atan2 = partial(binary, Opcode.ATAN2)

floor = partial(unary, Opcode.FLOOR)
ceil = partial(unary, Opcode.CEIL)
trunc = partial(unary, Opcode.TRUNC)
rint = partial(unary, Opcode.RINT)
sqrt = partial(unary, Opcode.SQRT)
exp = partial(unary, Opcode.EXP)
expm1 = partial(unary, Opcode.EXPM1)
log = partial(unary, Opcode.LOG)
log1p = partial(unary, Opcode.LOG1P)
erf = partial(unary, Opcode.ERF)
erfc = partial(unary, Opcode.ERFC)
sin = partial(unary, Opcode.SIN)
cos = partial(unary, Opcode.COS)
tan = partial(unary, Opcode.TAN)
asin = partial(unary, Opcode.ASIN)
acos = partial(unary, Opcode.ACOS)
atan = partial(unary, Opcode.ATAN)
sinh = partial(unary, Opcode.SINH)
cosh = partial(unary, Opcode.COSH)
tanh = partial(unary, Opcode.TANH)
asinh = partial(unary, Opcode.ASINH)
acosh = partial(unary, Opcode.ACOSH)
atanh = partial(unary, Opcode.ATANH)
