"""Sizes that may be symbolic, so that one shape rule serves real arrays, compilation and metadata.

A `Dim` is an int or a `Size`. Arithmetic on a Size builds an expression. Branching on one asks its
`Scope`, which answers for the sizes of the call being compiled and notes the answer as a guard: the
compiled program is reused for any call that passes every guard. When a model is only being read
there are no sizes to go by, and a branch raises `UndecidedError`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import BOOL, Expr, symbol
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.runtime.errors import OperandError


class UndecidedError(Exception):
    """The answer depends on sizes or values that are not known yet."""


class Scope:
    """A Scope holds the symbols of one trace, their values in the call being traced, and what was assumed of them."""

    def __init__(self, has_call: bool = True) -> None:
        self.has_call = has_call
        self.known: dict[Expr, Any] = {}
        self.guards: dict[Expr, Any] = {}
        """The guards give the value that each expression must have, in the order in which they are safe to check."""
        self.assumed: list[Expr] = []
        """The model needs these conditions, which could not be checked for want of sizes."""
        self.linked: list[tuple[Expr, Expr]] = []
        """Each of these pairs of unknown sizes broadcasts together, so the two are equal unless one is 1."""
        self._numbers = itertools.count()

    def symbol(self, value: int | None = None, low: float = 0) -> Size:
        made = symbol(next(self._numbers), low)
        if value is not None:
            self.known[made] = value
        return Size(made, self)

    def dim(self, e: Expr) -> Dim:
        """Return a closed INDEX expression as a Dim."""
        return e.value if e.is_const else Size(e, self)

    def peek(self, e: Expr) -> Any:
        """Return an expression's value in this call, or None. Nothing is guarded, so no result may depend on it."""
        try:
            return evaluate(e, self.known)
        except KeyError:
            return None

    def decide(self, e: Expr) -> Any:
        """Return an expression's value in this call, and guard it: every call that reuses the program must share it."""
        if (value := self.peek(e)) is None:
            raise UndecidedError
        if not e.is_const:
            self.guards[e] = value
        return value


class _Symbolic:
    __slots__ = ("expr", "scope")
    __array_ufunc__ = None

    def __init__(self, expr: Expr, scope: Scope) -> None:
        self.expr, self.scope = expr, scope

    def __repr__(self) -> str:
        value = self.scope.peek(self.expr)
        return "?" if value is None else str(value)

    def _binary(self, op: Opcode, left: Any, right: Any) -> Any:
        if not all(isinstance(side, _Symbolic) or hasattr(side, "__index__") for side in (left, right)):
            return NotImplemented
        e = fn.binary(op, left, right)
        return e.value if e.is_const else (Condition if e.type is BOOL else Size)(e, self.scope)


class Condition(_Symbolic):
    """A Condition compares sizes. `&`, `|` and `negation` combine conditions without deciding them."""

    def __bool__(self) -> bool:
        return bool(self.scope.decide(self.expr))

    def __and__(self, other: Truth) -> Truth:
        return self._binary(Opcode.AND, self, other)

    def __or__(self, other: Truth) -> Truth:
        return self._binary(Opcode.OR, self, other)

    __rand__, __ror__ = __and__, __or__


