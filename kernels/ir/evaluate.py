"""Works expressions out on the host: for constant folding, shape arithmetic and launch sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twinfer.kernels.ir.expr import BOOL, F64, INDEX, Expr, Scalar

_ANY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}
_WHOLE: dict[str, Callable[..., Any]] = {
    **_ANY,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "div": lambda a, b: (abs(a) // abs(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0,
    "rem": lambda a, b: (abs(a) % abs(b)) * (-1 if a < 0 else 1) if b else 0,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
_REAL: dict[str, Callable[..., Any]] = {
    **_ANY,
    "div": operator.truediv,
    "rem": np.fmod,
    "neg": operator.neg,
    "min": np.minimum,
    "max": np.maximum,
    "erf": math.erf,
    "erfc": math.erfc,
    "fma": lambda a, b, c: float(a) * float(b) + float(c),
}


def apply(op: str, result: Scalar, operand: Scalar, *values: Any) -> Any:
    """One function of Python numbers, as a kernel computes it. `operand` is the type of the last one."""
    if op == "select":
        return values[1] if values[0] else values[2]
    with np.errstate(all="ignore"):
        if op == "bitcast":
            return operand.numpy.type(values[0]).view(result.numpy).item()
        if op == "cast":
            answer = values[0]
            if operand.is_float and result.is_integer:
                answer = 0 if math.isnan(answer) else min(max(answer, result.least), result.greatest)
            elif result.is_float and operand is not INDEX:
                answer = operand.numpy.type(answer)
        elif operand.is_float:
            answer = (_REAL.get(op) or getattr(np, op))(*map(operand.numpy.type, values))
        else:
            answer = _WHOLE[op](*values)
        if result.is_float:
            return float(answer if result is F64 else result.numpy.type(answer))
    if result is BOOL:
        return bool(answer)
    return int(answer) if result is INDEX else (int(answer) - result.least) % (1 << result.bits) + result.least


def evaluate(e: Expr, known: dict[Expr, Any]) -> Any:
    """The value of a closed expression. `known` holds its symbols, and gains what is worked out."""
    if e.op == "const":
        return e.value
    if e.op == "symbol" or e in known:
        return known[e]
    values = [evaluate(arg, known) for arg in e.args]
    if e.op == "poly":
        answer = e.value[0] + sum(map(operator.mul, values, e.value[1:]))
    elif e.op == "product":
        answer = math.prod(values)
    elif e.op in ("encode", "decode"):
        from twinfer.kernels.ir.formats import expand  # it is built from functions, which fold through here

        answer = evaluate(expand(e), known)
    else:
        answer = apply(e.op, e.type, e.args[-1].type, *values)
    known[e] = answer
    return answer


def evaluate_at(expressions: Sequence[Expr], symbols: Sequence[Expr], values: Sequence[int]) -> list[Any]:
    known = dict(zip(symbols, values, strict=True))
    return [evaluate(e, known) for e in expressions]
