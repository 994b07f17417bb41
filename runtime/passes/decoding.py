"""Turns a language model whose caches are paged into a step for rows of any lengths.

The model builds its masks for rows of one length. So they are cut off into a graph of their own, which the caller
reduces to the first key that each position attends to. Nothing else may depend on the length of the past.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from twinfer.runtime.boundary import Parameter, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value, ancestry
from twinfer.runtime.ops.attention.paged import PagedAttention
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.ops.movement.gathering import Gather
from twinfer.runtime.passes.paging import keep_on_device
from twinfer.runtime.traits import Trait

_MASK, _LENGTH = 3, 9
"""PagedAttention takes these operands at these positions."""


class DecodingGraphs(NamedTuple):
    step: Graph
    """It gives the logits of each row's last token. Its last input holds first keys, as [masks, rows, new tokens]."""
    masks: Graph
    """It takes the paged graph's inputs, changes no page, and gives each distinct mask."""


def split_for_decoding(graph: Graph, logits: Value, tokens: Value, mask: Value | None) -> DecodingGraphs:
    """`tokens` and `mask` are the graph's inputs. Raise an UnsupportedError that says why it cannot be done."""
    if graph.sinks:
        raise UnsupportedError("it has variables that are no KV cache")
    layers = [node for node in graph.nodes if isinstance(node.op, PagedAttention)]
    masks = list(dict.fromkeys(node.inputs[_MASK] for node in layers))
    if any(isinstance(node.op, PagedAttention) and node.op.causal for node in layers):
        raise UnsupportedError("its attention has no mask that knows of the past")
    if tokens.node in _find_data_sources(value.node for value in masks):
        raise UnsupportedError("its attention masks depend on the tokens")

    given = parameter("cache/first_keys", DType.i64, (len(masks), Extent(), Extent()))
    first_keys = {value: keep_on_device(_gather(given, constant("mask", n), 0)) for n, value in enumerate(masks)}
    head = _find_head(graph, logits)

    def use_windows(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node is head:
            return replace(node, inputs=(_take_last_token(inputs[0]), *inputs[1:])).outputs
        if not isinstance(node.op, PagedAttention):
            return None
        changes = {_MASK: first_keys[node.inputs[_MASK]], _LENGTH: constant(node.name, 0)}
        operands = tuple(changes.get(n, value) for n, value in enumerate(inputs))
        return replace(node, op=replace(node.op, windowed=True), inputs=operands).outputs

    def keep_shapes(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(node.op, PagedAttention):
            return None
        return replace(node, op=replace(node.op, appends=False), inputs=inputs).outputs

    result = replace(graph, outputs=(Port("logits", logits),)).rewritten(use_windows).outputs[0].value
    result = result if head else _take_last_token(result)
    needed = ancestry([result.node])
    if sum(isinstance(node.op, PagedAttention) for node in needed) < len(layers):
        raise UnsupportedError("its logits do not need all of its caches")
    if {value.node for value in (mask, layers[0].inputs[_LENGTH]) if value} & set(needed):
        raise UnsupportedError("more than its masks depends on the length of the past")
    step = Graph((*graph.inputs, Port(given.node.name, given)), (Port("logits", result),))
    ports = tuple(Port(f"mask{n}", value) for n, value in enumerate(masks))
    return DecodingGraphs(step, replace(graph, outputs=ports).rewritten(keep_shapes))


def _find_data_sources(nodes: Iterable[Node]) -> set[Node]:
    """Return the layers whose values, and not only whose shapes, these ones depend on."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if Trait.READS_SHAPE in node.op.traits else [value.node for value in node.inputs]
    return found


def _find_head(graph: Graph, logits: Value) -> Node | None:
    """Return the product with the vocabulary, if the layers after it treat each token alone."""
    variable: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, Parameter) or any(value.node in variable for value in node.inputs):
            variable.add(node)
    node = logits.node
    while len(sources := [value.node for value in node.inputs if value.node in variable]) == 1:
        if isinstance(node.op, MatMul):
            return node if sources[0] is node.inputs[0].node and not node.op.transpose_a else None
        if not isinstance(node.op, Elementwise | Convert):
            break
        (node,) = sources
    return None


def _take_last_token(value: Value) -> Value:
    """Return the last token's vectors. Rounding stays next to the product, which picks its instructions by that."""
    if isinstance(value.node.op, Convert):
        return replace(value.node, inputs=(_take_last_token(value.node.inputs[0]),)).outputs[0]
    return _gather(value, constant(value.node.name, [-1]), -2)


def _gather(value: Value, indices: Value, axis: int) -> Value:
    return Value(Node(value.node.name, Gather(), (value, indices, constant(value.node.name, axis))))
