"""A graph's variables, and a form of the graph that shows what they hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.control.state import Assign, ReadValue


class ExposedVariables(NamedTuple):
    graph: Graph
    """Its outputs are the model's, then what each variable gives, then what each is given."""
    variables: dict[int, str]
    """The id of the variable behind each added output goes by that output's position."""
    written: list[int]
    """The outputs at these positions are what the variables are given."""

    def find_parted(
        self, held: Iterable[Mapping[str, np.ndarray]], agrees: Callable[[int, int, np.ndarray], bool]
    ) -> tuple[str, int] | None:
        """Return the first variable and step at which what a device holds is not what it should have been given.

        `agrees` takes a step, an output's position, and the device's value in that output's type.
        """
        for step, arrays in enumerate(held):
            for position in self.written:
                array, dtype = arrays.get(self.variables[position]), self.graph.outputs[position].value.dtype
                if array is not None and not agrees(step, position, dtype.cast(array)):
                    return self.variables[position], step
        return None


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
        list(watched)[len(read) :],
    )
