"""Bounds the values in a quantised graph, to find the few places where a NaN can enter it."""

from __future__ import annotations

import math
from collections.abc import Collection

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value, ancestry
from twinfer.runtime.ops.elementwise.arithmetic import Add, Multiply, Subtract
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.ops.movement.joining import Concat
from twinfer.runtime.traits import Trait

_DEEPEST_PRODUCT = 2.0**40
_FAR_FROM_OVERFLOW = 1e36


def find_nan_sources(graph: Graph, quantisers: Collection[Node]) -> list[Value]:
    """Return the values to watch: while none holds a NaN, no output of these FakeQuantizes of finite limits does."""
    bounds: dict[Node, float] = {}
    sources: dict[Value, None] = {}
    for node in ancestry(node for node in graph.nodes if node in quantisers):
        given = [math.inf if value.port else bounds[value.node] for value in node.inputs]
        bound = _find_bound(node, given)
        bounds[node] = bound if bound < _FAR_FROM_OVERFLOW else math.inf
        if isinstance(node.op, FakeQuantize) and given[0] == math.inf:
            sources[node.inputs[0]] = None
    return list(sources)


def _find_bound(node: Node, given: list[float]) -> float:
    """Bound the magnitudes of a layer's first output. The bound is infinite if one of them may be NaN."""
    if not node.dtypes:
        return math.inf
    if (dtype := node.dtypes[0]).is_integer:
        return float(2**dtype.bits)
    if isinstance(node.op, Constant) and dtype.is_float:
        values = node.op.reference()
        return abs(float(values.min())) + abs(float(values.max())) if values.size else 0
    if dtype is not DType.f32:
        return math.inf
    if isinstance(node.op, FakeQuantize):
        return 2 * max(given[1:])
    if Trait.BOUNDED_BY_INPUT in node.op.traits:
        return given[0]
    if isinstance(node.op, Add | Subtract | Concat):
        return sum(given)
    if Trait.PRODUCT in node.op.traits:
        return math.prod(given) * _DEEPEST_PRODUCT
    return math.prod(given) if isinstance(node.op, Multiply) else math.inf
