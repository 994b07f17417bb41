"""Softmax and its logarithm."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.samples import Sample, given, normal
from twinfer.runtime.shapes import Shape, axis_of


@op()
class _AlongAxis(Op):
    axis: int = 1

    promoted_inputs = (0,)

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand) -> Shape:
        axis_of(self.axis, x.rank)
        return x.shape

    samples = (
        Sample(normal(2, 7)),
        Sample(normal(3, 1, 1031, scale=1e3), axis=2),  # a ragged tail, and values that overflow a naive exp
        Sample(normal(2, 5, 19)),
        Sample(given([[0, -np.inf, 1], [-np.inf, 5, -np.inf]]), types=FLOATS[:1]),  # as masks leave it
        Sample(normal(0, 5)),
    )


@op(1, 8)
class Softmax(_AlongAxis):
    @classmethod
    def list_file_defaults(cls, version: int, input_count: int) -> dict[str, Any]:
        return {"axis": 0} if version == 1 else {}

    def reference(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(x, self.axis)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return softmax(k, x, axis_of(self.axis, x.rank))


@op(5)
class LogSoftmax(_AlongAxis):
    def reference(self, x: np.ndarray) -> np.ndarray:
        shifted = x - x.max(self.axis, keepdims=True)
        return shifted - np.logaddexp.reduce(shifted, self.axis, keepdims=True)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        axes = [axis_of(self.axis, x.rank)]
        shifted = k.elementwise(lambda v, top: v - top, x, k.reduce_axes("max", x, axes))
        total = k.reduce_axes("sum", k.elementwise(fn.exp, shifted), axes)
        return k.elementwise(lambda v, t: v - fn.log(t), shifted, total)


def softmax(k: Builder, x: Tensor, axis: int) -> Tensor:
    raised = k.elementwise(lambda v, top: fn.exp(v - top), x, k.reduce_axes("max", x, [axis]))
    scale = k.elementwise(lambda total: 1 / total, k.reduce_axes("sum", raised, [axis]))
    return k.elementwise(lambda v, s: v * s, raised, scale)
