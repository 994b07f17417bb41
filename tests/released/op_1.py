"""The op of adding-an-op.md as first released, with that release's imports. It prints CPU's answer and REF's."""

import numpy as np

from twinfer.kernels import functions as fn
from twinfer.kernels.expr import Expr
from twinfer.runtime.compiler.builder import Builder
from twinfer.runtime.compiler.tensors import Index, Tensor
from twinfer.runtime.devices.catalog import DeviceId, find
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.base import Op, Operand, common_type
from twinfer.runtime.ops.boundary import parameter
from twinfer.runtime.ops.registry import op
from twinfer.runtime.ops.samples import Sample, normal
from twinfer.runtime.shapes import Shape, Size, choose, greatest, least, require, same  # noqa: F401


@op(1)
class ScaledNorm(Op):
    scale: float = 1.0

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand) -> Shape:
        require(x.rank >= 1, "the input must have an axis to reduce")
        return x.shape[:-1]

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self.scale * np.linalg.norm(x, axis=-1)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        def element(i: Index) -> Expr:
            squares = k.reduce("sum", x.shape[-1:], lambda r: x.at(*i, *r) * x.at(*i, *r))
            return self.scale * fn.sqrt(squares)

        return k.map(x.shape[:-1], element)

    samples = (Sample(normal(3, 37), scale=0.5), Sample(normal(2, 0)))


if __name__ == "__main__":
    x = parameter("x", DType.f32, (Extent(), 2))
    graph = Graph((Port("x", x),), (Port("y", Value(Node("norm", ScaledNorm(scale=0.5), (x,)))),))
    for name in ("CPU", "REF"):
        outcome = find(DeviceId.parse(name)).compile(graph).run([np.float32([[3, 4], [6, 8]])])
        print(*outcome.outputs[0], outcome.fallback_layers)
