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
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.ir.attributes import write_attributes
from twinfer.runtime.triage.explain import SENTENCES
from twinfer.runtime.triage.operands import find_working_type, list_layer_values
from twinfer.runtime.triage.result import Fault
from twinfer.runtime.triage.trials import Failure
from twinfer.runtime.wording import count_of

_LAYERS_SHOWN = 30
_ELEMENTS_SHOWN = 16


def report(
    fault: Fault,
    failure: Failure,
    info: DeviceInfo,
    settings: Mapping[str, Any],
    requirements: str,
    sources: Mapping[str, str],
) -> str:
    case = failure.case
    ops = " → ".join(fault.ops[:5]) + (" ..." if len(fault.ops) > 5 else "")
    if len(case.layers) == 1:
        ops += f" of {find_working_type(case.layers[0])}"
    sections = [
        f"# {ops or 'A model without layers'} on {settings['device']}: {SENTENCES[fault.cause]}",
        _fence(fault.explanation),
        *([fault.baseline.sentence] if fault.baseline else []),
        *([f"It shows only with {' and '.join(fault.needs)}."] if fault.needs else []),
        *([f"The model is right with `{spell_options(fault.workaround)}`."] if fault.workaround else []),
        fault.caveat or fault.basis,
        "## To reproduce",
        f"Run `python repro.py`, which needs only {requirements}. It prints `MISMATCH` and exits 1, or dies of the "
        "device's signal, until the fault is mended.",
        *_describe_calls(failure, settings),
        _fence("\n".join(map(_layer, case.layers[:_LAYERS_SHOWN]))),
        "## Expected and actual",
        _fence("\n".join(_tensors(failure))),
        *map(_fence, _tabulate_differences(failure)),
        "## Environment",
        _fence("\n".join(f"{name}: {value}" for name, value in _environment(info, settings, failure).items())),
    ]
    if listings := [text for name, text in sources.items() if name.endswith(".txt")]:
        sections += ["## The kernels that the device chose", *map(_fence, listings)]
    elif sources:
        sections += ["## Kernels", "The generated source is in `kernels/`."]
    return "\n\n".join(sections) + "\n"


def _describe_calls(failure: Failure, settings: Mapping[str, Any]) -> Iterator[str]:
    if failure.case.shares_state:
        yield f"It makes {len(failure.case.calls)} calls on one state. Call {failure.call}, counted from 0, fails."
    if settings["repeats"] > 1:
        yield f"A run may pass by chance, so the script repeats it {settings['repeats']} times."


def spell_options(options: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in options.items())


def _fence(text: str) -> str:
    """Put the text in a code block that it cannot leave, whatever backticks it holds."""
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
    case = failure.case
    for node, array in list(case.leaves().items())[:_LAYERS_SHOWN]:
        yield _values(f"{'const' if isinstance(node.op, Constant) else 'input'} {node.name}", array)
    for mismatch in failure.mismatches[:3]:
        actual, expected = failure.sides(mismatch)
        yield _values(f"expected {mismatch.comparison.output}", expected)
        yield _values(f"actual {mismatch.comparison.output}", actual)
    if not failure.is_wrong:
        yield from (_values("expected", array) for array in case.calls[-1].expected[:3])
        yield f"actual: {failure.error}"


def _tabulate_differences(failure: Failure) -> Iterator[str]:
    """Yield a table of the wrong elements for each output, with the operands of a lone elementwise layer."""
    case = failure.case
    is_lone = len(case.layers) == len(case.calls) == 1
    aligned = next((layer.aligned_operands for layer in list_layer_values(case)), None) if is_lone else None
    for mismatch in failure.mismatches[:3]:
        if mismatch.comparison.disagreement:
            continue
        actual, expected = failure.sides(mismatch)
        operands = [operand for operand in aligned or () if operand.shape == actual.shape]
        wrong = np.argwhere(mismatches(actual, expected, mismatch.bound))
        rows = [["index", *(f"operand {n}" for n in range(len(operands))), "expected", "actual"]]
        for index in wrong[:_ELEMENTS_SHOWN].tolist():
            rows.append([str(index), *(str(array[tuple(index)]) for array in (*operands, expected, actual))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        title = f"{mismatch.comparison.output} differs in {len(wrong)} of {count_of(actual.size, 'element')}"
        yield "\n".join([title + (f"; the first {_ELEMENTS_SHOWN}:" if len(wrong) > _ELEMENTS_SHOWN else ":"), *lines])


def _values(label: str, array: np.ndarray) -> str:
    return f"{label} {list(array.shape)}: {np.array2string(array.reshape(-1), threshold=24, max_line_width=200)}"


def _environment(info: DeviceInfo, settings: Mapping[str, Any], failure: Failure) -> dict[str, object]:
    return {
        "device": f"{info.id}, {info.name}" + (" (emulated)" if info.emulated else ""),
        "driver": info.driver,
        "precision": failure.precision or "as declared",
        **({"options": spell_options(settings["config"])} if settings["config"] else {}),
        **machine_facts(),
        **info.details,  # last, as a device on another node brings that machine's facts
    }
