"""Writes a converter's reproducer: a source model of the operators at fault, its tensors, a script and a report."""

from __future__ import annotations

import inspect
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np

from twinfer.runtime import npz
from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.conversion import repro_script, tasks
from twinfer.runtime.conversion.check import ConversionFailure
from twinfer.runtime.conversion.faults import explain_failure
from twinfer.runtime.conversion.tasks import Arrays
from twinfer.runtime.diff.bounds import Noise, Tolerance, typical_size
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.noise import level_of
from twinfer.runtime.dtypes import DType
from twinfer.runtime.frameworks import TORCH
from twinfer.runtime.ir.attributes import write_attributes
from twinfer.runtime.triage.result import Fault

_RUNNERS = (repro_script.run_torch, repro_script.run_onnxruntime, repro_script.run_openvino, repro_script.run_twinfer)
_MOST_LAYERS_LISTED = 40
_HIDDEN = (
    "The CPU plugin does not follow the IR here, so `repro.py` runs the IR on OpenVINO's reference implementations."
)


def write_bundle(folder: Path, fault: Fault, failure: ConversionFailure, shown_by: str) -> None:
    """Write the files for a failure of a cut. They take no name of the user's model from `fault`."""
    source = failure.source
    shutil.copytree(source.path.parent, folder, dirs_exist_ok=True)
    for name, arrays in (("inputs", failure.inputs), ("expected", failure.expected), ("actual", failure.actual)):
        if arrays or name == "inputs":
            npz.save(folder / f"{name}.npz", _number(arrays))
    settings = {
        "inputs": [spec.name for spec in source.signature.inputs],
        "shown_by": shown_by,
        "tolerances": [_choose_tolerance(failure, n) for n in range(len(failure.expected))],
    }
    (folder / "repro.json").write_text(json.dumps(settings, indent=2))
    framework = "torch" if source.framework is TORCH else "onnxruntime"
    converter = "twinfer" if shown_by == "twinfer" else "openvino"
    (folder / "repro.py").write_text(_make_script(framework, converter), encoding="utf-8")
    (folder / "report.md").write_text(_make_report(fault, failure, shown_by, [framework, converter]), encoding="utf-8")


def _number(arrays: Arrays) -> dict[str, np.ndarray]:
    return {f"call0_{n}": array for n, array in enumerate(arrays)}


def _make_script(framework: str, converter: str) -> str:
    """Return repro.py, with only the functions for this framework and this converter."""
    text = inspect.getsource(repro_script)
    for runner in _RUNNERS:
        if runner.__name__.removeprefix("run_") not in (framework, converter):
            text = text.replace(inspect.getsource(runner) + "\n\n", "")
    if converter != "twinfer":
        text = text.replace("import importlib\n", "").replace("import tempfile\n", "")
    return f'{text}\n\nif __name__ == "__main__":\n    sys.exit(main(run_{framework}, run_{converter}))\n'


def _choose_tolerance(failure: ConversionFailure, position: int) -> dict[str, float] | None:
    """Return the loosest plain bound that shows the fault. An output that is right beside a wrong one has none."""
    expected = failure.expected[position]
    level, typical = level_of(DType.of(expected)), typical_size(expected)
    if position not in failure.mismatches:
        return None if failure.mismatches else asdict(Tolerance(10 * level, 10 * level * typical))
    bound = failure.mismatches[position][1]
    if isinstance(bound, Tolerance):
        return asdict(bound)
    level = bound.level if isinstance(bound, Noise) else level
    choices = [Tolerance(share, share * typical) for share in (min(10 * level, 0.5), level, level / 2)]
    telling = (choice for choice in choices if not agree(failure.actual[position], expected, choice))
    return asdict(next(telling, Tolerance(0, choices[-1].atol)))


def _make_report(fault: Fault, failure: ConversionFailure, shown_by: str, packages: list[str]) -> str:
    source = failure.source
    inputs = ", ".join(f"{DType.of(array)} {list(array.shape)}" for array in failure.inputs) or "none"
    parts = [
        f"# {fault.converter} does not convert {' and '.join(dict.fromkeys(fault.ops))} rightly",
        explain_failure(failure)[1],
        fault.basis,
        "## To reproduce",
        f"```sh\npip install {' '.join(packages)} numpy\npython repro.py\n```",
        "It prints `MISMATCH` and exits 1 while the fault is there."
        + (f" {_HIDDEN}" if shown_by == "reference" else ""),
        f"## The source model, `{source.path.name}`",
        f"Inputs: {inputs}." + "".join(f" The fault shows only with {need}." for need in fault.needs),
        f"```\n{source.worker.call(tasks.print_graph, source.path)}\n```",
    ]
    if failure.converted:
        layers = [node.op for node in failure.converted.read().nodes if not isinstance(node.op, Constant | Parameter)]
        lines = (
            " ".join(
                [f"{op.type_name}-{op.version}", *(f"{key}={value}" for key, value in write_attributes(op).items())]
            )
            for op in layers[:_MOST_LAYERS_LISTED]
        )
        parts += ["## The layers of the IR, `model.xml`", "```\n" + "\n".join(lines) + "\n```"]
    if failure.error:
        parts += ["## The error", f"```\n{failure.error}\n```"]
    return "\n\n".join(parts) + "\n"
