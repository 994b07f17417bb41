"""Loop and TensorIterator: a graph that runs many times, over parts of its inputs and on what it gave before."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinfer.runtime import limits
from twinfer.runtime.boundary import Constant, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import ControlFlowOp, Extent, Graph
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, op, require_integers
from twinfer.runtime.ops.control.bodies import (
    Body,
    Outline,
    body_of,
    concatenate,
    either,
    layer,
    newest,
    outline,
    truth,
    zeros,
)
from twinfer.runtime.ops.samples import Sample, fixed, given, normal
from twinfer.runtime.shapes import Dim, UndecidedError, axis_of, greatest, least, require, same

_IN_BODY = {"xml": None}
_BOOLEAN, _I64 = DType.boolean, DType.i64


@dataclass(frozen=True)
class Span:
    """A Span cuts an axis into one part for each step. Both ends are inclusive, and may count from the back."""

    axis: int
    start: int = 0
    end: int = -1
    stride: int = 1
    part_size: int = 1

    def steps(self, shape: Sequence[Dim]) -> Dim:
        low, high = self._find_bounds(shape)
        return greatest((high - low + 1 - self.part_size) // abs(self.stride) + 1, 0)

    def list_positions(self, shape: Sequence[int], step: int) -> np.ndarray:
        low, high = self._find_bounds(shape)
        first = int(low if self.stride > 0 else high + 1 - self.part_size) + step * self.stride
        return np.arange(first, first + self.part_size)

    def resize(self, shape: Outline, size: Callable[[int | None], Any]) -> Any:
        """Return a shape with another size along the span's axis."""
        if shape is None:
            return None
        axis = axis_of(self.axis, len(shape))
        return (*shape[:axis], size(shape[axis]), *shape[axis + 1 :])

    def _find_bounds(self, shape: Sequence[Dim]) -> tuple[Dim, Dim]:
        size = shape[axis_of(self.axis, len(shape))]
        start, end = (edge + size if edge < 0 else edge for edge in (self.start, self.end))
        return greatest(least(start, end), 0), least(greatest(start, end), size - 1)


@dataclass(frozen=True)
class BodyInput:
    operand: int | None
    """This input of the op feeds the body's input. None feeds it the number of the step."""
    span: Span | None = None
    carried: int | None = None
    """This output of the body feeds the input in the operand's place, from the second step on."""


@dataclass(frozen=True)
class BodyOutput:
    result: int
    span: Span | None = None
    """With a span, the results of all steps are joined. Without one, the last result is kept."""


