"""Writes a reproducer: an IR, its tensors, a script that shows the fault, and a report."""

from __future__ import annotations

import importlib.resources
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinfer.runtime import npz, packing
from twinfer.runtime.devices import catalog
from twinfer.runtime.diff.bounds import MeasuredNoise, Tolerance, typical_size
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage.report import report
from twinfer.runtime.triage.result import Fault
from twinfer.runtime.triage.trials import Failure, TrialRunner


def write_bundle(folder: Path, fault: Fault, failure: Failure, runner: TrialRunner, sources: Mapping[str, str]) -> None:
    case = failure.case
    folder.mkdir(parents=True, exist_ok=True)
    write_model(case.graph, folder / "model.xml")
    inputs = _number([call.inputs for call in case.calls])
    npz.save(folder / "inputs.npz", inputs | _raw_inputs(failure))
    npz.save(folder / "expected.npz", _number([call.expected for call in case.calls]))
    if failure.outputs:
        npz.save(folder / "actual.npz", _number(list(failure.outputs)))
    for name, text in sources.items():
        (folder / "kernels").mkdir(exist_ok=True)
        (folder / "kernels" / re.sub(r"[^\w.-]|^\.", "_", name)).write_text(text, encoding="utf-8")
    settings = _settings(failure, runner)
    settings["seen"] = fault.baseline.sentence if fault.baseline else f"It was seen on {runner.info.driver}."
    (folder / "repro.json").write_text(json.dumps(settings, indent=2))
    family = catalog.family_of(runner.device)
    (folder / "repro.py").write_text(_script(family.runner_source()), encoding="utf-8")
    text = report(fault, failure, runner.info, settings, family.requirements, sources)
    (folder / "report.md").write_text(text, encoding="utf-8")


def _script(runner_source: str) -> str:
    """Return repro.py: the comparison that all devices share, around the device's own function."""
    shared = (importlib.resources.files(__package__) / "repro_script.py").read_text(encoding="utf-8")
    own = runner_source[runner_source.index("def open_device") :]
    return re.sub(r"^open_device: .*\n", lambda _: "\n" + own, shared, flags=re.MULTILINE)


def _number(calls: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
    return {f"call{call}_{n}": array for call, arrays in enumerate(calls) for n, array in enumerate(arrays)}


def _raw_inputs(failure: Failure) -> dict[str, np.ndarray]:
    """Return the bytes of inputs in types that plain NumPy lacks."""
    case = failure.case
    return {
        f"call{number}_{n}_bytes": packing.pack(port.value.dtype, array)
        for number, call in enumerate(case.calls)
        for n, (port, array) in enumerate(zip(case.graph.inputs, call.inputs, strict=True))
        if port.value.dtype.is_packed or (port.value.dtype.is_float and port.value.dtype not in _NUMPY_FLOATS)
    }


_NUMPY_FLOATS = (DType.f16, DType.f32, DType.f64)


def _settings(failure: Failure, runner: TrialRunner) -> dict[str, Any]:
    case, device = failure.case, runner.device.local
    outputs = range(len(case.graph.outputs))
    return {
        "device": str(device),
        **catalog.family_of(device).settings(device),
        "timeout": runner.timeout,
        "shares_state": case.shares_state,
        "repeats": max(runner.repeats, 20 if failure.varies else 1),
        "repeats_all_calls": runner.repeats_all_calls(case),
        "tolerances": [
            [vars(_tolerance(failure, runner, call, n)) for n in outputs] for call in range(len(case.calls))
        ],
    }


def _tolerance(failure: Failure, runner: TrialRunner, number: int, output: int) -> Tolerance:
    """Return a plain rtol and atol for the script: the loosest that still shows what the trial saw."""
    call = failure.case.calls[number]
    expected = call.expected[output]
    if runner.tolerance:
        return runner.tolerance
    typical, noise = typical_size(expected), failure.case.noise(call, output, failure.precision)
    mismatch = next((m for m in failure.mismatches if (m.call, m.output) == (number, output)), None)
    level = noise.level
    if mismatch and isinstance(mismatch.bound, MeasuredNoise) and typical:
        level = mismatch.bound.allowed / typical
    levels = [min(10 * level, 0.5), min(3 * level, 0.5), level, level / 2]
    floor = mismatch.bound.floor if mismatch and not isinstance(mismatch.bound, Tolerance) else noise.floor
    choices = [Tolerance(level, max(level * typical, floor)) for level in levels]
    if not mismatch:
        return choices[0]
    actual = failure.outputs[number][output]
    return next((choice for choice in choices if not agree(actual, expected, choice)), Tolerance(0, choices[-1].atol))
