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

A reduce still has its kind: take `legal(functions.combine(...))` for its step.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import I64, INDEX, U8, U64, Expr, const, node
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.rewrite import load, rebuild


class Legaliser:
    """Call it on an expression, last of all: its results do not simplify or substitute any further."""

    def __init__(self, native_formats: Collection[str] = ()) -> None:
        self._native = native_formats
        self._done: dict[Expr, Expr] = {}

    def __call__(self, e: Expr) -> Expr:
        if e not in self._done:
            if e.op == "var" or not e.args:
                return e
            if (spelled := self.spelled(e)) is not None:
                self._done[e] = self(spelled)
            else:
                self._done[e] = node(e.op, e.type, tuple(map(self, e.args)), e.value, e.low, e.high)
        return self._done[e]

    def spelled(self, e: Expr) -> Expr | None:
        """One step: this op in simpler ones, on the same args. None if it is a primitive already."""
        op, first = e.op, e.args[0]
        if op in ("encode", "decode"):
            return None if e.value in self._native else formats.expand(e)
        if op == "load" and e.value.nibbles:
            pair = load(replace(e.value, nibbles=False), first // 2, *e.args[1:])
            return _raw("raw_shr", pair, (first % 2 * 4).to(U8)) & 15
        if op == "cast":
            return _cast(e)
        if e.type is INDEX:
            return _index_division(e) if op in ("floordiv", "mod") else None
        if e.type.is_float:
            return _extremum(op, *e.args) if op in ("min", "max") else None
        if op in ("shl", "shr"):
            return _shift(op, *e.args)
        return _division(op, *e.args) if op in ("div", "rem", "floordiv", "mod") else None


def legalised(kernel: Kernel, native_formats: Collection[str] = ()) -> Kernel:
    """A 4-bit load becomes a load of bytes, from a buffer with the same id."""
    return kernel.mapped(Legaliser(native_formats))


def legal(e: Expr, native_formats: Collection[str] = ()) -> Expr:
    return Legaliser(native_formats)(e)


def _raw(op: str, a: Expr, b: Expr) -> Expr:
    return node(op, a.type, (a, b))


def _extremum(op: str, a: Expr, b: Expr) -> Expr:
    takes_b = a < b if op == "max" else b < a
    return fn.where(takes_b | fn.isnan(b), b, a)


def _shift(op: str, x: Expr, count: Expr) -> Expr:
    fits = fn.inside(count, x.type.bits) if x.type.is_signed else count < x.type.bits
    shifted = _raw(f"raw_{op}", x, fn.where(fits, count, x.type.bits - 1))
    return shifted if op == "shr" and x.type.is_signed else fn.where(fits, shifted, 0)


def _division(op: str, a: Expr, b: Expr) -> Expr:
    negates = b.eq(-1) if a.type.is_signed else fn.as_expr(False)
    safe = fn.where(b.eq(0) | negates, 1, b)
    quotient = fn.where(b.eq(0), 0, fn.where(negates, -a, _raw("quot", a, safe)))
    rest = _raw("rest", a, safe)
    if op in ("div", "rem") or not a.type.is_signed:
        return quotient if op in ("div", "floordiv") else rest
    overshot = rest.ne(0) & ((rest < 0) ^ (b < 0))
    return fn.where(overshot, quotient - 1, quotient) if op == "floordiv" else fn.where(overshot, rest + b, rest)


def _index_division(e: Expr) -> Expr:
    x, d = e.args[0], fn.maximum(e.args[1], 1)
    if x.low >= 0:
        return node("quot" if e.op == "floordiv" else "rest", INDEX, (x, d), None, e.low, e.high)
    flipped = _raw("quot", fn.where(x < 0, -1 - x, x), d)
    quotient = fn.where(x < 0, -1 - flipped, flipped)
    return quotient if e.op == "floordiv" else x - quotient * d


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
    return fn.where(x >= beyond, target.greatest, node("raw_cast", target, (held,)))
