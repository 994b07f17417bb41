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
from twinfer.runtime.devices.openvino_device import configuration
from twinfer.runtime.diff.compare import Noise, Tolerance, compare, typical_size
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage.lab import Failure, Lab
from twinfer.runtime.triage.report import report
from twinfer.runtime.triage.result import Fault


def write_bundle(folder: Path, fault: Fault, failure: Failure, lab: Lab, sources: Mapping[str, str]) -> None:
    specimen = failure.specimen
    folder.mkdir(parents=True, exist_ok=True)
    write_model(specimen.graph, folder / "model.xml")
    inputs = _numbered([call.inputs for call in specimen.calls])
    npz.save(folder / "inputs.npz", inputs | _raw_inputs(failure))
    npz.save(folder / "expected.npz", _numbered([call.expected for call in specimen.calls]))
    if failure.outputs:
        npz.save(folder / "actual.npz", _numbered(list(failure.outputs)))
    for name, text in sources.items():
        (folder / "kernels").mkdir(exist_ok=True)
        (folder / "kernels" / re.sub(r"[^\w.-]|^\.", "_", name)).write_text(text, encoding="utf-8")
    settings = _settings(failure, lab)
    (folder / "repro.json").write_text(json.dumps(settings, indent=2))
    script = importlib.resources.files(__package__) / "openvino_repro.py"
    (folder / "repro.py").write_bytes(script.read_bytes())
    (folder / "report.md").write_text(report(fault, failure, lab.info, settings, sources), encoding="utf-8")


def _numbered(calls: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
    return {f"call{call}_{n}": array for call, arrays in enumerate(calls) for n, array in enumerate(arrays)}


def _raw_inputs(failure: Failure) -> dict[str, np.ndarray]:
    """The bytes of inputs in types that plain NumPy lacks."""
    specimen = failure.specimen
    return {
        f"call{number}_{n}_bytes": packing.pack(port.value.dtype, array)
        for number, call in enumerate(specimen.calls)
        for n, (port, array) in enumerate(zip(specimen.graph.inputs, call.inputs, strict=True))
        if port.value.dtype.is_packed or (port.value.dtype.is_float and port.value.dtype not in _NUMPY_FLOATS)
    }


_NUMPY_FLOATS = (DType.f16, DType.f32, DType.f64)


def _settings(failure: Failure, lab: Lab) -> dict[str, Any]:
    specimen, device = failure.specimen, lab.device.local
    plugin = device.name.removeprefix("OV:") if device.family == "OV" else None
    outputs = range(len(specimen.graph.outputs))
    return {
        "device": str(device),
        "plugin": plugin,
        "config": configuration(plugin, device.precision) if plugin else {},
        "timeout": lab.timeout,
        "repeats": 20 if failure.varies else 1,
        "tolerances": [
            [vars(_tolerance(failure, lab, call, n)) for n in outputs] for call in range(len(specimen.calls))
        ],
    }


def _tolerance(failure: Failure, lab: Lab, number: int, output: int) -> Tolerance:
    """A plain rtol and atol for the script: the loosest that still shows what the trial saw."""
    call = failure.specimen.calls[number]
    expected = call.expected[output]
    bound = lab.tolerance or failure.specimen.noise(call, output, lab.device.precision)
    if not isinstance(bound, Noise):
        return bound
    typical = typical_size(expected)
    levels = [min(10 * bound.level, 0.5), bound.level, bound.level / 2]
    choices = [Tolerance(level, max(level * typical, bound.floor)) for level in levels]
    if not any((mismatch.call, mismatch.output) == (number, output) for mismatch in failure.mismatches):
        return choices[0]
    actual = failure.outputs[number][output]
    return next((c for c in choices if not compare("", actual, expected, c).match), Tolerance(0, choices[-1].atol))
