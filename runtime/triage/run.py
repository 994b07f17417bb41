"""One triage, from the request to the result and the bundle."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.noise import narrow_precision
from twinfer.runtime.diff.request import DiffRequest
from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.graph import Graph
from twinfer.runtime.triage.anonymise import anonymise
from twinfer.runtime.triage.bodies import has_bodies, search_bodies
from twinfer.runtime.triage.depth import measure
from twinfer.runtime.triage.faults import describe, examine, reproduce
from twinfer.runtime.triage.flakiness import measure_flakiness
from twinfer.runtime.triage.locate import Locator, Suspects
from twinfer.runtime.triage.precision import Ruin, find_first_overflow, mark_precise
from twinfer.runtime.triage.ranking import NO_HARM, RUINOUS, Harm, measure_harm
from twinfer.runtime.triage.regression import is_right, try_baseline
from twinfer.runtime.triage.result import DepthPoint, Fault, PrecisionAdvice, TriageResult
from twinfer.runtime.triage.sequences import find_variable
from twinfer.runtime.triage.shrink import shrink
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import BudgetError, Control, Failure, TrialRunner
from twinfer.runtime.triage.whole_model import WholeModel
from twinfer.runtime.triage.workaround import find_workaround
from twinfer.runtime.workers import DisposableWorkers

DEFAULT_BUDGET = 900.0
DEFAULT_TIMEOUT = 180.0

_MOST_REPRODUCERS = 5
_MOST_RANKED = 12
_SEARCH_SHARE = 0.8
"""The search may take this share of the budget. The rest is kept for shrinking."""
_CLEAN = {
    "none": "The device agrees with the reference.",
    "rounding": "The outputs differ, but each step is within its bound: the error only accumulates.",
}


def device_of(request: DiffRequest) -> DeviceId:
    """Return the one device under test, with its options."""
    if len(request.devices) != 1:
        raise InputError(f"triage takes one device, not {len(request.devices)}")
    return request.resolve_devices()[0][request.devices[0]]


def triage(
    graph: Graph,
    request: DiffRequest,
    workers: DisposableWorkers,
    bundle: Path | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    synthetic: bool = False,
    depth: bool = False,
    control: Control | None = None,
) -> TriageResult:
    """Run a triage, and write its reproducers to `bundle`. The request's timeout is for one trial on the device."""
    started = time.monotonic()
    with TrialRunner.open(
        workers, device_of(request), control or Control(), budget * _SEARCH_SHARE, request.timeout
    ) as runner:
        runner.tolerance, runner.repeats = request.tolerance, request.repeat
        work = _Triage(runner, graph, request)
        work.search()
        runner.deadline += budget * (1 - _SEARCH_SHARE)
        work.name_variable()
        work.blame_precision()
        work.rank()
        work.compare_with_baseline()
        work.advise()
        if bundle:
            work.write_reproducers(bundle, synthetic)
        points = work.depth() if depth else []
        return replace(work.result(), depth=points, seconds=time.monotonic() - started)


class _Finding(NamedTuple):
    fault: Fault
    suspects: Suspects | None
    """These layers fail on the device. A finding of precision has none, as the device is not at fault."""
    inner: Failure | None = None
    """This part of the suspect's body fails too, and is what the fault describes."""


