"""Runs a diff: settles the inputs, runs each device, has its outputs judged, and says what the verdict is worth."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import caveats
from twinfer.runtime.diff.answers import AnswerJudge
from twinfer.runtime.diff.execution import Calls, DeviceRunner, Trace, query_variables
from twinfer.runtime.diff.prompt import prompt_of
from twinfer.runtime.diff.report import EXPECTED, DeviceResult, DiffReport, PartedVariable
from twinfer.runtime.diff.request import REFERENCE, DiffRequest
from twinfer.runtime.diff.sequence_judge import SequenceJudge, Tally
from twinfer.runtime.diff.simulation import RoundedModel, Rounding
from twinfer.runtime.diff.steps import StepPlan
from twinfer.runtime.diff.sweep import NOTHING_TO_VARY, SweptInputs, plan_sweep
from twinfer.runtime.diff.variables import expose_variables
from twinfer.runtime.errors import DeviceError, InputError
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.workers import DisposableWorkers, ModelFiles, ModelSource, RoutedSource

_REFERENCE_ID = DeviceId.parse(REFERENCE)


def diff(
    model: ModelSource,
    request: DiffRequest,
    workers: DisposableWorkers,
    progress: Progress | None = None,
    signature: Signature | None = None,
) -> DiffReport:
    """Compare the devices, and raise InputError for a bad request. Whatever the devices do is in the report."""
    graph = model.read()
    signature = signature or Signature.of(graph)
    trim = prompt.trim_outputs if (prompt := prompt_of(request)) else None
    runner = DeviceRunner(workers, signature.stateful, request.timeout, progress, trim)
    work = _Diff(model, graph, signature, request, runner)
    plans = plan_sweep(graph, signature, request, work.try_inputs)
    report = work.report(usual := next(plans))
    if not request.sweep:
        return report
    swept = [SweptInputs.of(usual)]
    for plan in plans if report.verdict == "match" else ():
        other = work.report(plan)
        if any(result.comparisons for result in other.results) or _has_failed(other):
            swept.append(SweptInputs.of(plan))
        if _has_failed(other):
            return replace(other, swept=tuple(swept))
    doubts = (NOTHING_TO_VARY,) if len(swept) == 1 and report.verdict == "match" else ()
    return replace(report, swept=tuple(swept), warnings=report.warnings + doubts)


def _has_failed(report: DiffReport) -> bool:
    """Tell whether a device is wrong, or gave no result where the baseline gave one."""
    named = DeviceId.parse(report.baseline)
    baseline = next(result for result in reversed(report.results) if DeviceId.parse(result.device) == named)
    is_silent = baseline.status == "ok" and any(result.status != "ok" for result in report.results)
    return is_silent or report.verdict == "mismatch"


class _Diff:
    def __init__(
        self, model: ModelSource, graph: Graph, signature: Signature, request: DiffRequest, runner: DeviceRunner
    ) -> None:
        self._model = model
        self._graph = graph
        self._signature = signature
        self._request = request
        self._runner = runner
        self._expected = {self._name_output(name): array for name, array in request.expected}
        if len(self._expected) < len(request.expected):
            raise InputError("an output is given twice in `expected`")
        self._asked = [*map(self._name_output, request.outputs)] or [spec.name for spec in signature.outputs]
        if self._expected and not self._expected.keys() & set(self._asked):
            raise InputError("`expected` holds none of the outputs that were asked for")
        self._tested, self._baseline_id = request.resolve_devices()
        self._last_reference: tuple[Calls, Trace] | None = None

    def try_inputs(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return next(iter(self._run_reference([inputs]).steps), [])

    def report(self, plan: StepPlan) -> DiffReport:
        trace, calls = self._run_baseline(plan), plan.calls
        judge = SequenceJudge(
            self._graph, calls, self._asked, self._request.tolerance, lambda way: self._run_reference(calls, way)
        )
        baselines = judge.split(trace) if trace else {len(calls) - 1: self._describe_expected()}
        tallies = {name: Tally(judge, baselines) for name, other in self._tested.items() if other != self._baseline_id}
        prompt = prompt_of(self._request)
        answers = AnswerJudge(prompt, judge, baselines) if prompt and baselines else None
        traces = {name: self._run(name, self._tested[name], calls, tally, answers) for name, tally in tallies.items()}
        parted = (tally.first_step for tally in tallies.values() if tally.first_step is not None)
        step = min(parted, default=len(calls) - 1)
        if trace:
            answer = answers.describe_baseline() if answers else None
            baseline = replace(baselines.get(step, trace.result), device=self._request.baseline, answer=answer)
        else:
            baseline = replace(baselines[step], step=step)

        def summarise(name: str) -> DeviceResult:
            result = tallies[name].summarise(traces[name], step)
            if answers and result.status == "ok":
                result = replace(result, answer=answers.judge(name, tallies[name].choose_run(traces[name])))
            return replace(result, variable=self._find_variable(result, calls))

        results = [summarise(name) if name in tallies else replace(baseline, device=name) for name in self._tested]
        void = self._explain_void(calls[step], baseline, results, bool(plan.generated))
        warnings = [
            *caveats.doubt_baseline(baseline, {} if self._request.tolerance else judge.at(step).levels),
            *(self._doubt_request(plan, results) if baseline.status == "ok" else ()),
            *([f"nothing was compared: {void}"] if void else []),
            *self._arbitrate(calls, baselines, results, judge),
            *(answers.doubt() if answers else ()),
        ]
        if self._baseline_id not in self._tested.values():
            results.append(baseline)
        devices = results[:-1] if self._expected else results
        warnings += [doubt for result in devices for doubt in caveats.doubt_device(result)]
        first, *later = map(plan.name_inputs, range(len(calls)))
        report = DiffReport(baseline.device, tuple(results), first, plan.generated, tuple(warnings), bool(void))
        return replace(report, later_steps=tuple(later), prompt=prompt.summarise() if prompt else None)

    def _name_output(self, name: str) -> str:
        return self._signature.outputs[self._signature.output_index(name)].name

    def _describe_expected(self) -> DeviceResult:
        return DeviceResult(EXPECTED, "ok", outputs={y: self._expected[y] for y in self._asked if y in self._expected})

    def _run_reference(self, calls: Calls, rounding: Rounding | None = None) -> Trace:
        """Return what the reference does. Its last exact run is remembered."""
        if rounding:
            return self._runner.run("measuring rounding", _REFERENCE_ID, RoundedModel(self._model, rounding), calls)
        if not self._last_reference or not _are_same_calls(self._last_reference[0], calls):
            self._last_reference = [*calls], self._runner.run(REFERENCE, _REFERENCE_ID, self._model, calls)
        return self._last_reference[1]

    def _run(
        self, name: str, device: DeviceId, calls: Calls, tally: Tally, answers: AnswerJudge | None = None
    ) -> Trace:
        if device != _REFERENCE_ID or answers:
            sequel = partial(answers.take_own_answer, name) if answers else None
            return self._runner.run(name, device, self._model, calls, self._request.repeat, tally.add, sequel)
        trace = self._run_reference(calls)
        trace = Trace(replace(trace.result, device=name), trace.steps)
        if trace.steps:
            tally.add(trace.result, trace.steps)
        return trace

    def _run_baseline(self, plan: StepPlan) -> Trace | None:
        """Settle the plan's steps, on the reference if the baseline is `expected`, for which there is no trace."""
        device = self._baseline_id or _REFERENCE_ID
        if plan.is_single and device == _REFERENCE_ID:
            return self._run_reference(plan.calls) if self._baseline_id else None
        trace = self._runner.run(self._request.baseline, device, self._model, plan)
        if device == _REFERENCE_ID:
            self._last_reference = plan.calls, trace
        if not self._baseline_id and trace.result.error:
            raise DeviceError(f"the reference could not settle the steps: {trace.result.error}")
        return trace if self._baseline_id else None

    def _find_variable(self, result: DeviceResult, calls: Calls) -> PartedVariable | None:
        """Run the steps again with the variables as outputs. If that mends the fault, ask the device for them."""
        if result.first_mismatch_step is None or not self._signature.stateful:
            return None
        exposed, calls = expose_variables(self._graph), calls[: result.first_mismatch_step + 1]
        graph, device = exposed.graph, self._tested[result.device]
        names = [port.name for port in graph.outputs]
        repeat = self._request.repeat if result.mismatched_repeats < result.repeats else 1
        request = replace(self._request, outputs=(), expected=(), repeat=repeat)
        with tempfile.TemporaryDirectory(prefix="twinfer-") as folder, contextlib.suppress(InputError):
            write_model(graph, xml := Path(folder, "model.xml"))
            work = _Diff(files := ModelFiles(xml), graph, Signature.of(graph), request, self._runner)
            judge = SequenceJudge(graph, calls, names, request.tolerance, partial(work._run_reference, calls))
            if self._baseline_id and self._baseline_id != _REFERENCE_ID:
                baselines = judge.split(self._runner.run(request.baseline, self._baseline_id, files, calls))
            else:
                baselines = judge.split(work._run_reference(calls))

            def agrees(step: int, position: int, array: np.ndarray) -> bool:
                held = replace(result, outputs={names[position]: array})
                return step not in baselines or judge.at(step).agrees(held, baselines[step], [names[position]])

            work._run(result.device, device, calls, tally := Tally(judge, baselines, self._asked))
            for step, wrong in tally.wrong_run.items():
                for position, variable in exposed.variables.items():
                    if not agrees(step, position, wrong.outputs[names[position]]):
                        return PartedVariable(variable, step)
            if not tally.wrong_run:
                with self._runner.workers.lease(device) as worker:
                    told = query_variables(worker, device, self._model, calls, request.timeout)
                    found = exposed.find_parted(told, agrees)
                    worker.unload(self._model)
                return PartedVariable(*found) if found else None
        return None

    def _explain_void(
        self, inputs: list[np.ndarray], baseline: DeviceResult, results: Sequence[DeviceResult], is_generated: bool
    ) -> str | None:
        """Return why there is no evidence for a match although every device ran, or None if there is some."""
        if any(result.status != "ok" for result in (baseline, *results)):
            return None
        if not baseline.outputs:
            return "the model has no outputs"
        if set(self._tested.values()) == {self._baseline_id}:
            return None if self._baseline_id == _REFERENCE_ID else "the only device is the baseline itself"
        if is_generated and caveats.holds_nothing(self._graph, inputs, baseline.outputs):
            return "the generated inputs leave every output empty or NaN; give inputs of your own"
        return None

    def _doubt_request(self, plan: StepPlan, results: Sequence[DeviceResult]) -> Iterator[str]:
        if set(self._tested.values()) == {self._baseline_id} == {_REFERENCE_ID}:
            yield "only the reference ran, which is right by definition; no other device was compared"
        if self._expected and plan.generated:
            yield "`expected` is compared with the outputs for generated inputs"
        if self._expected and (unchecked := [name for name in self._asked if name not in self._expected]):
            yield f"`expected` has no {', '.join(map(repr, unchecked))}, so nothing was compared there"
        yield from plan.doubt()
        for result in results:
            is_repeated = self._tested[result.device] not in (self._baseline_id, _REFERENCE_ID)
            if is_repeated and 0 < result.repeats < self._request.repeat:
                yield f"the timeout left {result.device} only {result.repeats} of {self._request.repeat} runs"

    def _arbitrate(
        self, calls: Calls, baselines: dict[int, DeviceResult], results: Sequence[DeviceResult], judge: SequenceJudge
    ) -> Iterator[str]:
        """Where a device differs from a baseline other than the reference, say if the reference differs from it too."""
        disputes = [(r, names) for r in results if (names := [c.output for c in r.comparisons if not c.match])]
        if not disputes or self._baseline_id == _REFERENCE_ID:
            return
        if isinstance(self._model, RoutedSource):  # the reference runs a converted model, which may be what is wrong
            yield "the converter or the device may be at fault; triage says which"
            return
        with contextlib.suppress(InputError):
            if not (references := judge.split(self._run_reference(calls))):
                return
            label = "`expected`" if self._expected else f"the baseline {self._request.baseline}"
            for result, names in disputes:
                agrees, reference = judge.at(result.step).agrees, references[result.step]
                if agrees(baselines[result.step], reference, names):
                    continue
                if agrees(result, reference, names):
                    yield f"{label} is the wrong side: it differs from the reference, and {result.device} does not"
                else:
                    yield f"both {label} and {result.device} differ from the reference"


def _are_same_calls(first: Calls, second: Calls) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))
