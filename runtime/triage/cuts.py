"""Cuts some layers out of a model, to be fed with the baseline's values.

A cut changes as little around its layers as it can, since a fault may need a fusion, a layout or a dynamic
shape: weights stay constants, dynamic dimensions stay dynamic, and only values that leave the cut are outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, Parameter, constant, parameter
from twinfer.runtime.devices.reference import evaluate
from twinfer.runtime.diff.noise import QUANTISERS, varying
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Port, Value
from twinfer.runtime.interpreter import HostTensor, run_reference
from twinfer.runtime.triage.specimen import Call, Specimen, is_layer


class Cutter:
    def __init__(self, graph: Graph, calls: Sequence[Sequence[np.ndarray]], deadline: float | None = None) -> None:
        self.graph = graph
        self.values = [evaluate(graph, inputs, deadline) for inputs in calls]
        """For each call, the baseline's value of everything."""
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self._fixed: set[Node] = set()
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)
            if (
                node.op.foldable
                and not isinstance(node.op, Parameter)
                and all(v.node in self._fixed for v in node.inputs)
            ):
                self._fixed.add(node)
        self._inferred, self._varying = infer(graph), varying(graph)
        self._results = {port.value for port in graph.outputs}

    def whole(self) -> Specimen:
        graph = self.graph
        calls = [Call([v[p.value] for p in graph.inputs], [v[p.value] for p in graph.outputs]) for v in self.values]
        return Specimen(graph, calls)

    def layers(self) -> list[Node]:
        """In order, without those that only prepare a constant for another layer."""
        return [
            node
            for node in self.graph.nodes
            if is_layer(node) and (node not in self._fixed or self._results.intersection(node.outputs))
        ]

    def with_weights(self, layers: Iterable[Node]) -> list[Node]:
        """Adds the layers that decompress their weights: folded away, these take some faults with them."""
        return self._closure(layers, self._fixed)

    def upstream(self, node: Node, among: Collection[Node]) -> list[Node]:
        return self._closure([node], set(among))

    def stretches(self) -> list[list[Node]]:
        """Of a quantised model: each quantiser or result, with all that leads to it from the quantisers before."""
        layers = self.layers()
        quantisers = {node for node in layers if node.op.type_name in QUANTISERS}
        if not quantisers:
            return []
        between, found = set(layers) - quantisers, []
        for end in layers:
            if end in quantisers or self._results.intersection(end.outputs):
                stretch = self._closure([end], between)
                before = {value.node for node in stretch for value in node.inputs} & quantisers
                found.append(self._ordered({*stretch, *before}))
        return found

    def cut(self, layers: Collection[Node], sealed: bool = False) -> tuple[Specimen, list[Node]]:
        """The specimen, and the model's layer behind each of its outputs.

        If `sealed`, a value that is used inside is no output, even though the model uses it elsewhere too.
        """
        inside, made = set(layers), dict[Value, Value]()
        feeds: list[tuple[Value, Value]] = []
        settled = {node for node in inside if self._can_settle(node, inside)}

        def outside(value: Value, fed: Value) -> Value:
            stand_in = self._stand_in(value, fed)
            if isinstance(stand_in.node.op, Parameter):
                feeds.append((stand_in, fed))
            return stand_in

        for node in self._ordered(inside):
            first = [outside(node.inputs[0], node.outputs[0])] if node in settled else []
            for value in node.inputs[len(first) :]:
                made[value] = made.get(value) or outside(value, value)
            inputs = (*first, *(made[value] for value in node.inputs[len(first) :]))
            made.update(zip(node.outputs, replace(node, inputs=inputs).outputs, strict=True))
        leaving = [
            value
            for node in self._ordered(inside - settled)
            for value in node.outputs
            if self._leaves(value, inside, sealed)
        ]
        graph = Graph(
            tuple(Port(f"x{n}", stand_in) for n, (stand_in, _) in enumerate(feeds)),
            tuple(Port(f"y{n}", made[value]) for n, value in enumerate(leaving)),
            tuple(made[Value(sink)].node for sink in self.graph.sinks if sink in inside),
        )
        calls = [Call([v[fed] for _, fed in feeds], [v[value] for value in leaving]) for v in self.values]
        return Specimen(graph, calls, frozenset(node.name for node in settled)), [value.node for value in leaving]

    def _leaves(self, value: Value, inside: set[Node], sealed: bool) -> bool:
        if value in self._results:
            return True
        users = self.users[value]
        if sealed or value.node in self._fixed:  # nor is a shared weight made an output for other layers' sake
            return bool(users) and inside.isdisjoint(users)
        return not inside.issuperset(users)

    def _stand_in(self, value: Value, fed: Value) -> Value:
        node, arrays = value.node, [values[fed] for values in self.values]
        if isinstance(node.op, Constant) or (isinstance(node.op, Parameter) and fed == value):
            return value
        name = f"{node.name}:{value.port}" + "/quantised" * (fed != value)
        if node not in self._varying and all(np.array_equal(arrays[0], other) for other in arrays[1:]):
            return constant(name, arrays[0], value.dtype)
        return parameter(name, value.dtype, self._shape(fed, arrays))

    def _shape(self, value: Value, arrays: Sequence[np.ndarray]) -> DeclaredShape:
        if len({array.ndim for array in arrays}) > 1:
            return None
        declared = self._inferred.declared(value)
        if declared is None or len(declared) != arrays[0].ndim:
            return (Extent(),) * arrays[0].ndim
        return tuple(dim if all(a.shape[n] == dim for a in arrays) else Extent() for n, dim in enumerate(declared))

    def _can_settle(self, node: Node, inside: set[Node]) -> bool:
        """Whether it is a quantiser at the cut's head that gives the same result when fed that result."""
        if node.op.type_name not in QUANTISERS or node not in self._varying or node.inputs[0].node in inside:
            return False
        if inside.isdisjoint(self.users[result := node.outputs[0]]):
            return False
        for values in self.values:
            (again,) = run_reference(node.op, [HostTensor(values[v], v.dtype) for v in (result, *node.inputs[1:])])
            if not np.array_equal(again.array(), values[result]):
                return False
        return True

    def _closure(self, roots: Iterable[Node], among: set[Node]) -> list[Node]:
        pending = list(found := set(roots))
        while pending:
            for value in pending.pop().inputs:
                if value.node in among and value.node not in found and is_layer(value.node):
                    found.add(value.node)
                    pending.append(value.node)
        return self._ordered(found)

    def _ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)
