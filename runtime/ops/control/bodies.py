"""What the ops that run a graph of their own have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from twinfer.runtime import limits
from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.analysis.signature import admits, input_shape
from twinfer.runtime.boundary import Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import ModelError, OperandError
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Port, Value
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand
from twinfer.runtime.ops.registry import versions_of
from twinfer.runtime.shapes import Dim, require

Outline = tuple[int | None, ...] | None
"""An outline is what is known of a shape before a call. None is an unknown size, or an unknown rank."""

_MOST_OUTLINES = 256
"""Without this limit, nested loops could have a body inferred a number of times that is exponential in their depth."""


@dataclass(frozen=True)
class Body:
    """A Body is a graph inside an op. The shapes that its Parameters declare give way to those of the op's operands."""

    graph: Graph

    def result_type(self, result: int) -> DType:
        require(0 <= result < len(self.graph.outputs), f"its body has no output {result}")
        return self.graph.outputs[result].value.dtype

    def check_input(self, position: int, operand: int, dtypes: Sequence[DType]) -> None:
        """Require that one of the op's inputs suits one of the body's."""
        value = self.graph.inputs[position].value
        require(0 <= operand < len(dtypes), f"its body takes input {operand}, but it has {len(dtypes)} inputs")
        require(value.dtype is dtypes[operand], f"its body's {value.node} is {value.dtype}, not {dtypes[operand]}")

    def outlines(self, inputs: Sequence[Outline]) -> list[Outline]:
        """Return the shapes of the body's outputs for inputs of these shapes."""
        key = tuple(inputs)
        if key not in self._outlines:
            if len(self._outlines) >= _MOST_OUTLINES:
                return [None] * len(self.graph.outputs)
            try:
                inferred = infer(self.graph, inputs)
            except ModelError as error:
                self._outlines[key] = str(error)
            else:
                self._outlines[key] = [outline(inferred.declared(port.value)) for port in self.graph.outputs]
        if isinstance(found := self._outlines[key], str):
            raise OperandError(f"in its body, {found}")
        return found

    def call(self, machine: Machine, inputs: Sequence[Held]) -> list[Held]:
        """Run the body. Sizes that are as declared stay compiled in, and any other becomes an argument."""
        shapes = tuple(
            declared if fits(held.shape, declared) else declare(either(outline(declared), held.shape))
            for declared, held in zip(self.shapes, inputs, strict=True)
        )
        if shapes not in self._variants:
            self._variants[shapes] = _redeclare_inputs(self.graph, shapes)
        return machine.call(self._variants[shapes], *inputs)

    @cached_property
    def shapes(self) -> tuple[DeclaredShape, ...]:
        """Return the shapes that the body's inputs declare."""
        return tuple(map(input_shape, self.graph.inputs))

    @cached_property
    def _variants(self) -> dict[tuple[DeclaredShape, ...], Graph]:
        return {self.shapes: self.graph}

    @cached_property
    def _outlines(self) -> dict[tuple[Outline, ...], list[Outline] | str]:
        return {}


def outline(shape: Sequence[Dim | Extent | None] | None) -> Outline:
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def either(a: Outline, b: Outline) -> Outline:
    """Return what is known of a tensor that has one of two shapes."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def fits(shape: Sequence[int], declared: DeclaredShape) -> bool:
    if declared is None or shape == declared:
        return True
    return len(shape) == len(declared) and all(map(admits, declared, shape))


def truth(condition: Operand | Held) -> bool:
    values = condition.array()
    require(values.size == 1, f"a condition is one value, not of shape {list(values.shape)}")
    return bool(values.item())


def concatenate(machine: Machine, parts: Sequence[Held], axis: int) -> Held:
    """Concatenate two at a time, so that one compiled program serves any number of parts."""
    concat = newest("Concat", axis=axis)
    while len(parts) > 1:
        pairs = [parts[n : n + 2] for n in range(0, len(parts), 2)]
        parts = [machine.apply(concat, *pair)[0] if len(pair) == 2 else pair[0] for pair in pairs]
    return parts[0]


def zeros(machine: Machine, shape: Sequence[int], dtype: DType) -> Held:
    limits.check_tensor(shape, dtype)
    return machine.hold(np.full(shape, b"" if dtype is DType.string else 0, dtype.numpy), dtype)


def newest(type_name: str, **attributes: Any) -> Op:
    found = versions_of(type_name)
    return found[max(found)](**attributes)


def layer(type_name: str, *inputs: Value) -> Value:
    """Make a layer with default attributes, for the body of a sample."""
    return Value(Node(type_name, newest(type_name), inputs))


def body_of(inputs: Sequence[Value], outputs: Sequence[Value]) -> Body:
    def ports(stem: str, values: Sequence[Value]) -> tuple[Port, ...]:
        return tuple(Port(f"{stem}{number}", value) for number, value in enumerate(values))

    return Body(Graph(ports("in", inputs), ports("out", outputs)))


def declare(shape: Outline) -> DeclaredShape:
    return None if shape is None else tuple(Extent() if dim is None else dim for dim in shape)


def _redeclare_inputs(graph: Graph, shapes: Sequence[DeclaredShape]) -> Graph:
    changed = {
        port.value.node: Node(port.value.node.name, Parameter(element_type=port.value.dtype, shape=shape)).outputs
        for port, shape in zip(graph.inputs, shapes, strict=True)
    }
    return graph.rewritten(lambda node, _: changed.get(node))
