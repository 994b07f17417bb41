"""One mend: a diff of the model, a search for the layers to keep in f32, and a diff of the written files."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from pathlib import Path

from twinfer.runtime.devices.openvino_options import PRECISION
from twinfer.runtime.diff import DeviceResult, DiffReport, DiffRequest, diff
from twinfer.runtime.diff.bounds import measure_damage
from twinfer.runtime.diff.noise import narrow_precision
from twinfer.runtime.errors import InputError
from twinfer.runtime.mend.output import Draft
from twinfer.runtime.mend.result import MendOutcome, MendResult
from twinfer.runtime.mend.search import MarkSearch, list_candidates, sort_by_position
from twinfer.runtime.triage import DEFAULT_BUDGET, Control
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.trials import BudgetError, Failure, TrialRunner
from twinfer.runtime.triage.workaround import find_workaround
from twinfer.runtime.wording import count_of
from twinfer.runtime.workers import DisposableWorkers, ModelFiles

_MOST_SEARCHES = 3
_UNEXPLAINED = 4
"""An error of this many times the healthy one is not put down to rounding."""


def mend(
    model: ModelFiles,
    request: DiffRequest,
    workers: DisposableWorkers,
    output: Path,
    *,
    budget: float = DEFAULT_BUDGET,
    control: Control | None = None,
) -> MendResult:
    """Write a model that matches on the request's one device to `output`, or else write nothing and say why.

    The budget is for the search. The written model is proved even once that is spent.
    """
    if len(request.devices) != 1:
        raise InputError(f"mend takes one device, not {len(request.devices)}")
    started, (device,) = time.monotonic(), request.resolve_devices()[0].values()
    with (
        Draft.open(model, output) as draft,
        TrialRunner.open(workers, device, control or Control(), budget, request.timeout) as runner,
    ):
        runner.tolerance, runner.repeats = request.tolerance, request.repeat
        result = _Mend(model, request, workers, runner, draft).run()
        return replace(result, trials=runner.trials, seconds=time.monotonic() - started)


class _Mend:
    def __init__(
        self, model: ModelFiles, request: DiffRequest, workers: DisposableWorkers, runner: TrialRunner, draft: Draft
    ) -> None:
        self._model, self._request, self._workers, self._runner, self._draft = model, request, workers, runner, draft
        self._graph = model.read()
        self._candidates = list_candidates(self._graph)
        self._search = MarkSearch(runner, self._graph, request.tolerance)
        self._result = MendResult("error", "", request.devices[0], layer_count=len(self._candidates))
        self._warnings: tuple[str, ...] = ()
        """These are from the diff that the outcome rests on."""

    def run(self) -> MendResult:
        before = self._diff("running the model", self._model, self._request)
        precision = self._result.computed_in = self._find_tested(before).precision
        self._warnings = before.warnings
        if before.verdict == "error":
            return self._end_without_result(before)
        self._result.error_before = self._measure_error(before)
        if before.verdict == "match":
            if self._prove([]).verdict != "match":
                return self._end("not_mended", "The model matched once and then did not, so the device's results vary.")
            return self._end("not_needed", f"The model already matches in {precision}, so it was copied unchanged.")
        self._search.cases.append(self._build_case(before))
        if not narrow_precision(precision):
            return self._end_unmended("not_precision", "The device computes in f32 already, so no mark can help.")
        exact = self._diff("running the model in f32", self._model, self._ask_for_f32())
        if exact.verdict == "mismatch":
            self._warnings = exact.warnings
            return self._end_unmended("not_precision", "The outputs are wrong in f32 too, so this is not rounding.")
        if self._find_marks():
            self._doubt_device(self._find_tested(before))
            count = f"{len(self._result.keep_in_f32)} of {count_of(len(self._candidates), 'layer')}"
            return self._end("mended", f"The written model keeps {count} in f32, and matches in {precision}.")
        return self._explain_failure(" It matches in f32." if exact.verdict == "match" else "")

    def _find_marks(self) -> bool:
        """Search, and prove. Where the proof fails, its inputs join the search, which then aims for half the error."""
        search = self._search
        for _ in range(_MOST_SEARCHES):
            try:
                search.run(self._candidates)
            except BudgetError:
                self._result.complete = False
                self._result.notes.append("The budget ended the search, so fewer layers may do.")
            if search.kept is None:
                return False
            proof = self._prove(sort_by_position(self._graph, search.kept))
            if proof.verdict != "mismatch" or not self._result.complete:
                return proof.verdict == "match"
            search.cases.append(self._build_case(proof))
            search.target = min(search.target, (self._measure_error(proof) or math.inf) / 2)
        return False

    def _prove(self, names: list[str]) -> DiffReport:
        """Write the model and run the written files. They are kept only if they match."""
        proof = self._diff("running the written model", self._draft.write(names), self._request)
        if proof.verdict == "match":
            self._draft.publish()
            self._result.output, self._result.keep_in_f32 = str(self._draft.target), names
            self._result.error_after = self._measure_error(proof)
            self._warnings = proof.warnings
        return proof

    def _explain_failure(self, in_f32: str) -> MendResult:
        if not self._result.complete:
            return self._end("error", "The budget was spent before any marks were seen to mend the model.")
        precision = self._result.computed_in
        with contextlib.suppress(BudgetError):
            self._runner.announce("checking whether the marks have any effect")
            if self._search.are_marks_ignored(self._candidates):
                return self._end_unmended(
                    "marks_ignored",
                    f"The device ignores this model's marks in {precision}: with every layer marked, its outputs are "
                    f"the same as with none.{in_f32}",
                )
        return self._end_unmended("not_mended", f"No marks were found that make it match in {precision}.{in_f32}")

    def _doubt_device(self, tested: DeviceResult) -> None:
        for c in tested.comparisons:
            if c.healthy_error and c.relative_error and c.relative_error > _UNEXPLAINED * c.healthy_error:
                self._result.notes.append(
                    f"{c.output!r} was {c.relative_error:.1%} off where honest rounding gave {c.healthy_error:.1%}, so "
                    "the marks may only avoid a fault of the device's. Triage can tell."
                )
                return

    def _end(self, outcome: MendOutcome, explanation: str) -> MendResult:
        notes = [*self._warnings, *self._result.notes]
        return replace(self._result, outcome=outcome, explanation=explanation, notes=notes)

    def _end_unmended(self, outcome: MendOutcome, explanation: str) -> MendResult:
        if self._request.resolve_devices()[1] is not None:  # an option is judged by the reference, not by `expected`
            with contextlib.suppress(BudgetError):
                self._result.workaround = find_workaround(self._runner, Failure(self._search.cases[0], "ok"))
        return self._end(outcome, explanation)

    def _end_without_result(self, report: DiffReport) -> MendResult:
        errors = [f"{result.device}: {result.error}" for result in report.results if result.error]
        return self._end("error", f"There was nothing to compare. {' '.join(errors)}".strip())

    def _diff(self, stage: str, model: ModelFiles, request: DiffRequest) -> DiffReport:
        self._runner.announce(stage)
        return diff(model, request, self._workers)

    def _ask_for_f32(self) -> DiffRequest:
        device = self._runner.device
        options = {key: value for key, value in device.options if key != PRECISION}
        return replace(self._request, devices=[device.name], options={device.name: options})

    def _find_tested(self, report: DiffReport) -> DeviceResult:
        return next(result for result in report.results if result.device == self._request.devices[0])

    def _measure_error(self, report: DiffReport) -> float | None:
        tested = self._find_tested(report)
        return max((measure_damage(tested.outputs[y], right) for y, right in tested.expected.items()), default=None)

    def _build_case(self, report: DiffReport) -> ReferenceCase:
        steps = (list(inputs.values()) for inputs in (report.inputs, *report.later_steps))
        return replace(ReferenceCase.of(self._graph, *steps), is_model=True)
