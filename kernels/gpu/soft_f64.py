"""Soft float: f64 arithmetic out of integer instructions, for devices without doubles, such as many of Intel's.

Some ops on wide integers work in f64 inside, as Interpolate does when it blends. Here an f64 is a `ulong` that holds
its bits, and each operation rounds as IEEE 754 says, so those ops give the same results as on any other device.
Only arithmetic, comparisons, roundings and conversions are here. An elementary function raises MissingFeatureError.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from twinfer.kernels.backend import MissingFeatureError
from twinfer.kernels.gpu.dialect import Dialect
from twinfer.kernels.ir.expr import F32, F64, Expr, Scalar
from twinfer.kernels.ir.opcodes import Opcode

_CALLED = (
    *(Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.NEG, Opcode.ABS),
    *(Opcode.LT, Opcode.LE, Opcode.EQ),
    *(Opcode.TRUNC, Opcode.FLOOR, Opcode.CEIL, Opcode.RINT),
)

# A finite f64 is f64_mantissa * 2 ** f64_exponent. A mantissa's lowest bit is sticky: it is set if any were lost below.
_HELPERS = """\
#define F64_SIGN 0x8000000000000000UL
#define F64_INF 0x7ff0000000000000UL
#define F64_NAN 0x7ff8000000000000UL
#define F64_ONE 0x3ff0000000000000UL
#define F64_UNIT 0x0010000000000000UL
ulong f64_neg(ulong a) { return a ^ F64_SIGN; }
ulong f64_abs(ulong a) { return a & ~F64_SIGN; }
int f64_exponent(ulong a) { return max((int)(f64_abs(a) >> 52), 1) - 1075; }
ulong f64_mantissa(ulong a) { return (a & (F64_UNIT - 1)) | (a & F64_INF ? F64_UNIT : 0); }
ulong shift_sticky(ulong m, int n) { return n > 63 ? m != 0 : m >> n | (m >> n << n != m); }

// The bits of the float nearest to m * 2 ** exponent, in a format with this many fraction bits and this bias.
ulong round_float(ulong m, int exponent, int fraction, int bias) {
    if (m == 0) return 0;
    const int zeros = clz(m), biased = exponent - zeros + 63 + bias;
    if (biased > 2 * bias) return (ulong)(2 * bias + 1) << fraction;
    m = shift_sticky(m << zeros, max(1 - biased, 0));
    const ulong kept = m >> (63 - fraction), lost = m << (fraction + 1);
    return ((ulong)max(biased - 1, 0) << fraction) + kept + ((lost | (kept & 1)) > F64_SIGN);
}
ulong f64_round(ulong sign, ulong m, int exponent) { return (sign & F64_SIGN) | round_float(m, exponent, 52, 1023); }

ulong f64_add(ulong first, ulong second) {
    const bool swaps = f64_abs(first) < f64_abs(second);
    const ulong a = swaps ? second : first, b = swaps ? first : second;
    if (f64_abs(a) >= F64_INF) return b == f64_neg(a) ? F64_NAN : a;
    const ulong x = f64_mantissa(a) << 10, y = shift_sticky(f64_mantissa(b) << 10, f64_exponent(a) - f64_exponent(b));
    const ulong m = (a ^ b) & F64_SIGN ? x - y : x + y;
    return f64_round(m ? a : a & b, m, f64_exponent(a) - 10);
}
ulong f64_sub(ulong a, ulong b) { return f64_add(a, f64_neg(b)); }
ulong f64_mul(ulong a, ulong b) {
    const ulong larger = max(f64_abs(a), f64_abs(b)), smaller = min(f64_abs(a), f64_abs(b));
    if (larger >= F64_INF) return larger > F64_INF || smaller == 0 ? F64_NAN : ((a ^ b) & F64_SIGN) | F64_INF;
    const int up_a = clz(f64_mantissa(a) | 1), up_b = clz(f64_mantissa(b) | 1);
    const ulong x = f64_mantissa(a) << up_a, y = f64_mantissa(b) << up_b;
    return f64_round(a ^ b, mul_hi(x, y) | (x * y != 0), f64_exponent(a) - up_a + f64_exponent(b) - up_b + 64);
}
ulong f64_div(ulong a, ulong b) {
    const ulong top = f64_abs(a), bottom = f64_abs(b), sign = (a ^ b) & F64_SIGN;
    if (max(top, bottom) > F64_INF || (top == bottom && (top == 0 || top == F64_INF))) return F64_NAN;
    if (top == F64_INF || bottom == 0) return sign | F64_INF;
    if (top == 0 || bottom == F64_INF) return sign;
    const int up_a = clz(f64_mantissa(a)) - 11, up_b = clz(f64_mantissa(b)) - 11;
    const ulong y = f64_mantissa(b) << up_b;
    ulong x = f64_mantissa(a) << up_a, quotient = 0;
    #pragma unroll 1
    for (int bit = 0; bit < 57; bit++) {
        quotient = quotient << 1 | (x >= y);
        x = (x >= y ? x - y : x) << 1;
    }
    return f64_round(sign, quotient | (x != 0), f64_exponent(a) - up_a - f64_exponent(b) + up_b - 56);
}

