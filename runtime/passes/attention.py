"""Chooses the attention layers that run as one fused kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.attention.fused import FusedAttention
from twinfer.runtime.ops.attention.scaled_dot_product import ScaledDotProductAttention


def fuse_attention(graph: Graph, always: bool = False) -> Graph:
    """Fuse the attention of a graph with variables, whose few queries read many keys.

    Elsewhere it stays two GEMMs, unless the device's fused kernel is `always` the faster.
    """

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if type(node.op) is not ScaledDotProductAttention:
            return None
        return replace(node, op=FusedAttention(version=node.op.version, causal=node.op.causal), inputs=inputs).outputs

    return graph.rewritten(rule) if always or graph.sinks else graph
