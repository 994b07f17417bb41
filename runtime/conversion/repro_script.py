"""Shows the fault that report.md describes: prints MISMATCH and exits 1, or dies of the converter's own signal.

Once the converter is mended it exits 0. report.md says what must be installed.
"""

from __future__ import annotations

import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent


def run_torch(inputs: list[np.ndarray]) -> tuple[Any, list[np.ndarray]]:
    import torch

    program = torch.export.load(HERE / "model.pt2")
    outputs = [y.detach() for y in program.module()(*(x.clone() for x in program.example_inputs[0]))]
    outputs = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs]
    return program, [(y.float() if y.dtype == torch.bfloat16 else y).numpy(force=True) for y in outputs]


def run_onnxruntime(inputs: list[np.ndarray]) -> tuple[Any, list[np.ndarray]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(HERE / "model.onnx", options, ["CPUExecutionProvider"])
    feeds = {
        port.name: x.astype(str) if x.dtype.kind == "S" else x
        for port, x in zip(session.get_inputs(), inputs, strict=True)
    }
    return HERE / "model.onnx", session.run(None, feeds)


def run_openvino(source: Any, inputs: list[np.ndarray], settings: dict[str, Any]) -> list[np.ndarray]:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # or importing openvino reports usage
    import openvino as ov

    print("converting with OpenVINO", ov.get_version(), file=sys.stderr, flush=True)
    model = ov.convert_model(source)
    steps = ov.preprocess.PrePostProcessor(model)
    for ports, find in ((model.inputs, steps.input), (model.outputs, steps.output)):
        for n in (n for n, port in enumerate(ports) if port.element_type == ov.Type.bf16):
            find(n).tensor().set_element_type(ov.Type.f32)  # NumPy has no bf16
    model = steps.build()
    named = dict(zip(settings["inputs"], inputs, strict=True))
    inputs = [next(named[name] for name in port.names if name in named) for port in model.inputs]
    if settings["shown_by"] == "plugin":
        return list(ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs).to_tuple())
    # The CPU plugin does not follow the IR here, so OpenVINO's reference implementations run it.
    model.reshape({port: list(x.shape) for port, x in zip(model.inputs, inputs, strict=True)})
    outputs = [ov.Tensor(port.element_type, [0]) for port in model.outputs]
    model.evaluate(outputs, [ov.Tensor(x) for x in inputs])
    return [np.array(y.data) for y in outputs]


def run_twinfer(source: Any, inputs: list[np.ndarray], settings: dict[str, Any]) -> list[np.ndarray]:
    twinfer = importlib.import_module("twinfer")
    with tempfile.TemporaryDirectory() as folder:
        twinfer.convert(source, None, xml := Path(folder, "model.xml"))
        model = twinfer.load(xml, "REF")
        return list(model({port.name: x for port, x in zip(model.inputs, inputs, strict=True)}).values())


def find_difference(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> str | None:
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    if actual.dtype != expected.dtype and actual.dtype.kind in "biuf":
        return f"type {actual.dtype}, expected {expected.dtype}"
    if expected.dtype.kind == "f":
        wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    else:
        wrong = actual.astype(object) != expected.astype(object)
    if not np.any(wrong):
        return None
    return f"{np.sum(wrong)} of {expected.size} wrong\n  actual   {actual[wrong][:8]}\n  expected {expected[wrong][:8]}"


def main(run_framework: Any, run_converted: Any) -> int:
    settings = json.loads((HERE / "repro.json").read_text())
    inputs = list(np.load(HERE / "inputs.npz").values())
    source, expected = run_framework(inputs)
    try:
        actual = run_converted(source, inputs, settings)
    except (ImportError, OSError):
        raise
    except Exception as error:
        print(f"MISMATCH: the converted model gives no result: {error}")
        return 1
    for n, (got, want, tolerance) in enumerate(zip(actual, expected, settings["tolerances"], strict=True)):
        if tolerance and (found := find_difference(got, want, **tolerance)):
            print(f"MISMATCH: output {n}: {found}")
            return 1
    print("OK: the converted model gives the framework's outputs")
    return 0
