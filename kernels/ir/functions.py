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
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import apply
from twinfer.kernels.ir.expr import BOOL, F32, FALSE, I64, INDEX, ONE, TRUE, U8, Expr, Like, Scalar, const, node

_COMPARISONS = ("lt", "le", "eq")
_ON_INDICES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: indices.add(a, b),
    "sub": lambda a, b: indices.sub(a, b),
    "mul": lambda a, b: indices.mul(a, b),
    "floordiv": lambda a, b: indices.floordiv(a, b),
    "mod": lambda a, b: indices.mod(a, b),
    "lt": lambda a, b: indices.less(a, b),
    "le": lambda a, b: indices.less(a, indices.add(b, ONE)),
    "eq": lambda a, b: indices.equal(a, b),
    "min": lambda a, b: indices.extremum("min", a, b),
    "max": lambda a, b: indices.extremum("max", a, b),
}


def as_expr(value: Like, scalar: Scalar | None = None) -> Expr:
    """A number or a size as an expression of this type; by default BOOL, INDEX or F32 as suits it."""
    if not isinstance(value, Expr):
        if (inner := getattr(value, "expr", None)) is None:
            natural = BOOL if isinstance(value, bool | np.bool_) else F32 if isinstance(value, float) else INDEX
            return const(value, scalar or natural)
        return inner if scalar is None else cast(inner, scalar)
    return value if scalar is None else cast(value, scalar)


def _alike(a: Like, b: Like) -> tuple[Expr, Expr]:
    if not isinstance(a, Expr):
        if isinstance(b, Expr):
            return as_expr(a, b.type), b
        a = as_expr(a, F32 if isinstance(b, float) else None)
    if not isinstance(b, Expr):
        return a, as_expr(b, a.type)
    if a.type is not b.type:
        raise TypeError(f"operands are {a.type.name} and {b.type.name}; convert one with .to()")
    return a, b


def _made(op: str, scalar: Scalar, *args: Expr) -> Expr:
    if all(arg.op == "const" for arg in args):
        return const(apply(op, scalar, args[-1].type, *[arg.value for arg in args]), scalar)
    return node(op, scalar, args)


