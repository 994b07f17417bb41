"""Scalar expressions: immutable, typed, and shared, so that equal expressions are one object.

| op | args | value |
|---|---|---|
| const | | the number |
| symbol | | (id, least value): a size that is an argument of the kernel |
| var | its extent, if that is the same on every trip | id: a loop counter, from 0 |
| carry | | id: a value that a fold hands from one trip to the next |
| poly, product | see `indices` | |
| read | mask, one index an axis | a tensor of the compiler's; none is left in a kernel |
| load | offset, mask, counters that it must stay inside | the buffer. Zero where the mask is false |
| reduce | body, counters | "sum", "prod", "max" or "min" |
| dot | left, right, counters | a sum of products that deserves a tuned template |
| fold | extent, counter, n carries, n first values, n next values | n |
| item | a fold | which of its results |
| pair | two expressions, to be rewritten as one; none is left in a kernel | |
| encode, decode | a float, or its bits | the name of a narrow float format |

Every other op is a function of its args, made by `functions`.
"""

from __future__ import annotations

import enum
import math
import weakref
import zlib
from functools import cache
from typing import Any, NoReturn, Protocol

import numpy as np


class Scalar(enum.Enum):
    """A type that kernels compute in. Narrow floats are storage only: see `formats`."""

    BOOL = ("b", 1)
    I8 = ("i", 8)
    I16 = ("i", 16)
    I32 = ("i", 32)
    I64 = ("i", 64)
    U8 = ("u", 8)
    U16 = ("u", 16)
    U32 = ("u", 32)
    U64 = ("u", 64)
    F32 = ("f", 32)
    F64 = ("f", 64)
    INDEX = ("x", 64)
    """A position or a size. It never wraps, so a back end may hold it in any width that is enough."""

    def __init__(self, kind: str, bits: int) -> None:
        self.bits = bits
        self.is_float = kind == "f"
        self.is_signed = kind in "ix"
        self.is_integer = kind in "iux"
        self.numpy: np.dtype[Any] = np.dtype("?" if kind == "b" else f"{kind.replace('x', 'i')}{bits // 8}")
        self.code = ord(kind) * 128 + bits
        self.least = -(1 << bits - 1) if self.is_signed else 0
        self.greatest = (1 << bits - self.is_signed) - 1

    __hash__ = object.__hash__


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64, INDEX = Scalar

# What an expression holds, anywhere inside it.
MEMORY, LOOP, SYMBOL, DOT = 1, 2, 4, 8
_HOLDS = {"read": MEMORY, "load": MEMORY, "reduce": LOOP, "fold": LOOP, "dot": LOOP | DOT, "symbol": SYMBOL}
_NONE: frozenset[Expr] = frozenset()


class Symbolic(Protocol):
    """A size, or a condition on sizes. Like a Python number, it takes the type of whatever it meets."""

    expr: Expr


