"""Small graphs for tests."""

import itertools

from twinfer.runtime.boundary import constant
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.registry import newest

_numbers = itertools.count()


def layer(type_name, *operands, name=None, **attributes):
    """The first output of an op's newest version. Operands that are not values become i64 constants."""
    inputs = tuple(x if isinstance(x, Value) else constant(f"const{next(_numbers)}", x) for x in operands)
    return Value(Node(name or f"{type_name}{next(_numbers)}", newest(type_name)(**attributes), inputs))


def model(inputs, *outputs):
    return Graph(tuple(Port(x.node.name, x) for x in inputs), tuple(Port(f"y{n}", y) for n, y in enumerate(outputs)))
