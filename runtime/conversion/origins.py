"""Traces the layers of a converted model back to the operators of its source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.frameworks.base import Operator
from twinfer.runtime.graph import Graph, Node


def trace_origins(graph: Graph, operators: Sequence[Operator]) -> dict[str, Operator]:
    """Return the operator of each layer that has one, by the layer's name.

    A converter names a layer after the operator or its result, or puts that name before a slash. One that it has left
    unnamed belongs to the operator that all of its readers belong to.
    """
    known = {name: operator for operator in operators for name in (*operator.results, operator.name)}
    results = {port.value.node: port.name for port in graph.outputs}
    readers: dict[Node, set[Operator | None]] = defaultdict(set)
    origins: dict[str, Operator] = {}
    for node in reversed(graph.nodes):
        origin = _match_name(node.name, known) or known.get(results.get(node, ""))
        if not origin and len(readers[node]) == 1:
            (origin,) = readers[node]
        if origin and not isinstance(node.op, Constant | Parameter):
            origins[node.name] = origin
        for value in node.inputs:
            readers[value.node].add(origin)
    return origins


def _match_name(name: str, known: dict[str, Operator]) -> Operator | None:
    while name and name not in known:
        name = name.rpartition("/")[0]
    return known.get(name)


def describe_operator(operator: Operator) -> str:
    return f"{operator.name} ({operator.type})" + (f" at {operator.line}" if operator.line else "")
