"""The text of report.md, to be pasted into a bug tracker."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinfer.runtime.analysis.signature import shape_text
from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.devices.base import DeviceInfo
from twinfer.runtime.devices.machine import machine_facts
from twinfer.runtime.devices.openvino_device import KERNELS_FILE
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.ir.attributes import write_attributes
from twinfer.runtime.triage.explain import SENTENCES
from twinfer.runtime.triage.lab import Failure
from twinfer.runtime.triage.result import Fault

_LAYERS_SHOWN = 30


def report(
    fault: Fault, failure: Failure, info: DeviceInfo, settings: Mapping[str, Any], sources: Mapping[str, str]
) -> str:
    specimen = failure.specimen
    ops = " → ".join(fault.ops[:5]) + " ..." * (len(fault.ops) > 5)
    requirements = "openvino and numpy" if settings["plugin"] else "twinfer"
    sections = [
        f"# {ops or 'A model without layers'} on {settings['device']}: {SENTENCES[fault.cause]}",
        _fenced(fault.explanation),
        *([f"It shows only with {' and '.join(fault.needs)}."] if fault.needs else []),
        fault.basis,
        "## To reproduce",
        f"Run `python repro.py`, which needs only {requirements}. It prints `MISMATCH` and exits 1, or dies of the "
        "device's signal, until the fault is mended.",
        _fenced("\n".join(map(_layer, specimen.layers[:_LAYERS_SHOWN]))),
        "## Expected and actual",
        _fenced("\n".join(_tensors(failure))),
        "## Environment",
        _fenced("\n".join(f"{name}: {value}" for name, value in _environment(info, settings).items())),
    ]
    if KERNELS_FILE in sources:
        sections += ["## The kernels that the plugin chose", _fenced(sources[KERNELS_FILE])]
    elif sources:
        sections += ["## Kernels", "The generated source is in `kernels/`."]
    return "\n\n".join(sections) + "\n"


def _fenced(text: str) -> str:
    """Names, strings and a device's messages stay inside, whatever backticks they hold."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.strip()}\n{fence}"


def _layer(node: Node) -> str:
    attributes = "".join(f" {key}={value}" for key, value in write_attributes(node.op).items())
    operands = ", ".join(map(_operand, node.inputs))
    return f"{node.name} = {node.op.type_name}-{node.op.version}({operands}){attributes}"


def _operand(value: Value) -> str:
    op = value.node.op
    if isinstance(op, Constant):
        return f"const {value.dtype}{shape_text(op.shape)}"
    return f"input {value.dtype}{shape_text(op.shape)}" if isinstance(op, Parameter) else value.node.name


def _tensors(failure: Failure) -> Iterator[str]:
    specimen = failure.specimen
    for node, array in list(specimen.leaves().items())[:_LAYERS_SHOWN]:
        yield _values(f"{'const' if isinstance(node.op, Constant) else 'input'} {node.name}", array)
    for mismatch in failure.mismatches[:3]:
        actual, expected = failure.sides(mismatch)
        yield _values(f"expected {mismatch.comparison.output}", expected)
        yield _values(f"actual {mismatch.comparison.output}", actual)
    if not failure.is_wrong:
        yield from (_values("expected", array) for array in specimen.calls[-1].expected[:3])
        yield f"actual: {failure.error}"


def _values(label: str, array: np.ndarray) -> str:
    return f"{label} {list(array.shape)}: {np.array2string(array.reshape(-1), threshold=24, max_line_width=200)}"


def _environment(info: DeviceInfo, settings: Mapping[str, Any]) -> dict[str, object]:
    return {
        "device": f"{info.id}, {info.name}" + " (emulated)" * info.emulated,
        "driver": info.driver,
        "precision": settings["config"] or settings["device"].partition("@")[2] or "as declared",
        **machine_facts(),
        **info.details,  # last, as a device on another node brings that machine's facts
    }
