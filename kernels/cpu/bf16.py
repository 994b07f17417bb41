"""Rounds to bf16 in as few instructions as the value allows. Under `@bf16` that happens after every fused layer.

The processor's own conversion is of no use: it flushes subnormal numbers, and widening its result again takes longer.
"""

from __future__ import annotations

import math

from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, U16, U32, Expr
from twinfer.kernels.ir.opcodes import Opcode

_CHOOSING = (Opcode.MIN, Opcode.MAX, Opcode.NEG, Opcode.ABS, Opcode.SELECT)
_ARITHMETIC = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.FMA)
_UPPER_HALF, _NAN = 0xFFFF0000, 0x7FC00000
_DEEPEST_SEARCH = 4


def expand(e: Expr) -> Expr | None:
    """Return a rounding to bf16, or to bf16 and back, in integer arithmetic. Return None for anything else."""
    if _is_bf16(e, Opcode.ENCODE):
        return (_round(e.args[0]) >> 16).to(U16)
    if _is_bf16(e, Opcode.DECODE) and _is_bf16(e.args[0], Opcode.ENCODE):
        return fn.bitcast(_round(e.args[0].args[0], _UPPER_HALF), F32)
    return None


def _is_bf16(e: Expr, op: Opcode) -> bool:
    return e.op is op and e.value == "bf16"


def _round(x: Expr, mask: int | None = None) -> Expr:
    """Return a word whose upper half is the nearest bf16, ties to even. The mask can clear its lower half."""
    bits = fn.bitcast(x, U32)
    if _comes_from_bf16(x, _CHOOSING):
        return bits
    rounded = fn.where((bits & 1 << 16).eq(0), bits + 0x7FFF, bits + 0x8000)
    rounded = rounded if mask is None else rounded & mask
    # Arithmetic hands on an operand's NaN or makes the default one. If its lower half is zero, nothing carries out.
    return rounded if _comes_from_bf16(x, _CHOOSING + _ARITHMETIC) else fn.where(fn.isnan(x), _NAN, rounded)


def _comes_from_bf16(x: Expr, through: tuple[Opcode, ...], depth: int = _DEEPEST_SEARCH) -> bool:
    if x.is_const:
        return not math.isnan(x.value) and formats.rounded(x, "bf16") is x
    if x.op in through and depth:
        return all(_comes_from_bf16(arg, through, depth - 1) for arg in x.args if arg.type is F32)
    return _is_bf16(x, Opcode.DECODE)
