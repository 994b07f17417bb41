"""How far the device is from the reference along the network, with each layer fed the device's own values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from twinfer.runtime.diff.bounds import Tolerance
from twinfer.runtime.diff.compare import compare
from twinfer.runtime.graph import Node, Port, Value
from twinfer.runtime.triage.result import DepthPoint, Fault
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import TrialRunner

_SPREAD = 48
_FAULTS_WATCHED = 12


def measure(runner: TrialRunner, extractor: SubgraphExtractor, faults: Sequence[Fault]) -> list[DepthPoint]:
    """Run one trial with a sample of the layers as outputs. The result is empty if the device cannot run that."""
    layers = extractor.layers()
    watched = [Value(node) for node in _choose_layers(layers, faults)]
    if not watched:
        return []
    graph = replace(extractor.graph, outputs=tuple(Port(f"y{n}", value) for n, value in enumerate(watched)))
    case, asked = extractor.replay(graph), runner.tolerance
    calls = case.calls
    runner.tolerance = Tolerance()  # a trial keeps the outputs only if they differ
    try:
        failure = runner.test(case)
    finally:
        runner.tolerance = asked
    if failure and not failure.is_wrong:
        return []
    last, points = calls[-1], []
    positions = {node: number for number, node in enumerate(layers)}
    for n, (value, actual) in enumerate(zip(watched, failure.outputs[-1] if failure else last.expected, strict=True)):
        found = compare("", actual, last.expected[n], asked or case.bound(len(calls) - 1, n, actual, runner.precision))
        error = (found.relative_l2 or 0.0) if found.match else found.relative_l2
        points.append(DepthPoint(value.node.name, value.node.op.type_name, positions[value.node], error, found.match))
    return points


def _choose_layers(layers: list[Node], faults: Sequence[Fault]) -> list[Node]:
    """Choose an even spread and both sides of each fault, but not its inside, where an output undoes a fusion."""
    chosen = {*layers[:: len(layers) // _SPREAD + 1], *layers[-1:]}
    inside: set[Node] = set()
    for fault in faults[:_FAULTS_WATCHED]:
        names = set(fault.layers)
        blamed = {node for node in layers if node.name in names}
        feeding = {value.node for node in blamed for value in node.inputs}
        chosen |= blamed | feeding
        inside |= blamed & feeding
    return [node for node in layers if node in chosen and node not in inside and node.outputs]
