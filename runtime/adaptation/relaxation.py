"""Frees a graph of sizes that its exporter wrote into constants, so that its inputs can take other shapes.

These are the cases that OpenVINO's `reshape` and `set_batch` mend (its SmartReshape). At the original shapes, no
result changes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from twinfer.runtime.adaptation.layers import add_layer
from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, Parameter, constant
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import ControlFlowOp, Extent, Graph, Node, Value
from twinfer.runtime.ops.control.loops import Iteration
from twinfer.runtime.shapes import identical

_BATCHED_OPERANDS = {
    "RNNCell": (1,),
    "GRUCell": (1,),
    "LSTMCell": (1, 2),
    "RNNSequence": (1, 2),
    "GRUSequence": (1, 2),
    "LSTMSequence": (1, 2, 3),
}
"""The operands of each recurrent layer that have a row for each item of the batch: first states, and lengths."""
_POSITION_COUNTS = range(6, 500)
"""The lengths at which OpenVINO takes the constant 0, 1, 2, ... for positions that follow the input's length."""


def relax_fixed_sizes(graph: Graph) -> Graph:
    """Return the graph with those of its hard-coded sizes relaxed that evidently follow the inputs' shapes."""
    try:
        relaxer = _Relaxer(graph)
    except ModelError:  # a body's declared shapes may be stale, and then they say nothing
        return graph
    return graph.rewritten(relaxer.rewrite)