long f64_rank(ulong a) { return a & F64_SIGN ? -(long)f64_abs(a) : (long)a; }
bool f64_ordered(ulong a, ulong b) { return max(f64_abs(a), f64_abs(b)) <= F64_INF; }
bool f64_lt(ulong a, ulong b) { return f64_ordered(a, b) && f64_rank(a) < f64_rank(b); }
bool f64_le(ulong a, ulong b) { return f64_ordered(a, b) && f64_rank(a) <= f64_rank(b); }
bool f64_eq(ulong a, ulong b) { return f64_ordered(a, b) && f64_rank(a) == f64_rank(b); }

ulong f64_trunc(ulong a) {
    const int places = -f64_exponent(a);
    return places <= 0 ? a : places > 52 ? a & F64_SIGN : a >> places << places;
}
ulong f64_floor(ulong a) { return f64_lt(a, f64_trunc(a)) ? f64_sub(f64_trunc(a), F64_ONE) : f64_trunc(a); }
ulong f64_ceil(ulong a) { return f64_neg(f64_floor(f64_neg(a))); }
ulong f64_rint(ulong a) {
    const ulong whole = F64_ONE + 52 * F64_UNIT;  // from here up, an f64 has no fraction
    return f64_abs(a) >= whole ? a : (a & F64_SIGN) | f64_sub(f64_add(f64_abs(a), whole), whole);
}

ulong f64_from_unsigned(ulong n) { return f64_round(0, n, 0); }
ulong f64_from_signed(long n) { return f64_round(n, n < 0 ? -(ulong)n : (ulong)n, 0); }
ulong f64_from_float(float x) {
    const uint bits = as_uint(x), biased = bits >> 23 & 255, fraction = bits & 0x7fffff;
    const ulong sign = (ulong)(bits >> 31) << 63;
    if (biased == 255) return fraction ? F64_NAN : sign | F64_INF;
    return f64_round(sign, fraction | (biased ? 0x800000 : 0), max((int)biased, 1) - 150);
}
float f64_to_float(ulong a) {
    if (f64_abs(a) > F64_INF) return NAN;
    return as_float((uint)(a >> 63) << 31 | (uint)round_float(f64_mantissa(a), f64_exponent(a), 23, 127));
}
ulong f64_to_integer(ulong a) {
    const int exponent = f64_exponent(a);
    const ulong m = exponent >= 0 ? f64_mantissa(a) << exponent : f64_mantissa(a) >> min(-exponent, 63);
    return a & F64_SIGN ? -m : m;
}
"""


class SoftF64Dialect(Dialect):
    helpers = _HELPERS

    def type_name(self, scalar: Scalar) -> str:
        return "ulong" if scalar is F64 else super().type_name(scalar)

    def write_literal(self, e: Expr) -> str:
        if e.type is F64:
            return f"{np.float64(e.value).view(np.uint64).item():#x}UL"
        return super().write_literal(e)

    def write_primitive(self, e: Expr, args: Sequence[str]) -> str:
        operand = e.args[-1].type
        if F64 not in (e.type, operand) or e.op in (Opcode.SELECT, Opcode.BITCAST):
            return super().write_primitive(e, args)
        if e.op in _CALLED:
            return f"f64_{e.op}({', '.join(args)})"
        if e.op is Opcode.RAW_CAST:
            return f"({self.type_name(e.type)})f64_to_integer({args[0]})"
        if e.op is not Opcode.CAST:
            raise MissingFeatureError(f"the device has no 64-bit floats, which {e.op} needs")
        if e.type is F32:
            return f"f64_to_float({args[0]})"
        source = "float" if operand is F32 else "signed" if operand.is_signed else "unsigned"
        return f"f64_from_{source}({args[0]})"
