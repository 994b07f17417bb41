"""Scalar expressions: immutable, typed, and shared, so that equal expressions are one object.

The operators check types, fold literals and simplify. `functions` says what each gives at its edges.
"""

from __future__ import annotations

import math
import threading
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol

import numpy as np

from twinfer.kernels.ir.arithmetic import apply
from twinfer.kernels.ir.nodes import DOT, LOOP, MEMORY, SYMBOL, ExprNode
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.polynomials import IndexAlgebra

# Whoever builds expressions imports their types from here, so all of them are passed on.
from twinfer.kernels.ir.scalars import BOOL, F32, F64, I8, I16, I32, I64, INDEX, U8, U16, U32, U64, Scalar  # noqa: F401


class Symbolic(Protocol):
    """A symbolic value is a size, or a condition on sizes. Like a Python number, it takes the type of what it meets."""

    expr: Expr


class Expr(ExprNode):
    """An expression's operators build new expressions. `==` is identity: compare values with `eq` and `ne`."""

    __slots__ = ()
    __array_ufunc__ = None

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value until the kernel runs; use where(), & and |")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it so that it is shared with its equals when it is loaded."""
        return node, (self.op, self.type, self.args, self.value, self.low, self.high)

    def __add__(self, other: Like) -> Expr:
        return binary(Opcode.ADD, self, other)

    def __sub__(self, other: Like) -> Expr:
        return binary(Opcode.SUB, self, other)

    def __rsub__(self, other: Like) -> Expr:
        return binary(Opcode.SUB, other, self)

    def __mul__(self, other: Like) -> Expr:
        return binary(Opcode.MUL, self, other)

    def __truediv__(self, other: Like) -> Expr:
        return binary(Opcode.DIV, self, other)

    def __rtruediv__(self, other: Like) -> Expr:
        return binary(Opcode.DIV, other, self)

    def __floordiv__(self, other: Like) -> Expr:
        return binary(Opcode.FLOORDIV, self, other)

    def __rfloordiv__(self, other: Like) -> Expr:
        return binary(Opcode.FLOORDIV, other, self)

    def __mod__(self, other: Like) -> Expr:
        return binary(Opcode.MOD, self, other)

    def __rmod__(self, other: Like) -> Expr:
        return binary(Opcode.MOD, other, self)

    def __and__(self, other: Like) -> Expr:
        return binary(Opcode.AND, self, other)

    def __or__(self, other: Like) -> Expr:
        return binary(Opcode.OR, self, other)

    def __xor__(self, other: Like) -> Expr:
        return binary(Opcode.XOR, self, other)

    def __lshift__(self, other: Like) -> Expr:
        return binary(Opcode.SHL, self, other)

    def __rshift__(self, other: Like) -> Expr:
        return binary(Opcode.SHR, self, other)

    def __lt__(self, other: Like) -> Expr:
        return binary(Opcode.LT, self, other)

    def __le__(self, other: Like) -> Expr:
        return binary(Opcode.LE, self, other)

    def __gt__(self, other: Like) -> Expr:
        return binary(Opcode.LT, other, self)

    def __ge__(self, other: Like) -> Expr:
        return binary(Opcode.LE, other, self)

    def __neg__(self) -> Expr:
        return unary(Opcode.NEG, self) if self.type.is_float else 0 - self

    def __abs__(self) -> Expr:
        return unary(Opcode.ABS, self) if self.type.is_float else where(self < 0, -self, self)

    def __invert__(self) -> Expr:
        return self ^ -1

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def eq(self, other: Like) -> Expr:
        return binary(Opcode.EQ, self, other)

    def ne(self, other: Like) -> Expr:
        return ~self.eq(other)

    def to(self, scalar: Scalar) -> Expr:
        return cast(self, scalar)


Like = Expr | Symbolic | int | float