class Size(_Symbolic):
    """A Size is an integer that depends on the call. `int()` fixes it, at the price of a compile for each value."""

    def __hash__(self) -> int:
        return hash(self.expr)

    def __index__(self) -> int:
        return int(self.scope.decide(self.expr))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __add__(self, other: Dim) -> Dim:
        return self._binary(Opcode.ADD, self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self._binary(Opcode.SUB, self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return self._binary(Opcode.SUB, other, self)

    def __mul__(self, other: Dim) -> Dim:
        return self._binary(Opcode.MUL, self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        """Divide and round down. The divisor must be positive, unless it is an int."""
        return self._binary(Opcode.FLOORDIV, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._binary(Opcode.FLOORDIV, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self._binary(Opcode.MOD, self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return self._binary(Opcode.MOD, other, self)

    def __neg__(self) -> Dim:
        return 0 - self

    def __lt__(self, other: Dim) -> Truth:
        return self._binary(Opcode.LT, self, other)

    def __le__(self, other: Dim) -> Truth:
        return self._binary(Opcode.LE, self, other)

    def __gt__(self, other: Dim) -> Truth:
        return self._binary(Opcode.LT, other, self)

    def __ge__(self, other: Dim) -> Truth:
        return self._binary(Opcode.LE, other, self)

    def __eq__(self, other: object) -> Truth:  # type: ignore[override]
        return self._binary(Opcode.EQ, self, other)

    def __ne__(self, other: object) -> Truth:  # type: ignore[override]
        equal = self._binary(Opcode.EQ, self, other)
        return equal if equal is NotImplemented else negation(equal)

    __radd__, __rmul__ = __add__, __mul__


Dim = int | Size
Shape = tuple[Dim, ...]
Truth = bool | Condition


def negation(condition: Truth) -> Truth:
    return Condition(~condition.expr, condition.scope) if isinstance(condition, Condition) else not condition


def require(condition: object, message: str) -> None:
    """Refuse operands for which the condition is false. A condition on unknown sizes is assumed to hold."""
    if isinstance(condition, Condition) and condition.scope.peek(condition.expr) is None:
        condition.scope.assumed.append(condition.expr)
    elif not condition:
        raise OperandError(message)


def identical(a: Dim, b: Dim) -> bool:
    """Tell whether two sizes are equal in every call, without adding a guard."""
    return (a == b) is True


def choose(condition: Truth, if_true: Dim, if_false: Dim) -> Dim:
    """Return one of two sizes by a condition, without deciding which."""
    if not isinstance(condition, Condition):
        return if_true if condition else if_false
    return condition.scope.dim(fn.where(condition, if_true, if_false))


def least(a: Dim, b: Dim) -> Dim:
    """Return the smaller of two sizes, without deciding which."""
    size = a if isinstance(a, Size) else b
    return size.scope.dim(fn.minimum(a, b)) if isinstance(size, Size) else min(int(a), int(b))


def greatest(a: Dim, b: Dim) -> Dim:
    """Return the larger of two sizes, without deciding which."""
    size = a if isinstance(a, Size) else b
    return size.scope.dim(fn.maximum(a, b)) if isinstance(size, Size) else max(int(a), int(b))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def volume(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def same(a: Dim, b: Dim, what: str) -> Dim:
    """Require two sizes to be equal, and give the plainer one."""
    require(a == b, f"{what} differ: {a} and {b}")
    return a if isinstance(b, Size) else b


def same_shape(a: Sequence[Dim], b: Sequence[Dim], what: str = "the operands' shapes") -> Shape:
    message = f"{what} differ: {list(a)} and {list(b)}"
    require(len(a) == len(b), message)
    for x, y in zip(a, b, strict=True):
        require(x == y, message)
    return tuple(x if isinstance(y, Size) else y for x, y in zip(a, b, strict=True))


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    """Return the shape that these shapes broadcast to, by NumPy's rule."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            joint = _broadcast_pair(result[axis], dim)
            if joint is None:
                raise OperandError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast together")
            result[axis] = joint
    return tuple(result)


def _broadcast_pair(a: Dim, b: Dim) -> Dim | None:
    if identical(a, 1) or identical(a, b):
        return b
    if identical(b, 1):
        return a
    plainer = a if isinstance(b, Size) else b
    equal = a == b
    if isinstance(equal, Condition) and equal.scope.peek(equal.expr) is None:
        equal.scope.linked.append((fn.as_expr(a), fn.as_expr(b)))
        if isinstance(plainer, Size):
            plainer = equal.scope.symbol()
            equal.scope.linked.append((fn.as_expr(a), plainer.expr))
        return plainer
    return plainer if equal else b if a == 1 else a if b == 1 else None


def axis_of(axis: Dim, rank: int) -> int:
    """Return an axis that may count from the end as one that counts from the start."""
    axis = int(axis)
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[Dim], rank: int) -> tuple[int, ...]:
    """Return several axes counted from the start, and refuse any that is named twice."""
    found = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), f"axes {list(found)} name one axis twice")
    return found