class _Relaxer:
    """The rewriting of one graph, judged by the shapes that it had at first."""

    def __init__(self, graph: Graph) -> None:
        self._original = infer(graph)
        self._readers: defaultdict[Value, list[tuple[Node, int]]] = defaultdict(list)
        self._variable: set[Node] = set()
        """The nodes that depend on an input."""
        self._rewritten: dict[Node, Node] = {}
        for node in graph.nodes:
            if isinstance(node.op, Parameter) or any(value.node in self._variable for value in node.inputs):
                self._variable.add(node)
            for position, value in enumerate(node.inputs):
                self._readers[value].append((node, position))

    def rewrite(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        kind, operands = node.op.type_name, list(inputs)
        op = node.op.with_bodies(relax_fixed_sizes) if isinstance(node.op, ControlFlowOp) else node.op
        if kind == "Reshape" and node.inputs[0].node in self._variable:
            operands[1] = self._relax_target(node) or operands[1]
        elif kind == "Broadcast" and node in self._variable:
            operands[0] = self._relax_positions(node, operands[1]) or operands[0]
        elif kind == "Proposal":
            operands[2] = self._first_image_facts(node, operands[2]) or operands[2]
        elif kind in _BATCHED_OPERANDS:
            for position in _BATCHED_OPERANDS[kind]:
                operands[position] = self._repeat_for_batch(node, position, operands, operands[0], 0)
        elif isinstance(op, Iteration):
            self._repeat_loop_states(node, op, operands)
        self._rewritten[node] = replace(node, op=op, inputs=tuple(operands))
        return self._rewritten[node].outputs

    def _sizes(self, value: Value) -> list[int | None]:
        """Return a value's original sizes, with None for those that were dynamic, or nothing if its rank was."""
        return [dim if isinstance(dim, int) else None for dim in self._original.shape(value) or ()]

    def _relax_target(self, reshape: Node) -> Value | None:
        """Return a freer target shape for a Reshape, if its use shows which size follows the batch."""
        name, stated = f"{reshape.name}/relaxed", _integers(reshape.inputs[1])
        rank = len(self._sizes(Value(reshape)))
        if rank == 1 and stated:
            return constant(name, [-1])
        if rank == 2 and (target := self._matrix_target(Value(reshape))):
            return constant(name, target)
        if rank > 2 and stated and min(stated) > 0 and (flattening := self._flattening_before(reshape, stated)):
            batch = _size_of(name, self._rewritten[flattening].inputs[0], 0)
            return add_layer(name, "Concat", batch, stated[1:], axis=0)
        return None

    def _matrix_target(self, matrix: Value) -> list[int] | None:
        """Return the shape that a MatMul needs of this operand: its inner size, and -1 for the other."""
        for reader, position in self._readers[matrix]:
            if reader.op.type_name == "Transpose" and _integers(reader.inputs[1]) == [1, 0]:
                if target := self._matrix_target(Value(reader)):
                    return target[::-1]
            elif reader.op.type_name == "MatMul":
                other = reader.inputs[1 - position]
                if other.node in self._variable and other.node.op.type_name in ("Reshape", "Transpose"):
                    continue  # either operand could be the one that follows the batch
                product: Any = reader.op
                inner_is_last = product.transpose_b if position else not product.transpose_a
                if inner := self._sizes(matrix)[1 if inner_is_last else 0]:
                    return [-1, inner] if inner_is_last else [inner, -1]
        return None

    def _flattening_before(self, reshape: Node, stated: list[int]) -> Node | None:
        """Return the Reshape that flattened the rows for a dense layer, if this Reshape only restores them."""
        node = reshape.inputs[0].node
        if node.op.type_name == "Add" and node.inputs[1].node not in self._variable:
            node = node.inputs[0].node
        if node.op.type_name != "MatMul" or node.inputs[1].node in self._variable:
            return None
        flattening = node.inputs[0].node
        restores = flattening.op.type_name == "Reshape" and self._sizes(flattening.inputs[0])[:-1] == stated[:-1]
        return flattening if restores else None

    def _relax_positions(self, broadcast: Node, target: Value) -> Value | None:
        """Return a Range as long as the target asks, in place of the constant 0, 1, 2, ... that is broadcast to it."""
        positions = broadcast.inputs[0]
        shape, name = self._sizes(positions), f"{broadcast.name}/positions"
        count = next((size for size in shape if size in _POSITION_COUNTS), None)
        if getattr(broadcast.op, "mode", "") != "bidirectional" or not count or shape.count(1) != len(shape) - 1:
            return None
        axis = shape.index(count) - len(shape)
        if _integers(positions) != list(range(count)) or (self._sizes(broadcast.inputs[1])[0] or 0) < -axis:
            return None
        asked = add_layer(f"{name}/asked", "Gather", target, axis, 0)
        one, original = (constant(f"{name}/{size}", size, target.dtype) for size in (1, count))
        is_broadcast = add_layer(f"{name}/is_broadcast", "Equal", asked, one)
        length = add_layer(f"{name}/length", "Select", is_broadcast, original, asked)
        counted = add_layer(f"{name}/range", "Range", 0, length, 1, output_type=positions.dtype)
        return add_layer(name, "Reshape", counted, [-1 if size == count else 1 for size in shape])

    def _first_image_facts(self, proposal: Node, flattened: Value) -> Value | None:
        """Return the first image's size and scales, which are all that Proposal takes, from those of a batch."""
        reshape = proposal.inputs[2].node
        shape = self._sizes(reshape.inputs[0]) if reshape.op.type_name == "Reshape" else []
        if len(shape) != 2 or shape[1] not in (3, 4):
            return None
        return add_layer(f"{proposal.name}/first_image", "Slice", flattened, [0], [shape[1]], [1])

    def _repeat_for_batch(self, node: Node, position: int, operands: list[Value], batched: Value, axis: int) -> Value:
        """Return an operand, repeated along `batched`'s axis if it is a constant that was made for a batch of one."""
        shape, name = self._sizes(node.inputs[position]), f"{node.name}/batched_{position}"
        if node.inputs[position].node in self._variable or shape[:1] != [1]:
            return operands[position]
        repeats = _size_of(name, batched, axis)
        if len(shape) > 1:
            repeats = add_layer(f"{name}/repeats", "Concat", repeats, [1] * (len(shape) - 1), axis=0)
        return add_layer(name, "Tile", operands[position], repeats)

    def _repeat_loop_states(self, node: Node, loop: Iteration, operands: list[Value]) -> None:
        """Repeat, in `operands`, the constant first states of the recurrent cells in a loop's body."""
        body = loop.body.graph
        cells = [cell for cell in body.nodes if cell.op.type_name in _BATCHED_OPERANDS]
        fed = {port.value: entry.operand for port, entry in zip(body.inputs, loop.inputs, strict=True)}
        for cell in cells:
            if (source := _batch_source(loop, cell)) is None:
                continue
            for state in (cell.inputs[position] for position in _BATCHED_OPERANDS[cell.op.type_name]):
                if (operand := fed.get(state)) is not None:
                    operands[operand] = self._repeat_for_batch(node, operand, operands, operands[source[0]], source[1])


def _batch_source(loop: Iteration, cell: Node) -> tuple[int, int] | None:
    """Return the loop's sliced operand, and its axis, whose size is the batch of a cell in the body."""
    body = loop.body.graph
    for position, (entry, shape) in enumerate(zip(loop.inputs, loop.body.shapes, strict=True)):
        if not entry.span or entry.operand is None or not shape:
            continue
        for axis in (axis for axis in range(len(shape)) if axis != entry.span.axis % len(shape)):
            freed = list(loop.body.shapes)
            freed[position] = (*shape[:axis], Extent(), *shape[axis + 1 :])
            try:
                inferred = infer(body, freed)
            except ModelError:
                continue
            sliced, rows = inferred.shape(body.inputs[position].value), inferred.shape(cell.inputs[0])
            if sliced and rows and identical(sliced[axis], rows[0]):
                return entry.operand, axis
    return None


def _size_of(name: str, value: Value, axis: int) -> Value:
    """Return a vector that holds one of a value's sizes."""
    return add_layer(f"{name}/size", "Gather", add_layer(f"{name}/shape", "ShapeOf", value), [axis], 0)


def _integers(value: Value) -> list[int] | None:
    """Return the elements of an integer constant, or None for any other value."""
    op = value.node.op
    return np.ravel(op.reference()).tolist() if isinstance(op, Constant) and value.dtype.is_integer else None
