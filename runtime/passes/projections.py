"""Merges linear layers that read the same tensor, such as attention's query, key and value, into one product.

On a GPU one wide product fills the card better than three narrow ones, and saves their launches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from twinfer.runtime.boundary import Constant, constant
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.elementwise.arithmetic import Add
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.ops.movement.joining import VariadicSplit


def merge_projections(graph: Graph) -> Graph:
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if (likeness := _likeness(node)) is not None:
            families[likeness].append(node)
    siblings = {node: family for family in families.values() if len(family) > 1 for node in family}
    merged: dict[Node, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in siblings:
            return None
        if node not in merged:
            merged.update(zip(siblings[node], _merged(siblings[node], inputs[0].node.inputs[0]), strict=True))
        return [merged[node]]

    return graph.rewritten(rule)


def _likeness(add: Node) -> Hashable | None:
    """What two layers must share to be merged; None unless this one adds a bias to a product with weights."""
    if not isinstance(add.op, Add) or not isinstance((product := add.inputs[0].node).op, MatMul):
        return None
    weights, bias = product.inputs[1].node.op, add.inputs[1].node.op
    if not (isinstance(weights, Constant) and isinstance(bias, Constant) and len(weights.shape) == 2):
        return None
    columns, depth = weights.shape if product.op.transpose_b else weights.shape[::-1]
    if columns < 2 or bias.shape != (*[1] * (len(bias.shape) - 1), columns):
        return None
    return product.inputs[0], product.op, product.precise, add.op, add.precise, depth, len(bias.shape)


def _merged(adds: Sequence[Node], x: Value) -> Sequence[Value]:
    def joined(nodes: Sequence[Node], first: Value, axis: int) -> Value:
        name = " + ".join(node.name for node in nodes)
        values = np.concatenate([node.inputs[1].node.op.reference() for node in nodes], axis)
        return Value(Node(name, nodes[0].op, (first, constant(name, values, x.dtype)), nodes[0].precise))

    products = [add.inputs[0].node for add in adds]
    assert isinstance(products[0].op, MatMul)
    whole = joined(adds, joined(products, x, 0 if products[0].op.transpose_b else 1), -1)
    name, widths = whole.node.name, [add.inputs[1].node.op.shapes()[-1] for add in adds]
    cut = (whole, constant(name, -1), constant(name, widths))
    return Node(name, VariadicSplit(output_count=len(adds)), cut, whole.node.precise).outputs
