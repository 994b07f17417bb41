"""Evaluates expressions on the host: for shape arithmetic, guards and launch sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from twinfer.kernels.ir.arithmetic import apply, specialise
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


def compile_evaluator(expressions: Sequence[Expr]) -> Callable[[Mapping[Expr, Any]], list[Any]]:
    """Return a function of the symbols that gives what `evaluate` gives for each expression, many times sooner.

    It is straight-line Python, which holds only whole numbers and names of its own.
    """
    names: dict[Expr, str] = {}
    given: dict[str, Any] = {}
    lines = []

    def bring(thing: object) -> str:
        given[name := f"g{len(given)}"] = thing
        return name

    def write(e: Expr) -> str:
        if e.is_const:
            return bring(e.value)
        if e.op is Opcode.SYMBOL:
            return f"known[{bring(e)}]"
        if e.op in (Opcode.ENCODE, Opcode.DECODE):
            return visit(expand(e))
        args = list(map(visit, e.args))
        if e.op is Opcode.POLY:
            return " + ".join([f"{e.value[0]:d}", *(f"{c:d} * {x}" for c, x in zip(e.value[1:], args, strict=True))])
        if e.op is Opcode.PRODUCT:
            return " * ".join(args)
        return f"{bring(specialise(e.op, e.type, e.args[-1].type))}({', '.join(args)})"

    def visit(e: Expr) -> str:
        if e not in names:
            text = write(e)
            names[e] = f"v{len(names)}"
            lines.append(f"    {names[e]} = {text}")
        return names[e]

    results = ", ".join(map(visit, expressions))
    exec("\n".join(["def run(known):", *lines, f"    return [{results}]"]), given)
    return given["run"]
