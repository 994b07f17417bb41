"""Runs the cases, sets the false alarms apart, and makes a finding with a reproducer of each other failure."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from dataclasses import asdict
from pathlib import Path

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.probe.cases import ProbeCase, Selection, cases
from twinfer.runtime.probe.domain import Violation, find_violation
from twinfer.runtime.probe.findings import NO_PATTERN, FindingKey, assess, find_data_type, make_key, name_ops, rank
from twinfer.runtime.probe.report import CaseResult, Group, ProbeReport
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.explain import explain, find_cause
from twinfer.runtime.triage.faults import CONTROL_NOTE, describe, examine, reproduce
from twinfer.runtime.triage.locate import Locator
from twinfer.runtime.triage.result import Fault
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.shrink import shrink
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import BudgetError, Control, Failure, TrialRunner
from twinfer.runtime.wording import count_of
from twinfer.runtime.workers import DisposableWorkers

_SHRINK_EFFORT = 25
_SAVE_EVERY = 30.0


def probe(
    device: str,
    selection: Selection,
    workers: DisposableWorkers,
    folder: Path,
    *,
    budget: float,
    timeout: float,
    progress: Progress | None = None,
) -> ProbeReport:
    """Probe a device. The report and the bundles are written as it goes, so an interrupted probe leaves them too."""
    chosen = cases(selection)
    with TrialRunner.open(workers, DeviceId.parse(device), Control(), budget, timeout) as runner:
        report = ProbeReport(
            asdict(runner.info) | {"id": runner.info.id + runner.device.suffix}, complete=False, seed=selection.seed
        )
        prober, saved = _Prober(runner, report, folder), time.monotonic()
        try:
            with contextlib.suppress(BudgetError):
                for done, case in enumerate(chosen):
                    if progress:
                        progress(f"{count_of(len(report.groups), 'fault')} so far; {case.name}", done, len(chosen))
                    prober.run(case)
                    if time.monotonic() - saved > _SAVE_EVERY:
                        report.write(folder)
                        saved = time.monotonic()
                report.complete = True
        finally:
            rank(report.groups)
            report.cases.sort(key=lambda case: case.name)
            report.write(folder)
    return report


class _Prober:
    """Once a case has failed it is recorded and gets its finding, even if the budget ends the experiments on it."""

    def __init__(self, runner: TrialRunner, report: ProbeReport, folder: Path) -> None:
        self._runner = runner
        self._report = report
        self._folder = folder
        self._groups: dict[FindingKey, Group] = {}

    def run(self, case: ProbeCase) -> None:
        if (sample := case.make()) is None:
            return
        self._runner.varies = False
        failure = self._test(sample)
        if failure and failure.status == "crashed":  # an earlier case may have damaged that process; this one is new
            with contextlib.suppress(BudgetError):
                failure = self._test(sample)
        if failure is None:
            result = CaseResult(case.name, case.op, case.type, "fallback" if self._runner.fallback_layers else "pass")
        elif failure.status == "unsupported":
            result = CaseResult(case.name, case.op, case.type, "unsupported", explain(failure).sentence)
        else:
            result = self._judge(case, self._locate(failure))
        self._report.cases.append(result)

    def _test(self, case: ReferenceCase) -> Failure | None:
        failure = self._runner.test(case)
        return None if failure is None or is_rounding(failure) else failure

    def _locate(self, failure: Failure) -> Failure:
        sample = failure.case
        if len(sample.layers) > 1:
            locator = Locator(self._runner, SubgraphExtractor(sample.graph, [call.inputs for call in sample.calls]))
            with contextlib.suppress(BudgetError):
                return next((suspects.failure for suspects in locator.faults(failure)), failure)
        return failure

    def _judge(self, case: ProbeCase, failure: Failure) -> CaseResult:
        """File a failure, unless it happens only where the specification leaves the device free."""
        violation = _find_any_violation(case, failure)
        if violation and (inside := self._retry_inside_domain(violation)):
            failure, violation = inside, _find_any_violation(case, inside)
        detail = explain(failure).sentence
        if violation and violation.excuses(failure):
            return CaseResult(case.name, case.op, case.type, "undefined", detail, violation.reason)
        self._file(case, failure, bool(violation and violation.is_undefined))
        return CaseResult(case.name, case.op, case.type, "wrong" if failure.is_wrong else "crash", detail)

    def _retry_inside_domain(self, violation: Violation) -> Failure | None:
        with contextlib.suppress(BudgetError):
            if (repaired := violation.repair()) and (failure := self._test(repaired)):
                return None if failure.status == "unsupported" else failure
        return None

    def _file(self, case: ProbeCase, failure: Failure, is_undefined: bool) -> None:
        examined = describe(failure.case.layers, failure)
        with contextlib.suppress(BudgetError):
            examine(self._runner, examined, failure)
        # A type that the device mishandles everywhere is one fault, not one for each op.
        is_general = examined.explanation.endswith(CONTROL_NOTE)
        key = FindingKey("64-bit-integers") if is_general else self._choose_key(case, failure)
        if is_undefined:
            key = key._replace(distinctions=(*key.distinctions, "undefined"))
        if key not in self._groups:
            self._groups[key] = self._open_group(case, failure, is_undefined, examined, key.name)
            self._report.groups.append(self._groups[key])
        self._groups[key].cases.append(case.name)

    def _choose_key(self, case: ProbeCase, failure: Failure) -> FindingKey:
        """Join wrong values without a pattern only if they are of one sample, or their type is shown to matter."""
        if find_cause(failure) != NO_PATTERN:
            return make_key(failure)
        name = f"{name_ops(failure)}-{find_data_type(failure)}"
        with contextlib.suppress(BudgetError):
            if (control := case.make_control()) and self._test(control) is None:
                return FindingKey(name, assess(failure, False)[:1])
        return FindingKey(name, (case.sample,))

    def _open_group(self, case: ProbeCase, failure: Failure, is_undefined: bool, examined: Fault, name: str) -> Group:
        """Shrink the failure without leaving the domain or losing certainty, and make a finding of the result."""
        was_certain = assess(failure, is_undefined)[0] == "certain"

        def is_still_a_fault(smaller: Failure) -> bool:
            if was_certain and assess(smaller, False)[0] != "certain":
                return False
            found = find_violation(smaller.case)
            return not found or not (found.excuses(smaller) or (found.is_undefined and not is_undefined))

        small = shrink(self._runner, failure, _SHRINK_EFFORT, is_still_a_fault)
        fault = describe(small.case.layers, small)
        fault.needs = examined.needs
        if examined.explanation.endswith(CONTROL_NOTE):
            fault.explanation += CONTROL_NOTE
        violation = _find_any_violation(case, small)
        stays_undefined = bool(violation and violation.is_undefined)
        fault.caveat = _write_caveat(violation, small) if violation else None
        fault.reproducer = self._name_folder(f"{name}-outside-domain" if stays_undefined else name)
        reproduce(self._runner, fault, small, self._folder / fault.reproducer)
        certainty, harm = assess(small, stays_undefined)
        return Group(fault, [], find_data_type(small).name, certainty, harm)

    def _name_folder(self, name: str) -> str:
        stem = "faults/" + re.sub(r"[^\w+-]", "_", name)
        taken = {group.fault.reproducer for group in self._report.groups}
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(folder for folder in candidates if folder not in taken)


def _write_caveat(violation: Violation, failure: Failure) -> str | None:
    if not violation.is_undefined:
        return violation.caveat
    claim = "An error would do, but not this." if failure.is_costly else "The failure goes beyond that part."
    return f"Part of the input is outside the op's domain ({violation.reason}). {claim}"


def _find_any_violation(case: ProbeCase, failure: Failure) -> Violation | None:
    """Return what the values show, or else what the sample says of itself."""
    return find_violation(failure.case) or (Violation(case.undefined) if case.undefined else None)
