"""Evaluates expressions on the host: for shape arithmetic, guards and launch sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from twinfer.kernels.ir.arithmetic import apply
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.formats import expand
from twinfer.kernels.ir.opcodes import Opcode


def evaluate(e: Expr, known: dict[Expr, Any]) -> Any:
    """Return the value of a closed expression. `known` holds its symbols, and gains the values of its parts."""
    if e.is_const:
        return e.value
    if e in known or e.op is Opcode.SYMBOL:
        return known[e]
    values = [evaluate(arg, known) for arg in e.args]
    if e.op is Opcode.POLY:
        answer = e.value[0] + sum(map(operator.mul, values, e.value[1:]))
    elif e.op is Opcode.PRODUCT:
        answer = math.prod(values)
    elif e.op in (Opcode.ENCODE, Opcode.DECODE):
        answer = evaluate(expand(e), known)
    else:
        answer = apply(e.op, e.type, e.args[-1].type, *values)
    known[e] = answer
    return answer


def evaluate_at(expressions: Sequence[Expr], symbols: Sequence[Expr], values: Sequence[int]) -> list[Any]:
    known = dict(zip(symbols, values, strict=True))
    return [evaluate(e, known) for e in expressions]
