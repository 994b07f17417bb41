"""Merges linear layers that read the same tensor, such as attention's query, key and value, into one product.

On a GPU one wide product fills the card better than three narrow ones, and saves their launches. Compressed
weights are joined as they are stored, and go through one copy of the layers that decompress them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.elementwise.arithmetic import Add, Multiply, Subtract
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.ops.movement.joining import VariadicSplit
from twinfer.runtime.ops.movement.reshaping import Reshape

_LONGEST_DECOMPRESSION = 10


class _Stored(NamedTuple):
    """A constant, or a tensor that is decompressed from constants."""

    shape: tuple[int, ...]
    recipe: Hashable
    """Tensors with equal recipes can be joined along the axis of their columns."""


def merge_projections(graph: Graph) -> Graph:
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, MatMul):
            weights = _describe(node.inputs[1], _column_axis(node.op))
            if weights and len(weights.shape) == 2 and min(weights.shape) > 1:
                families[node.inputs[0], node.op, node.precise, weights.recipe].append(node)
    siblings = {node: family for family in families.values() if len(family) > 1 for node in family}
    if not siblings:
        return graph
    readers = _find_sole_readers(graph)
    shapes = infer(graph)
    merged: dict[Node, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in siblings and node not in merged:
            rank = len(shapes.shape(Value(node)) or ())
            merged.update(_merge(siblings[node], inputs[0], rank, readers))
        return [merged[node]] if node in merged else None

    return graph.rewritten(rule)


def _column_axis(product: MatMul) -> int:
    return 0 if product.transpose_b else 1


def _describe(value: Value, axis: int, depth: int = _LONGEST_DECOMPRESSION) -> _Stored | None:
    """Return None unless the value comes from constants by layers that treat each column alone."""
    layer = value.node.op
    if isinstance(layer, Constant):
        return _Stored(layer.shape, (value.dtype, len(layer.shape), _without(layer.shape, axis)))
    if not depth or not isinstance(layer, Convert | Subtract | Multiply | Reshape):
        return None
    parts = [part for x in value.node.inputs if (part := _describe(x, axis, depth - 1))]
    if len(parts) < len(value.node.inputs):
        return None
    shape = parts[0].shape
    if isinstance(layer, Reshape):
        # Grouped codes of shape [columns, groups, group size] are flattened to [columns, depth].
        target = value.node.inputs[1].node.op
        sizes = target.reference().tolist() if isinstance(target, Constant) else None
        if axis or len(shape) != 3 or sizes != [shape[0], shape[1] * shape[2]]:
            return None
        return _Stored(tuple(sizes), (layer, parts[0].recipe))
    if not isinstance(layer, Convert) and not (layer.auto_broadcast == "numpy" and _spreads(parts[1].shape, shape)):
        return None
    return _Stored(shape, (layer, value.node.precise, *(part.recipe for part in parts)))


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _spreads(shape: tuple[int, ...], over: tuple[int, ...]) -> bool:
    """Tell whether a scale or a zero point is a single number, or broadcasts at the rank of the codes."""
    if len(shape) < len(over):
        return all(size == 1 for size in shape)
    return len(shape) == len(over) and all(size in (1, full) for size, full in zip(shape, over, strict=True))


def _join(values: Sequence[Value], widths: Sequence[int], axis: int, rank: int = 0) -> Value:
    """Join tensors that have one recipe. A scale or a zero point is first brought to `rank` and to its width."""
    first = values[0].node
    name = _join_names(value.node for value in values)
    if isinstance(first.op, Constant):
        arrays = [np.array(value.node.op.reference(), ndmin=rank, copy=None) for value in values]
        spread = [x if x.shape[axis] == n else x.repeat(n, axis) for x, n in zip(arrays, widths, strict=True)]
        return constant(name, np.concatenate(spread, axis), values[0].dtype)
    operands = list(zip(*(value.node.inputs for value in values), strict=True))
    if isinstance(first.op, Reshape):
        inputs = [_join(operands[0], widths, axis), constant(name, [sum(widths), _shape(values[0], axis)[1]])]
    else:
        rank = max(rank, len(_shape(values[0], axis)))
        inputs = [_join(parts, widths, axis, rank) for parts in operands]
    return Value(Node(name, first.op, tuple(inputs), first.precise))


def _shape(value: Value, axis: int) -> tuple[int, ...]:
    stored = _describe(value, axis)
    assert stored is not None
    return stored.shape


def _merge(products: Sequence[Node], x: Value, rank: int, readers: dict[Node, Node]) -> dict[Node, Value]:
    """Build one wide product with the biases and roundings that follow it, and return what replaces each layer."""
    assert isinstance(products[0].op, MatMul)
    axis = _column_axis(products[0].op)
    weights = [node.inputs[1] for node in products]
    widths = [_shape(value, axis)[axis] for value in weights]
    whole = Value(replace(products[0], name=_join_names(products), inputs=(x, _join(weights, widths, axis)), hints=()))
    chains = [[node] for node in products]
    while extended := _extend(whole, rank, chains, widths, readers):
        whole = extended
    name = whole.node.name
    cut = (whole, constant(name, -1), constant(name, widths))
    parts = Node(name, VariadicSplit(output_count=len(products)), cut, whole.node.precise).outputs
    # Only the next layer of its chain reads an inner one, so what stands in for that is never used.
    return {node: part for chain, part in zip(chains, parts, strict=True) for node in chain}


def _extend(
    whole: Value, rank: int, chains: list[list[Node]], widths: Sequence[int], readers: dict[Node, Node]
) -> Value | None:
    """Apply to the wide tensor the conversion or the biases that come next, and add those layers to their chains."""
    followers = [readers.get(chain[-1]) for chain in chains]
    present = [node for node in followers if node is not None]
    if len(present) == len(chains) and all(isinstance(n.op, Convert) and n.op == present[0].op for n in present):
        for chain, node in zip(chains, present, strict=True):
            chain.append(node)
        return Value(Node(_join_names(present), present[0].op, (whole,), present[0].precise))
    biases = [_read_bias(node, width) for node, width in zip(followers, widths, strict=True)]
    ranks = {bias.ndim for bias in biases if bias is not None}
    # A bias of a higher rank may raise the rank of the sum, which must not happen to a layer that has none.
    if len(ranks) != 1 or (any(bias is None for bias in biases) and max(ranks) > max(rank, 1)):
        return None
    adds, terms = [], []
    for chain, add, bias, width in zip(chains, followers, biases, widths, strict=True):
        if add is None or bias is None:
            terms.append(whole.dtype.cast(np.full(width, -0.0)))  # adding this changes no bit
        else:
            chain.append(add)
            adds.append(add)
            terms.append(bias.reshape(-1))
    name = _join_names(adds)
    joined = constant(name, np.array(np.concatenate(terms), ndmin=max(ranks)), whole.dtype)
    return Value(Node(name, adds[0].op, (whole, joined), adds[0].precise))


def _read_bias(add: Node | None, width: int) -> np.ndarray | None:
    """Return the constant that a layer adds to its first input, if that has one value for each column."""
    if add is None or not isinstance(add.op, Add) or add.op.auto_broadcast != "numpy":
        return None
    value = add.inputs[1]
    types: list[DType] = []
    while isinstance(value.node.op, Convert):
        types.insert(0, value.dtype)
        (value,) = value.node.inputs
    layer = value.node.op
    if not isinstance(layer, Constant) or layer.shape != (*[1] * (len(layer.shape) - 1), width):
        return None
    bias = layer.reference()
    for dtype in types:
        bias = dtype.cast(bias)
    return bias


def _find_sole_readers(graph: Graph) -> dict[Node, Node]:
    """Map each layer that is read once, and is no output, to its reader."""
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value.node].append(node)
    for port in graph.outputs:
        readers[port.value.node].append(None)
    return {node: found[0] for node, found in readers.items() if len(found) == 1 and found[0] is not None}


def _join_names(nodes: Iterable[Node]) -> str:
    return " + ".join(node.name for node in nodes)
