"""How the kernels' language spells each type, literal and primitive that `legalise` leaves."""

from __future__ import annotations

import math
from collections.abc import Sequence

from twinfer.kernels.ir.expr import BOOL, F32, I8, I64, INDEX, U8, Expr, Scalar
from twinfer.kernels.ir.opcodes import Opcode

NATIVE_FORMATS = ("f16",)
NARROW_LIMIT = 1 << 30
"""Positions below this are held in 32 bits, with room left to add two of them."""
LAST = -1
"""This is the id of the buffer and of the size that the back end adds after a launch's own."""
ARRIVALS = -2
"""This is the id of a buffer of counters that comes with scratch memory. They are zero before and after a launch."""
MOST_ARRIVALS = 4096
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
WAIT_FOR_INPUTS = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
"""Where launches overlap, this waits for the kernel ahead to end."""
ADMIT_NEXT = 'asm volatile("griddepcontrol.launch_dependents;" ::: "memory");'
"""This lets the kernel behind start."""

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_WRAPPING = {Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.RAW_SHL: "<<"}
_INFIX = {
    **_WRAPPING,
    Opcode.DIV: "/",
    Opcode.QUOT: "/",
    Opcode.REST: "%",
    Opcode.RAW_SHR: ">>",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.EQ: "==",
}
_FUNCTIONS = {Opcode.ABS: "fabs", Opcode.REM: "fmod", Opcode.ENCODE: "to_f16", Opcode.DECODE: "from_f16"}


def buffer_name(number: int) -> str:
    return {LAST: "scratch", ARRIVALS: "arrivals"}.get(number) or f"b{number}"


def size_name(number: int) -> str:
    return "splits" if number == LAST else f"s{number}"


class Dialect:
    helpers = ""
    """A program that is written in this dialect needs these functions after its prelude."""

    def type_name(self, scalar: Scalar) -> str:
        if scalar.is_float:
            return "float" if scalar is F32 else "double"
        if scalar in (BOOL, INDEX):
            return "bool" if scalar is BOOL else "idx"
        return ("" if scalar.is_signed else "u") + _INTEGERS[scalar.bits]

    def stored_name(self, scalar: Scalar) -> str:
        """Return the type of a buffer's elements, where `bool` has no fixed size and an index has 64 bits."""
        return {BOOL: "uchar", INDEX: "long"}.get(scalar) or self.type_name(scalar)

    def write_literal(self, e: Expr) -> str:
        scalar, value = e.type, e.value
        if scalar is BOOL:
            return "true" if value else "false"
        if scalar.is_float:
            number = scalar.numpy.type(value)
            if not math.isfinite(value):
                bits = number.view(f"u{scalar.bits // 8}").item()
                return f"as_{self.type_name(scalar)}({bits:#x}{'U' if scalar is F32 else 'UL'})"
            text = str(number) + ("f" if scalar is F32 else "")
        elif scalar is INDEX:
            limit = "-IDX_LIMIT" if value < 0 else "IDX_LIMIT"
            text = str(value) if abs(value) < 1 << 62 else limit
        else:
            suffix = "U" if scalar.bits >= 32 and not scalar.is_signed else ""
            suffix += "L" if scalar.bits == 64 else ""
            text = f"{value + 1}{suffix} - 1" if value == scalar.least != 0 else f"{value}{suffix}"
        return f"({text})" if text.startswith("-") else text

    def write_primitive(self, e: Expr, args: Sequence[str]) -> str:
        """Return the right-hand side of an assignment to a variable of the expression's type, which narrows it."""
        op, scalar = e.op, e.type
        if op is Opcode.POLY:
            return _write_polynomial(e.value[0], e.value[1:], args)
        if op is Opcode.PRODUCT:
            return " * ".join(args)
        if op is Opcode.SELECT:
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if op in (Opcode.MIN, Opcode.MAX):
            return f"{args[0]} {'<' if op is Opcode.MIN else '>'} {args[1]} ? {args[0]} : {args[1]}"
        if op is Opcode.CAST and scalar is INDEX and e.args[0].type is I64:
            return f"clamp((long){args[0]}, (long)-IDX_LIMIT, (long)IDX_LIMIT)"
        if op is Opcode.CAST and scalar is F32 and e.args[0].type in (I8, U8):  # several times a conversion's rate
            return f"as_float(0x4b400000 + {args[0]}) - 12582912.0f"
        if op in (Opcode.CAST, Opcode.RAW_CAST):
            return f"({self.type_name(scalar)}){args[0]}"
        if op is Opcode.BITCAST:
            return f"as_{self.type_name(scalar)}({args[0]})"
        if op is Opcode.NEG:
            return f"-{args[0]}"
        if op in (Opcode.QUOT, Opcode.REST) and scalar is INDEX:  # neither is negative, and unsigned is shorter
            return f"(uidx){args[0]} {_INFIX[op]} (uidx){args[1]}"
        if op in _WRAPPING and scalar.is_integer:  # signed overflow is undefined, and narrow types promote to int
            unsigned = "ulong" if scalar.bits == 64 else "uint"
            return f"({unsigned}){args[0]} {_WRAPPING[op]} ({unsigned}){args[1]}"
        if op in _INFIX:
            return f"{args[0]} {_INFIX[op]} {args[1]}"
        return f"{_FUNCTIONS.get(op, op)}({', '.join(args)})"


def _write_polynomial(constant: int, coefficients: Sequence[int], monomials: Sequence[str]) -> str:
    terms = [name if c == 1 else f"{name} * {c}" for name, c in zip(monomials, coefficients, strict=True)]
    if constant:
        terms.append(str(constant))
    return " + ".join(terms).replace("+ -", "- ")
