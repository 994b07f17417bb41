"""The types that a graph is computed in, with or without a device's `@f16` or `@bf16`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.graph import ControlFlowOp, Graph, Node, Value
from twinfer.runtime.op import op
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.passes.decompression import widen_decompression

PRECISIONS = ("f32", "f16", "bf16")

_FEWEST_LOWERED = 65
"""Smaller constants are scales, limits and epsilons rather than weights."""
_SUMS = ("ReduceMean", "ReduceSum")
_GROWING = ("Exp", "Power", "SquaredDifference")


def as_computed(graph: Graph, precision: str | None) -> Graph:
    """The graph with the types that all three of our devices compute it in."""
    return with_precision(widen_decompression(graph), precision)


@op(name="Convert")
class _Widen(Convert):
    """Never folded, so that a kernel sees that its weights are narrow and can use matrix units made for them."""

    foldable = False


def with_precision(graph: Graph, precision: str | None) -> Graph:
    """Round f32 weights and activations to a narrower float. Sums inside a layer are still kept in f32.

    Shape arithmetic, small constants, the statistics of norms and the layers that the file marks as precise are
    left alone.
    """
    if precision in (None, "f32"):
        return graph
    if precision not in PRECISIONS:
        raise UnsupportedError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    narrow, lowered = DType[precision], _lowered_values(graph)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(node.op, Constant):
            return _with_narrow_extremes(node, node.op, narrow).outputs
        op = (
            node.op.with_bodies(lambda body: with_precision(body, precision))
            if isinstance(node.op, ControlFlowOp)
            else node.op
        )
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
    lowered = bulk - _statistics(graph, bulk)
    return {value for node in lowered if not node.precise for value in node.outputs if value.dtype is DType.f32}


def _statistics(graph: Graph, bulk: set[Node]) -> set[Node]:
    """Where a norm or a softmax is spelled out: its terms, their sum, and what is computed from that alone.

    A language model's activations reach the thousands, so their squares overflow f16 and the norm gives zeros.
    """
    terms: set[Node] = set()
    sums: set[Node] = set()
    for node in graph.nodes:
        if node.op.type_name in _SUMS and _grows(term := node.inputs[0].node):
            terms.add(term)
            sums.add(node)
        elif node in bulk and node.inputs and sums.issuperset(x.node for x in node.inputs if x.node in bulk):
            sums.add(node)
    return terms | sums


def _grows(node: Node) -> bool:
    return node.op.type_name in _GROWING or (node.op.type_name == "Multiply" and node.inputs[0] == node.inputs[1])


def _with_narrow_extremes(node: Node, layer: Constant, narrow: DType) -> Node:
    """Attention masks hold f32's least value. Rounded to -inf, it would make NaN of a row that is all padding."""
    if layer.element_type is not DType.f32 or math.prod(layer.shape) >= _FEWEST_LOWERED:
        return node
    values = layer.reference()
    if not (is_extreme := np.abs(values) == np.finfo(np.float32).max).any():
        return node
    extremes = np.copysign(float(ml_dtypes.finfo(narrow.numpy).max), values)
    return replace(node, op=Constant.of(np.where(is_extreme, extremes, values), DType.f32))
