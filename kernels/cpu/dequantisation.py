"""Turns a weight's integer code into `(code - zero) * scale` in fewer instructions, with the same result.

A 4-bit code is masked straight into the fraction of a float, which gives it with a power of two added. That bias
joins the zero point. A scale that was stored as f16 has so few bits that `code * scale - zero * scale` is exact, and
the second product is computed once for a whole group.
"""

from __future__ import annotations

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I8, I32, U8, Expr, const
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses

_FRACTION_BITS = 23


def simplify_dequantisation(weight: Expr) -> Expr:
    return Rewriter(rule=_fuse_scale)(weight)


def _fuse_scale(e: Expr) -> Expr:
    if e.op is not Opcode.MUL or e.type is not F32:
        return e
    centred, scale = e.args
    code, zero = centred.args if centred.op is Opcode.SUB else (centred, const(0, F32))
    if code.is_const or not _is_small_integer(code) or not _is_small_integer(zero):
        return e
    biased, bias = _convert_nibble(code.args[0]) or (code, 0)
    offset = zero + bias
    if offset is const(0, F32):
        return e
    is_exact = scale.op is Opcode.DECODE and scale.value == "f16"
    return fn.fma(biased, scale, -offset * scale) if is_exact else (biased - offset) * scale


def _is_small_integer(e: Expr) -> bool:
    if e.is_const:
        return abs(e.value) < 256 and e.value.is_integer()
    return e.op is Opcode.CAST and e.args[0].type in (U8, I8)


def _convert_nibble(code: Expr) -> tuple[Expr, int] | None:
    """Return a code as a float with a bias added, and that bias, if it lies at a known place in a packed word."""
    for word in (e for e in accesses(code) if e.type is I32):
        for position in range(8):
            unsigned = (word >> 4 * position & 15).to(U8)
            if code is unsigned or code is unsigned.to(I8) << 4 >> 4:
                return _mask_into_float(word, position, code.type.is_signed)
    return None


def _mask_into_float(word: Expr, position: int, is_signed: bool) -> tuple[Expr, int]:
    """Move the code's byte to the top of the fraction, with one shift for both of its codes."""
    byte, half = divmod(position, 2)
    shift = _FRACTION_BITS - 8 * (byte + 1)
    lowest_bit = _FRACTION_BITS - 8 + 4 * half
    exponent = _FRACTION_BITS - lowest_bit
    sign = 8 if is_signed else 0  # flipping the sign bit adds this
    bits = (word << shift if shift > 0 else word >> -shift) & 15 << lowest_bit
    return fn.bitcast(bits ^ (127 + exponent << _FRACTION_BITS | sign << lowest_bit), F32), (1 << exponent) + sign
