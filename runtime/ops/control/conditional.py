"""If: one of two graphs, chosen in each call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.graph import ControlFlowOp, Extent, Graph
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, common_type, op
from twinfer.runtime.ops.control.bodies import Body, Outline, body_of, either, layer, outline, truth
from twinfer.runtime.ops.samples import Sample, given, normal
from twinfer.runtime.shapes import UndecidedError, require


@dataclass(frozen=True)
class Branch:
    body: Body
    operands: tuple[int, ...]
    """For each input of the body, this gives the position of the op's input that feeds it."""
    results: tuple[int, ...]
    """For each output of the op, this gives the position of the body's output that fills it."""

    def dtypes(self, operands: tuple[DType, ...]) -> list[DType]:
        for position, operand in enumerate(self.operands):
            self.body.check_input(position, operand, operands)
        return [self.body.result_type(result) for result in self.results]

    def outlines(self, operands: tuple[Operand, ...]) -> list[Outline]:
        found = self.body.outlines([outline(operands[operand].shape) for operand in self.operands])
        return [found[result] for result in self.results]


def _build_difference(dtype: DType) -> Branch:
    a, b = (parameter(name, dtype, (Extent(), 3)) for name in "ab")
    return Branch(body_of([a, b], [a, layer("Subtract", a, b)]), operands=(2, 1), results=(1, 0))


def _build_square(dtype: DType) -> Branch:
    a = parameter("a", dtype, (2, 3))
    return Branch(body_of([a], [layer("Multiply", a, a)]), operands=(1,), results=(0, 0))


@op(8)
class If(ControlFlowOp):
    then_branch: Branch = field(metadata={"xml": None})
    else_branch: Branch = field(metadata={"xml": None})

    cast_inputs = ((0, DType.boolean),)
    foldable = False
    types = (DType.f32, DType.i32, DType.f16)
    samples = tuple(
        Sample(
            given(condition, DType.boolean),
            normal(2, 3),
            normal(2, 3),
            then_branch=_build_difference,
            else_branch=_build_square,
        )
        for condition in (True, [False])
    )

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then_branch.body.graph, self.else_branch.body.graph

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Op:
        then_branch, else_branch = (
            replace(branch, body=Body(change(branch.body.graph))) for branch in (self.then_branch, self.else_branch)
        )
        return replace(self, then_branch=then_branch, else_branch=else_branch)

    def validate(self) -> None:
        counts = len(self.then_branch.results), len(self.else_branch.results)
        require(counts[0] == counts[1], f"its branches give {counts[0]} and {counts[1]} outputs")

    def dtypes(self, condition: DType, *rest: DType) -> list[DType]:
        require(condition is DType.boolean, f"the condition must be boolean, not {condition}")
        sides = (branch.dtypes((condition, *rest)) for branch in (self.then_branch, self.else_branch))
        return [common_type(*pair) for pair in zip(*sides, strict=True)]

    def shapes(self, condition: Operand, *rest: Operand) -> list[Outline]:
        require(condition.size == 1, f"the condition must be one value, not of shape {list(condition.shape)}")
        sides, faults = [], []
        for branch in self._list_possible_branches(condition):
            try:
                sides.append(branch.outlines((condition, *rest)))
            except OperandError as fault:  # the condition may well be there to keep these shapes from this branch
                faults.append(fault)
        if not sides:
            raise faults[0]
        return [reduce(either, shapes) for shapes in zip(*sides, strict=True)]

    def drive(self, machine: Machine, *inputs: Held) -> list[Held]:
        (branch,) = self._list_possible_branches(inputs[0])
        results = branch.body.call(machine, [inputs[operand] for operand in branch.operands])
        return [results[result] for result in branch.results]

    def _list_possible_branches(self, condition: Operand | Held) -> list[Branch]:
        try:
            return [self.then_branch if truth(condition) else self.else_branch]
        except UndecidedError:
            return [self.then_branch, self.else_branch]
