"""F32 functions that networks use on whole tensors, as arithmetic that runs across the lanes.

Each is within 2 ULP. The polynomials are minimax fits on the reduced range, highest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I32, Expr, const
from twinfer.kernels.ir.opcodes import Opcode

_EXP = (0.0013814558, 0.00836873613, 0.041668389, 0.166665211, 0.49999994, 1.0, 1.0)
_LOG = (-0.0763220862, 0.127608299, -0.131606475, 0.14201887, -0.166233256, 0.200012207, -0.250008225, 0.333333313)
_TANH = (-0.00571703678, 0.0206505787, -0.0537434965, 0.133314908, -0.333332837)
_ERF = (-0.000602180604, 0.00499960128, -0.0267712828, 0.112819552, -0.376125067, 0.128379151)
_LOG2_ERFC = (0.000281248736, -0.00437669316, 0.032013081, -0.149833083, -0.919380128, -1.62682247, -0.00029865012)
_EXP2 = (0.00132647238, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1.0)

_LN2_HIGH = 0.693359375  # has few bits, so its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_ROUNDER_BITS, _ROOT_HALF_BITS, _SIGN_BIT = 0x4B400000, 0x3F3504F3, -(1 << 31)


def expand(e: Expr) -> Expr | None:
    """Return a function as plain arithmetic, or None if it is not one of those here."""
    if e.type is not F32:
        return None
    if e.op is Opcode.POW and e.args[1] is const(3, F32):
        return e.args[0] * e.args[0] * e.args[0]
    if e.op is Opcode.ADD and e.args[0].op is Opcode.EXP and e.args[1] is const(1, F32):
        return _one_plus_exp(e.args[0].args[0])
    approximate = {Opcode.EXP: _exp, Opcode.LOG: _log, Opcode.TANH: _tanh, Opcode.ERF: _erf}.get(e.op)
    return approximate(e.args[0]) if approximate else None


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[0], F32)
    for coefficient in coefficients[1:]:
        total = fn.fma(total, x, coefficient)
    return total


def _at_most(x: Expr, bound: float) -> Expr:
    """Return the minimum in a form that keeps NaN and is one instruction."""
    return fn.where(x > bound, bound, x)


def _with_sign(magnitude: Expr, x: Expr) -> Expr:
    return fn.bitcast(fn.bitcast(magnitude, I32) | fn.bitcast(x, I32) & _SIGN_BIT, F32)


def _power_of_two(n: Expr) -> Expr:
    return fn.bitcast(n * (1 << 23) + (127 << 23), F32)


def _exp_parts(x: Expr, spare: int = 0) -> tuple[Expr, Expr]:
    """Return some f and whole n with exp(x) = f * 2 ** n, where f takes over `spare` doublings."""
    shifted = fn.fma(x, math.log2(math.e), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fn.fma(n, -_LN2_LOW, fn.fma(n, -_LN2_HIGH, x))
    return _polynomial(rest, [c * 2**spare for c in _EXP]), fn.bitcast(shifted, I32) - (_ROUNDER_BITS + spare)


def _exp(x: Expr) -> Expr:
    # Masked attention scores are far below the range. Underflowing to their zero would stall some processors.
    vanishes = x < -104.0
    fraction, n = _exp_parts(fn.where(vanishes, 0.0, _at_most(x, 89.0)))
    # Two steps, since the result may be subnormal or infinite where neither factor is.
    return fn.where(vanishes, 0.0, fraction * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1)))


def _one_plus_exp(x: Expr) -> Expr:
    """Return the denominator of a sigmoid, in which no power is small enough to matter that is not a normal number."""
    fraction, n = _exp_parts(fn.where(x < -32.0, -32.0, _at_most(x, 89.0)), spare=1)
    return fn.fma(fraction, _power_of_two(n), 1.0)


def exp_in_range(x: Expr) -> Expr:
    """Return the exponential of a value from -87 to 88, or of a NaN, in half of the instructions."""
    fraction, n = _exp_parts(x)
    return fraction * _power_of_two(n)


def _log(x: Expr) -> Expr:
    is_subnormal = x < 2.0**-126
    bits = fn.bitcast(fn.where(is_subnormal, x * 2.0**23, x), I32) - _ROOT_HALF_BITS
    n = (bits >> 23).to(F32) - fn.where(is_subnormal, 23.0, 0.0)
    f = fn.bitcast((bits & 0x7FFFFF) + _ROOT_HALF_BITS, F32) - 1.0
    tail = fn.fma(f * f, fn.fma(_polynomial(f, _LOG), f, -0.5), n * _LN2_LOW)
    special = fn.where(x.eq(0.0), -math.inf, fn.where(x < 0.0, math.nan, x))
    return fn.where((x > 0.0) & (x < math.inf), fn.fma(n, _LN2_HIGH, f + tail), special)


def _tanh(x: Expr) -> Expr:
    a = _at_most(abs(x), 10.0)
    fraction, n = _exp_parts(a + a)
    near = fn.fma(_polynomial(a * a, _TANH) * (a * a), a, a)
    return _with_sign(fn.where(a >= 0.625, 1.0 - 2.0 / fn.fma(fraction, _power_of_two(n), 1.0), near), x)


def _erf(x: Expr) -> Expr:
    a = _at_most(abs(x), 4.0)
    exponent = _polynomial(a, _LOG2_ERFC)
    shifted = exponent + _ROUNDER
    scale = _power_of_two(fn.bitcast(shifted, I32) - _ROUNDER_BITS)
    far = fn.fma(-_polynomial(exponent - (shifted - _ROUNDER), _EXP2), scale, 1.0)
    return _with_sign(fn.where(a >= 0.92, far, fn.fma(_polynomial(a * a, _ERF), a, a)), x)
