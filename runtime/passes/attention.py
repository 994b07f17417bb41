"""Chooses the attention layers that run as one fused kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.attention.fused import WIDEST_HEAD, FusedAttention
from twinfer.runtime.ops.attention.scaled_dot_product import ScaledDotProductAttention


def fuse_attention(graph: Graph, always: bool = False, widest_head: int | None = None) -> Graph:
    """Fuse the attention of a graph with variables, whose few queries read many keys.

    Elsewhere it stays two GEMMs, unless the device's fused kernel is `always` the faster, up to its `widest_head`.
    """
    widest = WIDEST_HEAD if graph.sinks else widest_head or WIDEST_HEAD

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if type(node.op) is not ScaledDotProductAttention:
            return None
        fused = FusedAttention(version=node.op.version, causal=node.op.causal, widest_head=widest)
        return replace(node, op=fused, inputs=inputs).outputs

    return graph.rewritten(rule) if always or graph.sinks else graph
