"""Stores a decoder's f32 weights in 16 bits, where that changes none of their values.

Checkpoints are mostly trained or published in 16 bits, and exporters often widen them. A decoding step takes as long
as reading its weights does, so it gains nearly all that their bytes lose.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ir.mapping import drop_pages
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.linalg.matmul import MatMul

_FEWEST_BYTES = 1 << 18
_BLOCK = 1 << 16
"""This many values are tried at a time, so a weight that needs all of its bits costs next to nothing."""


def narrow_weights(graph: Graph) -> Graph:
    """Narrow the large weights of the matrix products in a graph with variables."""
    weights = {node.inputs[1].node for node in graph.nodes if isinstance(node.op, MatMul)}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        wide = node.op
        if node not in weights or not isinstance(wide, Constant) or wide.element_type is not DType.f32:
            return None
        for dtype in (DType.bf16, DType.f16) if wide.data.nbytes >= _FEWEST_BYTES else ():
            if (values := _narrow(wide.reference().reshape(-1), dtype)) is not None:
                drop_pages(wide.data)
                stored = Node(f"{node.name}/narrow", Constant.of(values.reshape(wide.shape), dtype))
                return Node(node.name, Convert(destination_type=DType.f32), stored.outputs).outputs
        return None

    return graph.rewritten(rule) if graph.sinks else graph


def _narrow(values: np.ndarray, dtype: DType) -> np.ndarray | None:
    """Return the values in the narrow type, or None if it cannot hold one of them."""
    narrow = np.empty(len(values), dtype.numpy)
    for start in range(0, len(values), _BLOCK):
        block = slice(start, start + _BLOCK)
        with np.errstate(all="ignore"):
            narrow[block] = values[block]
        if not np.array_equal(narrow[block].astype(np.float32), values[block]):
            return None
    return narrow