def binary(op: str, left: Like, right: Like) -> Expr:
    a, b = _alike(left, right)
    scalar = a.type
    if scalar is INDEX:
        if op not in _ON_INDICES:
            raise TypeError(f"{op} is not defined on indices; convert them with .to()")
        return _ON_INDICES[op](a, b)
    if scalar is BOOL:
        return _logical(op, a, b)
    if op in _COMPARISONS:
        return _made(op, BOOL, a, b)
    if scalar.is_float and op == "floordiv":
        return floor(a / b)
    if scalar.is_float and op == "mod":
        rest = rem(a, b)
        return where(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    if a.is_const and op in ("add", "mul", "min", "max", "and", "or", "xor"):
        a, b = b, a
    if b.is_const:
        if b.value == 1 and op in ("mul", "div", "floordiv", "pow"):
            return a
        if b.value == 0 and scalar.is_integer and op in ("add", "sub", "or", "xor", "shl", "shr"):
            return a
        if b.value == 2 and op == "pow":
            return a * a
    return _made(op, scalar, a, b)


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    op = {"min": "and", "max": "or", "mul": "and", "add": "or"}.get(op, op)
    if op in _COMPARISONS:
        return binary(op, cast(a, U8), cast(b, U8))
    if a.is_const:
        a, b = b, a
    if op == "xor":
        if b is TRUE and a.op == "xor" and a.args[1] is TRUE:
            return a.args[0]
        return a if b is FALSE else _made(op, BOOL, a, b)
    if op not in ("and", "or"):
        raise TypeError(f"{op} is not defined on booleans")
    if b.is_const:
        return a if b.value == (op == "and") else b
    if a is b or (a.op == op and b in a.args):
        return a
    return b if b.op == op and a in b.args else node(op, BOOL, (a, b))


def unary(op: str, operand: Like) -> Expr:
    x = operand if isinstance(operand, Expr) else as_expr(operand, F32)
    if not x.type.is_float:
        raise TypeError(f"{op} takes a float, not {x.type.name}")
    return _made(op, x.type, x)


def where(condition: Like, if_true: Like, if_false: Like) -> Expr:
    """Both sides are computed, so a load on the side not taken still needs its own mask."""
    test = as_expr(condition)
    if test.type is not BOOL:
        raise TypeError(f"a condition is a boolean, not {test.type.name}")
    a, b = _alike(if_true, if_false)
    if test.is_const or a is b:
        return b if test is FALSE else a
    if a.type is INDEX:
        return node("select", INDEX, (test, a, b), None, min(a.low, b.low), max(a.high, b.high))
    if a.op == "load" and a.args[1] is test and b is const(0, b.type):
        return a
    return node("select", a.type, (test, a, b))


def cast(x: Expr, scalar: Scalar) -> Expr:
    if x.type is scalar:
        return x
    if scalar is BOOL:
        return x.ne(0)
    if x.op == "cast" and x.type is I64 and x.args[0].type is INDEX:
        return cast(x.args[0], scalar)
    if scalar is INDEX:
        if x.is_const:
            return const(apply("cast", INDEX, x.type, x.value))
        low, high = (x.type.least, x.type.greatest) if x.type.bits <= 16 else (-math.inf, math.inf)
        return node("cast", INDEX, (x,), None, low if x.type.is_signed or x.type.is_float else 0, high)
    return _made("cast", scalar, x)


def bitcast(x: Expr, scalar: Scalar) -> Expr:
    """The same bits, as another type of the same width."""
    if x.op == "bitcast":
        x = x.args[0]
    return x if x.type is scalar else _made("bitcast", scalar, x)


def fma(a: Expr, b: Like, c: Like) -> Expr:
    """a * b + c, rounded once where the hardware can. No other multiply and add are ever merged."""
    return _made("fma", a.type, a, as_expr(b, a.type), as_expr(c, a.type))


def clamp(x: Like, low: Like, high: Like) -> Expr:
    return minimum(maximum(x, low), high)


def isnan(x: Expr) -> Expr:
    return x.ne(x) if x.type.is_float else FALSE


def inside(index: Like, extent: Like) -> Expr:
    """Whether 0 <= index < extent."""
    return binary("le", 0, index) & binary("lt", index, extent)


def every(conditions: Iterable[Like]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)


def pick(index: Expr, choices: Sequence[Like]) -> Expr:
    """choices[index]; the first or the last one if the index is outside."""
    if len(choices) == 1:
        return as_expr(choices[0])
    half = len(choices) // 2
    return where(index < half, pick(index, choices[:half]), pick(index - half, choices[half:]))


def identity(kind: str, scalar: Scalar) -> Expr:
    """What reducing no values gives."""
    bounds: Any = (-math.inf, math.inf) if scalar.is_float else (scalar.least, scalar.greatest)
    return const({"sum": 0, "prod": 1, "max": bounds[0], "min": bounds[1]}[kind], scalar)


def combine(kind: str, a: Expr, b: Expr) -> Expr:
    """One step of a reduction."""
    return binary({"sum": "add", "prod": "mul"}.get(kind, kind), a, b)


minimum, maximum, rem, power, atan2 = (partial(binary, op) for op in ("min", "max", "rem", "pow", "atan2"))
floor, ceil, trunc, rint, sqrt = (partial(unary, op) for op in ("floor", "ceil", "trunc", "rint", "sqrt"))
exp, expm1, log, log1p, erf, erfc = (partial(unary, op) for op in ("exp", "expm1", "log", "log1p", "erf", "erfc"))
sin, cos, tan, asin, acos, atan = (partial(unary, op) for op in ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = (partial(unary, op) for op in ("sinh", "cosh", "tanh"))
asinh, acosh, atanh = (partial(unary, op) for op in ("asinh", "acosh", "atanh"))
