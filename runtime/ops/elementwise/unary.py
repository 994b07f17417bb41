"""Arithmetic on one tensor: signs, rounding and the elementary functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, F64, U64, Expr
from twinfer.runtime.choices import KEEPS_NAN, WRAPS, Choice, Choices, When
from twinfer.runtime.dtypes import FLOATS, INTEGERS, NUMBERS
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import op
from twinfer.runtime.ops.elementwise import whole
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS, Unary
from twinfer.runtime.ops.samples import Sample, given, normal, uniform, wide
from twinfer.runtime.traits import Trait

_NEAR_HALVES = given([-4.5, -1.5, -0.5, -0.25, 0.49999997, 0.5, 1.5, 2.5, 8388609.0])


@op()
class _Exact(Unary):
    traits = Trait.EXACT
    accepts = ANY_NUMBER
    types = NUMBERS


@op(1)
class Abs(_Exact):
    traits = Trait.EXACT | Trait.BOUNDED_BY_INPUT
    formula, element = np.abs, operator.abs
    choices = Choice("The least integer stays as it is.", When.LEAST_INTEGER)


@op(1)
class Negative(_Exact):
    traits = Trait.EXACT | Trait.BOUNDED_BY_INPUT
    formula, element = np.negative, operator.neg
    choices = WRAPS


@op(1)
class Sign(_Exact):
    formula = np.sign
    choices = KEEPS_NAN

    def element(self, x: Expr) -> Expr:
        return fn.where(fn.isnan(x), x, (x > 0).to(x.type) - (x < 0).to(x.type))


@op()
class _Rounding(_Exact):
    def reference(self, x: np.ndarray) -> np.ndarray:
        return self.formula(x) if x.dtype.kind == "f" else x

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(self.element, x) if x.dtype.is_float else x


@op(1)
class Floor(_Rounding):
    formula, element = np.floor, staticmethod(fn.floor)


@op(1)
class Ceiling(_Rounding):
    formula, element = np.ceil, staticmethod(fn.ceil)


@op(5)
class Round(_Rounding):
    mode: Literal["half_to_even", "half_away_from_zero"] = "half_to_even"

    promoted_inputs = (0,)

    def formula(self, x: np.ndarray) -> np.ndarray:
        if self.mode == "half_to_even":
            return np.rint(x)
        return np.where(np.abs(np.modf(x)[0]) == 0.5, x + np.copysign(0.5, x), np.rint(x))

    def element(self, x: Expr) -> Expr:
        if self.mode == "half_to_even":
            return fn.rint(x)
        inner = fn.trunc(x)
        return fn.where(abs(x - inner) >= 0.5, fn.where(x < 0, inner - 1, inner + 1), inner)

    samples = (
        *Unary.samples,
        Sample(_NEAR_HALVES, types=FLOATS),
        Sample(given([-4.5, -1.9, -0.5, 0.5, 2.3, 2.5]), mode="half_away_from_zero", types=FLOATS[:1]),
        Sample(_NEAR_HALVES, mode="half_away_from_zero", types=FLOATS, differs="it rounds 0.49999997 up"),
    )


@op()
class Real(Unary):
    """These functions have values that are not whole numbers, though the specification lets them take integers."""

    accepts = ANY_NUMBER
    types = NUMBERS
    choices: ClassVar[Choices] = Choice(
        "On integers it is computed in f64 and rounded to nearest, saturating; outside its domain it gives 0.",
        When.INTEGERS_AS_FLOATS,
    )

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self.formula(x) if x.dtype.kind == "f" else np.rint(self.formula(x.astype(np.float64)))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(self.element, x) if x.dtype.is_float else self.lower_integers(k, x)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        """Compute in f32, which is enough for a function that stays far from halves, as one that levels off does."""
        return k.elementwise(lambda n: fn.rint(self.element(n.to(F32))), x)

    samples: ClassVar[Sequence[Sample]] = (
        Sample(normal(3, 37, scale=2), types=FLOATS),
        Sample(wide(41), types=FLOATS, differs=AT_THE_LIMITS),
        Sample(given(1), types=INTEGERS[:1]),
        Sample(normal(41), types=INTEGERS, differs="results outside the domain or the type are undefined"),
    )


@op(1)
class Sqrt(Real):
    formula, element = np.sqrt, staticmethod(fn.sqrt)
    choices = Choice("A negative integer gives 0.", When.NEGATIVE_INTEGER)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(x) if x.dtype.kind == "f" else nearest_roots(np.maximum(x, 0))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(fn.sqrt if x.dtype.is_float else lambda v: nearest_root(k, fn.maximum(v, 0).to(U64)), x)

    samples = (*Real.samples, Sample(wide(41), types=INTEGERS, differs=AT_THE_LIMITS))


def nearest_roots(x: np.ndarray) -> np.ndarray:
    """Return the integers nearest to the square roots of these integers, exactly."""
    return np.vectorize(lambda n: (math.isqrt(4 * int(n)) + 1) // 2, [np.uint64])(x)


def nearest_root(k: Builder, n: Expr) -> Expr:
    """Find the integer nearest to the square root of a U64, a bit at a time."""

    def step(_: Expr, root: Expr, bit: Expr) -> list[Expr]:
        trial = root | bit
        return [fn.where(trial * trial <= n, trial, root), bit >> 1]

    root, _ = k.fold(32, [fn.as_expr(0, U64), fn.as_expr(1 << 31, U64)], step)
    return root + (n - root * root > root).to(U64)


@op(1)
class Exp(Real):
    traits = Trait.GROWS
    formula, element = np.exp, staticmethod(fn.exp)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return whole.look_up(k, x, math.exp)


@op(1)
class Log(Real):
    formula, element = np.log, staticmethod(fn.log)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda n: fn.where(n.eq(0), n.type.least, whole.count_steps(n, math.exp)), x)


@op(1)
class Sin(Real):
    traits = Trait.BOUNDED_BY_INPUT
    formula, element = np.sin, staticmethod(fn.sin)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda n: fn.rint(whole.compute_sine(n)), x)


@op(1)
class Cos(Real):
    formula, element = np.cos, staticmethod(fn.cos)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda n: fn.rint(whole.compute_sine(n, 1)), x)


@op(1)
class Tan(Real):
    formula, element = np.tan, staticmethod(fn.tan)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda n: fn.rint(whole.compute_sine(n) / whole.compute_sine(n, 1)), x)


@op(1)
class Asin(Real):
    formula, element = np.arcsin, staticmethod(fn.asin)


@op(1)
class Acos(Real):
    formula, element = np.arccos, staticmethod(fn.acos)


@op(1)
class Atan(Real):
    traits = Trait.BOUNDED_BY_INPUT
    formula, element = np.arctan, staticmethod(fn.atan)


@op(1)
class Sinh(Real):
    traits = Trait.GROWS
    formula, element = np.sinh, staticmethod(fn.sinh)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return whole.look_up(k, x, math.sinh)


@op(1)
class Cosh(Real):
    traits = Trait.GROWS
    formula, element = np.cosh, staticmethod(fn.cosh)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return whole.look_up(k, x, math.cosh)


@op(1)
class Tanh(Real):
    traits = Trait.BOUNDED_BY_INPUT
    formula, element = np.tanh, staticmethod(fn.tanh)


@op(4)
class Asinh(Real):
    traits = Trait.BOUNDED_BY_INPUT
    formula, element = np.arcsinh, staticmethod(fn.asinh)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda n: whole.count_steps(n, math.sinh) - whole.count_steps(n, math.sinh, -1), x)


@op(4)
class Acosh(Real):
    formula, element = np.arccosh, staticmethod(fn.acosh)

    def lower_integers(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda n: whole.count_steps(n, math.cosh), x)


@op(1)
class Erf(Real):
    formula, element = staticmethod(lambda x: scipy.special.erf(x)), staticmethod(fn.erf)


@op(4)
class Atanh(Real):
    formula, element = np.arctanh, staticmethod(fn.atanh)
    choices = ""

    def reference(self, x: np.ndarray) -> np.ndarray:
        return super().reference(x if x.dtype.kind == "f" else np.sign(x))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        if x.dtype.is_float:
            return super().lower(k, x)
        low, high = x.dtype.limits
        return k.elementwise(lambda v: fn.where(v > 0, high, fn.where(v < 0, low, v)), x)

    samples = (*Real.samples[:2], Sample(normal(41), types=INTEGERS, differs="it misses the limits of the type"))


@op(17)
class ErfInv(Unary):
    formula = staticmethod(lambda x: scipy.special.erfinv(x))

    def element(self, x: Expr) -> Expr:
        """Start from Winitzki's closed form, which is good to three digits, and refine it by Halley's method."""
        size, shape = abs(x), 0.147
        depth = -fn.where(size < 0.5, fn.log1p(-size * size), fn.log((1 - size) * (1 + size)))
        middle = 2 / (math.pi * shape) - depth / 2
        y = fn.sqrt(depth / shape / (fn.sqrt(middle * middle + depth / shape) + middle))
        for _ in range(3 if x.type is F64 else 2):
            excess = fn.where(size < 0.5, fn.erf(y) - size, (1 - size) - fn.erfc(y))
            newton = excess * fn.exp(y * y) * (math.sqrt(math.pi) / 2)
            y = y - newton / (1 + y * newton)
        y = fn.where(size.eq(1), math.inf, y)
        return fn.where(x < 0, -y, y)

    samples = (
        Sample(uniform(-1, 1, 3, 37)),
        Sample(given([0, 1, -1, 1.5, math.nan, 1e-30, -1e-4, 0.5])),
        Sample(given([0.999, 1 - 2**-24, 2**-53 - 1]), differs="it keeps three digits near 1"),
    )
