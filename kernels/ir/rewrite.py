"""Walking and rebuilding expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from twinfer.kernels.ir import formats, indices
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import FALSE, MEMORY, TRUE, Expr, Scalar, const, node, var
from twinfer.kernels.ir.opcodes import Opcode

_STRUCTURAL = (Opcode.REDUCE, Opcode.DOT, Opcode.ATTEND, Opcode.FOLD, Opcode.ITEM, Opcode.PAIR)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], object] | None = None) -> Iterator[Expr]:
    """Yield each distinct expression once, parents first. Those for which `enter` is false are left out whole."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        e = stack.pop()
        if e not in seen and (enter is None or enter(e)):
            seen.add(e)
            yield e
            stack.extend(reversed(e.args))


def accesses(*roots: Expr) -> list[Expr]:
    """Return the reads and loads in these expressions."""
    return [e for e in walk(roots, lambda e: e.holds & MEMORY) if e.op in (Opcode.READ, Opcode.LOAD)]


def load(buffer: Any, offset: Expr, mask: Expr = TRUE, *anchors: Expr) -> Expr:
    return const(0, buffer.type) if mask is FALSE else node(Opcode.LOAD, buffer.type, (offset, mask, *anchors), buffer)


def read(tensor: Any, scalar: Scalar, mask: Expr, *index: Expr) -> Expr:
    return const(0, scalar) if mask is FALSE else node(Opcode.READ, scalar, (mask, *index), tensor)


def rebuild(e: Expr, args: Sequence[Expr]) -> Expr:
    """Return the same op on other args, simplified afresh."""
    op = e.op
    if op is Opcode.POLY:
        return indices.weighted_sum(e.value[0], zip(args, e.value[1:], strict=True))
    if op is Opcode.PRODUCT:
        return indices.product(args)
    if op is Opcode.READ:
        return read(e.value, e.type, *args)
    if op is Opcode.LOAD:
        return load(e.value, *args)
    if op is Opcode.VAR:
        return var(e.value, args[0])
    if op is Opcode.SELECT:
        return fn.where(*args)
    if op in _STRUCTURAL:
        return node(op, e.type, tuple(args), e.value)
    if op in (Opcode.CAST, Opcode.BITCAST):
        return (fn.cast if op is Opcode.CAST else fn.bitcast)(args[0], e.type)
    if op in (Opcode.ENCODE, Opcode.DECODE):
        return (formats.encode if op is Opcode.ENCODE else formats.decode)(args[0], e.value)
    if op in (Opcode.NUMERATOR, Opcode.DENOMINATOR):
        return fn.to_fraction(args[0])[op is Opcode.DENOMINATOR]
    if op is Opcode.FMA:
        return fn.fma(*args)
    return fn.binary(op, *args) if len(args) == 2 else fn.unary(op, *args)


class Rewriter:
    """A rewriter rebuilds expressions from the leaves up, each shared part once.

    `given` maps expressions straight to their replacements. Those for which `enter` is false stay as
    they are. Every other one is rebuilt on its new args, and then handed to `rule`.
    """

    def __init__(
        self,
        given: Mapping[Expr, Expr] | None = None,
        rule: Callable[[Expr], Expr] | None = None,
        enter: Callable[[Expr], object] | None = None,
    ) -> None:
        self._done = dict(given or {})
        self._rule, self._enter = rule, enter

    def __call__(self, e: Expr) -> Expr:
        result = self._done.get(e)
        if result is None:
            if self._enter is not None and not self._enter(e):
                return e
            args = tuple([self(arg) for arg in e.args])
            result = e if args == e.args else rebuild(e, args)
            if self._rule is not None:
                result = self._rule(result)
            self._done[e] = result
        return result


def substituter(values: Mapping[Expr, Expr]) -> Rewriter:
    """Return a rewriter that replaces counters and carries, all at once."""
    changed = {old for old, new in values.items() if old is not new}
    return Rewriter(values, enter=lambda e: not changed.isdisjoint(e.free))


def mask_accesses(e: Expr, mask: Expr, safe: Iterable[Expr] = ()) -> Expr:
    """Return the same expression, touching memory only where the mask holds, or as the `safe` expressions do."""
    if mask is TRUE:
        return e

    def narrow(part: Expr) -> Expr:
        if part.op is Opcode.READ:
            return read(part.value, part.type, part.args[0] & mask, *part.args[1:])
        return load(part.value, part.args[0], part.args[1] & mask, *part.args[2:]) if part.op is Opcode.LOAD else part

    return Rewriter({part: part for part in (mask, *accesses(*safe))}, narrow, lambda part: part.holds & MEMORY)(e)
