"""Ops that round floats as a quantised model would, and leave them floats."""

from __future__ import annotations

from typing import Literal

import ml_dtypes
import numpy as np

from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import KEEPS_NAN
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.elementwise.base import AT_THE_LIMITS, Broadcasting, Elementwise, require_spreads
from twinfer.runtime.ops.samples import Feed, Sample, fixed, given, normal, uniform, wide
from twinfer.runtime.shapes import Shape, require
from twinfer.runtime.traits import Trait


def _limits(*values: float) -> list[Feed]:
    return [fixed(value, None) for value in values]


@op(1)
class FakeQuantize(Broadcasting):
    levels: int

    promoted_inputs = range(5)
    traits = Trait.QUANTISES
    choices = ("A value half way between two levels takes the even one.", KEEPS_NAN)

    def validate(self) -> None:
        require(self.levels >= 2, f"there must be two levels or more, not {self.levels}")

    def shapes(self, x: Operand, low: Operand, high: Operand, out_low: Operand, out_high: Operand) -> Shape:
        return self.joint_shape(x, low, high, out_low, out_high)

    def formula(
        self, x: np.ndarray, low: np.ndarray, high: np.ndarray, out_low: np.ndarray, out_high: np.ndarray
    ) -> np.ndarray:
        steps = float(self.levels - 1)
        between = np.rint((x - low) / (high - low) * steps) * (out_high - out_low) / steps + out_low
        return np.where(x <= np.minimum(low, high), out_low, np.where(x > np.maximum(low, high), out_high, between))

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        x, low, high, out_low, out_high = self.align_operands(k, *operands)
        steps = float(self.levels - 1)
        least, most = (k.elementwise(pick, low, high) for pick in (fn.minimum, fn.maximum))
        span = k.elementwise(lambda a, b: b - a, low, high)
        step = k.elementwise(lambda a, b: (b - a) / steps, out_low, out_high)

        def element(v: Expr, low: Expr, span: Expr, least: Expr, most: Expr, a: Expr, b: Expr, step: Expr) -> Expr:
            # Multiplying by a reciprocal would move exact ties, and zero is one in a symmetric range.
            level = fn.rint((v - low) / span * steps)
            return fn.where(v <= least, a, fn.where(v > most, b, fn.fma(level, step, a)))

        return k.elementwise(element, x, low, span, least, most, out_low, out_high, step)

    samples = (
        Sample(normal(3, 37), *_limits(-1.28, 1.27, -128, 127), levels=256),
        Sample(
            normal(2, 3, 5, 7),
            *(uniform(low, low + 1, 1, 3, 1, 1).const() for low in (-2, 1, -2, 1)),
            levels=255,
        ),
        Sample(normal(2, 19), *_limits(0.25, 0.25, -1, 1), levels=2, differs="it divides by the empty range"),
        Sample(normal(19), *_limits(1, -1, 0, 3), levels=4, differs="it clips an inverted range to one end"),
        Sample(given([0.5, 1.5, 2.5, 3.5]), *_limits(0, 4, 0, 4), levels=5),
        Sample(wide(41), given(-3), given(5), given(0), given(1), levels=16, differs=AT_THE_LIMITS),
    )


@op(13)
class FakeConvert(Elementwise):
    destination_type: Literal["f8e4m3", "f8e5m2"] = "f8e4m3"

    traits = Trait.QUANTISES
    choices = ("Values beyond the emulated type's range saturate, infinities too.", KEEPS_NAN)

    def shapes(self, x: Operand, scale: Operand, shift: Operand | None = None) -> Shape:
        require_spreads(scale.shape, x.shape, "the scale's shape")
        require_spreads((shift or scale).shape, x.shape, "the shift's shape")
        return x.shape

    def formula(self, x: np.ndarray, scale: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
        emulated = DType[self.destination_type]
        largest = float(ml_dtypes.finfo(emulated.numpy).max)
        narrow = emulated.cast(np.clip(x * scale - shift, -largest, largest))
        return (narrow.astype(np.float64) + shift) / scale

    def element(self, x: Expr, scale: Expr, shift: Expr | float = 0.0) -> Expr:
        largest = 448.0 if self.destination_type == "f8e4m3" else 57344.0
        held = fn.clamp(fn.fma(x, scale, -shift), -largest, largest)
        return (formats.rounded(held, self.destination_type).to(x.type) + shift) / scale

    samples = (
        Sample(normal(3, 37), fixed(200, None)),
        Sample(normal(2, 3, 7), uniform(1, 9, 3, 1), normal(3, 1), destination_type="f8e5m2"),
        Sample(wide(41), given([1000]), destination_type="f8e5m2", differs=AT_THE_LIMITS),
    )