class _FreshId:
    """A fresh id equals no other. Terms are sorted by its name alone, so generated code is the same in every run."""

    __slots__ = ("id", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.id = zlib.crc32(name.encode())

    def __repr__(self) -> str:
        return f"_{self.name}"


_HOLDS = {
    Opcode.READ: MEMORY,
    Opcode.LOAD: MEMORY,
    Opcode.REDUCE: LOOP,
    Opcode.FOLD: LOOP,
    Opcode.DOT: LOOP | DOT,
    Opcode.ATTEND: LOOP | DOT,
    Opcode.SYMBOL: SYMBOL,
}
_FACTS = {op: (op, zlib.crc32(op.encode()), _HOLDS.get(op, 0)) for op in Opcode}
_VARIABLES = (Opcode.VAR, Opcode.CARRY)
_COMPARISONS = (Opcode.LT, Opcode.LE, Opcode.EQ)
_COMMUTATIVE = (Opcode.ADD, Opcode.MUL, Opcode.MIN, Opcode.MAX, Opcode.AND, Opcode.OR, Opcode.XOR)
_CONST = Opcode.CONST
_NO_VARIABLES: frozenset[Expr] = frozenset()
_shared: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_sharing = threading.RLock()


def node(
    op: Opcode,
    scalar: Scalar,
    args: tuple[Expr, ...] = (),
    value: Any = None,
    low: float = -math.inf,
    high: float = math.inf,
) -> Expr:
    """Return the one expression with these parts, unsimplified."""
    token = value.hex() if type(value) is float else value  # tells -0.0 from 0.0, and NaN equals itself
    key = (op, scalar, args, token)
    found = _shared.get(key)
    if found is not None:
        return found
    op, op_order, holds = _FACTS[op]
    made = Expr()
    made.op, made.type, made.args, made.value = op, scalar, args, value
    made.low, made.high = low, high
    made.is_const = op is _CONST
    free = _NO_VARIABLES
    binds = holds & LOOP
    for arg in args:
        holds |= arg.holds
        if not arg.free <= free:
            free = free | arg.free if free else arg.free
    made.holds = holds
    if op in _VARIABLES:
        free = frozenset([made])
    elif binds:
        free = free.difference(bound_by(made))
    made.free = free
    if isinstance(token, str):
        token = zlib.crc32(token.encode())
    made.order = hash((op_order, scalar.code, getattr(token, "id", token) or 0, *[a.order for a in args]))
    with _sharing:  # a weak dictionary's setdefault is not atomic, and two threads must not each get their own
        return _shared.setdefault(key, made)


def bound_by(loop: Expr) -> tuple[Expr, ...]:
    """Return the counters and carries that a reduce, a dot, an attention or a fold gives values to."""
    if not loop.holds & LOOP:
        return ()
    if loop.op is Opcode.FOLD:
        return loop.args[1 : 2 + loop.value]
    if loop.op is Opcode.ATTEND:
        return loop.args[-2:]
    return loop.args[1:] if loop.op is Opcode.REDUCE else loop.args[2:] if loop.op is Opcode.DOT else ()


def const(value: Any, scalar: Scalar = INDEX) -> Expr:
    """Return a literal. Integers wrap into the type, and floats round."""
    if scalar is INDEX:
        if (whole := int(value)) != value:
            raise TypeError(f"{value} is not a whole number; convert the index to a float first")
        return node(_CONST, INDEX, (), whole, whole, whole)
    if scalar is BOOL:
        return node(_CONST, BOOL, (), bool(value))
    if scalar.is_float:
        with np.errstate(over="ignore"):
            return node(_CONST, scalar, (), float(scalar.numpy.type(value)))
    if int(value) != value:
        raise TypeError(f"{value} is not a whole number; convert the {scalar.name} to a float first")
    return node(_CONST, scalar, (), (int(value) - scalar.least) % (1 << scalar.bits) + scalar.least)


def symbol(number: int, low: float = -math.inf) -> Expr:
    return node(Opcode.SYMBOL, INDEX, (), (number, low), low)


def var(number: int | _FreshId, extent: Expr | None) -> Expr:
    """Return the loop counter with this id. It is for code that numbers all of a kernel's counters itself."""
    if extent is None or not extent.is_closed:
        return node(Opcode.VAR, INDEX, (), number, 0)
    return node(Opcode.VAR, INDEX, (extent,), number, 0, max(extent.high - 1, 0))


def fresh_var(name: str, extent: Expr | None = None) -> Expr:
    """Return a loop counter that differs from every other. Counters that meet in an index need different names."""
    return var(_FreshId(name), extent)


def fresh_carry(name: str, scalar: Scalar) -> Expr:
    """Return a stand-in for a value, which differs from every other."""
    return node(Opcode.CARRY, scalar, (), _FreshId(name))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)
ZERO, ONE = const(0), const(1)

INDEX_ALGEBRA = IndexAlgebra(node, const)
_ON_INDICES: dict[Opcode, Callable[[Expr, Expr], Expr]] = {
    Opcode.ADD: INDEX_ALGEBRA.add,
    Opcode.SUB: INDEX_ALGEBRA.sub,
    Opcode.MUL: INDEX_ALGEBRA.mul,
    Opcode.FLOORDIV: INDEX_ALGEBRA.floordiv,
    Opcode.MOD: INDEX_ALGEBRA.mod,
    Opcode.LT: INDEX_ALGEBRA.less,
    Opcode.LE: INDEX_ALGEBRA.less_or_equal,
    Opcode.EQ: INDEX_ALGEBRA.equal,
    Opcode.MIN: partial(INDEX_ALGEBRA.extremum, Opcode.MIN),
    Opcode.MAX: partial(INDEX_ALGEBRA.extremum, Opcode.MAX),
}


def as_expr(value: Like, scalar: Scalar | None = None) -> Expr:
    """Return a number or a size as an expression of this type, or by default of BOOL, INDEX or F32 as suits it."""
    if not isinstance(value, Expr):
        if (inner := getattr(value, "expr", None)) is None:
            natural = BOOL if isinstance(value, bool | np.bool_) else F32 if isinstance(value, float) else INDEX
            return const(value, scalar or natural)
        return inner if scalar is None else cast(inner, scalar)
    return value if scalar is None else cast(value, scalar)


