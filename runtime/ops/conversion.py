"""Ops that change the element type."""

from __future__ import annotations

import numpy as np

from twinfer.runtime.compiler.builder import Builder
from twinfer.runtime.compiler.tensors import Tensor
from twinfer.runtime.dtypes import NARROW, PLAIN, DType
from twinfer.runtime.ops.base import Op, Operand
from twinfer.runtime.ops.registry import op
from twinfer.runtime.ops.samples import Sample, normal, wide
from twinfer.runtime.shapes import Shape, require


@op(1)
class Convert(Op):
    """Every op's results are rounded to their declared type, which leaves this one nothing to do."""

    destination_type: DType

    types = (*PLAIN, *NARROW)
    choices = (
        "Floats round to nearest, ties to even. Integers wrap. "
        "A float becomes an integer by dropping its fraction and saturating, with NaN as 0."
    )

    def dtypes(self, x: DType) -> DType:
        require((x is DType.string) == (self.destination_type is DType.string), "strings cannot be converted")
        return self.destination_type

    def shapes(self, x: Operand) -> Shape:
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return x

    samples = (
        Sample(normal(3, 7), destination_type=DType.f32),
        Sample(wide(5, 13).typed(DType.f32), destination_type=lambda dtype: dtype, differs="overflow and NaN"),
        Sample(wide(5, 13).typed(DType.i64), destination_type=lambda dtype: dtype, differs="integers out of range"),
    )