@op()
class Iteration(ControlFlowOp):
    body: Body = field(metadata=_IN_BODY)
    inputs: tuple[BodyInput, ...] = field(metadata=_IN_BODY)
    """There is one entry for each input of the body."""
    outputs: tuple[BodyOutput, ...] = field(metadata=_IN_BODY)
    """There is one entry for each output of the op."""
    condition: int | None = field(default=None, metadata=_IN_BODY)
    """This output of the body says whether to go on."""

    foldable = False
    types = (DType.f32, DType.i32, DType.f16)
    choices = (
        "`start` and `end` are both inclusive. Without any step, a carried output is its first value, a joined "
        "output is empty and any other is zeros."
    )

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body.graph,)

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Op:
        return replace(self, body=Body(change(self.body.graph)))

    def validate(self) -> None:
        for entry, port, shape in zip(self.inputs, self.body.graph.inputs, self.body.shapes, strict=True):
            node, dtype = port.value.node, port.value.dtype
            if entry.operand is None:
                is_single = all(dim in (1, None) for dim in outline(shape) or ())
                require(dtype.is_integer and is_single, f"its counter, {node}, must be one integer")
            if entry.span:
                require(entry.carried is None, f"its body's {node} is both sliced and carried")
                require(entry.span.stride != 0 and entry.span.part_size > 0, f"the parts for {node} have no length")
            if entry.carried is not None:
                carried = self.body.result_type(entry.carried)
                require(carried is dtype, f"a back edge carries {carried} into {node}, which is {dtype}")
        if self.condition is not None:
            require(self.body.result_type(self.condition) is _BOOLEAN, "its body's condition must be boolean")

    def dtypes(self, *operands: DType) -> list[DType]:
        for position, entry in enumerate(self.inputs):
            if entry.operand is not None:
                self.body.check_input(position, entry.operand, operands)
        return [self.body.result_type(entry.result) for entry in self.outputs]

    def _count_parts(self, operands: Sequence[Operand | Held]) -> list[Dim]:
        """Return how many steps each sliced input lasts."""
        return [e.span.steps(operands[e.operand].shape) for e in self.inputs if e.span and e.operand is not None]

    def _counter_shape(self, position: int) -> tuple[int, ...]:
        return (1,) * len(self.body.shapes[position] or ())

    def _outline_first_inputs(self, operands: Sequence[Operand | Held]) -> list[Outline]:
        def first(position: int, entry: BodyInput) -> Outline:
            if entry.operand is None:
                return self._counter_shape(position)
            shape, span = outline(operands[entry.operand].shape), entry.span
            return span.resize(shape, lambda _: span.part_size) if span else shape

        return [first(position, entry) for position, entry in enumerate(self.inputs)]

    def _infer_shapes(self, operands: Sequence[Operand], steps: Dim | None) -> list[Any]:
        """Return the output shapes.

        A carried value may change its shape, so only sizes that hold in every step are kept.
        """
        inputs, before = self._outline_first_inputs(operands), None
        results: list[Outline] = []
        while inputs != before:
            before, results = inputs, self.body.outlines(inputs)
            inputs = [
                shape if entry.carried is None else either(shape, results[entry.carried])
                for entry, shape in zip(self.inputs, inputs, strict=True)
            ]

        def shape(entry: BodyOutput) -> Any:
            found = results[entry.result]
            if entry.span:
                return entry.span.resize(found, lambda size: None if size is None or steps is None else size * steps)
            carrier = self._find_carrier(entry.result)
            return found if carrier is None or (isinstance(steps, int) and steps > 0) else inputs[carrier]

        return [shape(entry) for entry in self.outputs]

    def _find_carrier(self, result: int) -> int | None:
        return next((n for n, entry in enumerate(self.inputs) if entry.carried == result), None)

    def _run(self, machine: Machine, operands: Sequence[Held], steps: int | None) -> list[Held]:
        parts: dict[int, _Parts] = {entry.result: _Parts() for entry in self.outputs if entry.span}
        results: list[Held] | None = None
        for step in itertools.count() if steps is None else range(steps):
            inputs = [
                self._fetch_input(machine, operands, results, step, position) for position in range(len(self.inputs))
            ]
            results = self.body.call(machine, inputs)
            for result, collected in parts.items():
                collected.add(results[result])
            if (
                self.condition is not None
                and not self._is_always(self.condition)
                and not truth(results[self.condition])
            ):
                break
        if results is None:
            return [self._give_without_steps(machine, operands, entry) for entry in self.outputs]
        return [parts[e.result].join(machine, e.span) if e.span else results[e.result] for e in self.outputs]

    def _is_always(self, result: int) -> bool:
        """Tell whether a result is the constant true.

        Fetching a condition would make every step wait for the device.
        """
        source = self.body.graph.outputs[result].value.node.op
        return isinstance(source, Constant) and source.reference().tolist() in (True, [True])

    def _fetch_input(
        self, machine: Machine, operands: Sequence[Held], results: Sequence[Held] | None, step: int, position: int
    ) -> Held:
        entry = self.inputs[position]
        if entry.operand is None:
            dtype = self.body.graph.inputs[position].value.dtype
            return machine.hold(dtype.cast(np.full(self._counter_shape(position), step)), dtype)
        if results is not None and entry.carried is not None:
            return results[entry.carried]
        whole = operands[entry.operand]
        if entry.span is None:
            return whole
        positions = machine.hold(entry.span.list_positions(whole.shape, step), _I64)
        axis = machine.hold(np.array(entry.span.axis), _I64)
        return machine.apply(newest("Gather"), whole, positions, axis, fixed=(1, 2))[0]

    def _give_without_steps(self, machine: Machine, operands: Sequence[Held], entry: BodyOutput) -> Held:
        carrier = self._find_carrier(entry.result)
        if not entry.span and carrier is not None:
            return self._fetch_input(machine, operands, None, 0, carrier)
        shape = self.body.outlines(self._outline_first_inputs(operands))[entry.result]
        shape = entry.span.resize(shape, lambda _: 0) if entry.span else shape
        return zeros(
            machine, [0] if shape is None else [dim or 0 for dim in shape], self.body.result_type(entry.result)
        )


