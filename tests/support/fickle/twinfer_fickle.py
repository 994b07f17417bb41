"""The device FICKLE: the reference, with faults that show only at some steps, sizes or runs, and in bodies too.

It reads its faults at each compile from the JSON file that TWINFER_FICKLE names.
"""

import json
import os
import random
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from twinfer.runtime.boundary import Parameter
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome
from twinfer.runtime.devices.reference import ReferenceMachine
from twinfer.runtime.errors import DeviceError
from twinfer.runtime.passes.pipeline import Capabilities, run_passes

VARIABLE = "TWINFER_FICKLE"

_random = random.Random(0)


@dataclass
class Quirk:
    """A layer's first output is scaled whenever all of the conditions hold."""

    layer: str
    factor: float = 1.3
    chance: float = 1.0
    from_step: int = 0
    """This many calls must have been made on the same state."""
    longer_than: tuple[int, int] | None = None
    """The output must be longer along this axis than this."""
    needs_zero: bool = False
    """Some operand must hold a zero, as a padded mask does."""
    fails: bool = False
    """The call fails with an error, and nothing is scaled."""
    needs_fusion: bool = False
    """The model must have just one output, as further ones would undo a fusion."""

    def strikes(self, node, operands, result, step):
        if self.layer != node.name or step < self.from_step:
            return False
        if self.longer_than and result.shape[self.longer_than[0]] <= self.longer_than[1]:
            return False
        if self.needs_zero and all(operand.array().all() for operand in operands):
            return False
        return _random.random() < self.chance


def write_plan(path, *quirks):
    Path(path).write_text(json.dumps([asdict(quirk) for quirk in quirks]))


class _Machine(ReferenceMachine):
    def __init__(self, state, deadline, quirks):
        super().__init__(state, deadline)
        self._quirks, self._step = quirks, state.get(VARIABLE, 0)
        state[VARIABLE] = self._step + 1

    def call(self, graph, *inputs):
        held = dict(zip((port.value for port in graph.inputs), inputs, strict=True))
        for node in graph.nodes:
            if not isinstance(node.op, Parameter):
                held.update(zip(node.outputs, self._compute(node, [held[x] for x in node.inputs]), strict=True))
        return [held[port.value] for port in graph.outputs]

    def _compute(self, node, operands):
        first, *rest = self.apply(node.op, *operands)
        is_rounding = node.op.type_name == "Convert" and node.inputs[0].node.name == node.name
        for quirk in self._quirks:
            if not is_rounding and quirk.strikes(node, operands, first, self._step):
                if quirk.fails:
                    raise DeviceError("the kernel was lost")
                first = self.hold(first.array() * quirk.factor, first.dtype)
        return [first, *rest]


class FickleExecutable(Executable):
    def __init__(self, graph, quirks):
        self._graph, self._quirks = graph, quirks

    def run(self, inputs, state=None, deadline=None):
        machine = _Machine({} if state is None else state, deadline, self._quirks)
        results = machine.call(self._graph, *machine.inputs_of(self._graph, [np.array(x) for x in inputs]))
        return Outcome([np.array(held.array()) for held in results])

    def read_variables(self, state):
        return {name: np.array(variable.latest.array()) for name, variable in state.items() if name != VARIABLE}


class FickleDevice(Device):
    info = DeviceInfo("FICKLE", "The reference, with faults that come and go", "none")

    def compile(self, graph, precision=None, progress=None):
        quirks = [Quirk(**quirk) for quirk in json.loads(Path(os.environ[VARIABLE]).read_text())]
        quirks = [quirk for quirk in quirks if not quirk.needs_fusion or len(graph.outputs) == 1]
        return FickleExecutable(run_passes(graph, Capabilities(), precision), quirks)


def devices():
    return [FickleDevice()]
