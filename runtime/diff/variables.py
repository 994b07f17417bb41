"""A graph's variables, and a form of the graph that shows what they hold."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.control.state import Assign, ReadValue


class ExposedVariables(NamedTuple):
    graph: Graph
    """Its outputs are the model's, then what each variable gives, then what each is given."""
    variables: dict[int, str]
    """The id of the variable behind each added output goes by that output's position."""


def variable_of(node: Node) -> str | None:
    """Return the id of the variable that a layer reads or writes."""
    return node.op.variable_id if isinstance(node.op, ReadValue | Assign) else None


def expose_variables(graph: Graph) -> ExposedVariables:
    """Add the variables' values to the outputs. That is the only view of its state which every device offers."""
    place = {node: number for number, node in enumerate(graph.nodes)}
    read = [(node, Value(node)) for node in graph.nodes if isinstance(node.op, ReadValue)]
    written = [(node, node.inputs[0]) for node in sorted(graph.sinks, key=lambda sink: place[sink.inputs[0].node])]
    watched = dict(enumerate([*read, *written], len(graph.outputs)))
    added = (Port(f"variable/{position}", value) for position, (_, value) in watched.items())
    return ExposedVariables(
        replace(graph, outputs=(*graph.outputs, *added)),
        {position: variable_of(node) or node.name for position, (node, _) in watched.items()},
    )
