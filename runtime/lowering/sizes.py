"""Turns a model's shape arithmetic, which is ordinary i32 and i64 data, into index arithmetic.

Data wraps at its width and indices never do. Sums, products and narrowing conversions still agree modulo that width,
so only a value that is divided, compared, widened or used as a size has to fit its type. Where bounds do not prove
that it fits, a guard checks each call. A value that does not fit stays the wrapping arithmetic that the model wrote.
"""

import math

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import BOOL, I32, I64, INDEX, Expr, Scalar, const
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.runtime.shapes import Scope

_LONGEST_AXIS = 1 << 59
"""No tensor with a longer axis can be addressed."""
_USUAL_AXIS = 1 << 15
"""With no call to guard, as when a model's shapes are reported, a value must fit for sizes up to this."""
_SIZE_TYPES = (I32, I64)


def as_size(e: Expr, scope: Scope) -> Expr:
    """Return a closed expression as an INDEX, in a form that simplifies against other sizes where that is possible."""
    return _SizeConverter(scope).convert_exactly(e)


class _SizeConverter:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._congruent: dict[Expr, Expr] = {}
        self._magnitudes: dict[Expr, float] = {}

    def convert_exactly(self, e: Expr) -> Expr:
        """Return an INDEX that equals the expression in every call that passes the guards."""
        wrapping, plain = e.to(INDEX), self._convert_congruently(e)
        if plain is wrapping:
            return plain
        if plain.is_const:
            return const(plain.value, e.type).to(INDEX)
        return plain if self._fits(plain, e.type) else wrapping

    def _convert_congruently(self, e: Expr) -> Expr:
        """Return an INDEX that wraps to the expression's value."""
        if e not in self._congruent:
            found = self._convert_step(e) if e.type in _SIZE_TYPES and e.args else None
            self._congruent[e] = e.to(INDEX) if found is None else found
        return self._congruent[e]

    def _convert_step(self, e: Expr) -> Expr | None:
        if e.op is Opcode.CAST:
            (source,) = e.args
            if source.type is I32:
                return self.convert_exactly(source)
            return self._convert_congruently(source) if source.type in (I64, INDEX) else None
        if e.op is Opcode.SELECT:
            return fn.where(self._convert_condition(e.args[0]), *map(self._convert_congruently, e.args[1:]))
        if e.op in (Opcode.ADD, Opcode.SUB, Opcode.MUL):
            return fn.binary(e.op, *map(self._convert_congruently, e.args))
        if e.op in (Opcode.MIN, Opcode.MAX):
            return fn.binary(e.op, *map(self.convert_exactly, e.args))
        if e.op in (Opcode.FLOORDIV, Opcode.MOD, Opcode.DIV, Opcode.REM):
            a, b = map(self.convert_exactly, e.args)
            if b.low > 0 and (a.low >= 0 or e.op in (Opcode.FLOORDIV, Opcode.MOD)):
                return a // b if e.op in (Opcode.FLOORDIV, Opcode.DIV) else a % b
        return None

    def _convert_condition(self, e: Expr) -> Expr:
        if e.op in (Opcode.LT, Opcode.LE, Opcode.EQ) and e.args[0].type in _SIZE_TYPES:
            return fn.binary(e.op, *map(self.convert_exactly, e.args))
        if e.op in (Opcode.AND, Opcode.OR, Opcode.XOR) and e.type is BOOL:
            return fn.binary(e.op, *map(self._convert_condition, e.args))
        return e

    def _fits(self, index: Expr, scalar: Scalar) -> bool:
        if self._bound_magnitude(index) <= scalar.greatest:
            return True
        return self._scope.has_call and self._scope.decide((index >= scalar.least) & (index <= scalar.greatest))

    def _bound_magnitude(self, e: Expr) -> float:
        if e not in self._magnitudes:
            self._magnitudes[e] = min(max(-e.low, e.high), self._bound_from_parts(e))
        return self._magnitudes[e]

    def _bound_from_parts(self, e: Expr) -> float:
        if e.op is Opcode.SYMBOL:
            if not self._scope.has_call:
                return _USUAL_AXIS
            return _LONGEST_AXIS if e.low >= 0 else 1 << 64  # the latter is an element of an input
        if e.op is Opcode.CAST:
            source = e.args[0].type
            return max(-source.least, source.greatest) if source.is_integer else 1 << 64
        parts = [self._bound_magnitude(arg) for arg in e.args if arg.type is INDEX]
        if e.op is Opcode.POLY:
            return abs(e.value[0]) + sum(abs(c) * part for c, part in zip(e.value[1:], parts, strict=True))
        if e.op is Opcode.PRODUCT:
            return math.prod(parts)
        return abs(e.value) if e.is_const else max(parts)
