"""A short way to add a layer to a graph."""

from collections.abc import Sequence
from typing import Any

from twinfer.runtime.boundary import constant
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.ops.registry import newest


def add_layer(name: str, type_name: str, *operands: Value | int | Sequence[int], **attributes: Any) -> Value:
    """Return the output of a new layer. An operand that is not a value becomes an i64 constant."""
    inputs = [x if isinstance(x, Value) else constant(f"{name}/{n}", x) for n, x in enumerate(operands)]
    return Value(Node(name, newest(type_name)(**attributes), tuple(inputs)))
