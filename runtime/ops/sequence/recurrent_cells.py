"""A cell is one step of a recurrent network. The ops in `recurrent_sequences` repeat a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.samples import Feed, Sample, normal
from twinfer.runtime.shapes import Dim, Shape, require, same_shape
from twinfer.runtime.traits import Trait

Activation = Literal["sigmoid", "tanh", "relu"]

_ON_ARRAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": lambda x: scipy.special.expit(x),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}
_ON_ELEMENTS: dict[str, Callable[[Expr], Expr]] = {
    "sigmoid": lambda x: 1 / (1 + fn.exp(-x)),
    "tanh": fn.tanh,
    "relu": lambda x: fn.maximum(x, 0),
}


@op()
class Recurrent(Op):
    """This holds the attributes that a sequence shares with its cell."""

    hidden_size: int
    activations: tuple[Activation, ...] = ()
    clip: float = 0.0
    """Exporters write 0 for no clipping."""

    def validate(self) -> None:
        if not self.activations:  # an empty list means the usual ones
            object.__setattr__(self, "activations", type(self).activations)


@op()
class Cell(Recurrent):
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    activation_count: ClassVar[int]

    traits = Trait.ALL_DATA
    promoted_inputs = range(7)

    @property
    def bias_size(self) -> int:
        return self.gates * self.hidden_size

    def validate(self) -> None:
        super().validate()
        require(self.hidden_size > 0, f"hidden_size must be positive, not {self.hidden_size}")
        # ONNX exports list them again for the second direction.
        require(len(self.activations) >= self.activation_count, f"it needs {self.activation_count} activations")

    def dtypes(self, *operands: DType) -> list[DType]:
        return [common_type(*operands, among=FLOATS)] * self.states

    def check_weights(self, lead: Shape, width: Dim, w: Operand, r: Operand, b: Operand | None) -> None:
        rows = self.gates * self.hidden_size
        expected = (("W", w, (rows, width)), ("R", r, (rows, self.hidden_size)), ("B", b, (self.bias_size,)))
        for name, operand, shape in expected:
            if operand is not None:
                same_shape(operand.shape, (*lead, *shape), f"the shape of {name} and the one expected")

    def _shapes(self, x: Operand, states: Sequence[Operand], w: Operand, r: Operand, b: Operand | None) -> list[Shape]:
        require(x.rank == 2, f"X must have rank 2, not {x.rank}")
        self.check_weights((), x.shape[1], w, r, b)
        expected = (x.shape[0], self.hidden_size)
        return [same_shape(state.shape, expected, "the shape of a state and the one expected") for state in states]

    def _activate(self, which: int, x: np.ndarray) -> np.ndarray:
        return _ON_ARRAYS[self.activations[which]](np.clip(x, -self.clip, self.clip) if self.clip > 0 else x)

    def activate_gate(self, x: Expr, which: int = 0) -> Expr:
        return _ON_ELEMENTS[self.activations[which]](fn.clamp(x, -self.clip, self.clip) if self.clip > 0 else x)

    def _split_gates(self, k: Builder, x: Tensor, count: int) -> list[Tensor]:
        """Return the first blocks of hidden_size along the last axis."""

        def part(first: int) -> Tensor:
            return k.map((*x.shape[:-1], self.hidden_size), lambda i: x.at(*i[:-1], i[-1] + first), x.dtype)

        return [part(n * self.hidden_size) for n in range(count)]

    def project_input(self, k: Builder, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        """Return the input's term of every gate, with the bias. Leading axes of the weights are directions."""
        product = _project(k, x, w, 0, self.gates * self.hidden_size)
        return product if b is None else k.map(product.shape, lambda i: product.at(*i) + b.at(*i[:-2], i[-1]))

    def advance(
        self, k: Builder, projected: Tensor, states: Sequence[Tensor], r: Tensor, extras: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return the next states, unrounded. The extras hold a value for each hidden unit: biases, or peepholes."""
        sums = self._split_gates(k, _project(k, states[0], r, 0, self.gates * self.hidden_size), self.gates)
        inputs = self._split_gates(k, projected, self.gates)

        def element(i: Index, which: int) -> Expr:
            from_input, from_state, olds = ([x.at(*i) for x in tensors] for tensors in (inputs, sums, states))
            return self.combine_gates(from_input, from_state, olds, [x.at(*i[:-2], i[-1]) for x in extras])[which]

        return [k.map(states[0].shape, partial(element, which=which)) for which in range(self.states)]

    def list_extra_biases(self, k: Builder, b: Tensor | None) -> list[Tensor]:
        """Return the blocks of the bias that are no part of the input's term."""
        return [] if b is None else self._split_gates(k, b, self.bias_size // self.hidden_size)[self.gates :]

    def combine_gates(
        self, inputs: Sequence[Expr], sums: Sequence[Expr], states: Sequence[Expr], extras: Sequence[Expr]
    ) -> list[Expr]:
        """Return one hidden unit's next states, given each gate's term from the input and from the hidden state."""
        raise NotImplementedError


def _project(k: Builder, x: Tensor, w: Tensor, first: int, count: int) -> Tensor:
    """Multiply x by the transpose of some rows of w."""
    return k.map(
        (*x.shape[:-1], count),
        lambda i: k.dot(x.shape[-1:], lambda r: x.at(*i[:-1], *r), lambda r: w.at(*i[:-2], i[-1] + first, *r)),
    )


def sample_weights(*lead: int, gates: int, biases: int | None = None) -> tuple[Feed, ...]:
    """Return W, R and B for samples whose inputs have 3 values and whose states have 5."""
    shapes = ((gates * 5, 3), (gates * 5, 5), ((biases or gates) * 5,))
    return tuple(normal(*lead, *shape, scale=0.5).const() for shape in shapes)


_X, _STATE = normal(2, 3), normal(2, 5)
_LSTM = (_X, _STATE, _STATE, *sample_weights(gates=4))
_NEEDS_BIAS = "it cannot read a cell without the optional B"
_IGNORED = "unlike its reference, it ignores peepholes and input_forget"


@op(1)
class RNNCell(Cell):
    activations: tuple[Activation, ...] = ("tanh",)

    gates = activation_count = 1
    samples: ClassVar[Sequence[Sample]] = (
        Sample(_X, _STATE, *sample_weights(gates=1), hidden_size=5),
        Sample(_X, _STATE, *sample_weights(gates=1), hidden_size=5, activations=("relu",), clip=0.7),
    )

    def shapes(self, x: Operand, h: Operand, w: Operand, r: Operand, b: Operand | None = None) -> list[Shape]:
        return self._shapes(x, [h], w, r, b)

    def reference(self, x: np.ndarray, h: np.ndarray, w: np.ndarray, r: np.ndarray, b: Any = 0) -> list[np.ndarray]:
        return [self._activate(0, x @ w.T + h @ r.T + b)]

    def lower(self, k: Builder, x: Tensor, h: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None) -> list[Tensor]:
        return self.advance(k, self.project_input(k, x, w, b), [h], r, self.list_extra_biases(k, b))

    def combine_gates(
        self, inputs: Sequence[Expr], sums: Sequence[Expr], states: Sequence[Expr], extras: Sequence[Expr]
    ) -> list[Expr]:
        return [self.activate_gate(inputs[0] + sums[0])]


@op(3)
class GRUCell(RNNCell):
    activations: tuple[Activation, ...] = ("sigmoid", "tanh")
    linear_before_reset: bool = False

    gates, activation_count = 3, 2
    samples = (
        Sample(_X, _STATE, *sample_weights(gates=3), hidden_size=5),
        Sample(_X, _STATE, *sample_weights(gates=3, biases=4), hidden_size=5, linear_before_reset=True),
        Sample(_X, _STATE, *sample_weights(gates=3), hidden_size=5, activations=("tanh", "relu"), clip=0.7),
        Sample(_X, _STATE, *sample_weights(gates=3)[:2], hidden_size=5, linear_before_reset=True, differs=_NEEDS_BIAS),
    )

    @property
    def bias_size(self) -> int:
        return (4 if self.linear_before_reset else 3) * self.hidden_size

    def reference(self, x: np.ndarray, h: np.ndarray, w: np.ndarray, r: np.ndarray, b: Any = 0) -> list[np.ndarray]:
        (wz, wr, wh), (rz, rr, rh) = np.split(w, 3), np.split(r, 3)
        bz, br, bh, *extra = np.broadcast_to(b, self.bias_size).reshape(-1, self.hidden_size)
        update = self._activate(0, x @ wz.T + h @ rz.T + bz)
        reset = self._activate(0, x @ wr.T + h @ rr.T + br)
        recurrent = reset * (h @ rh.T + extra[0]) if self.linear_before_reset else (reset * h) @ rh.T
        return [(1 - update) * self._activate(1, x @ wh.T + recurrent + bh) + update * h]

    def advance(
        self, k: Builder, projected: Tensor, states: Sequence[Tensor], r: Tensor, extras: Sequence[Tensor]
    ) -> list[Tensor]:
        if self.linear_before_reset:
            return super().advance(k, projected, states, r, extras)
        (h,) = states
        size = self.hidden_size
        inputs = self._split_gates(k, projected, 3)
        sums = self._split_gates(k, _project(k, h, r, 0, 2 * size), 2)
        update, reset = (k.elementwise(lambda u, v: self.activate_gate(u + v), inputs[n], sums[n]) for n in range(2))
        recurrent = _project(k, k.elementwise(Expr.__mul__, reset, h), r, 2 * size, size)
        return [k.elementwise(lambda z, u, v, old: self.blend(z, u + v, old), update, inputs[2], recurrent, h)]

    def combine_gates(
        self, inputs: Sequence[Expr], sums: Sequence[Expr], states: Sequence[Expr], extras: Sequence[Expr]
    ) -> list[Expr]:
        """It holds only with `linear_before_reset`. Otherwise the last sum needs every unit's reset gate."""
        update, reset = (self.activate_gate(inputs[n] + sums[n]) for n in range(2))
        return [self.blend(update, inputs[2] + reset * sum(extras, sums[2]), states[0])]

    def blend(self, update: Expr, candidate: Expr, old: Expr) -> Expr:
        """Return the next hidden state, given the update gate and the candidate before its activation."""
        return (1 - update) * self.activate_gate(candidate, 1) + update * old


@op(1, 4)
class LSTMCell(Cell):
    activations: tuple[Activation, ...] = ("sigmoid", "tanh", "tanh")
    input_forget: bool = False
    """If this is set, the input gate is one minus the forget gate."""

    gates, states, activation_count = 4, 2, 3
    choices = (
        "The gates are in the order f, i, c, o whatever `weights_format` says, and version 1's peepholes in the "
        "order f, i, o. `clip` applies to the gates, not to the cell state."
    )
    samples = (
        Sample(*_LSTM, hidden_size=5),
        Sample(*_LSTM, hidden_size=5, activations=("tanh", "relu", "sigmoid"), clip=0.7),
        Sample(*_LSTM[:-1], hidden_size=5, differs=_NEEDS_BIAS),
        Sample(*_LSTM, normal(15).const(), hidden_size=5, versions=(1,), differs=_IGNORED),
        Sample(*_LSTM, hidden_size=5, input_forget=True, versions=(1,), differs=_IGNORED),
    )

    def shapes(
        self,
        x: Operand,
        h: Operand,
        c: Operand,
        w: Operand,
        r: Operand,
        b: Operand | None = None,
        p: Operand | None = None,
    ) -> list[Shape]:
        if p is not None:
            require(self.version == 1, "only version 1 takes peepholes")
            same_shape(p.shape, (3 * self.hidden_size,), "the shape of P and the one expected")
        return self._shapes(x, [h, c], w, r, b)

    def reference(
        self, x: np.ndarray, h: np.ndarray, c: np.ndarray, w: np.ndarray, r: np.ndarray, b: Any = 0, p: Any = None
    ) -> list[np.ndarray]:
        f, i, candidate, o = np.split(x @ w.T + h @ r.T + b, 4, axis=1)
        if p is not None:
            pf, pi, po = np.split(p, 3)
            f, i = f + pf * c, i + pi * c
        forget = self._activate(0, f)
        c = forget * c + (1 - forget if self.input_forget else self._activate(0, i)) * self._activate(1, candidate)
        return [self._activate(0, o if p is None else o + po * c) * _ON_ARRAYS[self.activations[2]](c), c]

    def lower(
        self,
        k: Builder,
        x: Tensor,
        h: Tensor,
        c: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        p: Tensor | None = None,
    ) -> list[Tensor]:
        peepholes = [] if p is None else self._split_gates(k, p, 3)
        return self.advance(k, self.project_input(k, x, w, b), [h, c], r, peepholes)

    def combine_gates(
        self, inputs: Sequence[Expr], sums: Sequence[Expr], states: Sequence[Expr], extras: Sequence[Expr]
    ) -> list[Expr]:
        f, i, candidate, o = map(Expr.__add__, inputs, sums)

        def gate(total: Expr, peephole: int, cell: Expr) -> Expr:
            return self.activate_gate(total + extras[peephole] * cell if extras else total)

        forget = gate(f, 0, states[1])
        input_gate = 1 - forget if self.input_forget else gate(i, 1, states[1])
        c = forget * states[1] + input_gate * self.activate_gate(candidate, 1)
        return [gate(o, 2, c) * _ON_ELEMENTS[self.activations[2]](c), c]
