"""From layers that fail to a fault's description and its reproducer. Triage and probe share this."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from twinfer.runtime.graph import Node
from twinfer.runtime.triage.bundle import write_bundle
from twinfer.runtime.triage.explain import basis, control_fails, explain
from twinfer.runtime.triage.lab import Failure, Lab
from twinfer.runtime.triage.result import Fault, Finding

CONTROL_NOTE = " A lone Reshape corrupts these values too, so the device mishandles the type and not just this op."


def finding_of(failure: Failure, layers: int) -> Finding:
    if failure.is_wrong:
        return "op" if layers <= 1 else "interaction"
    return "unsupported" if failure.status == "unsupported" else "crash"


def describe(layers: Sequence[Node], failure: Failure) -> Fault:
    """From what is already known, without the device."""
    cause, sentence = explain(failure)
    return Fault(
        finding_of(failure, len(layers)),
        [node.name for node in layers],
        [f"{node.op.type_name}-{node.op.version}" for node in layers],
        cause,
        sentence,
        basis(failure.specimen),
        signal=failure.signal,
        error=failure.error or None,
    )


def examine(lab: Lab, fault: Fault, failure: Failure) -> None:
    """Adds what the controls show."""
    if control_fails(lab, failure):
        fault.explanation += CONTROL_NOTE
    if lab.device.precision and not lab.test(failure.specimen, full_precision=True):
        fault.needs.append("reduced precision")


def reproduce(lab: Lab, fault: Fault, small: Failure, folder: Path) -> None:
    """Writes the bundle, which describes the shrunken case and takes no name from `fault`."""
    specimen = small.specimen
    fault.needs += ["an earlier call"] if len(specimen.calls) > 1 else ["dynamic shapes"] * specimen.is_dynamic
    fault.reproducer_layers = len(specimen.layers)
    own = describe(specimen.layers, small)
    own.needs = fault.needs
    own.explanation += CONTROL_NOTE * fault.explanation.endswith(CONTROL_NOTE)
    write_bundle(folder, own, small, lab, lab.sources(specimen) if small.is_wrong else {})
