"""Searches for the layers to keep in f32, by ddmin on the device itself.

A simulation would not do: a plugin fuses layers, drops the marks of some, and keeps others in f32 unasked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from twinfer.runtime.diff.bounds import RUINED, Tolerance, measure_damage
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.graph import ControlFlowOp, Graph, Node
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.ddmin import ddmin
from twinfer.runtime.triage.precision import mark_precise
from twinfer.runtime.triage.trials import Failure, TrialRunner
from twinfer.runtime.wording import count_of

MENDED = RUINED / 4
"""The search aims for a relative error below this, so that other inputs have room before they are ruined."""


def list_candidates(graph: Graph) -> list[str]:
    """Return the layers that touch floats and have no mark, in the order in which the search tries to drop them.

    Constants go first and then the last layers, so that the layer that makes a bad value is kept before its reader.
    """
    nodes = [
        node
        for node in _walk(graph)
        if not node.precise and any(value.dtype.is_float for value in (*node.inputs, *node.outputs))
    ]
    leaves = [node.name for node in nodes if not node.inputs]
    return list(dict.fromkeys([*leaves, *(node.name for node in reversed(nodes))]))


def sort_by_position(graph: Graph, names: Sequence[str]) -> list[str]:
    wanted = set(names)
    return list(dict.fromkeys(node.name for node in _walk(graph) if node.name in wanted))


def _walk(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        for body in node.op.bodies if isinstance(node.op, ControlFlowOp) else ():
            yield from _walk(body)
        yield node


class MarkSearch:
    """Holds every marked model to the bounds of the unmarked one, which are measured once."""

    def __init__(self, runner: TrialRunner, graph: Graph, tolerance: Tolerance | None) -> None:
        self._runner, self._graph, self._tolerance = runner, graph, tolerance
        self.cases: list[ReferenceCase] = []
        """The marks must mend all of these."""
        self.target = MENDED
        self.kept: list[str] | None = None
        """This is the smallest set so far that mends the cases."""

    def run(self, candidates: list[str]) -> None:
        """Leave a minimal set in `kept`, or None if even all the candidates do not mend the cases."""
        self.kept = None
        if self._mends(candidates):
            ddmin(candidates, self._mends)

    def are_marks_ignored(self, candidates: list[str]) -> bool:
        """Tell whether the device gives the very same outputs with all of these marked as with none."""
        outputs = []
        for names in ([], candidates):
            self._try(self.cases[0], names)
            outputs.append(self._runner.outputs)
        return bool(outputs[0]) and len(outputs[0]) == len(outputs[1]) and all(map(agree, *outputs))

    def _mends(self, names: list[str]) -> bool:
        self._runner.announce(f"keeping {count_of(len(names), 'layer')} in f32")
        if not names or not all(self._is_good(case, self._try(case, names)) for case in self.cases):
            return False
        self.kept = names
        return True

    def _try(self, case: ReferenceCase, names: list[str]) -> Failure | None:
        """Return every difference from the reference, or under the caller's own tolerance every one beyond that."""
        self._runner.tolerance = self._tolerance or Tolerance()
        try:
            return self._runner.test(replace(case, graph=mark_precise(self._graph, set(names))))
        finally:
            self._runner.tolerance = self._tolerance

    def _is_good(self, case: ReferenceCase, failure: Failure | None) -> bool:
        if failure is None:
            return True
        if self._tolerance or not failure.is_wrong:
            return False
        for mismatch in failure.mismatches:
            actual, expected = failure.sides(mismatch)
            if measure_damage(actual, expected) > self.target:
                return False
            if not agree(actual, expected, case.bound(mismatch.call, mismatch.output, actual, failure.precision)):
                return False
        return True
