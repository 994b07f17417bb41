"""Runs the cases, groups the failures by cause, and shrinks the first of each group."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import asdict
from pathlib import Path

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.dtypes import DType
from twinfer.runtime.probe.cases import ProbeCase, Selection, cases
from twinfer.runtime.probe.report import CaseResult, Group, ProbeReport
from twinfer.runtime.triage.faults import CONTROL_NOTE, describe, examine, reproduce
from twinfer.runtime.triage.locate import Locator
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.shrink import shrink
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import BudgetError, Control, Failure, TrialRunner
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
                        progress(f"{len(report.groups)} faults so far; {case.name}", done, len(chosen))
                    prober.run(case)
                    if time.monotonic() - saved > _SAVE_EVERY:
                        report.write(folder)
                        saved = time.monotonic()
                report.complete = True
        finally:
            report.cases.sort(key=lambda case: case.name)
            report.write(folder)
    return report


class _Prober:
    def __init__(self, runner: TrialRunner, report: ProbeReport, folder: Path) -> None:
        self._runner, self._report, self._folder = runner, report, folder
        self._groups: dict[str, Group] = {}

    def run(self, case: ProbeCase) -> None:
        runner = self._runner
        if (sample := case.make()) is None:
            return
        runner.varies = False
        failure = runner.test(sample)
        if failure and failure.status == "crashed":  # an earlier case may have damaged that process; this one is new
            failure = runner.test(sample)
        result = CaseResult(case.name, case.op, case.type, "pass")
        if failure is None or is_rounding(failure):
            result.outcome = "fallback" if runner.fallback_layers else "pass"
        else:
            result.detail = describe(sample.layers, failure).explanation
            result.outcome = (
                "wrong" if failure.is_wrong else "unsupported" if failure.status == "unsupported" else "crash"
            )
        self._report.cases.append(result)
        if failure and result.outcome in ("wrong", "crash"):
            self._file(case, self._locate(failure))

    def _locate(self, failure: Failure) -> Failure:
        sample = failure.case
        if len(sample.layers) == 1:
            return failure
        locator = Locator(self._runner, SubgraphExtractor(sample.graph, [call.inputs for call in sample.calls]))
        return next((suspects.failure for suspects in locator.faults(failure)), failure)

    def _file(self, case: ProbeCase, failure: Failure) -> None:
        layers, graph = failure.case.layers, failure.case.graph
        fault = describe(layers, failure)
        examine(self._runner, fault, failure)
        # A type that the device mishandles everywhere is one fault, not one for each op.
        is_general = fault.explanation.endswith(CONTROL_NOTE)
        ops = "+".join(node.op.type_name for node in layers[:4])
        key = "64-bit-integers" if is_general else f"{ops}-{fault.signal or fault.cause}"
        if fault.cause == "through_f32" and any(
            port.value.dtype is DType.f64 for port in (*graph.inputs, *graph.outputs)
        ):
            key = "f64-through_f32"
        if key not in self._groups:
            self._groups[key] = Group(fault)
            self._report.groups.append(self._groups[key])
            fault.reproducer = "faults/" + re.sub(r"[^\w+-]", "_", key)
            reproduce(
                self._runner, fault, shrink(self._runner, failure, _SHRINK_EFFORT), self._folder / fault.reproducer
            )
        self._groups[key].cases.append(case.name)
