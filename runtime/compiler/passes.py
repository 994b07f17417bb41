"""Passes from graph to graph."""

from __future__ import annotations

import math
from collections.abc import Sequence

from twinfer.runtime.compiler.decompression import widen_decompression
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import LimitError, OperandError, UnsupportedError
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.base import as_list
from twinfer.runtime.ops.boundary import Constant, Parameter, constant
from twinfer.runtime.ops.conversion import Convert
from twinfer.runtime.ops.registry import op
from twinfer.runtime.stepping import HostTensor, run_reference

PRECISIONS = ("f32", "f16", "bf16")

_FREELY_FOLDED_BYTES = 1 << 16
_FEWEST_LOWERED = 65
"""Smaller constants are scales, limits and epsilons rather than weights."""


def fold_constants(graph: Graph) -> Graph:
    """Compute layers of constants once, unless the result is much larger: compressed weights stay so."""
    return graph.rewritten(_folded)


def _folded(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    constants = [value.node.op for value in inputs if isinstance(value.node.op, Constant)]
    if not inputs or len(constants) < len(inputs) or not node.op.foldable or node.op.reference is None:
        return None
    held = sum(c.data.nbytes for c in constants)
    # An op that only moves a large constant costs nothing in a kernel, and a folded copy would cost memory.
    if held > _FREELY_FOLDED_BYTES and (not node.op.widens or any(c.element_type.is_packed for c in constants)):
        return None
    operands = [HostTensor(c.reference(), c.element_type) for c in constants]
    try:
        shapes = as_list(node.op.shapes(*operands))
        sizes = [math.prod(dim or 0 for dim in s) * t.bits // 8 for s, t in zip(shapes, node.dtypes, strict=True)]
        if sum(sizes) > max(held, _FREELY_FOLDED_BYTES):
            return None
        results = run_reference(node.op, operands)
    except (OperandError, LimitError):
        return None  # reported if and when the layer runs
    return [constant(node.name, result.array(), result.dtype) for result in results]


def as_computed(graph: Graph, precision: str | None) -> Graph:
    """The graph with the types that all three of our devices compute it in."""
    return with_precision(widen_decompression(graph), precision)


@op(name="Convert")
class _Widen(Convert):
    """Never folded, so that a kernel sees that its weights are narrow and can use matrix units made for them."""

    foldable = False


def with_precision(graph: Graph, precision: str | None) -> Graph:
    """Round f32 weights and activations to a narrower float. Sums inside a layer are still kept in f32.

    Shape arithmetic, small constants and the layers that the file marks as precise are left alone.
    """
    if precision in (None, "f32"):
        return graph
    if precision not in PRECISIONS:
        raise UnsupportedError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    narrow, lowered = DType[precision], _lowered_values(graph)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        op = node.op.with_bodies(lambda body: with_precision(body, precision)) if node.op.bodies else node.op
        operands = tuple(
            rounded(new) if old in lowered and not node.precise else new
            for old, new in zip(node.inputs, inputs, strict=True)
        )
        return Node(node.name, op, operands, node.precise, node.hints).outputs

    copies: dict[Value, Value] = {}

    def rounded(value: Value) -> Value:
        if value not in copies:
            stored = Value(Node(value.node.name, Convert(destination_type=narrow), (value,)))
            copies[value] = Value(Node(value.node.name, _Widen(destination_type=DType.f32), (stored,)))
        return copies[value]

    return graph.rewritten(rule)


def _lowered_values(graph: Graph) -> set[Value]:
    bulk: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, Constant | Parameter):
            shape = node.op.shapes()
            fewest = _FEWEST_LOWERED if isinstance(node.op, Constant) else 0
            if shape is None or None in shape or math.prod(shape) >= fewest:  # type: ignore[arg-type]
                bulk.add(node)
        elif node.op.type_name != "ShapeOf" and any(value.node in bulk for value in node.inputs):
            bulk.add(node)
    return {value for node in bulk if not node.precise for value in node.outputs if value.dtype is DType.f32}
