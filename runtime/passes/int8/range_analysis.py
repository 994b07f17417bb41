"""Bounds the values in a quantised graph, to find the few places where a NaN can enter it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value, ancestry
from twinfer.runtime.ops.elementwise.activation import Clamp, HSigmoid, PRelu, Sigmoid, Swish
from twinfer.runtime.ops.elementwise.arithmetic import Add, Multiply, Subtract
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.passes.int8.matching import list_moved_inputs
from twinfer.runtime.traits import Trait

_DEEPEST_PRODUCT = 2.0**40
_FAR_FROM_OVERFLOW = {DType.f32: 1e36, DType.f16: 6e4}


def find_nan_sources(graph: Graph, quantisers: Collection[Node], is_widened: Callable[[Node], bool]) -> list[Value]:
    """Return the values to watch: while none holds a NaN, no output of these FakeQuantizes of finite limits does."""
    bounds: dict[Value, float] = {}
    sources: dict[Value, None] = {}
    for node in ancestry(node for node in graph.nodes if node in quantisers):
        widened = is_widened(node)
        given = [_confine(bounds[x], DType.f32 if widened else x.dtype) for x in node.inputs]
        for value in node.outputs:
            bounds[value] = _confine(_find_bound(value, given), DType.f32 if widened else value.dtype)
        if isinstance(node.op, FakeQuantize) and given[0] == math.inf:
            sources[node.inputs[0]] = None
    return list(sources)


def _confine(bound: float, dtype: DType) -> float:
    return bound if dtype.is_integer or bound < _FAR_FROM_OVERFLOW.get(dtype, 0) else math.inf


def _find_bound(value: Value, given: list[float]) -> float:
    """Bound the magnitudes of a layer's output. The bound is infinite if one of them may be NaN."""
    layer = value.node.op
    if value.dtype.is_integer:
        return float(2**value.dtype.bits)
    if isinstance(layer, Constant) and value.dtype.is_float:
        values = layer.reference()
        return abs(float(values.min())) + abs(float(values.max())) if values.size else 0
    if isinstance(layer, FakeQuantize):
        return 2 * max(given[1:])
    if moved := list_moved_inputs(value.node):
        return max(given[: len(moved)])
    if Trait.BOUNDED_BY_INPUT in layer.traits and not value.port:
        return given[0]
    if isinstance(layer, Clamp):
        return max(given[0], layer.min, -layer.max)
    if isinstance(layer, Add | Subtract | Swish | Sigmoid | HSigmoid):
        return sum(given) + 1
    if Trait.PRODUCT in layer.traits:
        return math.prod(given) * _DEEPEST_PRODUCT
    return math.prod(bound + 1 for bound in given) if isinstance(layer, Multiply | PRelu) else math.inf
