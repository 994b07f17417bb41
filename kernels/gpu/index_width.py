"""Decides whether a launch's positions fit in 32 bits, which GPUs work with several times faster."""

from __future__ import annotations

import math
from typing import Any

from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import INDEX, Expr
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode


def find_positions(kernel: Kernel) -> list[Expr]:
    """Return the index expressions that may be the kernel's largest."""
    every = [e for e in kernel.walk() if e.type is INDEX and e.op is not Opcode.CARRY]
    parts = {arg for e in every if e.op in (Opcode.POLY, Opcode.PRODUCT, Opcode.VAR) for arg in e.args}
    return [e for e in every if e not in parts]


def bound_magnitude(expressions: list[Expr], sizes: dict[Expr, Any]) -> int:
    """Return a bound on these magnitudes. One that comes from data counts as 1: the size of its buffer bounds it."""
    found: dict[Expr, int] = {}

    def bound(e: Expr) -> int:
        if e not in found:
            found[e] = abs(evaluate(e, sizes)) if e.is_closed else from_parts(e)
        return found[e]

    def from_parts(e: Expr) -> int:
        if e.op is Opcode.POLY:
            return abs(e.value[0]) + sum(abs(c) * bound(arg) for arg, c in zip(e.args, e.value[1:], strict=True))
        if e.op is Opcode.PRODUCT:
            return math.prod(map(bound, e.args))
        if e.op is Opcode.FLOORDIV and e.args[1].is_closed:
            return bound(e.args[0]) // max(bound(e.args[1]), 1) + 1
        if e.op is Opcode.MOD:
            return bound(e.args[1])
        return max((bound(arg) for arg in e.args if arg.type is INDEX and e.op is not Opcode.LOAD), default=1)

    return max(map(bound, expressions), default=0)
