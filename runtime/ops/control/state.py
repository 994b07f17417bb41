"""ReadValue and Assign: variables that outlive a call. The two pair up by id, not by an edge."""

from __future__ import annotations

import math
import sys
import weakref
from dataclasses import field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.signature import shape_text
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.graph import DeclaredShape, Extent
from twinfer.runtime.machine import Machine, State
from twinfer.runtime.op import Held, Op, Operand, common_type, op
from twinfer.runtime.ops.control.bodies import Body, Outline, declare, fits, outline, zeros
from twinfer.runtime.ops.samples import Sample, normal
from twinfer.runtime.shapes import Shape, require
from twinfer.runtime.traits import Trait

_UNPAIRED = "OpenVINO runs a ReadValue and an Assign only as a pair."


class _Variable(NamedTuple):
    """A variable keeps its old value too: no edge orders a ReadValue before its Assign in the call that assigns."""

    latest: Held
    before: list[Held]
    """This holds the old value, if there was one, until the call that assigned is over."""
    assigner: weakref.ref[Machine]
    """The machine that last assigned the variable serves one call, so it tells that call from the next."""

    @property
    def nbytes(self) -> int:
        """Return the memory that the variable holds between calls."""
        if self.latest.dtype is DType.string:
            return sum(map(sys.getsizeof, self.latest.array().flat))
        return math.prod(self.latest.shape) * self.latest.dtype.numpy.itemsize


def copy_variables(state: State) -> dict[str, np.ndarray]:
    return {variable_id: np.array(variable.latest.array()) for variable_id, variable in state.items()}


def list_held(state: State) -> list[Held]:
    """Return the latest value of each variable."""
    return [variable.latest for variable in state.values()]


def _read_variable(machine: Machine, variable_id: str) -> Held | None:
    variable: _Variable | None = machine.state.get(variable_id)
    if variable is None:
        return None
    return next(iter(variable.before), None) if variable.assigner() is machine else variable.latest


@op(3, 6)
class ReadValue(Op):
    variable_id: str = ""
    variable_type: DType | None = None
    variable_shape: DeclaredShape = None

    traits = Trait.COPY | Trait.STATEFUL
    foldable = False
    types = (DType.f32, DType.i64, DType.f16)
    choices = (
        "A `variable_shape` that is `...` or left out allows any rank, unless `variable_type` is left open too: then, "
        "as in OpenVINO, the variable keeps the shape of the input. Without an input, it starts as zeros of the "
        "smallest shape that `variable_shape` allows."
    )
    samples = (
        Sample(normal(2, 3), variable_id="v", differs=_UNPAIRED),
        Sample(
            variable_id="v", variable_type=lambda dtype: dtype, variable_shape=(2, 3), versions=(6,), differs=_UNPAIRED
        ),
    )

    @property
    def follows_input(self) -> bool:
        """Return whether the layer declares nothing of its variable, as in version 3."""
        return self.variable_type is None and self.variable_shape is None

    def dtypes(self, initial: DType | None = None) -> DType:
        require(initial or self.variable_type, "without an input, it needs variable_type")
        return common_type(initial, self.variable_type)

    def shapes(self, initial: Operand | None = None) -> Shape | Outline:
        if initial is None:
            return outline(self.variable_shape)
        if self.variable_shape is None:
            return initial.shape if self.follows_input else None
        message = f"its input has the shape {list(initial.shape)}, not {shape_text(self.variable_shape)}"
        require(initial.rank == len(self.variable_shape), message)
        for size, dim in zip(initial.shape, self.variable_shape, strict=True):
            require(isinstance(dim, Extent) or size == dim, message)
        return outline(self.variable_shape)

    def drive(self, machine: Machine, initial: Held | None = None) -> Held:
        dtype = self.dtypes(None if initial is None else initial.dtype)
        declared = initial.shape if initial is not None and self.follows_input else self.variable_shape
        return self.choose_value(machine, initial, dtype, declared)

    def choose_value(self, machine: Machine, initial: Held | None, dtype: DType, declared: DeclaredShape) -> Held:
        """Return what the variable holds, or else its initial value, after checking its type and shape."""
        stored = _read_variable(machine, self.variable_id)
        value = initial if stored is None else stored
        if value is None:
            return zeros(machine, [dim.low if isinstance(dim, Extent) else dim for dim in declared or ()], dtype)
        if value.dtype is not dtype or not fits(value.shape, declared):
            held = f"{value.dtype} {list(value.shape)}"
            raise OperandError(f"the variable {self.variable_id!r} is {dtype} {shape_text(declared)}, but holds {held}")
        return value


@op()
class DeferredReadValue(Op):
    """It reads a variable, and runs the body on its inputs for the initial value only if the variable is unset."""

    read: ReadValue = field(metadata={"xml": None})
    body: Body = field(metadata={"xml": None})

    traits = ReadValue.traits
    foldable = False
    is_private = True

    def dtypes(self, *inputs: DType) -> DType:
        return self._dtype

    def shapes(self, *inputs: Operand | Held) -> Outline:
        if not self.read.follows_input:
            return outline(self.read.variable_shape)
        return self.body.outlines([outline(x.shape) for x in inputs])[0]

    def drive(self, machine: Machine, *inputs: Held) -> Held:
        if _read_variable(machine, self.read.variable_id) is None:
            return self.read.drive(machine, *self.body.call(machine, inputs))
        declared = declare(self.shapes(*inputs)) if self.read.follows_input else self.read.variable_shape
        return self.read.choose_value(machine, None, self._dtype, declared)

    @cached_property
    def _dtype(self) -> DType:
        return self.read.dtypes(self.body.result_type(0))


@op(3, 6)
class Assign(Op):
    variable_id: str = ""

    traits = Trait.COPY | Trait.STATEFUL
    foldable = False
    types = ReadValue.types
    choices = "What it stores is first seen by the next call, in whatever order the layers run."
    samples = (Sample(normal(2, 3), variable_id="v", differs=_UNPAIRED),)

    def shapes(self, value: Operand) -> Shape:
        return value.shape

    def drive(self, machine: Machine, value: Held) -> Held:
        old = _read_variable(machine, self.variable_id)
        before = [] if old is None else [old]
        machine.state[self.variable_id] = _Variable(value, before, weakref.ref(machine, lambda _: before.clear()))
        return value
