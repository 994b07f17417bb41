"""REF: each op's NumPy reference, one layer at a time."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinfer.runtime.boundary import Parameter
from twinfer.runtime.deadline import WatchedDeadline, check_deadline
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome, Progress, State
from twinfer.runtime.devices.deferred_weights import apply_by_rows, read_whole
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.interpreter import HostTensor, blame_layer, copy_array, run_reference
from twinfer.runtime.op import Held, Op, as_list
from twinfer.runtime.passes.pipeline import Capabilities, run_passes

Adjust = Callable[[Node, int, Held], Held]
"""It gives what a layer takes in place of its operand at this position."""


@dataclass
class ReferenceMachine:
    state: State
    deadline: float | None = None

    def hold(self, array: np.ndarray, dtype: DType) -> Held:
        check_deadline(self.deadline)
        return HostTensor(dtype.cast(array), dtype)

    def apply(self, op: Op, *inputs: Held, fixed: Sequence[int] = ()) -> list[Held]:
        check_deadline(self.deadline)
        with WatchedDeadline(self.deadline):
            if result := apply_by_rows(op, inputs):
                return [result]
            operands = [read_whole(held) for held in inputs]
            return as_list(op.drive(self, *operands)) if op.reference is None else [*run_reference(op, operands)]

    def call(self, graph: Graph, *inputs: Held, adjust: Adjust | None = None) -> list[Held]:
        wanted = {port.value for port in graph.outputs}
        results = {value: held for value, held in self.walk(graph, inputs, adjust) if value in wanted}
        return [read_whole(results[port.value]) for port in graph.outputs]

    def walk(self, graph: Graph, inputs: Sequence[Held], adjust: Adjust | None = None) -> Iterator[tuple[Value, Held]]:
        """Yield each value as it is computed. None is kept once its last user has run."""
        check_deadline(self.deadline)
        values = {port.value: held for port, held in zip(graph.inputs, inputs, strict=True)}
        last_user = {value: node for node in graph.nodes for value in node.inputs}
        yield from list(values.items())
        for node in graph.nodes:
            if isinstance(node.op, Parameter):
                continue
            operands = [adjust(node, n, values[x]) if adjust else values[x] for n, x in enumerate(node.inputs)]
            with blame_layer(node):
                results = dict(zip(node.outputs, self.apply(node.op, *operands), strict=True))
            yield from results.items()
            values.update(results)
            for value in (*node.inputs, *results):
                if last_user.get(value, node) is node:
                    values.pop(value, None)

    def inputs_of(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[Held]:
        return [self.hold(array, port.value.dtype) for port, array in zip(graph.inputs, arrays, strict=True)]


@dataclass
class ReferenceExecutable(Executable):
    graph: Graph

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        # The state may keep an input, and a call that fails must leave it as it was.
        machine = ReferenceMachine(dict(state or {}), deadline)
        arrays = inputs if state is None else [copy_array(array) for array in inputs]
        results = machine.call(self.graph, *machine.inputs_of(self.graph, arrays))
        if state is not None:
            state.update(machine.state)
        return Outcome([copy_array(held.array()) for held in results])

    def open_context(self, threads: int | None = None) -> Executable:
        return ReferenceExecutable(self.graph)


class ReferenceDevice(Device):
    info = DeviceInfo("REF", "NumPy reference", f"NumPy {np.__version__}", details={"machine": platform.machine()})

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        return ReferenceExecutable(run_passes(graph, self.capabilities, precision))


def evaluate(
    graph: Graph, inputs: Sequence[np.ndarray], deadline: float | None = None, state: State | None = None
) -> dict[Value, np.ndarray]:
    """Return every value in the graph, its inputs and constants included. `state` is read and updated."""
    values = [value for node in graph.nodes for value in node.outputs]
    outputs = tuple(Port(str(n), value) for n, value in enumerate(values))
    exposed = run_passes(replace(graph, outputs=outputs), Capabilities(), None)
    machine = ReferenceMachine({} if state is None else state, deadline)
    results = machine.call(exposed, *machine.inputs_of(exposed, inputs))
    return {value: held.array() for value, held in zip(values, results, strict=True)}
