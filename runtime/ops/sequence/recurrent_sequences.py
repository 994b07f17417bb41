"""These ops run a recurrent cell along a batch of sequences, forwards, backwards or both.

One GEMM projects the inputs of every step. A device that has lockstep kernels then takes all the steps in one. On any
other the host drives three programs, none of which depends on the length: to project, to take a step, and to put the
results in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, op, require_integers
from twinfer.runtime.ops.control.bodies import concatenate
from twinfer.runtime.ops.samples import Sample, given, normal
from twinfer.runtime.ops.sequence.recurrent_cells import (
    Activation,
    Cell,
    GRUCell,
    LSTMCell,
    Recurrent,
    RNNCell,
    sample_weights,
)
from twinfer.runtime.shapes import Dim, Shape, require, same_shape

Direction = Literal["forward", "reverse", "bidirectional"]

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@op()
class _Stage(Op):
    """Between stages, directions are the first axis, and narrow floats are kept as f32."""

    cell: Cell
    direction: Direction

    @property
    def _directions(self) -> int:
        return len(_BACKWARDS[self.direction])

    def _state_shapes(self, batch: Dim) -> list[Shape]:
        return [(self._directions, batch, self.cell.hidden_size)] * self.cell.states

    def _mirror(self, direction_index: Expr, position: Expr, length: Expr) -> Expr:
        """Return the place in the sequence of a step, and equally the step of a place."""
        return fn.pick(
            direction_index, [length - 1 - position if back else position for back in _BACKWARDS[self.direction]]
        )


def _read_length(lengths: Tensor, row: Expr, most: Dim) -> Expr:
    return fn.clamp(lengths.at(row).to(INDEX), 0, most)


@op()
class _ProjectInputs(_Stage):
    def dtypes(self, x: DType, *rest: DType) -> list[DType]:
        return [DType.f64 if x is DType.f64 else DType.f32] * (1 + self.cell.states)

    def shapes(self, x: Operand, w: Operand, b: Operand, *states: Operand) -> list[Shape]:
        return [
            (self._directions, *x.shape[:2], self.cell.gates * self.cell.hidden_size),
            *self._state_shapes(x.shape[0]),
        ]

    def lower(self, k: Builder, x: Tensor, w: Tensor, b: Tensor, *states: Tensor) -> list[Tensor]:
        batch, steps, width = x.shape
        rows = k.broadcast(k.reshape(x, (batch * steps, width)), (self._directions, batch * steps, width))
        shape, state_shape, *_ = self.shapes(x, w, b, *states)

        def first(state: Tensor) -> Tensor:
            return k.map(state_shape, lambda i: state.at(i[1], i[0], i[2]))

        return [k.reshape(self.cell.project_input(k, rows, w, b), shape), *map(first, states)]


@op()
class _Step(_Stage):
    def dtypes(self, r: DType, b: DType, projected: DType, *rest: DType) -> list[DType]:
        return [projected] * self.cell.states

    def shapes(
        self, r: Operand, b: Operand, projected: Operand, lengths: Operand, step: Operand, *states: Operand
    ) -> list[Shape]:
        return self._state_shapes(projected.shape[1])

    def lower(
        self, k: Builder, r: Tensor, b: Tensor, projected: Tensor, lengths: Tensor, step: Tensor, *states: Tensor
    ) -> list[Tensor]:
        _, batch, steps, _ = projected.shape
        shape = self._state_shapes(batch)[0]
        now = step.at().to(INDEX)

        def current(i: Index) -> Expr:
            position = self._mirror(i[0], now, _read_length(lengths, i[1], steps))
            return projected.at(i[0], i[1], fn.clamp(position, 0, steps - 1), i[2])

        def while_running(new: Tensor, old: Tensor) -> Tensor:
            return k.map(shape, lambda i: fn.where(now < _read_length(lengths, i[1], steps), new.at(*i), old.at(*i)))

        sized = [k.map(shape, lambda i, state=state: state.at(*i)) for state in states]  # type: ignore[misc]
        projected_now = k.map((*shape[:2], self.cell.gates * self.cell.hidden_size), current)
        advanced = self.cell.advance(k, projected_now, sized, r, self.cell.list_extra_biases(k, b))
        return list(map(while_running, advanced, sized))


@op()
class _CollectOutputs(_Stage):
    def dtypes(self, x: DType, *rest: DType) -> list[DType]:
        return [x] * (1 + self.cell.states)

    def shapes(self, x: Operand, lengths: Operand, history: Operand, *states: Operand) -> list[Shape]:
        batch, steps, _ = x.shape
        size = self.cell.hidden_size
        return [(batch, self._directions, steps, size), *[(batch, self._directions, size)] * self.cell.states]

    def lower(self, k: Builder, x: Tensor, lengths: Tensor, history: Tensor, *states: Tensor) -> list[Tensor]:
        """Order the outputs. `history` joins the first hidden state and that of each step along the directions."""
        shape, state_shape, *_ = self.shapes(x, lengths, history, *states)

        def hidden(i: Index) -> Expr:
            row, direction_index, position, unit = i
            length = _read_length(lengths, row, x.shape[1])
            step = self._mirror(direction_index, position, length)
            return history.at((step + 1) * self._directions + direction_index, row, unit, where=position < length)

        def last(state: Tensor) -> Tensor:
            return k.map(state_shape, lambda i: state.at(i[1], i[0], i[2]))

        return [k.map(shape, hidden), *map(last, states)]


@op()
class _AllSteps(_Stage):
    """Its kernel fills a history of the states, whose first slot holds the initial ones."""

    def lower(self, k: Builder, x: Tensor, *rest: Tensor) -> list[Tensor]:
        *firsts, lengths, w, r, b = rest
        cell, (batch, steps, _), size = self.cell, x.shape, self.cell.hidden_size
        projected, *firsts = _ProjectInputs(cell=cell, direction=self.direction).lower(k, x, w, b, *firsts)
        extras = cell.list_extra_biases(k, b)
        resets_first = isinstance(cell, GRUCell) and not cell.linear_before_reset

        def start(i: Index) -> Expr:
            return fn.pick(i[1], [state.at(*i[2:], where=i[0].eq(0)) for state in firsts])

        def take_step(history: Tensor, place: Index, turn: Index) -> list[Write]:
            (direction, row, unit), (now, phase) = place, turn
            length = _read_length(lengths, row, steps)
            position = fn.clamp(self._mirror(direction, now, length), 0, steps - 1)
            inputs = [projected.at(direction, row, position, unit + n * size) for n in range(cell.gates)]
            states = [history.at(now, n, *place) for n in range(cell.states)]

            def multiply(gate: Expr | int) -> Expr:
                return k.dot(
                    [size],
                    lambda d: history.at(now, phase, direction, row, *d),
                    lambda d: r.at(direction, unit + gate * size, *d),
                )

            def keep(n: int, new: Expr) -> Write:
                return Write((now + 1, n, *place), fn.where(now < length, new, states[n]))

            if resets_first:
                # The first phase puts the reset state in the next plane, for the second phase to multiply.
                assert isinstance(cell, GRUCell)
                gated, other = multiply(phase + 1), multiply(0)
                waiting = [cell.activate_gate(inputs[1] + gated) * states[0], cell.activate_gate(inputs[0] + other)]
                new = keep(0, cell.blend(history.at(now, 2, *place), inputs[2] + gated, states[0]))
                kept = [Write((now, n, *place), value, phase.eq(0)) for n, value in enumerate(waiting, 1)]
                return [*kept, new._replace(where=phase.eq(1))]
            sums = list(map(multiply, range(cell.gates)))
            news = cell.combine_gates(inputs, sums, states, [extra.at(direction, unit) for extra in extras])
            return [keep(n, new) for n, new in enumerate(news)]

        places = self._state_shapes(batch)[0]
        empty = k.map((steps + 1, 3 if resets_first else cell.states, *places), start)
        history = k.update(empty, places, (steps, 1 + resets_first), take_step, in_lockstep=True)
        hidden = k.map((steps + 1, *places), lambda i: history.at(i[0], 0, *i[1:]))
        lasts = (k.map(places, partial(lambda i, n: history.at(steps, n, *i), n=n)) for n in range(cell.states))
        joined = k.reshape(hidden, ((steps + 1) * self._directions, batch, size))
        return _CollectOutputs(cell=cell, direction=self.direction).lower(k, x, lengths, joined, *lasts)


@op()
class _Sequence(Recurrent):
    """A sequence's inputs are X, the first states, the lengths, W, R and B."""

    direction: Direction = "forward"

    definition: ClassVar[type[Cell]]
    choices = "Lengths are clamped to the sequence. Past its length a row's output is 0, and its states stay."

    @cached_property
    def cell(self) -> Cell:
        shared = {field.name for field in fields(self)} - {"version", "direction"}
        return self.definition(**{name: getattr(self, name) for name in shared})

    def validate(self) -> None:
        super().validate()
        self.cell.validate()

    def dtypes(self, *operands: DType) -> list[DType]:
        *values, lengths, w, r, b = operands
        require_integers(sequence_lengths=lengths)
        dtypes = self.cell.dtypes(*values, w, r, b)
        return [dtypes[0], *dtypes]

    def _shapes(self, x: Operand, states: Sequence[Operand], lengths: Operand, *learned: Operand) -> list[Shape]:
        require(len(x.shape) == 3, f"X must have rank 3, not {len(x.shape)}")
        batch, steps, width = x.shape
        directions = len(_BACKWARDS[self.direction])
        self.cell.check_weights((directions,), width, *learned)
        (batch,) = same_shape(lengths.shape, (batch,), "the shape of the lengths and the batch")
        expected = (batch, directions, self.hidden_size)
        lasts = [same_shape(state.shape, expected, "the shape of a state and the one expected") for state in states]
        return [(lasts[0][0], directions, steps, self.hidden_size), *lasts]

    def reference(self, x: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
        *firsts, lengths, w, r, b = rest
        lasts = [state.copy() for state in firsts]
        y = np.zeros((len(x), len(w), x.shape[1], self.hidden_size))
        for direction_index, is_backwards in enumerate(_BACKWARDS[self.direction]):
            for position in range(x.shape[1])[:: -1 if is_backwards else 1]:
                rows = position < lengths
                stepped = self.cell.reference(
                    x[rows, position],
                    *(s[rows, direction_index] for s in lasts),
                    w[direction_index],
                    r[direction_index],
                    b[direction_index],
                )
                for state, values in zip(lasts, stepped, strict=True):
                    state[rows, direction_index] = values
                y[rows, direction_index, position] = stepped[0]
        return [y, *lasts]

    def drive(self, machine: Machine, x: Held, *rest: Held) -> list[Held]:
        self.shapes(x, *rest)  # the stages trust their operands
        *firsts, lengths, w, r, b = rest
        start, step, finish = (
            stage(cell=self.cell, direction=self.direction) for stage in (_ProjectInputs, _Step, _CollectOutputs)
        )
        projected, *states = machine.apply(start, x, w, b, *firsts, fixed=(1, 2))
        history = [states[0]]
        for number in range(min(int(lengths.array().max(initial=0)), x.shape[1])):
            now = machine.hold(np.array(number), DType.i64)
            states = machine.apply(step, r, b, projected, lengths, now, *states, fixed=(0, 1))
            history.append(states[0])
        return machine.apply(finish, x, lengths, concatenate(machine, history, 0), *states)


def _samples(gates: int, states: int = 1, biases: int | None = None, **attributes: Any) -> tuple[Sample, ...]:
    def sample(direction: Direction, lengths: list[int]) -> Sample:
        directions = len(_BACKWARDS[direction])
        feeds = (normal(3, 4, 3), *[normal(3, directions, 5)] * states, given(lengths, DType.i32))
        learned = sample_weights(directions, gates=gates, biases=biases)
        return Sample(*feeds, *learned, hidden_size=5, direction=direction, **attributes)

    return sample("forward", [4, 4, 4]), sample("reverse", [3, 1, 2]), sample("bidirectional", [2, 4, 1])


@op(5)
class RNNSequence(_Sequence):
    activations: tuple[Activation, ...] = RNNCell.activations

    definition: ClassVar[type[Cell]] = RNNCell
    promoted_inputs = (0, 1, 3, 4, 5)
    cast_inputs = ((2, DType.i64),)
    samples = _samples(gates=1)

    def shapes(self, x: Operand, h: Operand, lengths: Operand, w: Operand, r: Operand, b: Operand) -> list[Shape]:
        return self._shapes(x, [h], lengths, w, r, b)


@op(5)
class GRUSequence(RNNSequence):
    activations: tuple[Activation, ...] = GRUCell.activations
    linear_before_reset: bool = False

    definition = GRUCell
    samples = _samples(gates=3) + _samples(gates=3, biases=4, linear_before_reset=True)[2:]


@op(5)
class LSTMSequence(_Sequence):
    activations: tuple[Activation, ...] = LSTMCell.activations

    definition = LSTMCell
    promoted_inputs = (0, 1, 2, 4, 5, 6)
    cast_inputs = ((3, DType.i64),)
    samples = _samples(gates=4, states=2)

    def shapes(
        self, x: Operand, h: Operand, c: Operand, lengths: Operand, w: Operand, r: Operand, b: Operand
    ) -> list[Shape]:
        return self._shapes(x, [h, c], lengths, w, r, b)


def _define_in_lockstep(driven: type[_Sequence]) -> type[_Sequence]:
    @op(name=driven.type_name)
    class InLockstep(driven):  # type: ignore[valid-type, misc]
        drive = None

        def lower(self, k: Builder, *operands: Tensor) -> list[Tensor]:
            return _AllSteps(cell=self.cell, direction=self.direction).lower(k, *operands)

    return InLockstep


IN_LOCKSTEP: dict[type[Op], type[Op]] = {
    driven: _define_in_lockstep(driven) for driven in (RNNSequence, GRUSequence, LSTMSequence)
}
"""Each sequence has a twin that is lowered to a lockstep kernel, and needs no host between its steps."""
