"""Finds the KV caches of a graph, and has them grow in place, in pages.

A cache is a pair of variables that each go this way, to the keys and the values of one attention layer:

    ReadValue, empty at first → [Gather by a beam index] → Concat with the new tokens → Assign
                                                             → [Unsqueeze → Broadcast → Reshape] → attention

The bracketed steps are optional, and the second repeats each head. Rounding may stand between any two. Whatever else
reads the past or the Concat keeps working, from the pages.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from twinfer.runtime.analysis.shape_inference import Inferred, infer
from twinfer.runtime.boundary import Constant, Parameter, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.attention.fused import WIDEST_HEAD
from twinfer.runtime.ops.attention.paged import PagedAttention, PageFormat, PoolInput, ReadPages, TableInput
from twinfer.runtime.ops.attention.scaled_dot_product import ScaledDotProductAttention
from twinfer.runtime.ops.control.state import Assign, ReadValue
from twinfer.runtime.ops.elementwise.arithmetic import Multiply
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.movement.gathering import Gather
from twinfer.runtime.ops.movement.joining import Concat
from twinfer.runtime.ops.movement.repeating import Broadcast
from twinfer.runtime.ops.movement.reshaping import Reshape, Unsqueeze
from twinfer.runtime.traits import Trait

_HALVES = (DType.f16, DType.bf16)
_ANY = Extent()


class _Variable(NamedTuple):
    read: ReadValue
    assign: Node
    past: Value
    new: Value
    beam: Value | None
    stored_type: DType


class _Cache(NamedTuple):
    keys: _Variable
    values: _Variable

    def make_pool(self) -> Value:
        (_, heads, _, key_width), (*_, value_width) = (x.read.variable_shape or () for x in self)
        assert isinstance(heads, int) and isinstance(key_width, int) and isinstance(value_width, int)
        layout = PageFormat(heads, key_width, value_width)
        pool = PoolInput(
            element_type=self.keys.stored_type,
            shape=(_ANY, heads, layout.head_size),
            format=layout,
            variable_type=self.keys.past.dtype,
            key_id=self.keys.read.variable_id,
            value_id=self.values.read.variable_id,
        )
        return Value(Node(f"{pool.key_id}/pages", pool))


def page_caches(graph: Graph) -> Graph:
    """Return the graph with further inputs: the table, the slots, the lengths, the length, and then the pools.

    A graph that has no such cache is returned as it is.
    """
    attentions = _Matcher(graph).find_caches()
    if not attentions:
        return graph
    first = next(iter(attentions.values())).values
    positions = {port.value: n for n, port in enumerate(graph.inputs)}
    if (tokens := _find_token_input(first.new)) is None:
        return graph
    attentions = {node: cache for node, cache in attentions.items() if cache.values.beam == first.beam}
    source = TableInput(
        element_type=DType.i64,
        shape=(_ANY, _ANY),
        tokens_input=positions[tokens],
        beam_input=first.beam and positions[first.beam],
    )
    given = [
        Value(Node("cache/table", source)),
        parameter("cache/slots", DType.i64, (_ANY, _ANY)),
        parameter("cache/lengths", DType.i64, (_ANY,)),
    ]
    table, slots, lengths = map(keep_on_device, given)
    length = parameter("cache/length", DType.i64, ())
    pools = {cache: cache.make_pool() for cache in attentions.values()}
    pasts = {x.past.node: (pool, x is cache.values) for cache, pool in pools.items() for x in cache}
    renamed: dict[Value, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        renamed.update(zip(node.inputs, inputs, strict=True))
        if node in pasts:
            pool, reads_values = pasts[node]
            read = ReadPages(format=_get_format(pool), output_type=node.dtypes[0], reads_values=reads_values)
            return Node(node.name, read, (pool, table, length)).outputs
        if node not in attentions:
            return None
        assert isinstance(node.op, ScaledDotProductAttention)
        cache, layout = attentions[node], _get_format(pools[attentions[node]])
        mask = inputs[3] if len(inputs) > 3 else constant(node.name, 0, DType.f32)
        scale = inputs[4] if len(inputs) > 4 else constant(node.name, 1 / math.sqrt(layout.key_width), DType.f32)
        operands = inputs[0], renamed[cache.keys.new], renamed[cache.values.new], mask, scale
        paged = PagedAttention(format=layout, causal=node.op.causal)
        return replace(
            node, op=paged, inputs=(*operands, pools[cache], table, slots, lengths, length, *inputs[5:])
        ).outputs

    assigns = {variable.assign for cache in pools for variable in cache}
    rest = replace(graph, sinks=tuple(sink for sink in graph.sinks if sink not in assigns)).rewritten(rule)
    added = tuple(Port(value.node.name, value) for value in (*given, length, *pools.values()))
    return replace(rest, inputs=rest.inputs + added)


def keep_on_device(numbers: Value) -> Value:
    """Narrow an input that every layer reads. Their kernels then read scratch memory, which stays where it is."""
    return Value(Node(numbers.node.name, Convert(destination_type=DType.i32), (numbers,)))


def _get_format(pool: Value) -> PageFormat:
    assert isinstance(pool.node.op, PoolInput)
    return pool.node.op.format


def _find_token_input(value: Value) -> Value | None:
    """Return the first input that the value is computed from. A call checks that it has the value's tokens."""
    seen: set[Node] = set()
    pending = [value.node]
    while pending:
        node = pending.pop()
        if isinstance(node.op, Parameter) and len(node.op.shape or ()) >= 2:
            return Value(node)
        if node not in seen and Trait.READS_SHAPE not in node.op.traits:
            seen.add(node)
            pending += [operand.node for operand in reversed(node.inputs)]
    return None


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._roundings: set[DType] = set()
        """These are the types that the path which is being matched rounds to."""
        self._users: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if isinstance(node.op, ReadValue | Assign):
                self._users[node.op.variable_id].append(node)

    def find_caches(self) -> dict[Node, _Cache]:
        if not self._users:
            return {}
        found = {}
        for node in replace(self._graph, sinks=()).nodes:
            if isinstance(node.op, ScaledDotProductAttention):
                keys, values = (self._match_variable(operand) for operand in node.inputs[1:3])
                if keys and values and _are_pair(keys, values):
                    found[node] = _Cache(keys, values)
        # A variable belongs to one pool.
        owners = [variable.assign for cache in set(found.values()) for variable in cache]
        return {node: cache for node, cache in found.items() if all(owners.count(x.assign) == 1 for x in cache)}

    @cached_property
    def _shapes(self) -> Inferred:
        return infer(self._graph)

    @cached_property
    def _readers(self) -> dict[Value, list[Node | None]]:
        """Return what reads each value. None stands for an output."""
        readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self._graph.nodes:
            for value in node.inputs:
                readers[value].append(node)
        for port in self._graph.outputs:
            readers[port.value].append(None)
        return readers

    def _match_variable(self, operand: Value) -> _Variable | None:
        self._roundings = set()
        joined = self._skip_repeats(self._skip_rounding(operand)).node
        if not isinstance(joined.op, Concat) or joined.op.axis not in (2, -2) or len(joined.inputs) != 2:
            return None
        past, new = self._skip_rounding(joined.inputs[0]), joined.inputs[1]
        read, beam = past.node, None
        if isinstance(read.op, Gather):
            source, beam, axis = read.inputs
            if read.op.batch_dims or not _holds_only(axis, 0) or not isinstance(beam.node.op, Parameter):
                return None
            read = self._skip_rounding(source).node
            if not self._leads_only_to(Value(read), past.node):
                return None
        if not isinstance(read.op, ReadValue) or not self._is_empty_cache(read):
            return None
        assign, *others = [node for node in self._users[read.op.variable_id] if node is not read] or [read]
        if others or assign not in self._graph.sinks or self._readers[Value(assign)]:
            return None
        if self._skip_rounding(assign.inputs[0]).node is not joined:
            return None
        stored_type = _find_rounding(new) or new.dtype
        if self._roundings - {stored_type} or stored_type not in (DType.f32, *_HALVES):
            return None
        return _Variable(read.op, assign, past, new, beam, stored_type)

    def _is_empty_cache(self, read: Node) -> bool:
        assert isinstance(read.op, ReadValue)
        match read.op.variable_shape:
            case (_, int(heads), Extent(low=0, high=None), int(width)) if heads and 0 < width <= WIDEST_HEAD:
                starts = [self._shapes.declared(initial) for initial in read.inputs]
                return all(shape is not None and shape[2] == 0 for shape in starts)
        return False

    def _leads_only_to(self, value: Value, end: Node) -> bool:
        return all(
            node is end or (node is not None and isinstance(node.op, Convert) and self._leads_only_to(Value(node), end))
            for node in self._readers[value]
        )

    def _skip_rounding(self, value: Value) -> Value:
        while narrow := _find_rounding(value):
            self._roundings.add(narrow)
            value = value.node.inputs[0].node.inputs[0]
        return value

    def _skip_repeats(self, value: Value) -> Value:
        """Return the tensor whose heads are each repeated to give the value, or else the value."""
        if not isinstance(value.node.op, Reshape):
            return value
        spread = self._skip_rounding(value.node.inputs[0])
        is_scaled_by_ones = isinstance(spread.node.op, Multiply) and _holds_only(spread.node.inputs[1], 1)
        if not is_scaled_by_ones and not isinstance(spread.node.op, Broadcast):
            return value
        opened = self._skip_rounding(spread.node.inputs[0])
        if not isinstance(opened.node.op, Unsqueeze | Reshape):
            return value
        source = self._skip_rounding(opened.node.inputs[0])
        match [self._shapes.declared(x) for x in (source, opened, spread, value)]:
            case [(_, int(heads), _, int(width)), (_, a, 1, _, b), (_, _, int(repeats), _, c), (_, d, _, e)]:
                return source if (a, d) == (heads, heads * repeats) and b == c == e == width else value
        return value


def _are_pair(keys: _Variable, values: _Variable) -> bool:
    traits = [(x.beam, x.stored_type, (x.read.variable_shape or ())[1]) for x in (keys, values)]
    return keys.assign is not values.assign and traits[0] == traits[1]


def _find_rounding(value: Value) -> DType | None:
    """Return the narrower float that an f32 value has just been converted to and back from."""
    if value.dtype is not DType.f32 or not isinstance(value.node.op, Convert):
        return None
    (narrow,) = value.node.inputs
    is_rounded = isinstance(narrow.node.op, Convert) and narrow.node.inputs[0].dtype is DType.f32
    return narrow.dtype if is_rounded and narrow.dtype in _HALVES else None


def _holds_only(value: Value, number: int) -> bool:
    """Tell whether a value is a constant, perhaps broadcast, whose every element is this number."""
    layer = value.node.op
    if isinstance(layer, Broadcast):
        return _holds_only(value.node.inputs[0], number)
    return isinstance(layer, Constant) and bool((layer.reference() == number).all())
