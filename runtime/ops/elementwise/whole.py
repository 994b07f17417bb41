"""Elementary functions of integers, rounded to the nearest integer, with no function of an f64.

f32 has too few digits for them, and many GPUs have no doubles: they emulate f64 arithmetic, but nothing beyond it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F64, I64, INDEX, U64, Expr
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor

_SATURATED = 46
"""From here on e ** n / 2 is beyond every integer type."""
_CYCLES_IN_A_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A566
"""This is 1 / 2π, with 160 bits after the point."""
_SINE_TERMS = 12


def look_up(k: Builder, x: Tensor, function: Callable[[int], float]) -> Tensor:
    """Lower a function that grows like the exponential, and so has only a few values that fit the type."""
    values = np.rint([function(n) for n in range(-_SATURATED, _SATURATED + 1)])
    table = k.constant(x.dtype.cast(values), x.dtype)
    return k.elementwise(lambda n: table.at(fn.clamp(n.to(INDEX), -_SATURATED, _SATURATED) + _SATURATED), x)


def count_steps(n: Expr, inverse: Callable[[float], float], sign: int = 1) -> Expr:
    """Return a function that grows like the logarithm, given its inverse: it steps up by 1 at each inverse(k + 1/2).

    With a sign of -1, count the steps from 0 down to a negative n.
    """
    steps = (math.ceil(inverse(whole + 0.5)) for whole in itertools.count())
    reachable = itertools.takewhile(lambda step: n.type.least <= sign * step <= n.type.greatest, steps)
    passed = (n >= step if sign > 0 else n <= -step for step in reachable)
    return sum((condition.to(n.type) for condition in passed), fn.as_expr(0, n.type))


def compute_sine(n: Expr, quarter_cycles: int = 0) -> Expr:
    """Return sin(n + quarter_cycles * π/2) as an f64, to its last few bits even beside a zero.

    The phase is counted in units of 2 ** -64 cycles, so that whole cycles wrap away. n is first rounded to f64.
    """
    real = n.to(F64)
    high = fn.trunc(real * 2.0**-32)
    phase = fn.as_expr(quarter_cycles << 62, U64)
    fraction = fn.as_expr(0.0, F64)
    digits = [(real - high * 2.0**32, 0), (high, 32)] if n.type.bits > 32 else [(real, 0)]
    for digit, place in digits:
        units, rest = divmod((_CYCLES_IN_A_RADIAN << place) % 2**160, 2**96)
        phase += digit.to(I64).to(U64) * units
        fraction += digit * (rest / 2**96)

    is_far_half = (phase + 2**62) >> 63
    angle = ((phase - (is_far_half << 63)).to(I64).to(F64) + fraction) * (math.tau / 2**64)
    series = fn.as_expr(0.0, F64)
    for term in reversed(range(_SINE_TERMS)):
        series = series * (angle * angle) + (-1) ** term / math.factorial(2 * term + 1)
    return series * fn.where(is_far_half.eq(1), -angle, angle)
