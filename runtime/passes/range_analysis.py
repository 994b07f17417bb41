"""Bounds the values in a quantised graph, to find the few places where a NaN can enter it."""

from __future__ import annotations

import math
from collections.abc import Collection

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value, ancestry

_NO_LARGER = ("Convert", "Gelu", "HSwish", "MaxPool", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
"""Than their first input."""
_PRODUCTS = ("Convolution", "GroupConvolution", "MatMul")
_DEEPEST_PRODUCT = 2.0**40
_FAR_FROM_OVERFLOW = 1e36


def nan_sources(graph: Graph, quantisers: Collection[Node]) -> list[Value]:
    """While none of these values holds a NaN, no output of these FakeQuantizes does. Their limits are finite."""
    bounds: dict[Node, float] = {}
    sources: dict[Value, None] = {}
    for node in ancestry(node for node in graph.nodes if node in quantisers):
        given = [math.inf if value.port else bounds[value.node] for value in node.inputs]
        bound = _bound(node, given)
        bounds[node] = bound if bound < _FAR_FROM_OVERFLOW else math.inf
        if node.op.type_name == "FakeQuantize" and given[0] == math.inf:
            sources[node.inputs[0]] = None
    return list(sources)


def _bound(node: Node, given: list[float]) -> float:
    """Of the magnitudes of its first output. Infinite if they have none, or if one may be NaN."""
    kind = node.op.type_name
    if not node.dtypes:
        return math.inf
    if (dtype := node.dtypes[0]).is_integer:
        return float(2**dtype.bits)
    if isinstance(node.op, Constant) and dtype.is_float:
        values = node.op.reference()
        return abs(float(values.min())) + abs(float(values.max())) if values.size else 0
    if dtype is not DType.f32:
        return math.inf
    if kind == "FakeQuantize":
        return 2 * max(given[1:])
    if kind in _NO_LARGER:
        return given[0]
    if kind in ("Add", "Subtract", "Concat"):
        return sum(given)
    if kind == "Multiply" or kind in _PRODUCTS:
        return math.prod(given) * (_DEEPEST_PRODUCT if kind in _PRODUCTS else 1)
    return math.inf
