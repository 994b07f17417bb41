"""Finds where errors are made: the fewest layers that fail when fed the baseline's values.

The search bisects while one half fails alone, and then minimises by delta debugging (ddmin).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from twinfer.runtime.graph import Node, Value
from twinfer.runtime.triage.ddmin import ddmin
from twinfer.runtime.triage.explain import control_fails, is_wide
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import Failure, TrialRunner

_FINE_SPLIT = 16
"""Where a failure costs a new process or a long wait, many trials that pass are cheaper than a few that fail."""
_MOST_ALIKE = 3
_MANY_TRIALS = 250
"""Every block of a model may have one fault that spans several layers, and each would cost a long search of its own."""


@dataclass(frozen=True)
class Suspects:
    """Layers that fail together, and how."""

    layers: list[Node]
    failure: Failure
    exposed: list[Value]
    """These are the model's values behind the case's outputs."""


class Locator:
    def __init__(self, runner: TrialRunner, extractor: SubgraphExtractor) -> None:
        self._runner, self._extractor = runner, extractor
        self._tried: dict[tuple[frozenset[Node], tuple[Value, ...]], Suspects | None] = {}
        self._cleared: set[Node] = set()
        self.narrowest: Suspects | None = None
        """The search for the next fault has got this far, which is kept in case the budget ends it."""
        self.saw_rounding = False
        self.left_some = False
        """Other layers still failed when the search stopped, after several faults of the same ops."""

    def faults(self, whole: Failure | None) -> Iterator[Suspects]:
        """Yield each fault. One that is found is left out, so its layers' outputs come from the baseline."""
        extractor = self._extractor
        segments = extractor.segments()
        if whole and (not segments or not whole.is_wrong):
            yield from self._search(extractor.layers(), whole)
        for segment in segments:
            yield from self._search(segment, None)
        if whole and segments and whole.is_wrong and not self._cleared:  # it may span several segments
            yield from self._search(extractor.layers(), whole)

    def _search(self, layers: list[Node], whole: Failure | None) -> Iterator[Suspects]:
        remaining = [node for node in layers if node not in self._cleared]
        results = [port.value for port in self._extractor.graph.outputs]
        suspects = Suspects(layers, whole, results) if whole and remaining == layers else self._test(remaining)
        kinds = Counter[frozenset[str]]()
        # A model that runs shows that the device can run its layers: a cut that it refuses says nothing about them.
        while suspects and (suspects.failure.is_wrong or (whole and not whole.is_wrong)):
            if max(kinds.values(), default=0) >= _MOST_ALIKE and self._runner.trials > _MANY_TRIALS:
                self.left_some = True
                return
            found, is_fault = self._narrow(suspects)
            self.narrowest = None
            if is_fault:
                kinds[frozenset(node.op.type_name for node in found.layers)] += len(found.layers) > 1
                yield found
                self._clear(found)
                yield from self._try_same_op(found, remaining)
            self.saw_rounding |= not is_fault
            left = [node for node in remaining if node not in self._cleared and node not in found.layers]
            if left == remaining:  # the fault is in preparing a weight, which every cut of its user brings along
                used = {
                    user for node in found.layers for value in node.outputs for user in self._extractor.users[value]
                }
                left = [node for node in remaining if not used.intersection(self._extractor.with_weights([node]))]
            suspects = self._test(left) if left != remaining else None
            remaining = left

    def _try_same_op(self, found: Suspects, layers: Sequence[Node]) -> Iterator[Suspects]:
        """Try each other use of a faulty op, which is often faulty too. That costs less than a search for each."""
        if len(found.layers) > 1:
            return
        kind = found.layers[0].op.type_name
        others = [node for node in layers if node.op.type_name == kind and node not in self._cleared]
        if not self._test(others):
            return
        for node in others:
            alone = node not in self._cleared and self._test([node], weights=False)
            if alone and alone.failure.status == found.failure.status and not self._is_rounding(alone):
                yield alone
                self._clear(alone)

    def _clear(self, found: Suspects) -> None:
        """Leave a fault out of the search, and with it the users of wide integers that the device cannot carry."""
        self._cleared.update(found.layers)
        pending = list(found.layers) if control_fails(self._runner, found.failure) else []
        while pending:
            for value in pending.pop().outputs:
                if is_wide(self._extractor.values[-1][value]):
                    pending += [user for user in self._extractor.users[value] if user not in self._cleared]
                    self._cleared.update(self._extractor.users[value])

    def _narrow(self, suspects: Suspects) -> tuple[Suspects, bool]:
        """Return the fewest layers that still fail, and whether that is a fault and not rounding."""
        self.narrowest = suspects
        while len(layers := self.narrowest.layers) > 1:
            failure, parts = self.narrowest.failure, _split(layers, 2)
            if failure.is_costly:
                parts = [*_split(layers, _FINE_SPLIT), *parts]
            elif failure.is_wrong and failure.precision:  # a fault that a half's noise hides may show in a short cut
                parts += _split(layers, _FINE_SPLIT)
            if not any(map(self._keeps, parts)):
                break
        if self._is_rounding(self.narrowest):
            return self.narrowest, False
        if len(self.narrowest.layers) > 1:
            self._trim()
            self._minimise(weights=True)
        with_weights = self._extractor.with_weights(self.narrowest.layers)
        self.narrowest = Suspects(with_weights, self.narrowest.failure, self.narrowest.exposed)
        self._minimise(weights=False)
        return self.narrowest, not self._is_rounding(self.narrowest)

    def _trim(self) -> None:
        """Narrow a fault that spans the middle: keep what leads to a wrong output, then bisect each end inward."""
        assert self.narrowest
        for mismatch in self.narrowest.failure.mismatches[:1]:
            self._keeps(self._extractor.upstream(self.narrowest.exposed[mismatch.output].node, self.narrowest.layers))
        self._bisect(lambda layers, count: layers[:count])
        self._bisect(lambda layers, count: layers[-count:])

    def _bisect(self, part: Callable[[list[Node], int], list[Node]]) -> None:
        assert self.narrowest
        layers = self.narrowest.layers
        too_few, enough = 0, len(layers)
        while enough - too_few > 1:
            count = (too_few + enough) // 2
            too_few, enough = (too_few, count) if self._keeps(part(layers, count), strictly=True) else (count, enough)

    def _minimise(self, weights: bool) -> None:
        assert self.narrowest
        ddmin(self.narrowest.layers, lambda layers: self._keeps(layers, weights, strictly=True))

    def _keeps(self, layers: list[Node], weights: bool = True, strictly: bool = False) -> bool:
        """Move on to these layers if they fail as the suspects do. Wrong values may also be a crash's cause."""
        assert self.narrowest
        # Dropping one user of a value makes it an output, which can undo a fusion with its other user.
        found = self._test(layers, weights) or (self._test(layers, weights, sealed=True) if strictly else None)
        target = self.narrowest.failure
        if not found or not (found.failure.is_wrong or found.failure.status == target.status):
            return False
        if (strictly or not target.is_wrong) and self._is_rounding(found):
            return False
        self.narrowest = found
        return True

    def _is_rounding(self, suspects: Suspects) -> bool:
        self._runner.check()
        return is_rounding(suspects.failure)

    def _test(self, layers: list[Node], weights: bool = True, sealed: bool = False) -> Suspects | None:
        inside = frozenset(self._extractor.with_weights(layers) if weights else layers)
        case, exposed = self._extractor.cut(inside, sealed)
        if (key := (inside, tuple(exposed))) not in self._tried:
            failure = self._runner.test(case) if exposed else None
            self._tried[key] = Suspects(layers, failure, exposed) if failure else None
        found = self._tried[key]
        return found and Suspects(layers, found.failure, found.exposed)


def _split(layers: list[Node], parts: int) -> list[list[Node]]:
    size = -(-len(layers) // parts)
    return [layers[start : start + size] for start in range(0, len(layers), size)]
