"""Turns a language model whose caches are paged into a step for rows of any lengths.

The model builds its masks for rows of one length. So they are cut off into a graph of their own, which the caller
reduces to the first key that each position attends to. Nothing else may depend on the length of the past.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from twinfer.runtime.boundary import Parameter, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value, ancestry
from twinfer.runtime.op import Op
from twinfer.runtime.ops.attention.paged import PagedAttention, PoolInput, TableInput
from twinfer.runtime.ops.elementwise.arithmetic import Subtract
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.logic import Equal, Select
from twinfer.runtime.ops.generation.ranges import Range
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.ops.movement.gathering import Gather
from twinfer.runtime.ops.movement.reshaping import ShapeOf
from twinfer.runtime.ops.reduction.reduce import ReduceMax, ReduceMin
from twinfer.runtime.passes.paging import keep_on_device
from twinfer.runtime.traits import Trait

_MASK, _SLOTS, _LENGTHS, _LENGTH = 3, 7, 8, 9
"""PagedAttention takes these operands at these positions."""
NO_TOKEN = 2**31 - 1


class DecodingGraphs(NamedTuple):
    step: Graph
    """It takes the new tokens, the table and the pools. The first is [ids, positions, slots, each mask's first keys]
    over [rows, new tokens], so that a GPU is sent one array. For each row's last token it gives the logits, and the
    first of their largest, or NO_TOKEN if that is not finite."""
    masks: Graph
    """It takes the paged graph's inputs, changes no page, and gives each distinct mask."""


def split_for_decoding(graph: Graph, logits: Value, inputs: Mapping[str, Value]) -> DecodingGraphs:
    """`inputs` are the model's own, by role. Raise an UnsupportedError that says why, if it cannot be done."""
    if graph.sinks:
        raise UnsupportedError("it has variables that are no KV cache")
    layers = [node for node in graph.nodes if isinstance(node.op, PagedAttention)]
    masks = list(dict.fromkeys(node.inputs[_MASK] for node in layers))
    if any(isinstance(node.op, PagedAttention) and node.op.causal for node in layers):
        raise UnsupportedError("its attention has no mask that knows of the past")
    if inputs["input_ids"].node in _find_data_sources(value.node for value in masks):
        raise UnsupportedError("its attention masks depend on the tokens")

    tokens = parameter("tokens", DType.i64, (3 + len(masks), Extent(), Extent()))
    result = _rewrite_step(graph, logits, inputs, tokens, masks)
    needed = ancestry([result.node])
    pools = [port for port in graph.inputs if isinstance(port.value.node.op, TableInput | PoolInput)]
    step = Graph((Port("tokens", tokens), *pools), (Port("logits", result), Port("likeliest", _find_largest(result))))
    if sum(isinstance(node.op, PagedAttention) for node in needed) < len(layers):
        raise UnsupportedError("its logits do not need all of its caches")
    if {node for node in needed if isinstance(node.op, Parameter)} != {port.value.node for port in step.inputs}:
        raise UnsupportedError("more than its masks depends on the length of the past")

    def keep_shapes(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(node.op, PagedAttention):
            return None
        return replace(node, op=replace(node.op, appends=False), inputs=operands).outputs

    ports = tuple(Port(f"mask{n}", value) for n, value in enumerate(masks))
    return DecodingGraphs(step, replace(graph, outputs=ports).rewritten(keep_shapes))


def _rewrite_step(
    graph: Graph, logits: Value, inputs: Mapping[str, Value], tokens: Value, masks: Sequence[Value]
) -> Value:
    """Return the last tokens' logits, computed from `tokens` in place of the model's inputs and masks."""
    ids, positions, slots, *first_keys = (_gather(tokens, n, 0) for n in range(3 + len(masks)))
    windows = dict(zip(masks, map(keep_on_device, first_keys), strict=True))
    shared = {_SLOTS: keep_on_device(slots), _LENGTHS: keep_on_device(_gather(positions, 0, 1))}
    sources = {"input_ids": ids, "position_ids": positions, "token_type_ids": _apply(Subtract(), ids, ids)}
    given = {
        x.node: _apply(Convert(destination_type=x.dtype), sources[role])
        for role, x in inputs.items()
        if role in sources
    }
    head = _find_head(graph, logits)

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in given:
            return [given[node]]
        if node is head:
            return replace(node, inputs=(_take_last_token(operands[0]), *operands[1:])).outputs
        if not isinstance(node.op, PagedAttention):
            return None
        changes = {**shared, _MASK: windows[node.inputs[_MASK]], _LENGTH: constant(node.name, 0)}
        changed = tuple(changes.get(n, value) for n, value in enumerate(operands))
        return replace(node, op=replace(node.op, windowed=True), inputs=changed).outputs

    result = replace(graph, outputs=(Port("logits", logits),)).rewritten(rule).outputs[0].value
    return result if head else _take_last_token(result)


def _find_largest(logits: Value) -> Value:
    name = logits.node.name
    last, count = constant(name, [-1]), _gather(_apply(ShapeOf(output_type=DType.i32), logits), -1, 0)
    ids = Value(
        Node(name, Range(output_type=DType.i32), (constant(name, 0, DType.i32), count, constant(name, 1, DType.i32)))
    )
    gaps = _apply(Subtract(), logits, _apply(ReduceMax(keep_dims=True), logits, last))
    is_largest = _apply(Equal(), gaps, constant(name, 0, logits.dtype))
    return _apply(ReduceMin(), _apply(Select(), is_largest, ids, constant(name, NO_TOKEN, DType.i32)), last)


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
    return _gather(value, [-1], -2)


def _gather(value: Value, indices: int | list[int], axis: int) -> Value:
    return _apply(Gather(), value, constant(value.node.name, indices), constant(value.node.name, axis))


def _apply(layer: Op, *operands: Value) -> Value:
    return Value(Node(operands[0].node.name, layer, operands))
