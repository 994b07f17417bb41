"""From layers that fail to a fault's description and its reproducer. Triage and probe share this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twinfer.runtime.graph import Node
from twinfer.runtime.triage.bundle import write_bundle
from twinfer.runtime.triage.choices import describe_basis
from twinfer.runtime.triage.explain import control_fails, explain
from twinfer.runtime.triage.result import Fault, Finding
from twinfer.runtime.triage.trials import Failure, TrialRunner

CONTROL_NOTE = " A lone Reshape corrupts these values too, so the device mishandles the type and not just this op."


def finding_of(failure: Failure, layers: int) -> Finding:
    if failure.is_wrong:
        return "op" if layers <= 1 else "interaction"
    return "unsupported" if failure.status == "unsupported" else "crash"


def describe(layers: Sequence[Node], failure: Failure) -> Fault:
    """Describe a fault from what is already known, without the device."""
    cause, sentence, where = explain(failure)
    return Fault(
        finding_of(failure, len(layers)),
        [node.name for node in layers],
        [f"{node.op.type_name}-{node.op.version}" for node in layers],
        cause,
        sentence,
        describe_basis(failure),
        signal=failure.signal,
        error=failure.error or None,
        where=where,
    )


def examine(runner: TrialRunner, fault: Fault, failure: Failure) -> None:
    """Add to the fault what the control experiments show."""
    if control_fails(runner, failure):
        fault.explanation += CONTROL_NOTE
    full = replace(runner.device, precision=None)
    if failure.precision and runner.device.precision and not runner.test(failure.case, full):
        fault.needs.append("reduced precision")


def reproduce(runner: TrialRunner, fault: Fault, small: Failure, folder: Path) -> None:
    """Write the bundle, which describes the shrunken case and takes no name from `fault`."""
    case = small.case
    if len(case.calls) > 1:
        fault.needs.append("earlier steps" if case.shares_state else "an earlier call")
    elif case.is_dynamic:
        fault.needs.append("dynamic shapes")
    fault.reproducer_layers = len(case.layers)
    own = describe(case.layers, small)
    own.needs = fault.needs
    own.caveat = fault.caveat
    own.baseline = fault.baseline
    own.workaround = fault.workaround
    if fault.explanation.endswith(CONTROL_NOTE):
        own.explanation += CONTROL_NOTE
    write_bundle(folder, own, small, runner, runner.sources(case) if small.is_wrong else {})
