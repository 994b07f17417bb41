"""Turns each recurrent sequence into kernels, for a back end whose threads can meet between the steps of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace

from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.sequence.recurrent_sequences import IN_LOCKSTEP


def lower_sequences(graph: Graph) -> Graph:
    return graph.rewritten(_lower) if any(type(node.op) in IN_LOCKSTEP for node in graph.nodes) else graph


def _lower(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    if (twin := IN_LOCKSTEP.get(type(node.op))) is None:
        return None
    attributes = {field.name: getattr(node.op, field.name) for field in fields(node.op)}
    return replace(node, op=twin(**attributes), inputs=inputs).outputs
