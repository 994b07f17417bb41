"""How OpenCL C spells each type, literal and primitive that `legalise` leaves."""

from __future__ import annotations

import math
from collections.abc import Sequence

from twinfer.kernels.ir.expr import BOOL, F32, I64, INDEX, Expr, Scalar

NATIVE_FORMATS = ("f16",)
NARROW_LIMIT = 1 << 30
"""Positions below this are held in 32 bits, with room left to add two of them."""

LAST = -1
"""The id of the buffer and of the size that the back end adds after a launch's own."""

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "raw_shl": "<<"}
_INFIX = {
    **_WRAPPING,
    "div": "/",
    "quot": "/",
    "rest": "%",
    "raw_shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
}
_FUNCTIONS = {"abs": "fabs", "rem": "fmod", "encode": "to_f16", "decode": "from_f16"}


def prelude(wide: bool) -> str:
    """What every program starts with. A `wide` one holds positions in 64 bits."""
    return f"""\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef {"long" if wide else "int"} idx;
typedef {"ulong" if wide else "uint"} uidx;
#define IDX_LIMIT {f"{1 << 62}L" if wide else NARROW_LIMIT}
float from_f16(ushort bits) {{ return vload_half(0, (const half *)&bits); }}
ushort to_f16(float x) {{ ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }}
"""


def buffer_name(number: int) -> str:
    return "scratch" if number == LAST else f"b{number}"


def size_name(number: int) -> str:
    return "splits" if number == LAST else f"s{number}"


def type_name(scalar: Scalar) -> str:
    if scalar.is_float:
        return "float" if scalar is F32 else "double"
    if scalar in (BOOL, INDEX):
        return "bool" if scalar is BOOL else "idx"
    return "u" * (not scalar.is_signed) + _INTEGERS[scalar.bits]


def stored_name(scalar: Scalar) -> str:
    """The type in a buffer, where `bool` has no fixed size and an index has 64 bits."""
    return {BOOL: "uchar", INDEX: "long"}.get(scalar) or type_name(scalar)


def literal(e: Expr) -> str:
    scalar, value = e.type, e.value
    if scalar is BOOL:
        return "true" if value else "false"
    if scalar.is_float:
        number = scalar.numpy.type(value)
        if not math.isfinite(value):
            bits = number.view(f"u{scalar.bits // 8}").item()
            return f"as_{type_name(scalar)}({bits:#x}{'U' if scalar is F32 else 'UL'})"
        text = str(number) + "f" * (scalar is F32)
    elif scalar is INDEX:
        text = str(value) if abs(value) < 1 << 62 else "-" * (value < 0) + "IDX_LIMIT"
    else:
        suffix = "" if scalar.bits < 32 else "U" * (not scalar.is_signed) + "L" * (scalar.bits == 64)
        text = f"{value + 1}{suffix} - 1" if value == scalar.least != 0 else f"{value}{suffix}"
    return f"({text})" if text.startswith("-") else text


def primitive(e: Expr, args: Sequence[str]) -> str:
    """The right-hand side of an assignment to a variable of the expression's type, which narrows it."""
    op, scalar = e.op, e.type
    if op == "poly":
        return _polynomial(e.value[0], e.value[1:], args)
    if op == "product":
        return " * ".join(args)
    if op == "select":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if op in ("min", "max"):
        return f"{args[0]} {'<' if op == 'min' else '>'} {args[1]} ? {args[0]} : {args[1]}"
    if op == "cast" and scalar is INDEX and e.args[0].type is I64:
        return f"clamp((long){args[0]}, (long)-IDX_LIMIT, (long)IDX_LIMIT)"
    if op in ("cast", "raw_cast"):
        return f"({type_name(scalar)}){args[0]}"
    if op == "bitcast":
        return f"as_{type_name(scalar)}({args[0]})"
    if op == "neg":
        return f"-{args[0]}"
    if op in ("quot", "rest") and scalar is INDEX:  # neither is negative, and unsigned division is shorter
        return f"(uidx){args[0]} {_INFIX[op]} (uidx){args[1]}"
    if op in _WRAPPING and scalar.is_integer:  # signed overflow is undefined, and narrow types promote to int
        unsigned = "ulong" if scalar.bits == 64 else "uint"
        return f"({unsigned}){args[0]} {_WRAPPING[op]} ({unsigned}){args[1]}"
    if op in _INFIX:
        return f"{args[0]} {_INFIX[op]} {args[1]}"
    return f"{_FUNCTIONS.get(op, op)}({', '.join(args)})"


def _polynomial(constant: int, coefficients: Sequence[int], monomials: Sequence[str]) -> str:
    terms = [name if c == 1 else f"{name} * {c}" for name, c in zip(monomials, coefficients, strict=True)]
    return " + ".join(terms + [str(constant)] * bool(constant)).replace("+ -", "- ")
