"""A model with the reference's value of each of its tensors, and how far two such values lie apart."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.boundary import parameter
from twinfer.runtime.devices.reference import ReferenceDevice, evaluate
from twinfer.runtime.diff.bounds import MASK
from twinfer.runtime.diff.deviation import Deviation
from twinfer.runtime.diff.noise import varying
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.elementwise.arithmetic import Multiply, Subtract
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.traits import Trait


def measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error, which is infinite if a number is lost. Against all zeros, any error is 1."""
    if not DType.of(expected).is_float:
        return float(np.mean(actual != expected)) if expected.size else 0.0
    deviation = Deviation(actual, expected)
    if (deviation.unlike & ~(np.abs(deviation.expected) >= MASK)).any():
        return math.inf
    error = deviation.measure(deviation.error)
    return error and error / (deviation.typical or error)


class ModelTrace:
    def __init__(self, graph: Graph, inputs: Sequence[np.ndarray]) -> None:
        self.graph = graph
        self.values = evaluate(graph, inputs)
        self.live = varying(graph)
        """These nodes compute activations. The others prepare weights or shapes."""
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in dict.fromkeys(node.inputs) if node in self.live else ():
                self.users[value].append(node)
        chains = [self._follow(node) for node in graph.nodes if node in self.live and Trait.QUANTISES in node.op.traits]
        self.quantisers = {chain[-1].outputs[0]: chain[0] for chain in chains}
        """This maps each dequantised activation to the quantiser that it came from."""
        spent = {node for chain in chains for node in chain} | {port.value.node for port in graph.inputs}
        self.layers = [node for node in graph.nodes if node in self.live and node not in spent]
        """These layers may have a counterpart in the other model."""

    def list_activations(self, node: Node) -> list[Value]:
        return [value for value in node.inputs if value.node in self.live]

    def _follow(self, quantiser: Node) -> list[Node]:
        """Return a quantiser and, if its result is stored as integers, the layers that make floats of those again."""
        chain = [quantiser]
        for kind in (Convert, Convert, Subtract, Multiply):
            users = self.users[chain[-1].outputs[0]]
            if len(users) == 1 and isinstance(users[0].op, kind) and len(self.list_activations(users[0])) == 1:
                chain.append(users[0])
        is_stored = len(chain) > 2 and chain[1].dtypes[0].is_integer and chain[-1].dtypes[0].is_float
        return chain if is_stored else chain[:1]


class Segment:
    """The layers that lead to a tensor of the quantised model from tensors that the float model has too."""

    def __init__(self, trace: ModelTrace, end: Value, fed: Mapping[Value, np.ndarray]) -> None:
        self._trace, self._end = trace, end
        self._feeds: dict[Value, np.ndarray] = {}
        inside, pending = {end.node}, list(end.node.inputs)
        while pending:
            value = pending.pop()
            if value in fed:
                self._feeds[value] = value.dtype.cast(fed[value])
            elif value.node not in trace.live or not value.node.inputs:
                self._feeds[value] = trace.values[value]
            elif value.node not in inside:
                inside.add(value.node)
                pending += value.node.inputs
        self.nodes = [node for node in trace.graph.nodes if node in inside]
        self.quantised = [node.outputs[0] for node in self.nodes if node.outputs[0] in trace.quantisers]

    def run(self, skipped: Sequence[Value] = ()) -> np.ndarray:
        """Return the segment's result. The `skipped` ones of its `quantised` values are left as floats."""
        made = {value: parameter(value.node.name, value.dtype, array.shape) for value, array in self._feeds.items()}
        ports = tuple(Port(str(n), value) for n, value in enumerate(made.values()))
        for node in self.nodes:
            outputs = replace(node, inputs=tuple(made[value] for value in node.inputs)).outputs
            made.update(zip(node.outputs, outputs, strict=True))
            if (value := node.outputs[0]) in skipped:
                source = made[self._trace.quantisers[value].inputs[0]]
                made[value] = Value(Node(node.name, Convert(destination_type=value.dtype), (source,)))
        graph = Graph(ports, (Port("y", made[self._end]),))
        return ReferenceDevice().compile(graph).run(list(self._feeds.values())).outputs[0]

    def find_weights(self) -> Node | None:
        """Return the layer that gives the segment's largest float constant, not counting the quantisers' limits."""
        layers = [node for node in self.nodes if Trait.QUANTISES not in node.op.traits]
        constants = [v for node in layers for v in node.inputs if v.node not in self._trace.live and v.dtype.is_float]
        return max(constants, key=lambda value: self._feeds[value].size).node if constants else None