class _Triage:
    def __init__(self, runner: TrialRunner, graph: Graph, request: DiffRequest) -> None:
        self._runner = runner
        self._request = request
        self._result = TriageResult("none", [], "", runner.info.id + runner.device.suffix)
        self._found: list[_Finding] = []
        self._model = WholeModel(runner, graph, request, self._result)
        self._graph = self._model.graph
        self._baseline = self._model.baseline
        self._extractor: SubgraphExtractor | None = None
        self._locator: Locator | None = None
        self._saw_rounding = False

    def search(self) -> None:
        """Run the whole model, and locate the faults that the device makes."""
        runner = self._runner
        try:
            extractor = self._extractor = self._model.run()
            if self._model.dissent and self._model.dissent.outlier == "reference":
                self._model.failure = self._result.first_mismatch_step = None
                return
            if is_suspect := runner.varies or self._request.repeat > 1:
                self._measure_flakiness()
            self._locate(extractor)
            if not is_suspect and runner.varies and self._measure_flakiness():  # some cut may have passed by chance
                self._found.clear()
                self._locate(extractor)
            if self._model.failure and not self._found and not self._saw_rounding:  # a result passed straight through
                self._record(Suspects(extractor.layers(), self._model.failure, []))
        except (BudgetError, DeadlineError):
            if not self._result.computed_in and not self._model.failure:
                raise DeadlineError("the budget was spent before the device had run the model once") from None
            self._result.complete = False
            self._note("The budget ended the search, so there may be fewer layers at fault, or more faults.")
            if self._locator and self._locator.narrowest:
                self._record(self._locator.narrowest)
            elif self._model.failure and not self._found:
                self._record(Suspects(self._model.failure.case.layers, self._model.failure, []))

    def _measure_flakiness(self) -> bool:
        if self._model.failure:
            self._runner.announce("measuring how often it fails")
            self._result.flakiness = measure_flakiness(self._runner, self._model.failure)
        if found := self._result.flakiness:
            self._note(
                f"The fault is flaky: {found.failed} of {found.runs} further runs failed, so each trial had to pass "
                f"{found.repeats} runs."
            )
        return found is not None

    def _locate(self, extractor: SubgraphExtractor) -> None:
        runner = self._runner
        self._locator = Locator(runner, extractor)
        runner.announce("locating")
        for suspects in self._locator.faults(self._model.failure):
            outer = self._record(suspects)  # it stands if the budget ends in its bodies
            if inner := list(search_bodies(runner, extractor, suspects)):
                self._found.pop()
            else:
                examine(runner, outer, suspects.failure)
            for inside, found in inner:
                fault = replace(describe(found.layers, found.failure), inside=inside)
                self._found.append(_Finding(fault, suspects, found.failure))
                examine(runner, fault, found.failure)
            if has_bodies(suspects) and not inner:
                self._note(f"No body of {outer.layers[0]!r} fails when run alone, so that layer is blamed as a whole.")
        self._saw_rounding = self._locator.saw_rounding
        if self._locator.left_some:
            self._note("The search stopped after several faults of the same ops. The other layers still fail.")

    def name_variable(self) -> None:
        """Find the first variable that differs from the reference's."""
        if self._graph.sinks and self._extractor and self._model.failure and self._model.failure.is_wrong:
            self._runner.announce("comparing the variables")
            with contextlib.suppress(BudgetError):
                if found := find_variable(self._runner, self._extractor):
                    self._result.variable = found
                    self._note(f"The first variable to differ is {found.id!r}, at step {found.step}.")

    def _note(self, sentence: str) -> None:
        self._result.notes.append(sentence)

    def _record(self, suspects: Suspects) -> Fault:
        self._found.append(_Finding(describe(suspects.layers, suspects.failure), suspects))
        return self._found[-1].fault

    def rank(self) -> None:
        """Put first the faults that do most to the outputs that the user saw."""
        if not (whole := self._model.failure) or len(self._found) < 2:
            return
        harms: dict[int, Harm] = {}
        seen_at = token.position if (token := self._result.wrong_token) else whole.call
        with contextlib.suppress(BudgetError):
            for fault, suspects, _ in self._found[:_MOST_RANKED]:
                self._runner.check()
                harms[id(fault)] = measure_harm(suspects, whole, seen_at) if suspects else RUINOUS
        self._found.sort(key=lambda finding: harms.get(id(finding.fault), NO_HARM), reverse=True)

    def compare_with_baseline(self) -> None:
        """Try each fault on the user's baseline, and put first those that it does not have."""
        if not self._baseline:
            return
        self._runner.announce(f"trying the faults on {self._baseline}")
        for fault, suspects, inner in self._found[:_MOST_RANKED]:
            if suspects:
                fault.baseline = try_baseline(self._runner, self._baseline, (inner or suspects.failure).case)
        self._found.sort(key=lambda finding: not is_right(finding.fault.baseline))

    def blame_precision(self) -> None:
        """If the device leaves an output useless, find out whether honest rounding does that too, and where."""
        if not self._model.failure or not (ruin := Ruin.of(self._model.failure)) or not self._result.complete:
            return
        self._runner.announce("finding the layers that need f32")
        if fault := ruin.blame(self._runner.check, is_sole_suspect=not self._found):
            self._found.append(_Finding(fault, None))
        elif not self._found:
            self._record(Suspects(self._model.failure.case.layers, self._model.failure, []))
            self._note("The output is ruined, but neither a shorter cut nor honest rounding shows why.")

    def advise(self) -> None:
        """Say what to keep in f32 and which option mends the model, and try both on the device."""
        runner, whole = self._runner, self._model.failure
        faults = [finding.fault for finding in self._found]
        with contextlib.suppress(BudgetError):
            if self._extractor and (precision := narrow_precision(self._result.computed_in or runner.device.precision)):
                names = {name for fault in faults if "reduced precision" in fault.needs for name in fault.layers}
                layers = [node for node in self._graph.nodes if node.name in names]
                overflow = find_first_overflow(layers, self._extractor.values[-1], precision)
                advice = self._result.precision = PrecisionAdvice(overflow, [node.name for node in layers])
                if names and whole:
                    advice.mends = not runner.test(replace(whole.case, graph=mark_precise(self._graph, names)))
            if faults and whole:
                self._result.workaround = find_workaround(runner, whole)
        for fault in faults:
            fault.workaround = self._result.workaround

    def write_reproducers(self, bundle: Path, synthetic: bool) -> None:
        """Write one reproducer for each kind of fault, however many layers have it."""
        runner, places = self._runner, dict[object, str]()
        for fault, suspects, inner in self._found:
            kind = (*fault.ops, fault.cause)
            if suspects and kind not in places and len(places) < _MOST_REPRODUCERS:
                runner.announce("shrinking")
                failure = inner or suspects.failure
                if source := self._shareable(failure) if synthetic else failure:
                    places[kind] = f"fault{len(places) + 1}" if places else "."
                    reproduce(runner, fault, self._shrink(fault, source), bundle / places[kind])
            fault.reproducer = places.get(kind)

    def _shrink(self, fault: Fault, failure: Failure) -> Failure:
        """Shrink a failure. One that the baseline does not have must stay so, or it could become an older fault."""
        runner, baseline = self._runner, self._baseline
        if not baseline or not fault.baseline:
            return shrink(runner, failure)
        if is_right(fault.baseline) and is_right(try_baseline(runner, baseline, failure.case)):
            return shrink(runner, failure, keeps=lambda small: is_right(try_baseline(runner, baseline, small.case)))
        small = shrink(runner, failure)
        fault.baseline = try_baseline(runner, baseline, small.case)
        return small

    def _shareable(self, failure: Failure) -> Failure | None:
        with contextlib.suppress(BudgetError):
            if found := anonymise(self._runner, failure):
                return found
        self._note("A fault could not be shown with synthetic weights and names, so it has no reproducer.")
        return None

    def depth(self) -> list[DepthPoint]:
        if self._extractor and (self._model.failure is None or self._model.failure.is_wrong):
            self._runner.announce("measuring the error along the depth")
            with contextlib.suppress(BudgetError):
                return measure(self._runner, self._extractor, [finding.fault for finding in self._found])
        return []

    def result(self) -> TriageResult:
        result, dissent = self._result, self._model.dissent
        result.faults = [finding.fault for finding in self._found]
        result.layers = list(dict.fromkeys(name for fault in result.faults for name in fault.layers))
        if result.faults:
            result.finding, result.explanation = result.faults[0].finding, result.faults[0].explanation
            result.outlier = None if dissent else "device"
        else:
            result.finding = "rounding" if self._saw_rounding else "none"
            result.explanation = _CLEAN[result.finding]
        if dissent and dissent.outlier and not result.faults:
            result.outlier, result.explanation = dissent
        elif dissent:
            self._note(dissent.sentence)
        result.options = dict(self._runner.device.options)
        result.varies = self._runner.varies
        result.trials = self._runner.trials
        return result
