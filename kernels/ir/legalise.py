"""Spells out the functions that hardware leaves undefined, so that a back end only prints.

What is left, beside literals, counters, loads and loops:

- INDEX: poly, product, min, max, select; `quot` and `rest`, whose operands are >= 0 and > 0; and
  `cast` from I64, where the back end saturates (at a magnitude that it can still add a size to).
- Integers: add, sub, mul (all wrapping), and, or, xor, min, max; `quot` and `rest`, rounding towards
  zero, which cannot trap; `raw_shl` and `raw_shr`, with a count below the width.
- Floats: add, sub, mul, div, rem, fma, neg, abs, pow, atan2 and the named functions of one operand.
- lt, le, eq (false on NaN); and, or, xor on BOOL; select; bitcast; cast, and `raw_cast` from a float
  to an integer type that holds its whole part.
- encode and decode, of the formats that the back end said it has instructions for.

A reduce still has its kind: legalise `functions.combine(...)` for its step.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import I64, INDEX, U8, U64, Expr, const, node
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, rebuild


class Legaliser:
    """Call a legaliser on an expression last of all: its results do not simplify or substitute any further."""

    def __init__(self, native_formats: Collection[str] = ()) -> None:
        self._native = native_formats
        self._done: dict[Expr, Expr] = {}

    def __call__(self, e: Expr) -> Expr:
        if e not in self._done:
            if e.op is Opcode.VAR or not e.args:
                return e
            if (simpler := self.expand(e)) is not None:
                self._done[e] = self(simpler)
            else:
                self._done[e] = node(e.op, e.type, tuple(map(self, e.args)), e.value, e.low, e.high)
        return self._done[e]

    def expand(self, e: Expr) -> Expr | None:
        """Return this op in simpler ones, on the same args, or None if it is a primitive already."""
        op, first = e.op, e.args[0]
        if op in (Opcode.ENCODE, Opcode.DECODE):
            return None if e.value in self._native else formats.expand(e)
        if op is Opcode.LOAD and e.value.nibbles:
            pair = load(replace(e.value, nibbles=False), first // 2, *e.args[1:])
            return _raw(Opcode.RAW_SHR, pair, (first % 2 * 4).to(U8)) & 15
        if op is Opcode.CAST:
            return _cast(e)
        if e.type is INDEX:
            return _index_division(e) if op in (Opcode.FLOORDIV, Opcode.MOD) else None
        if e.type.is_float:
            return _extremum(op, *e.args) if op in (Opcode.MIN, Opcode.MAX) else None
        if op in (Opcode.SHL, Opcode.SHR):
            return _shift(op, *e.args)
        return _division(op, *e.args) if op in (Opcode.DIV, Opcode.REM, Opcode.FLOORDIV, Opcode.MOD) else None


def _raw(op: Opcode, a: Expr, b: Expr) -> Expr:
    return node(op, a.type, (a, b))


def _extremum(op: Opcode, a: Expr, b: Expr) -> Expr:
    takes_b = a < b if op is Opcode.MAX else b < a
    return fn.where(takes_b | fn.isnan(b), b, a)


def _shift(op: Opcode, x: Expr, count: Expr) -> Expr:
    fits = fn.inside(count, x.type.bits) if x.type.is_signed else count < x.type.bits
    shifted = _raw(Opcode.RAW_SHL if op is Opcode.SHL else Opcode.RAW_SHR, x, fn.where(fits, count, x.type.bits - 1))
    return shifted if op is Opcode.SHR and x.type.is_signed else fn.where(fits, shifted, 0)


def _division(op: Opcode, a: Expr, b: Expr) -> Expr:
    negates = b.eq(-1) if a.type.is_signed else fn.as_expr(False)
    safe = fn.where(b.eq(0) | negates, 1, b)
    quotient = fn.where(b.eq(0), 0, fn.where(negates, -a, _raw(Opcode.QUOT, a, safe)))
    rest = _raw(Opcode.REST, a, safe)
    if op in (Opcode.DIV, Opcode.REM) or not a.type.is_signed:
        return quotient if op in (Opcode.DIV, Opcode.FLOORDIV) else rest
    overshot = rest.ne(0) & ((rest < 0) ^ (b < 0))
    return fn.where(overshot, quotient - 1, quotient) if op is Opcode.FLOORDIV else fn.where(overshot, rest + b, rest)


def _index_division(e: Expr) -> Expr:
    x, d = e.args[0], fn.maximum(e.args[1], 1)
    if x.low >= 0:
        return node(Opcode.QUOT if e.op is Opcode.FLOORDIV else Opcode.REST, INDEX, (x, d), None, e.low, e.high)
    flipped = _raw(Opcode.QUOT, fn.where(x < 0, -1 - x, x), d)
    quotient = fn.where(x < 0, -1 - flipped, flipped)
    return quotient if e.op is Opcode.FLOORDIV else x - quotient * d


def _cast(e: Expr) -> Expr | None:
    x, target = e.args[0], e.type
    if target is INDEX:
        if x.type is I64:
            return None
        return rebuild(e, [(fn.minimum(x, I64.greatest) if x.type is U64 else x).to(I64)])
    if not (x.type.is_float and target.is_integer):
        return None
    beyond = const(float(target.greatest + 1), x.type)
    highest = float(np.nextafter(x.type.numpy.type(beyond.value), x.type.numpy.type(0)))
    held = fn.where(fn.isnan(x), 0.0, fn.where(x < target.least, float(target.least), fn.where(x < beyond, x, highest)))
    return fn.where(x >= beyond, target.greatest, node(Opcode.RAW_CAST, target, (held,)))