class Expr:
    """Operators build new expressions. `==` is identity: compare values with `eq` and `ne`."""

    __slots__ = ("__weakref__", "args", "free", "high", "holds", "low", "op", "order", "type", "value")
    __array_ufunc__ = None

    op: str
    type: Scalar
    args: tuple[Expr, ...]
    value: Any
    free: frozenset[Expr]
    """The counters and carries that it depends on."""
    holds: int
    order: int
    """A hash of its structure that is the same in every process."""
    low: float
    high: float
    """Inclusive bounds of an INDEX."""

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def is_closed(self) -> bool:
        """Whether the host can work it out from the symbols alone."""
        return not self.free and not self.holds & (MEMORY | LOOP)

    @property
    def extent(self) -> Expr:
        """How many values a counter takes."""
        return self.args[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value until the kernel runs; use where(), & and |")

    def __repr__(self) -> str:
        if self.op in ("const", "var", "carry"):
            return f"{self.op[0] * (self.op != 'const')}{self.value}"
        return f"{self.op}{'' if self.value is None else [self.value]}({', '.join(map(repr, self.args))})"

    def __add__(self, other: Like) -> Expr:
        return functions.binary("add", self, other)

    def __sub__(self, other: Like) -> Expr:
        return functions.binary("sub", self, other)

    def __rsub__(self, other: Like) -> Expr:
        return functions.binary("sub", other, self)

    def __mul__(self, other: Like) -> Expr:
        return functions.binary("mul", self, other)

    def __truediv__(self, other: Like) -> Expr:
        return functions.binary("div", self, other)

    def __rtruediv__(self, other: Like) -> Expr:
        return functions.binary("div", other, self)

    def __floordiv__(self, other: Like) -> Expr:
        return functions.binary("floordiv", self, other)

    def __rfloordiv__(self, other: Like) -> Expr:
        return functions.binary("floordiv", other, self)

    def __mod__(self, other: Like) -> Expr:
        return functions.binary("mod", self, other)

    def __rmod__(self, other: Like) -> Expr:
        return functions.binary("mod", other, self)

    def __and__(self, other: Like) -> Expr:
        return functions.binary("and", self, other)

    def __or__(self, other: Like) -> Expr:
        return functions.binary("or", self, other)

    def __xor__(self, other: Like) -> Expr:
        return functions.binary("xor", self, other)

    def __lshift__(self, other: Like) -> Expr:
        return functions.binary("shl", self, other)

    def __rshift__(self, other: Like) -> Expr:
        return functions.binary("shr", self, other)

    def __lt__(self, other: Like) -> Expr:
        return functions.binary("lt", self, other)

    def __le__(self, other: Like) -> Expr:
        return functions.binary("le", self, other)

    def __gt__(self, other: Like) -> Expr:
        return functions.binary("lt", other, self)

    def __ge__(self, other: Like) -> Expr:
        return functions.binary("le", other, self)

    def __neg__(self) -> Expr:
        return functions.unary("neg", self) if self.type.is_float else 0 - self

    def __abs__(self) -> Expr:
        return functions.unary("abs", self) if self.type.is_float else functions.where(self < 0, -self, self)

    def __invert__(self) -> Expr:
        return self ^ -1

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def eq(self, other: Like) -> Expr:
        return functions.binary("eq", self, other)

    def ne(self, other: Like) -> Expr:
        return ~self.eq(other)

    def to(self, scalar: Scalar) -> Expr:
        return functions.cast(self, scalar)


Like = Expr | Symbolic | int | float

_shared: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


@cache
def _text_order(text: str) -> int:
    return zlib.crc32(text.encode())


def node(
    op: str,
    scalar: Scalar,
    args: tuple[Expr, ...] = (),
    value: Any = None,
    low: float = -math.inf,
    high: float = math.inf,
) -> Expr:
    """The one expression with these parts, unsimplified."""
    token = value.hex() if type(value) is float else value  # tells -0.0 from 0.0, and NaN equals itself
    key = (op, scalar, args, token)
    found = _shared.get(key)
    if found is not None:
        return found
    made = Expr()
    made.op, made.type, made.args, made.value, made.low, made.high = op, scalar, args, value, low, high
    free, holds = _NONE, _HOLDS.get(op, 0)
    for arg in args:
        holds |= arg.holds
        if not arg.free <= free:
            free = free | arg.free if free else arg.free
    if op in ("var", "carry"):
        free = frozenset([made])
    elif op in _HOLDS:
        free = free.difference(bound_by(made))
    made.free, made.holds = free, holds
    if isinstance(token, str):
        token = zlib.crc32(token.encode())
    made.order = hash((_text_order(op), scalar.code, getattr(token, "id", token) or 0, *[a.order for a in args]))
    return _shared.setdefault(key, made)


def bound_by(loop: Expr) -> tuple[Expr, ...]:
    """The counters and carries that a reduce, a dot or a fold gives values to."""
    if loop.op == "fold":
        return loop.args[1 : 2 + loop.value]
    return {"reduce": loop.args[1:], "dot": loop.args[2:]}.get(loop.op, ())


def const(value: Any, scalar: Scalar = INDEX) -> Expr:
    """A literal. Integers wrap into the type, and floats round."""
    if scalar is INDEX:
        if (whole := int(value)) != value:
            raise TypeError(f"{value} is not a whole number; convert the index to a float first")
        return node("const", INDEX, (), whole, whole, whole)
    if scalar is BOOL:
        return node("const", BOOL, (), bool(value))
    if scalar.is_float:
        with np.errstate(over="ignore"):
            return node("const", scalar, (), float(scalar.numpy.type(value)))
    if int(value) != value:
        raise TypeError(f"{value} is not a whole number; convert the {scalar.name} to a float first")
    return node("const", scalar, (), (int(value) - scalar.least) % (1 << scalar.bits) + scalar.least)


def symbol(number: int, low: float = -math.inf) -> Expr:
    return node("symbol", INDEX, (), (number, low), low)


def var(number: int, extent: Expr | None) -> Expr:
    if extent is None or not extent.is_closed:
        return node("var", INDEX, (), number, 0)
    return node("var", INDEX, (extent,), number, 0, max(extent.high - 1, 0))


TRUE, FALSE, ZERO, ONE = const(True, BOOL), const(False, BOOL), const(0), const(1)

from twinfer.kernels.ir import functions  # noqa: E402 - the operators above need it, and it needs Expr