def _unify(a: Like, b: Like) -> tuple[Expr, Expr]:
    if not isinstance(a, Expr):
        if isinstance(b, Expr):
            return as_expr(a, b.type), b
        a = as_expr(a, F32 if isinstance(b, float) else None)
    if not isinstance(b, Expr):
        return a, as_expr(b, a.type)
    if a.type is not b.type:
        raise TypeError(f"operands are {a.type.name} and {b.type.name}; convert one with .to()")
    return a, b


def fold_or_build(op: Opcode, scalar: Scalar, *args: Expr) -> Expr:
    """Return the opcode applied to the args, which is a literal if they all are."""
    if all(arg.is_const for arg in args):
        return const(apply(op, scalar, args[-1].type, *[arg.value for arg in args]), scalar)
    return node(op, scalar, args)


def binary(op: Opcode, left: Like, right: Like) -> Expr:
    op = _FACTS[op][0]  # a plug-in may name it by a string
    a, b = _unify(left, right)
    scalar = a.type
    if scalar is INDEX:
        if op not in _ON_INDICES:
            raise TypeError(f"{op} is not defined on indices; convert them with .to()")
        return _ON_INDICES[op](a, b)
    if scalar is BOOL:
        return _logical(op, a, b)
    if op in _COMPARISONS:
        return fold_or_build(op, BOOL, a, b)
    if scalar.is_float and op is Opcode.FLOORDIV:
        return unary(Opcode.FLOOR, a / b)
    if scalar.is_float and op is Opcode.MOD:
        rest = binary(Opcode.REM, a, b)
        return where(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    if a.is_const and op in _COMMUTATIVE:
        a, b = b, a
    if b.is_const:
        if b.value == 1 and op in (Opcode.MUL, Opcode.DIV, Opcode.FLOORDIV, Opcode.POW):
            return a
        if (
            b.value == 0
            and scalar.is_integer
            and op in (Opcode.ADD, Opcode.SUB, Opcode.OR, Opcode.XOR, Opcode.SHL, Opcode.SHR)
        ):
            return a
        if b.value == 2 and op is Opcode.POW:
            return a * a
    return fold_or_build(op, scalar, a, b)


def _logical(op: Opcode, a: Expr, b: Expr) -> Expr:
    op = {Opcode.MIN: Opcode.AND, Opcode.MAX: Opcode.OR, Opcode.MUL: Opcode.AND, Opcode.ADD: Opcode.OR}.get(op, op)
    if op in _COMPARISONS:
        return binary(op, cast(a, U8), cast(b, U8))
    if a.is_const:
        a, b = b, a
    if op is Opcode.XOR:
        if b is TRUE and a.op is Opcode.XOR and a.args[1] is TRUE:
            return a.args[0]
        return a if b is FALSE else fold_or_build(op, BOOL, a, b)
    if op not in (Opcode.AND, Opcode.OR):
        raise TypeError(f"{op} is not defined on booleans")
    if b.is_const:
        return a if b.value == (op is Opcode.AND) else b
    if a is b or (a.op == op and b in a.args):
        return a
    return b if b.op == op and a in b.args else node(op, BOOL, (a, b))


def unary(op: Opcode, operand: Like) -> Expr:
    x = operand if isinstance(operand, Expr) else as_expr(operand, F32)
    if not x.type.is_float:
        raise TypeError(f"{op} takes a float, not {x.type.name}")
    return fold_or_build(op, x.type, x)


def where(condition: Like, if_true: Like, if_false: Like) -> Expr:
    """Choose between two values. Both are computed, so a load on the side not taken still needs its own mask."""
    test = as_expr(condition)
    if test.type is not BOOL:
        raise TypeError(f"a condition is a boolean, not {test.type.name}")
    a, b = _unify(if_true, if_false)
    if test.is_const or a is b:
        return b if test is FALSE else a
    if a.type is INDEX:
        return node(Opcode.SELECT, INDEX, (test, a, b), None, min(a.low, b.low), max(a.high, b.high))
    if a.op is Opcode.LOAD and a.args[1] is test and b is const(0, b.type):
        return a
    return node(Opcode.SELECT, a.type, (test, a, b))


def cast(x: Expr, scalar: Scalar) -> Expr:
    if x.type is scalar:
        return x
    if scalar is BOOL:
        return x.ne(0)
    if x.op is Opcode.CAST and x.type is I64 and x.args[0].type is INDEX:
        return cast(x.args[0], scalar)
    if x.op is Opcode.CAST and x.type is F32 and x.args[0].type is scalar and scalar.bits <= 16:
        return x.args[0]
    if scalar is INDEX:
        if x.is_const:
            return const(apply(Opcode.CAST, INDEX, x.type, x.value))
        low, high = (x.type.least, x.type.greatest) if x.type.bits <= 16 else (-math.inf, math.inf)
        return node(Opcode.CAST, INDEX, (x,), None, low if x.type.is_signed or x.type.is_float else 0, high)
    return fold_or_build(Opcode.CAST, scalar, x)
