"""A model as a graph of layers. Graphs and nodes are never changed: a pass builds new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import ModelError, OperandError
from twinfer.runtime.op import Op


@dataclass(frozen=True)
class Extent:
    """An Extent is a dimension that is not fixed, with its inclusive bounds."""

    low: int = 0
    high: int | None = None


DeclaredShape = tuple[int | Extent, ...] | None
"""A declared shape of None has an unknown rank."""


class Value(NamedTuple):
    """A Value is one output of a node."""

    node: Node
    port: int = 0

    @property
    def dtype(self) -> DType:
        return self.node.dtypes[self.port]


@dataclass(frozen=True, eq=False)
class Node:
    """A Node is a layer. Its output types are settled, and its operand types checked, when it is made."""

    name: str
    op: Op
    inputs: tuple[Value, ...] = ()
    precise: bool = False
    """The file asks that this layer never be computed in a lower precision."""
    hints: tuple[DeclaredShape, ...] = ()
    """The hints are the output shapes that the file states. They may be stale, so nothing is computed from them."""
    dtypes: tuple[DType, ...] = field(init=False)

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "dtypes", self.op.checked_dtypes([value.dtype for value in self.inputs]))
        except OperandError as error:
            raise ModelError(f"{self}: {error}") from None

    def __repr__(self) -> str:
        return f"layer {self.name!r} ({self.op.type_name}-{self.op.version})"

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(Value(self, port) for port in range(len(self.dtypes)))


@dataclass(frozen=True)
class Port:
    """A Port is an input or an output of a graph. Its `name` is unique on its side."""

    name: str
    value: Value
    aliases: tuple[str, ...] = ()
    """The port also answers to these names."""


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Port, ...]
    """Each input is the output of a Parameter node."""
    outputs: tuple[Port, ...]
    sinks: tuple[Node, ...] = ()
    """These nodes run for their effect (Assign), whether or not an output depends on them."""
    name: str = "model"
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The metadata is the file's model-level rt_info."""
    warnings: tuple[str, ...] = ()
    """The warnings tell the user of doubts about the model's files that did not stop the reading."""

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Return the inputs and every node that an output or a sink depends on, producers first."""
        return ancestry([*(port.value.node for port in (*self.inputs, *self.outputs)), *self.sinks])

    def rewritten(self, rule: Callable[[Node, tuple[Value, ...]], Sequence[Value] | None]) -> Graph:
        """Rebuild the graph. `rule(node, its new inputs)` gives its new outputs, or None to keep the op."""
        renamed: dict[Value, Value] = {}
        for node in self.nodes:
            inputs = tuple(renamed[value] for value in node.inputs)
            outputs = rule(node, inputs)
            if outputs is None:
                outputs = (node if inputs == node.inputs else replace(node, inputs=inputs)).outputs
            renamed.update(zip(node.outputs, outputs, strict=True))
        return replace(
            self,
            inputs=tuple(replace(port, value=renamed[port.value]) for port in self.inputs),
            outputs=tuple(replace(port, value=renamed[port.value]) for port in self.outputs),
            sinks=tuple(renamed[Value(sink)].node for sink in self.sinks),
        )


class ControlFlowOp(Op):
    """A control flow op runs graphs of its own."""

    @property
    def bodies(self) -> Sequence[Graph]:
        raise NotImplementedError

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Op:
        """Return the same op with `change` applied to each of its bodies."""
        raise NotImplementedError


def ancestry(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Return the roots and all that they depend on, in topological order."""
    ordered: dict[Node, None] = {}
    for root in roots:
        stack = [(root, iter(root.inputs))]
        while stack:
            node, pending = stack[-1]
            producer = next((value.node for value in pending if value.node not in ordered), None)
            if producer is None:
                ordered[node] = None
                stack.pop()
            else:
                stack.append((producer, iter(producer.inputs)))
    return tuple(ordered)
