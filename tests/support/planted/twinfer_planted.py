"""The device PLANTED: the reference, with faults. With this folder on the path, its entry point is found.

It reads its faults at each compile from the JSON file that TWINFER_PLANTED names.
"""

import ctypes
import itertools
import json
import os
import signal
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome
from twinfer.runtime.devices.reference import ReferenceMachine
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.graph import Extent
from twinfer.runtime.ops.boundary import Parameter

VARIABLE = "TWINFER_PLANTED"


@dataclass
class Plant:
    layer: str
    """A layer's name, or an op type for every layer of that type."""
    damage: str
    fused_with: tuple[str, ...] = ()
    """The layers that must lead up to it, nearest first, none of whose values may be an output."""
    dynamic_only: bool = False


def write_plan(path, *plants):
    Path(path).write_text(json.dumps([asdict(plant) for plant in plants]))


def _changed(y, index, value):
    y = y.copy()
    y[index] = value
    return y


def _operand_layout(step):
    """Reads the last operand as if it were channels-last."""
    *others, last = step.operands
    return step.again(*others, np.moveaxis(last, 1, -1).reshape(last.shape))


def _hang(step):
    ctypes.PyDLL(None).sleep(3600)  # holding the GIL, as a stuck driver may


def _refuse(step):
    raise UnsupportedError("build log: no kernel for this layer")


_noise = itertools.count(1000)

DAMAGES = {
    "zeros": lambda s: np.zeros_like(s.y),
    "channel": lambda s: _changed(s.y, (..., -1), 0),
    "element": lambda s: _changed(s.y.reshape(-1), -1, s.y.flat[-1] + 1 + np.abs(s.y).max()).reshape(s.y.shape),
    "scale": lambda s: s.y * 1.02,
    "ulp": lambda s: np.nextafter(s.y, np.float32(np.inf)),
    "nan": lambda s: _changed(s.y.reshape(-1), 0, np.nan).reshape(s.y.shape),
    "layout": lambda s: s.y.T.reshape(s.y.shape),
    "saturate": lambda s: np.minimum(s.y, s.y.max() / 2),
    "narrow": lambda s: (
        s.again(*(x.astype(np.int32).astype(x.dtype) for x in s.operands)).astype(np.int32).astype(s.y.dtype)
    ),
    "f32": lambda s: s.y.astype(np.float32),
    "float_shift": lambda s: s.operands[0].astype(np.float32) * 2.0 ** s.operands[1].astype(np.float32),
    "operand_layout": _operand_layout,
    "unwritten": lambda s: np.full(s.y.shape, next(_noise)),
    "stale": lambda s: s.previous if s.previous is not None and s.previous.shape == s.y.shape else s.y,
    "gain_pair": lambda s: np.stack([s.y, s.y], -1),
    "lose_pair": lambda s: s.y[..., 0],
    "crash": lambda s: os.kill(os.getpid(), signal.SIGFPE),
    "hang": _hang,
    "refuse": _refuse,
}


class _Step:
    def __init__(self, machine, node, held, y, previous):
        self._machine, self._node = machine, node
        self.operands, self.y, self.previous = [x.array() for x in held], y, previous

    def again(self, *operands):
        held = (self._machine.hold(x, value.dtype) for x, value in zip(operands, self._node.inputs, strict=True))
        return self._machine.apply(self._node.op, *held)[0].array()


class PlantedExecutable(Executable):
    def __init__(self, graph, plants, precision=None):
        self._graph, self._previous = graph, {}
        self._narrow = DType[precision] if precision else None
        self._damages = {node: DAMAGES[p.damage] for node in graph.nodes for p in plants if self._strikes(p, node)}

    def _strikes(self, plant, node):
        if plant.layer not in (node.name, node.op.type_name):
            return False
        shapes = [port.value.node.op.shape for port in self._graph.inputs]
        if plant.dynamic_only and not any(isinstance(dim, Extent) for shape in shapes for dim in shape):
            return False
        exposed = {port.value for port in self._graph.outputs}
        for name in plant.fused_with:
            value = next((v for v in node.inputs if v.node.name == name and v.node.inputs), None)
            if value is None or value in exposed:
                return False
            node = value.node
        return True

    def run(self, inputs, state=None, deadline=None):
        machine = ReferenceMachine({} if state is None else state, deadline)
        held = dict(zip((p.value for p in self._graph.inputs), machine.inputs_of(self._graph, inputs), strict=True))
        for node in self._graph.nodes:
            if not isinstance(node.op, Parameter):
                held.update(zip(node.outputs, self._step(machine, node, [held[v] for v in node.inputs]), strict=True))
        return Outcome([np.array(held[port.value].array()) for port in self._graph.outputs])

    def _step(self, machine, node, operands):
        first, *rest = machine.apply(node.op, *operands)
        y = first.array()
        if node in self._damages:
            step = _Step(machine, node, operands, y, self._previous.get(node))
            with np.errstate(all="ignore"):
                self._previous[node], y = y, self._damages[node](step)
        if self._narrow and node.inputs and first.dtype is DType.f32 and not node.precise:
            y = self._narrow.cast(y)
        return [machine.hold(y, first.dtype), *rest]


class PlantedDevice(Device):
    info = DeviceInfo("PLANTED", "The reference, with planted faults", "none")

    def compile(self, graph, precision=None, progress=None):
        if progress:
            progress("planting", 1, 1)
        plants = [Plant(**plant) for plant in json.loads(Path(os.environ[VARIABLE]).read_text())]
        return PlantedExecutable(graph, plants, precision)


def devices():
    return [PlantedDevice()]
