"""Rounds a graph's weights and activations, for a device's `@f16` or `@bf16`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.passes.decompression import Widen
from twinfer.runtime.passes.sensitivity import find_precise_readers, find_roundable

_NARROW = ("f16", "bf16")


def reduce_precision(graph: Graph, precision: str | None) -> Graph:
    """Round f32 operands to a narrower float, except those that `sensitivity` keeps. Sums in a layer stay in f32."""
    if precision not in _NARROW:
        raise UnsupportedError(f"there is no precision {precision!r}; choose from f32, {', '.join(_NARROW)}")
    narrow = DType[precision]
    roundable = find_roundable(graph)
    precise = find_precise_readers(graph)
    copies: dict[Value, Value] = {}

    def round_value(value: Value) -> Value:
        if value not in copies:
            stored = Value(Node(value.node.name, Convert(destination_type=narrow), (value,)))
            copies[value] = Value(Node(value.node.name, Widen(destination_type=DType.f32), (stored,)))
        return copies[value]

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in precise or not inputs:
            return None
        pairs = zip(node.inputs, inputs, strict=True)
        return replace(node, inputs=tuple(round_value(new) if old in roundable else new for old, new in pairs)).outputs

    return graph.rewritten(rule)
