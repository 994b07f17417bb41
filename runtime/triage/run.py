"""One triage, from the request to the result and the bundle."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.signature import Signature, admits
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff.noise import narrow_precision
from twinfer.runtime.diff.request import REFERENCE, DiffRequest
from twinfer.runtime.diff.steps import StepPlan
from twinfer.runtime.diff.sweep import NOTHING_TO_VARY, SweptInputs, plan_sweep
from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.graph import Extent, Graph
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.anonymise import anonymise
from twinfer.runtime.triage.bodies import has_bodies, search_bodies
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.depth import measure
from twinfer.runtime.triage.faults import describe, examine, reproduce
from twinfer.runtime.triage.flakiness import measure_flakiness
from twinfer.runtime.triage.locate import Locator, Suspects
from twinfer.runtime.triage.outlier import Dissent, check_baseline, check_expected
from twinfer.runtime.triage.precision import Ruin, find_first_overflow, mark_precise
from twinfer.runtime.triage.ranking import NO_HARM, RUINOUS, Harm, measure_harm
from twinfer.runtime.triage.regression import is_right, try_baseline
from twinfer.runtime.triage.result import DepthPoint, Fault, PrecisionAdvice, TriageResult
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.sequences import cut_short, find_variable, settle_steps
from twinfer.runtime.triage.shrink import shrink
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import BudgetError, Control, Failure, TrialRunner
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


class _Attempt(NamedTuple):
    plan: StepPlan
    whole: ReferenceCase
    extractor: SubgraphExtractor | None
    """A sequence has none yet, as only the steps up to its fault are worth keeping."""


def _as_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


class _Triage:
    def __init__(self, runner: TrialRunner, graph: Graph, request: DiffRequest) -> None:
        self._runner = runner
        self._request = request
        self._signature = Signature.of(graph)
        asked = dict.fromkeys(map(self._signature.output_index, request.outputs))
        self._asked = list(asked or range(len(graph.outputs)))
        self._graph = replace(graph, outputs=tuple(graph.outputs[n] for n in asked)) if asked else graph
        self._result = TriageResult("none", [], "", runner.info.id + runner.device.suffix)
        self._found: list[_Finding] = []
        self._whole: Failure | None = None
        self._extractor: SubgraphExtractor | None = None
        self._locator: Locator | None = None
        self._dissent: Dissent | None = None
        self._saw_rounding = False
        baseline = request.resolve_devices()[1]
        self._baseline = baseline if str(baseline) != REFERENCE and baseline != runner.device else None
        """This is the user's baseline, if it is a device other than the reference and the one under test."""

    def search(self) -> None:
        """Run the whole model, and locate the faults that the device makes."""
        runner = self._runner
        try:
            extractor = self._extractor = self._run_whole()
            if self._dissent and self._dissent.outlier == "reference":
                self._whole = self._result.first_mismatch_step = None
                return
            if is_suspect := runner.varies or self._request.repeat > 1:
                self._measure_flakiness()
            self._locate(extractor)
            if not is_suspect and runner.varies and self._measure_flakiness():  # some cut may have passed by chance
                self._found.clear()
                self._locate(extractor)
            if self._whole and not self._found and not self._saw_rounding:  # a result passed straight through
                self._record(Suspects(extractor.layers(), self._whole, []))
        except (BudgetError, DeadlineError):
            if not self._result.computed_in and not self._whole:
                raise DeadlineError("the budget was spent before the device had run the model once") from None
            self._result.complete = False
            self._note("The budget ended the search, so there may be fewer layers at fault, or more faults.")
            if self._locator and self._locator.narrowest:
                self._record(self._locator.narrowest)
            elif self._whole and not self._found:
                self._record(Suspects(self._whole.case.layers, self._whole, []))

    def _measure_flakiness(self) -> bool:
        if self._whole:
            self._runner.announce("measuring how often it fails")
            self._result.flakiness = measure_flakiness(self._runner, self._whole)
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
        for suspects in self._locator.faults(self._whole):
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

    def _run_whole(self) -> SubgraphExtractor:
        """Run the whole model. If it is right, try it once more after a call of other shapes and values."""
        runner, graph = self._runner, self._graph
        plan, whole, extractor = self._find_failing_inputs()
        if runner.precision and (runner.device.precision or "f32") not in (runner.precision, "default"):
            self._note(f"The device really computed in {runner.precision}, and was judged as that.")
        if runner.fallback_layers:
            self._note(f"The reference computed {runner.fallback_layers} layers in the device's place.")
        for doubt in plan.doubt():
            self._note(_as_sentence(doubt))
        if self._whole and self._whole.is_wrong:
            self._result.first_mismatch_step = self._whole.call
        self._dissent = self._check_other_side(whole)
        if extractor is None:
            return self._extract_steps(whole)
        inputs = plan.calls[0]
        if not (self._whole or graph.sinks or extractor.segments()) and (earlier := self._other_inputs(inputs)):
            with contextlib.suppress(InputError, BudgetError, DeadlineError):
                self._whole = runner.test(ReferenceCase(graph, [*ReferenceCase.of(graph, earlier).calls, *whole.calls]))
            if self._whole and is_rounding(self._whole):  # on inputs that the user did not ask about
                self._whole = None
            if self._whole:
                self._note("These inputs alone are right. The fault showed once another call was made first.")
                return SubgraphExtractor(graph, [earlier, inputs], runner.deadline)
        return extractor

    def _find_failing_inputs(self) -> _Attempt:
        """Run the model on its inputs, or on a sweep's until one set fails. If none does, return the first."""
        runner, graph = self._runner, self._graph
        runner.announce("running the reference")
        reference = ReferenceDevice().compile(graph)
        signature = replace(self._signature, outputs=tuple(self._signature.outputs[n] for n in self._asked))
        plans = plan_sweep(graph, signature, self._request, lambda x: reference.run(x, None, runner.deadline).outputs)
        usual, tried = self._attempt(next(plans)), 1
        for plan in () if self._whole else plans:
            attempt, tried = self._attempt(plan), tried + 1
            if self._whole:
                self._note(f"The sweep found the fault with {SweptInputs.of(plan)}, after {tried - 1} that matched.")
                return attempt
        if self._request.sweep and not self._whole:
            self._note(f"The sweep tried {tried} sets of inputs." if tried > 1 else _as_sentence(NOTHING_TO_VARY))
        return usual

    def _attempt(self, plan: StepPlan) -> _Attempt:
        runner = self._runner
        extractor = SubgraphExtractor(self._graph, plan.calls, runner.deadline) if plan.is_single else None
        whole = extractor.whole(is_model=True) if extractor else settle_steps(self._graph, plan, runner.deadline)
        runner.announce("running the model")
        self._whole = runner.test(whole)
        self._result.computed_in = runner.precision
        return _Attempt(plan, whole, extractor)

    def _extract_steps(self, whole: ReferenceCase) -> SubgraphExtractor:
        """Return the values of the steps that the search needs. In a quantised model, those are all of them."""
        if self._whole:
            self._note(f"The model first fails at step {self._whole.call} of {len(whole.calls)}, counted from 0.")
            self._whole = cut_short(self._whole)
            calls = self._whole.case.calls
        else:
            is_quantised = any(Trait.QUANTISES in node.op.traits for node in whole.layers)
            calls = whole.calls if is_quantised else whole.calls[:1]
        return SubgraphExtractor(self._graph, [call.inputs for call in calls], self._runner.deadline)

    def name_variable(self) -> None:
        """Find the first variable that differs from the reference's."""
        if self._graph.sinks and self._extractor and self._whole and self._whole.is_wrong:
            self._runner.announce("comparing the variables")
            with contextlib.suppress(BudgetError):
                if found := find_variable(self._runner, self._extractor):
                    self._result.variable = found
                    self._note(f"The first variable to differ is {found.id!r}, at step {found.step}.")

    def _check_other_side(self, whole: ReferenceCase) -> Dissent | None:
        """Check what the user compared the device with, straight after the device's own run."""
        if self._baseline:
            return check_baseline(self._runner, self._baseline, whole, self._whole is None)
        specs = self._signature.outputs
        named = {specs[self._signature.output_index(name)].name: array for name, array in self._request.expected}
        expected = {n: named[port.name] for n, port in enumerate(self._graph.outputs) if port.name in named}
        return check_expected(self._runner, whole, expected, self._whole)

    def _other_inputs(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Return inputs with one more in each dynamic batch. Integers are repeated, so as to stay the caller's own."""
        others = []
        for spec, array in zip(self._signature.inputs, inputs, strict=True):
            first = spec.shape[0] if spec.shape else None
            grows = isinstance(first, Extent) and admits(first, len(array) + 1)
            other = np.concatenate([array, array[:1]]) if grows else array
            flipped = spec.dtype.is_float and other.size > 8
            others.append(np.flip(other).copy() if flipped else other)
        return others if any(a is not b for a, b in zip(others, inputs, strict=True)) else None

    def _note(self, sentence: str) -> None:
        self._result.notes.append(sentence)

    def _record(self, suspects: Suspects) -> Fault:
        self._found.append(_Finding(describe(suspects.layers, suspects.failure), suspects))
        return self._found[-1].fault

    def rank(self) -> None:
        """Put first the faults that do most to the outputs that the user saw."""
        if not (whole := self._whole) or len(self._found) < 2:
            return
        harms: dict[int, Harm] = {}
        with contextlib.suppress(BudgetError):
            for fault, suspects, _ in self._found[:_MOST_RANKED]:
                self._runner.check()
                harms[id(fault)] = measure_harm(suspects, whole) if suspects else RUINOUS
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
        if not self._whole or not (ruin := Ruin.of(self._whole)) or not self._result.complete:
            return
        self._runner.announce("finding the layers that need f32")
        if fault := ruin.blame(self._runner.check, is_sole_suspect=not self._found):
            self._found.append(_Finding(fault, None))
        elif not self._found:
            self._record(Suspects(self._whole.case.layers, self._whole, []))
            self._note("The output is ruined, but neither a shorter cut nor honest rounding shows why.")

    def advise(self) -> None:
        """Say what to keep in f32 and which option mends the model, and try both on the device."""
        runner, whole = self._runner, self._whole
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
        if self._extractor and (self._whole is None or self._whole.is_wrong):
            self._runner.announce("measuring the error along the depth")
            with contextlib.suppress(BudgetError):
                return measure(self._runner, self._extractor, [finding.fault for finding in self._found])
        return []

    def result(self) -> TriageResult:
        result, dissent = self._result, self._dissent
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
