"""Cuts a graph into partitions, which run as kernels, and the host steps between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value


class Partition(NamedTuple):
    """Layers that have kernels, from some position in the execution order up to the next host step."""

    start: int
    nodes: Sequence[Node]
    inputs: tuple[Value, ...]


class ExecutionOrder:
    """A graph's layers in the order that they run, with when each value is last needed."""

    def __init__(self, graph: Graph) -> None:
        levels = _assign_levels(graph)
        self.nodes = sorted(levels, key=levels.__getitem__)
        self.inputs = [port.value for port in graph.inputs]
        self.outputs = [port.value for port in graph.outputs]
        self.last_use = {value: n for n, node in enumerate(self.nodes) for value in node.inputs}
        self.last_use.update(dict.fromkeys(self.outputs, len(self.nodes)))
        self.host_steps = {node for node in self.nodes if _is_host_step(node)}
        """It grows when the back end turns out to lack a feature that some layer needs."""

    def cut_partition(self, start: int) -> Partition:
        positions = range(start, len(self.nodes))
        end = next((n for n in positions if self.nodes[n] in self.host_steps), len(self.nodes))
        nodes = self.nodes[start:end]
        inside = set(nodes)
        used = dict.fromkeys(value for node in nodes for value in node.inputs if value.node not in inside)
        return Partition(start, nodes, tuple(value for value in used if not isinstance(value.node.op, Constant)))

    def find_results(self, start: int, end: int) -> list[Value]:
        """Return the values that these layers compute and that are needed after them."""
        values = (value for node in self.nodes[start:end] for value in node.outputs)
        return [value for value in values if self.last_use.get(value, 0) >= end]


def has_type(node: Node, dtype: DType) -> bool:
    return dtype in node.dtypes or any(value.dtype is dtype for value in node.inputs)


def _is_host_step(node: Node) -> bool:
    return node.op.lower is None or has_type(node, DType.string)


def _assign_levels(graph: Graph) -> dict[Node, int]:
    """Number the layers, with even levels for kernels and odd ones for the host, so that partitions are long.

    Layers go as early as they can, so a host step that needs only inputs, as a ReadValue may, comes before any kernel.
    Layers of constants alone go late: a weight that was decompressed before a host step would have to be stored.
    """
    levels: dict[Node, int] = {}
    frozen = {node for node in graph.nodes if isinstance(node.op, Constant)}
    for node in graph.nodes:
        if not isinstance(node.op, Constant | Parameter):
            level = max((levels.get(value.node, -1) for value in node.inputs), default=-1)
            levels[node] = level + (level + _is_host_step(node)) % 2
            if not _is_host_step(node) and frozen.issuperset(value.node for value in node.inputs):
                frozen.add(node)
    needed_by: dict[Node, int] = {}
    for node in reversed(levels):
        if node in frozen and node in needed_by:
            levels[node] = max(needed_by[node] // 2 * 2, 0)
        for value in node.inputs:
            needed_by[value.node] = min(needed_by.get(value.node, levels[node]), levels[node])
    return levels
