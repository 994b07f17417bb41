"""Floats narrower than 32 bits. They are stored as bits and computed on as F32."""

from __future__ import annotations

import math
from dataclasses import dataclass

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I64, INDEX, U8, U16, U32, Expr, Scalar, const, node
from twinfer.kernels.ir.opcodes import Opcode

NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


@dataclass(frozen=True)
class _Minifloat:
    """A minifloat has a sign, an exponent, a fraction and subnormals. The other fields are codes with no sign."""

    exponent_bits: int
    fraction_bits: int
    largest: int
    overflow: int
    nan: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign_bit(self) -> int:
        return self.exponent_bits + self.fraction_bits


_MINIFLOATS = {
    "f16": _Minifloat(5, 10, largest=0x7BFF, overflow=0x7C00, nan=0x7E00),
    "f8e5m2": _Minifloat(5, 2, largest=0x7B, overflow=0x7C, nan=0x7E),
    "f8e4m3": _Minifloat(4, 3, largest=0x7E, overflow=0x7F, nan=0x7F),
    "f4e2m1": _Minifloat(2, 1, largest=7, overflow=7, nan=0),
}
FORMATS: dict[str, Scalar] = {"f16": U16, "bf16": U16} | dict.fromkeys(
    ("f8e5m2", "f8e4m3", "f8e8m0", "f4e2m1", "nf4"), U8
)
"""Each format's bits are held in this type."""


def encode(x: Expr, name: str) -> Expr:
    """Return the bits of the nearest value in a format, ties to even."""
    if x.op is Opcode.DECODE and x.value == name:
        return x.args[0]
    if x.type is not F32:
        x = x.to(F32) if x.type.bits <= 16 else _to_odd_single(x)
    made = node(Opcode.ENCODE, FORMATS[name], (x,), name)
    return expand(made) if x.is_const else made


def decode(bits: Expr, name: str) -> Expr:
    made = node(Opcode.DECODE, F32, (bits,), name)
    return expand(made) if bits.is_const else made


def rounded(x: Expr, name: str) -> Expr:
    """Return the nearest value in a format, as an F32."""
    return decode(encode(x, name), name)


def expand(e: Expr) -> Expr:
    """Return an encode or a decode in plain arithmetic, for a back end that has no instruction for it."""
    if e.op is Opcode.ENCODE:
        return _expand_encode(e.args[0], e.value).to(e.type)
    return _expand_decode(e.args[0].to(U32), e.value)


def _to_odd_single(x: Expr) -> Expr:
    """Round to F32 so that a second rounding, to a narrower float, gives what one rounding would."""
    x = x.to(I64) if x.type is INDEX else x
    single = x.to(F32)
    bits = fn.bitcast(single, U32)
    back = single.to(x.type)
    exact = back.eq(x) | ~(abs(single) < math.inf)
    overshot = fn.where(x < 0, back < x, back > x)
    return fn.bitcast(fn.where(exact, bits, (bits - overshot.to(U32)) | 1), F32)


def _expand_encode(x: Expr, name: str) -> Expr:
    bits = fn.bitcast(x, U32)
    if name == "bf16":
        return fn.where(fn.isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if name == "f8e8m0":  # it has no zero, sign or infinity, so it saturates at both ends
        code = fn.where(bits >= 0x800000, (bits + 0x3FFFFF + (bits >> 23 & 1)) >> 23, (bits > 0x600000).to(U32))
        return fn.where(fn.isnan(x), 255, fn.where(bits >= 0x80000000, 0, fn.minimum(code, 254)))
    if name == "nf4":
        levels = [const(level, F32) for level in NF4_LEVELS]
        value = fn.where(fn.isnan(x), 0.0, x)
        return sum(((value > (levels[i] + levels[i + 1]) / 2).to(U32) for i in range(15)), const(0, U32))
    form = _MINIFLOATS[name]
    dropped = 23 - form.fraction_bits
    magnitude = bits & 0x7FFFFFFF
    rebased = magnitude - (127 - form.bias << 23)
    normal = (rebased + ((1 << dropped - 1) - 1) + (rebased >> dropped & 1)) >> dropped
    # Adding a float whose last place is the format's least step makes the hardware do the rounding.
    anchor = const(2.0 ** (1 - form.bias + dropped), F32)
    subnormal = fn.bitcast(abs(x) + anchor, U32) - fn.bitcast(anchor, U32)
    code = fn.where(abs(x) < 2.0 ** (1 - form.bias), subnormal, fn.where(normal > form.largest, form.overflow, normal))
    return fn.where(fn.isnan(x), form.nan, code | bits >> 31 << form.sign_bit)


def _expand_decode(bits: Expr, name: str) -> Expr:
    if name == "bf16":
        return fn.bitcast(bits << 16, F32)
    if name == "f8e8m0":
        return fn.where(bits.eq(255), math.nan, fn.bitcast(fn.where(bits.eq(0), 0x400000, bits << 23), F32))
    if name == "nf4":
        return fn.pick(bits, NF4_LEVELS)
    form = _MINIFLOATS[name]
    code = bits & (1 << form.sign_bit) - 1
    normal = fn.bitcast((code << 23 - form.fraction_bits) + (127 - form.bias << 23), F32)
    subnormal = code.to(F32) * 2.0 ** (1 - form.bias - form.fraction_bits)
    value = fn.where(code < 1 << form.fraction_bits, subnormal, normal)
    if form.overflow > form.largest:
        special = fn.where(code.eq(form.overflow) & (form.overflow != form.nan), math.inf, math.nan)
        value = fn.where(code > form.largest, special, value)
    return fn.bitcast(fn.bitcast(value, U32) | bits >> form.sign_bit << 31, F32)
