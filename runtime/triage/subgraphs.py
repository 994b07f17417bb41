"""Cuts some layers out of a model, to be fed with the baseline's values.

A cut changes as little around its layers as it can, since a fault may need a fusion, a layout or a dynamic
shape: weights stay constants, dynamic dimensions stay dynamic, and only values that leave the cut are outputs.
A variable stays only if its ReadValue, its Assign and the layer that feeds that all do. Otherwise the cut is fed the
state that the baseline had.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, Parameter, constant, parameter
from twinfer.runtime.diff.noise import varying
from twinfer.runtime.diff.variables import variable_of
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Port, Value
from twinfer.runtime.interpreter import HostTensor, run_reference
from twinfer.runtime.ir.mapping import map_file
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCall, ReferenceCase, is_layer
from twinfer.runtime.triage.recording import find_fixed, record_calls

_MAPPED_ABOVE = 1 << 20


class SubgraphExtractor:
    def __init__(self, graph: Graph, calls: Sequence[Sequence[np.ndarray]], deadline: float | None = None) -> None:
        self.graph = graph
        # An Assign comes straight after its input, so that bisection seldom parts it from its ReadValue.
        order = {node: float(number) for number, node in enumerate(graph.nodes)}
        self.position = order | {sink: order[sink.inputs[0].node] + 0.5 for sink in graph.sinks}
        self._partners: dict[str | None, list[Node]] = defaultdict(list)
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self._fixed = find_fixed(graph)
        for node in graph.nodes:
            if (variable := variable_of(node)) is not None:
                self._partners[variable].append(node)
            for value in node.inputs:
                self.users[value].append(node)
        self._inferred, self._varying = infer(graph), varying(graph)
        self._results = {port.value for port in graph.outputs}
        self.values = record_calls(graph, calls, self._fixed, deadline)
        """This gives, for each call, the reference's value of everything."""

    def whole(self, is_model: bool = False) -> ReferenceCase:
        return self.replay(self.graph, is_model)

    def replay(self, graph: Graph, is_model: bool = False) -> ReferenceCase:
        """Return the case of the whole model, or of the model with other values as its outputs."""
        calls = [
            ReferenceCall([v[p.value] for p in graph.inputs], [v[p.value] for p in graph.outputs]) for v in self.values
        ]
        return ReferenceCase(graph, calls, is_model=is_model)

    def layers(self) -> list[Node]:
        """Return the layers in order, without those that only prepare a constant for another layer."""
        return [
            node
            for node in self._sort(self.graph.nodes)
            if is_layer(node) and (node not in self._fixed or self._results.intersection(node.outputs))
        ]

    def with_weights(self, layers: Iterable[Node]) -> list[Node]:
        """Add the layers that decompress their weights, since folding those away takes some faults with them."""
        return self._closure(layers, self._fixed)

    def upstream(self, node: Node, among: Collection[Node]) -> list[Node]:
        """Return the layers that lead to this one, in this call or through a variable from an earlier one."""
        found, roots = list[Node](), [node]
        while len(found) < len(found := self._closure(roots, set(among))):
            partners = (other for each in found for other in self._partners.get(variable_of(each), ()))
            roots = [*found, *(other for other in partners if other in among)]
        return found

    def segments(self) -> list[list[Node]]:
        """Split a quantised model into each quantiser or result, with all that leads to it from those before."""
        layers = self.layers()
        quantisers = {node for node in layers if Trait.QUANTISES in node.op.traits}
        if not quantisers:
            return []
        between, found = set(layers) - quantisers, []
        for end in layers:
            if end in quantisers or self._results.intersection(end.outputs):
                segment = self._closure([end], between)
                before = {value.node for node in segment for value in node.inputs} & quantisers
                found.append(self._sort({*segment, *before}))
        return found

    def cut(self, layers: Collection[Node], sealed: bool = False) -> tuple[ReferenceCase, list[Value]]:
        """Return the subgraph as a case, and the model's value behind each of its outputs.

        If `sealed`, a value that is used inside is no output, even though the model uses it elsewhere too.
        """
        inside, made = set(layers), dict[Value, Value]()
        for partners in self._partners.values():
            if not inside.issuperset([*partners, *self._list_writers(partners)]):
                inside.difference_update(partners)
        feeds: list[tuple[Value, Value]] = []
        settled = {node for node in inside if self._can_settle(node, inside)}

        def outside(value: Value, fed: Value) -> Value:
            stand_in = self._stand_in(value, fed)
            if isinstance(stand_in.node.op, Parameter):
                feeds.append((stand_in, fed))
            return stand_in

        for node in self._sort(inside):
            first = [outside(node.inputs[0], node.outputs[0])] if node in settled else []
            for value in node.inputs[len(first) :]:
                made[value] = made.get(value) or outside(value, value)
            inputs = (*first, *(made[value] for value in node.inputs[len(first) :]))
            made.update(zip(node.outputs, replace(node, inputs=inputs).outputs, strict=True))
        leaving = [
            value
            for node in self._sort(inside - settled)
            for value in node.outputs
            if self._leaves(value, inside, sealed)
        ]
        graph = Graph(
            tuple(Port(f"x{n}", stand_in) for n, (stand_in, _) in enumerate(feeds)),
            tuple(Port(f"y{n}", made[value]) for n, value in enumerate(leaving)),
            tuple(made[Value(sink)].node for sink in self.graph.sinks if sink in inside),
        )
        calls = [ReferenceCall([v[fed] for _, fed in feeds], [v[value] for value in leaving]) for v in self.values]
        return ReferenceCase(graph, calls, frozenset(node.name for node in settled)), leaving

    def _list_writers(self, partners: Sequence[Node]) -> list[Node]:
        """Return the layers that make a variable's next value.

        OpenVINO's CPU plugin can be wrong where an input goes straight to an Assign. A cut that made it so would show
        a fault that the model does not have.
        """
        writers = (node.inputs[0].node for node in partners if node in self.graph.sinks)
        return [node for node in writers if is_layer(node) and node not in self._fixed]

    def _leaves(self, value: Value, inside: set[Node], sealed: bool) -> bool:
        if value in self._results:
            return True
        users = self.users[value]
        if sealed or value.node in self._fixed:  # nor is a shared weight made an output for other layers' sake
            return bool(users) and inside.isdisjoint(users)
        return not inside.issuperset(users)

    def _stand_in(self, value: Value, fed: Value) -> Value:
        node = value.node
        if isinstance(node.op, Constant) or (isinstance(node.op, Parameter) and fed == value):
            return value
        name = f"{node.name}:{value.port}" + "/quantised" * (fed != value)
        if fed.node in self._fixed:
            return _map_constant(name, self.values[0][fed], value.dtype)
        arrays = [values[fed] for values in self.values]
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
        """Return whether it is a quantiser at the cut's head that gives the same result when fed that result."""
        if Trait.QUANTISES not in node.op.traits or node not in self._varying or node.inputs[0].node in inside:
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
        return self._sort(found)

    def _sort(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)


def _map_constant(name: str, array: np.ndarray, dtype: DType) -> Value:
    """Return a constant whose bytes, if they are many, are in a file. Each fault that is found keeps its cut."""
    op = Constant.of(array, dtype)
    if dtype is not DType.string and op.data.nbytes > _MAPPED_ABOVE:
        with tempfile.TemporaryFile(prefix="twinfer-") as file:
            file.write(op.data.data)
            file.flush()
            op = replace(op, data=map_file(file))
    return Value(Node(name, op))
