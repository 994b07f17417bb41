"""Short ways to write a graph."""

from typing import Any

from twinfer.runtime.boundary import constant
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.registry import newest


def build_layer(name: str, type_name: str, *operands: Any, **attributes: Any) -> Value:
    """Return the first output of an op's newest version. An operand that is not a value becomes a constant."""
    inputs = tuple(x if isinstance(x, Value) else constant(f"{name}.{n}", x) for n, x in enumerate(operands))
    return Value(Node(name, newest(type_name)(**attributes), inputs))


def build_graph(inputs: list[Value], outputs: list[Value], *sinks: Value) -> Graph:
    """Return a graph whose inputs and outputs are named after their layers."""
    ports = (tuple(Port(value.node.name, value) for value in values) for values in (inputs, outputs))
    return Graph(next(ports), next(ports), tuple(sink.node for sink in sinks))
