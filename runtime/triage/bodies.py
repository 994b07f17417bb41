"""Follows a fault into the body of a Loop, a TensorIterator or an If, by running that body as a model of its own."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from twinfer.runtime.devices.reference import Adjust, ReferenceMachine
from twinfer.runtime.errors import OperandError, TwinferError
from twinfer.runtime.graph import ControlFlowOp, Graph, Node
from twinfer.runtime.op import Held
from twinfer.runtime.triage.case import ReferenceCall, ReferenceCase
from twinfer.runtime.triage.locate import Locator, Suspects
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import TrialRunner

_ITERATIONS_KEPT = 128
"""Of a long loop, this many iterations from each end are tried."""


class InnerFault(NamedTuple):
    inside: list[str]
    """These layers enclose the suspects, the outermost first."""
    suspects: Suspects


def search_bodies(runner: TrialRunner, extractor: SubgraphExtractor, outer: Suspects) -> Iterator[InnerFault]:
    """Yield the faults inside a lone control flow layer. There are none if its bodies are right on their own."""
    if not has_bodies(outer):
        return
    (node,), blamed = outer.layers, set[tuple[str, ...]]()
    for body, calls in _record_calls(node, extractor, runner.deadline).items():
        failure = runner.test(ReferenceCase(body, calls))
        if not failure or failure.status != outer.failure.status:
            continue
        inner = SubgraphExtractor(body, [calls[failure.call].inputs], runner.deadline)
        if not (alone := runner.test(inner.whole())):
            continue
        for suspects in Locator(runner, inner).faults(alone):
            for inside, found in list(search_bodies(runner, inner, suspects)) or [InnerFault([], suspects)]:
                # A body whose carried values change shape is met again as another graph.
                if (names := (*inside, *(layer.name for layer in found.layers))) not in blamed:
                    blamed.add(names)
                    yield InnerFault([node.name, *inside], found)


def has_bodies(suspects: Suspects) -> bool:
    return len(suspects.layers) == 1 and isinstance(suspects.layers[0].op, ControlFlowOp)


def _record_calls(node: Node, extractor: SubgraphExtractor, deadline: float) -> dict[Graph, list[ReferenceCall]]:
    """Return the calls that the reference makes to each of a layer's bodies."""
    recorder = _Recorder(deadline)
    with contextlib.suppress(TwinferError, OperandError):
        for values in extractor.values:
            recorder.apply(node.op, *(recorder.hold(values[value], value.dtype) for value in node.inputs))
    return {body: [*first, *last] for body, (first, last) in recorder.calls.items() if not body.sinks}


class _Recorder(ReferenceMachine):
    def __init__(self, deadline: float) -> None:
        super().__init__({}, deadline)
        self.calls: dict[Graph, tuple[list[ReferenceCall], deque[ReferenceCall]]] = {}

    def call(self, graph: Graph, *inputs: Held, adjust: Adjust | None = None) -> list[Held]:
        results = ReferenceMachine(self.state, self.deadline).call(graph, *inputs, adjust=adjust)
        first, last = self.calls.setdefault(graph, ([], deque(maxlen=_ITERATIONS_KEPT)))
        call = ReferenceCall([held.array() for held in inputs], [held.array() for held in results])
        (first if len(first) < _ITERATIONS_KEPT else last).append(call)
        return results