class _Parts:
    """This collects one result of each step, and holds their total size to the limit of the tensor that they become."""

    def __init__(self) -> None:
        self._parts: list[Held] = []
        self._count = 0

    def add(self, part: Held) -> None:
        self._count += int(np.prod(part.shape))
        limits.check_tensor([self._count], part.dtype)
        self._parts.append(part)

    def join(self, machine: Machine, span: Span) -> Held:
        ordered = self._parts[::-1] if span.stride < 0 else self._parts
        return concatenate(machine, ordered, axis_of(span.axis, len(ordered[0].shape)))


def _build_running_sum(dtype: DType) -> Body:
    total, row = parameter("total", dtype, (2, 1, 3)), parameter("row", dtype, (2, 1, 3))
    return body_of([total, row], [layer("Add", total, row)])


def _make_summing_sample(span: Span) -> Sample:
    inputs, outputs = (BodyInput(0, carried=0), BodyInput(1, span)), (BodyOutput(0, span), BodyOutput(0))
    return Sample(normal(2, 1, 3), normal(2, 5, 3), body=_build_running_sum, inputs=inputs, outputs=outputs)


@op(1)
class TensorIterator(Iteration):
    samples = (_make_summing_sample(Span(axis=1)), _make_summing_sample(Span(axis=1, start=-1, end=0, stride=-1)))

    def shapes(self, *operands: Operand) -> list[Any]:
        return self._infer_shapes(operands, self._count_steps(operands))

    def drive(self, machine: Machine, *operands: Held) -> list[Held]:
        return self._run(machine, operands, int(self._count_steps(operands)))

    def _count_steps(self, operands: Sequence[Operand | Held]) -> Dim:
        steps, *others = self._count_parts(operands) or [1]
        for other in others:
            steps = same(steps, other, "the numbers of parts in its sliced inputs")
        return steps


def _build_doubling(dtype: DType) -> Body:
    """Build a body that doubles its input, and asks to go on while its counter is below 3."""
    counter, x = parameter("counter", _I64, ()), parameter("x", dtype, (Extent(), 3))
    return body_of([counter, x], [layer("Add", x, x), layer("Less", counter, constant("last", 3))])


def _make_counting_sample(trip_count: Any, first: bool = True) -> Sample:
    inputs, outputs = (BodyInput(None), BodyInput(2, carried=0)), (BodyOutput(0), BodyOutput(0, Span(axis=0)))
    feeds = (trip_count, given(first, _BOOLEAN), normal(1, 3))
    return Sample(*feeds, body=_build_doubling, inputs=inputs, outputs=outputs, condition=1)


@op(5)
class Loop(Iteration):
    cast_inputs = ((0, _I64), (1, _BOOLEAN))

    samples = (
        _make_counting_sample(given(3, _I64)),
        _make_counting_sample(fixed([-1])),
        _make_counting_sample(given(9, _I64), first=False),
    )

    def dtypes(self, *operands: DType) -> list[DType]:
        trip_count, first, *_ = operands
        require_integers(trip_count=trip_count)
        require(first is _BOOLEAN, f"the condition must be boolean, not {first}")
        return super().dtypes(*operands)

    def shapes(self, trip_count: Operand, first: Operand, *rest: Operand) -> list[Any]:
        for name, operand in (("trip count", trip_count), ("condition", first)):
            require(operand.size == 1, f"the {name} must be one value, not of shape {list(operand.shape)}")
        operands = (trip_count, first, *rest)
        try:
            steps = self._count_steps(operands) if self.condition is None or self._is_always(self.condition) else None
        except UndecidedError:
            steps = None
        return self._infer_shapes(operands, steps)

    def drive(self, machine: Machine, *operands: Held) -> list[Held]:
        steps = self._count_steps(operands)
        return self._run(machine, operands, None if steps is None else int(steps))

    def _count_steps(self, operands: Sequence[Operand | Held]) -> Dim | None:
        """Return how many steps the loop takes unless its body stops it, or None if there is no limit."""
        if not truth(operands[1]):
            return 0
        trip_count = operands[0].array()
        require(trip_count.size == 1, f"the trip count must be one value, not of shape {list(trip_count.shape)}")
        steps: Dim | None = None if trip_count.item() < 0 else trip_count.item()
        for parts in self._count_parts(operands):
            steps = parts if steps is None else least(steps, parts)
        return steps
