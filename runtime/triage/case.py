"""A graph to try on a device, with the calls to make and what the reference gives for each."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.signature import input_shape
from twinfer.runtime.boundary import Constant, Parameter, constant, parameter
from twinfer.runtime.devices.base import State
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff import noise
from twinfer.runtime.diff.bounds import Bound, Noise
from twinfer.runtime.diff.calibration import Calibration
from twinfer.runtime.diff.simulation import Rounding
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value, ancestry
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.traits import Trait

_SIMULATION_TIMEOUT = 600.0
"""Rounding may keep a loop from ending."""


class ReferenceCall(NamedTuple):
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


def is_layer(node: Node) -> bool:
    return not isinstance(node.op, Constant | Parameter)


def simulate(
    graph: Graph, inputs: Sequence[np.ndarray], rounding: Rounding | None = None, state: State | None = None
) -> list[np.ndarray] | None:
    """Run a changed graph on the reference. Return None if the change has made its values invalid."""
    return next(simulate_steps(graph, [inputs], rounding, state), None)


def simulate_steps(
    graph: Graph, calls: Iterable[Sequence[np.ndarray]], rounding: Rounding | None = None, state: State | None = None
) -> Iterator[list[np.ndarray]]:
    """Do as `simulate` does for calls that share one state, and stop at the first that is invalid."""
    state = {} if state is None else state
    with contextlib.suppress(TwinferError):
        executable = ReferenceDevice().compile(rounding.apply(graph) if rounding else graph)
        for inputs in calls:
            yield executable.run(inputs, state if graph.sinks else None, time.monotonic() + _SIMULATION_TIMEOUT).outputs


@dataclass(frozen=True, eq=False)
class ReferenceCase:
    graph: Graph
    calls: Sequence[ReferenceCall]
    """The calls are made in order on one executable, as some faults need an earlier call. They share any state."""
    settled: frozenset[str] = frozenset()
    """The quantisers of these names are fed values already on their steps, and so add no noise."""
    is_model: bool = False
    """The outputs are the user's own, so one that is ruined fails even if honest rounding ruined it."""

    @staticmethod
    def of(graph: Graph, *calls: Sequence[np.ndarray], settled: frozenset[str] = frozenset()) -> ReferenceCase:
        reference, state = ReferenceDevice().compile(graph), State() if graph.sinks else None
        made = [ReferenceCall(list(inputs), reference.run(inputs, state).outputs) for inputs in calls]
        return ReferenceCase(graph, made, settled)

    @property
    def shares_state(self) -> bool:
        """Tell whether a call depends on those before it, even on the reference."""
        return bool(self.graph.sinks) and len(self.calls) > 1

    def list_inputs(self, call: int) -> list[list[np.ndarray]]:
        """Return the inputs of a call, after those of the calls that it depends on."""
        return [each.inputs for each in self.calls[0 if self.shares_state else call : call + 1]]

    def simulate(self, call: int, graph: Graph, rounding: Rounding | None = None) -> list[np.ndarray] | None:
        """Return a call's outputs on a changed graph, or None if the change has made its values invalid."""
        calls = self.list_inputs(call)
        return next(itertools.islice(simulate_steps(graph, calls, rounding), len(calls) - 1, None), None)

    @cached_property
    def layers(self) -> list[Node]:
        return [node for node in self.graph.nodes if is_layer(node)]

    @property
    def is_dynamic(self) -> bool:
        shapes = map(input_shape, self.graph.inputs)
        return any(shape is None or any(isinstance(dim, Extent) for dim in shape) for shape in shapes)

    def leaves(self) -> dict[Node, np.ndarray]:
        """Return the tensors that the case starts from: the last call's inputs, and its constants."""
        inputs = {port.value.node: array for port, array in zip(self.graph.inputs, self.calls[-1].inputs, strict=True)}
        return inputs | {node: node.op.reference() for node in self.graph.nodes if isinstance(node.op, Constant)}

    def with_leaves(self, changed: Mapping[Node, np.ndarray], static: bool = False) -> ReferenceCase:
        """Return a case of one call, on other tensors. Dimensions that were dynamic stay so, unless `static`."""
        leaves = self.leaves() | dict(changed)

        def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
            if isinstance(node.op, Parameter):
                sizes, declared = leaves[node].shape, node.op.shape
                dynamic = [
                    not static and (declared is None or isinstance(declared[n], Extent)) for n in range(len(sizes))
                ]
                shape = tuple(Extent() if free else size for free, size in zip(dynamic, sizes, strict=True))
                return [parameter(node.name, node.dtypes[0], shape)]
            if node in changed:
                return [constant(node.name, changed[node], node.dtypes[0])]
            return replace(node, inputs=inputs, hints=()).outputs

        inputs = [leaves[port.value.node] for port in self.graph.inputs]
        return ReferenceCase.of(self.graph.rewritten(rule), inputs, settled=self.settled)

    def bound(
        self,
        call: int,
        output: int,
        actual: np.ndarray,
        precision: str | None,
        expected: np.ndarray | None = None,
        generous: bool = False,
    ) -> Bound:
        """Return the bound on a device's output, against the reference's unless `expected` is given."""
        fixed = self.noise(self.calls[call], output, precision)
        if Trait.QUANTISES in self.graph.outputs[output].value.node.op.traits:
            return fixed
        right = self.calls[call].expected[output] if expected is None else expected
        capped = self.is_model and not generous
        return self.calibrations[call].bound(output, actual, right, fixed, precision, capped=capped, generous=generous)

    @cached_property
    def calibrations(self) -> list[Calibration]:
        """Return each call's healthy errors, which are measured when first needed."""
        graph, calls = self.graph, self.calls
        if not self.shares_state:
            return [Calibration(partial(simulate, graph, call.inputs), call.expected.copy) for call in calls]
        simulate_all = cache(lambda rounding: list(simulate_steps(graph, (call.inputs for call in calls), rounding)))

        def simulate_one(step: int, rounding: Rounding) -> list[np.ndarray] | None:
            return next(iter(simulate_all(rounding)[step:]), None)

        return [Calibration(partial(simulate_one, step), call.expected.copy) for step, call in enumerate(calls)]

    def noise(self, call: ReferenceCall, output: int, precision: str | None) -> Noise:
        """Return the fixed bound on an output's rounding. A quantiser's output may move by one step."""
        value = self.graph.outputs[output].value
        step = _step(value.node) if isinstance(value.node.op, FakeQuantize) else None
        level = max(self._levels[value if step is None else value.node.inputs[0]], noise.precision_level(precision))
        found = noise.noise_for(call.expected[output], level, call.inputs)
        return found if step is None else replace(found, floor=1.01 * step)

    @cached_property
    def _levels(self) -> dict[Value, float]:
        return noise.levels(self.graph, {node for node in self.layers if node.name in self.settled})


def _step(quantiser: Node) -> float | None:
    ends = quantiser.inputs[3:5]
    if any(isinstance(node.op, Parameter) for node in ancestry(end.node for end in ends)):
        return None
    low, high = ReferenceCase.of(Graph((), tuple(Port("", end) for end in ends)), []).calls[0].expected
    widest = np.abs(high.astype(np.float64) - low.astype(np.float64)).max(initial=0)
    return float(widest) / max(vars(quantiser.op)["levels"] - 1, 1)
