"""Activation functions."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import KEEPS_NAN
from twinfer.runtime.dtypes import FLOATS, NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS, Elementwise, Unary, require_spreads
from twinfer.runtime.ops.elementwise.unary import Real
from twinfer.runtime.ops.movement.base import require_single
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Shape, identical, require
from twinfer.runtime.traits import Trait


@op(1)
class Relu(Unary):
    traits = Trait.EXACT | Trait.BOUNDED_BY_INPUT
    accepts, types = ANY_NUMBER, NUMBERS
    choices = KEEPS_NAN

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, 0, x)

    def element(self, x: Expr) -> Expr:
        return fn.maximum(x, 0)


@op(1)
class Clamp(Unary):
    min: float = 0.0
    max: float = 0.0

    traits = Trait.EXACT | Trait.CONFINES
    accepts, types = ANY_NUMBER, NUMBERS
    choices = Relu.choices

    def validate(self) -> None:
        require(self.min <= self.max, f"min must not be above max, but they are {self.min} and {self.max}")

    def formula(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "f":
            return np.clip(x, self.min, self.max)
        return np.clip(x, *DType.of(x).cast([np.ceil(self.min), np.floor(self.max)]))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        if x.dtype.is_float:
            return k.elementwise(lambda v: fn.clamp(v, self.min, self.max), x)
        least, greatest = x.dtype.limits
        low = math.ceil(min(max(self.min, least), greatest))
        high = math.floor(min(max(self.max, least), greatest))
        return k.elementwise(lambda v: fn.clamp(v, low, high), x)

    samples = (
        Sample(normal(3, 37, scale=2), min=0.5, max=2.5),
        Sample(wide(41), min=-2.5, max=1.7976931348623157e308, differs=AT_THE_LIMITS),
        Sample(normal(), min=-math.inf, max=0.0, types=[DType.f32]),
    )


@op(1)
class Elu(Unary):
    alpha: float = 0.0

    promoted_inputs = (0,)

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, x, self.alpha * np.expm1(x))

    def element(self, x: Expr) -> Expr:
        return fn.where(x > 0, x, self.alpha * fn.expm1(x))

    samples = (Sample(normal(3, 37), alpha=1.0), Sample(wide(41), alpha=-0.3, differs=AT_THE_LIMITS))


@op(2, 7)
class Gelu(Unary):
    approximation_mode: Literal["erf", "tanh"] = "erf"

    traits = Trait.BOUNDED_BY_INPUT

    def formula(self, x: np.ndarray) -> np.ndarray:
        if self.approximation_mode == "erf":
            return x * scipy.special.ndtr(x)
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def element(self, x: Expr) -> Expr:
        if self.approximation_mode == "erf":
            return 0.5 * x * (1 + fn.erf(x * math.sqrt(0.5)))
        gain = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u, which is cheaper
        return x / (1 + fn.exp(x * fn.fma(x * x, gain * 0.044715, gain)))

    samples = (
        *Unary.samples,
        Sample(normal(3, 37, scale=2), approximation_mode="tanh", versions=[7]),
        Sample(wide(41), approximation_mode="tanh", versions=[7], differs=AT_THE_LIMITS),
    )


@op(1)
class Sigmoid(Real):
    formula = staticmethod(lambda x: scipy.special.expit(x))

    def element(self, x: Expr) -> Expr:
        return 1 / (1 + fn.exp(-x))


@op(5)
class HSigmoid(Unary):
    promoted_inputs = (0,)

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x + 3, 0, 6) / 6

    def element(self, x: Expr) -> Expr:
        return fn.clamp(x + 3, 0, 6) * (1 / 6)


@op(4)
class HSwish(HSigmoid):
    traits = Trait.BOUNDED_BY_INPUT

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * super().formula(x)

    def element(self, x: Expr) -> Expr:
        return x * super().element(x)


@op(4)
class SoftPlus(Unary):
    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp(x, 0)

    def element(self, x: Expr) -> Expr:
        return fn.maximum(x, 0) + fn.log1p(fn.exp(-abs(x)))


@op(4)
class Mish(Unary):
    traits = Trait.BOUNDED_BY_INPUT

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * np.tanh(np.logaddexp(x, 0))

    def element(self, x: Expr) -> Expr:
        raised = fn.exp(fn.minimum(x, 20))  # beyond this the factor is 1, even in f64
        grown = raised * (raised + 2)
        return x * (grown / (grown + 2))


@op(9)
class SoftSign(Unary):
    traits = Trait.BOUNDED_BY_INPUT

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x / (1 + np.abs(x))

    def element(self, x: Expr) -> Expr:
        return x / (1 + abs(x))


@op()
class _Parametrised(Elementwise):
    """Each input of these activations after the first holds one number."""

    def reference(self, x: np.ndarray, *numbers: np.ndarray) -> np.ndarray:
        return self.formula(x, *(number.item() for number in numbers))

    def lower(self, k: Builder, x: Tensor, *numbers: Tensor) -> Tensor:
        return k.elementwise(self.element, x, *(k.reshape(number, ()) for number in numbers))


@op(4)
class Swish(_Parametrised):
    def shapes(self, x: Operand, beta: Operand | None = None) -> Shape:
        require_single(beta=beta)
        return x.shape

    def formula(self, x: np.ndarray, beta: float = 1.0) -> np.ndarray:
        return x * scipy.special.expit(beta * x)

    def element(self, x: Expr, beta: Expr | float = 1.0) -> Expr:
        return x / (1 + fn.exp(-(x * beta)))

    samples = (*Unary.samples, Sample(normal(3, 37), fixed(1.7, None)))


@op(1)
class HardSigmoid(_Parametrised):
    promoted_inputs = (0, 1, 2)

    def shapes(self, x: Operand, alpha: Operand, beta: Operand) -> Shape:
        require_single(alpha=alpha, beta=beta)
        return x.shape

    def formula(self, x: np.ndarray, alpha: float, beta: float) -> np.ndarray:
        return np.clip(alpha * x + beta, 0, 1)

    def element(self, x: Expr, alpha: Expr, beta: Expr) -> Expr:
        return fn.clamp(fn.fma(x, alpha, beta), 0, 1)

    samples = (
        Sample(normal(3, 37, scale=3), fixed(0.2, None), fixed(0.5, None)),
        Sample(wide(41), given(-0.3), given(0.6), differs=AT_THE_LIMITS),
    )


@op(1)
class Selu(_Parametrised):
    def shapes(self, x: Operand, alpha: Operand, gain: Operand) -> Shape:
        require_single(**{"alpha": alpha, "lambda": gain})
        return x.shape

    def formula(self, x: np.ndarray, alpha: float, gain: float) -> np.ndarray:
        return gain * np.where(x > 0, x, alpha * np.expm1(x))

    def element(self, x: Expr, alpha: Expr, gain: Expr) -> Expr:
        return gain * fn.where(x > 0, x, alpha * fn.expm1(x))

    samples = (
        Sample(normal(3, 37), fixed([1.6733], None), fixed([1.0507], None)),
        Sample(wide(41), given([2.0]), given([3.0]), differs=AT_THE_LIMITS),
    )


@op(1)
class PRelu(Elementwise):
    promoted_inputs = (0, 1)
    accepts, types = ANY_NUMBER, FLOATS

    def shapes(self, x: Operand, slope: Operand) -> Shape:
        require_spreads(_align_slope(x.shape, slope.shape), x.shape, "the slope's shape")
        return x.shape

    def reference(self, x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return np.where(x < 0, x * np.reshape(slope, [int(dim) for dim in _align_slope(x.shape, slope.shape)]), x)

    def lower(self, k: Builder, x: Tensor, slope: Tensor) -> Tensor:
        spread = k.reshape(slope, _align_slope(x.shape, slope.shape))
        return k.elementwise(lambda v, s: fn.where(v < 0, v * s, v), x, spread)

    samples = (
        Sample(normal(2, 3, 5, 3), normal(3).const()),  # by channel, though the last axis would fit too
        Sample(normal(2, 3, 19), normal(19)),
        Sample(normal(2, 3, 4, 5), normal(3, 1, 5)),
        Sample(wide(41), normal(1), differs=AT_THE_LIMITS),
        Sample(normal(), normal(1), differs="it gives a scalar the slope's shape"),
    )


def _align_slope(data: Shape, slope: Shape) -> Shape:
    """Return the slope's shape, arranged so that NumPy's broadcasting pairs it with the right axes of the data."""
    if len(slope) > len(data) and all(dim == 1 for dim in slope[: len(slope) - len(data)]):
        return slope[len(slope) - len(data) :]
    if len(slope) == 1 and len(data) > 2 and not identical(slope[0], 1) and slope[0] == data[1]:
        return (*slope, *[1] * (len(data) - 2))
    return slope
