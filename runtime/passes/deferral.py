"""Puts off computing a variable's initial value until a call finds the variable unset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from twinfer.runtime.boundary import Constant, Parameter, parameter
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.control.bodies import body_of
from twinfer.runtime.ops.control.state import DeferredReadValue, ReadValue
from twinfer.runtime.traits import Trait


def defer_initial_values(graph: Graph) -> Graph:
    """Move the layers that only initial values need into bodies of the ReadValues that need them."""
    private = _find_private(graph)
    bodies = {node: _list_body(node, private) for node in graph.nodes if isinstance(node.op, ReadValue)}
    bodies = {node: body for node, body in bodies.items() if any(map(_is_work, body))}
    if not bodies:
        return graph
    renamed: dict[Value, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        renamed.update(zip(node.inputs, inputs, strict=True))
        if node not in bodies:
            return None
        assert isinstance(node.op, ReadValue)
        used = dict.fromkeys(value for inner in bodies[node] for value in inner.inputs)
        operands = [x for x in used if x.node not in private and not isinstance(x.node.op, Constant)]
        inside = {x: parameter(x.node.name, x.dtype, None) for x in operands}
        parameters = list(inside.values())
        for inner in bodies[node]:
            copy = replace(inner, inputs=tuple(inside.get(value, value) for value in inner.inputs))
            inside.update(zip(inner.outputs, copy.outputs, strict=True))
        deferred = DeferredReadValue(read=node.op, body=body_of(parameters, [inside[node.inputs[0]]]))
        return replace(node, op=deferred, inputs=tuple(renamed[value] for value in operands)).outputs

    return graph.rewritten(rule)


def _find_private(graph: Graph) -> dict[Node, int]:
    """Return the layers that nothing but initial values needs, each with its place in the graph's order."""
    shared = {*graph.sinks, *(port.value.node for port in graph.outputs)}
    private = {}
    for place, node in reversed(list(enumerate(graph.nodes))):
        if node not in shared and Trait.STATEFUL not in node.op.traits:
            if not isinstance(node.op, Constant | Parameter):
                private[node] = place
        elif not isinstance(node.op, ReadValue):
            shared.update(value.node for value in node.inputs)
    return private


def _list_body(read: Node, private: dict[Node, int]) -> list[Node]:
    found: set[Node] = set()
    pending = [read]
    while pending:
        fresh = {value.node for value in pending.pop().inputs if value.node in private} - found
        found |= fresh
        pending += fresh
    return sorted(found, key=private.__getitem__)


def _is_work(node: Node) -> bool:
    """Tell whether a layer is more than what makes an empty cache, which the "page" pass must see."""
    return node.dtypes[0].is_float and not node.op.traits & (Trait.MOVES_DATA | Trait.EXACT)
