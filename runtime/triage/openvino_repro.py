"""Shows the fault that report.md describes: prints MISMATCH and exits 1, or dies of the device's own signal.

Once the fault is mended it exits 0. For an OV: device it needs only openvino and numpy; for any other, twinfer.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
Runner = Callable[[str], list[np.ndarray]]


def on_openvino(settings: dict[str, Any], inputs: Any) -> Runner:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # or importing openvino reports usage
    import openvino as ov

    compiled = ov.Core().compile_model(HERE / "model.xml", settings["plugin"], settings["config"])
    request = compiled.create_infer_request()

    def tensor(key: str, element_type: Any) -> Any:
        array = inputs[key]
        made = ov.Tensor(element_type, ov.Shape(array.shape))
        if array.size and array.dtype.kind == "S":
            made.bytes_data = array
        elif array.size:
            raw = np.frombuffer(inputs.get(f"{key}_bytes", array).tobytes(), np.uint8)
            made.data.reshape(-1).view(np.uint8)[: raw.size] = raw
        return made

    def values(output: Any) -> np.ndarray:
        kind = output.element_type
        if output.size == 0:
            return np.empty(tuple(output.shape))
        if kind == ov.Type.string:
            return output.bytes_data
        if kind == ov.Type.bf16:
            return (output.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if kind.bitwidth < 8 or (kind.is_real() and kind.bitwidth == 8):
            return ov.op.Constant(output).get_data(dtype=np.float32, copy=True).reshape(tuple(output.shape))
        return np.array(output.data)

    def run(call: str) -> list[np.ndarray]:
        request.reset_state()
        tensors = [tensor(f"{call}_{n}", port.element_type) for n, port in enumerate(compiled.inputs)]
        for n, made in enumerate(tensors):
            request.set_input_tensor(n, made)
        request.start_async()
        request.wait()
        return [values(request.get_output_tensor(n)) for n in range(len(compiled.outputs))]

    return run


def on_twinfer(settings: dict[str, Any], inputs: Any) -> Runner:
    import twinfer

    model = twinfer.load(HERE / "model.xml", settings["device"])
    return lambda call: list(model({spec.name: inputs[f"{call}_{n}"] for n, spec in enumerate(model.inputs)}).values())


def difference(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> str | None:
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    if expected.dtype.kind == "f":
        wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    else:
        wrong = actual.astype(object) != expected.astype(object)
    if not np.any(wrong):
        return None
    return f"{np.sum(wrong)} of {expected.size} wrong\n  actual   {actual[wrong][:8]}\n  expected {expected[wrong][:8]}"


def find_fault(settings: dict[str, Any]) -> str | None:
    inputs, expected = np.load(HERE / "inputs.npz"), np.load(HERE / "expected.npz")
    run = (on_openvino if settings["plugin"] else on_twinfer)(settings, inputs)
    calls = list(enumerate(settings["tolerances"]))
    for call, tolerances in calls + calls[-1:] * settings["repeats"]:
        for n, actual in enumerate(run(f"call{call}")):
            if found := difference(actual, expected[f"call{call}_{n}"], **tolerances[n]):
                return f"call {call}, output {n}: {found}"
    return None


def give_up() -> None:
    print("MISMATCH: the device hangs", flush=True)
    os._exit(1)


def main() -> int:
    settings = json.loads((HERE / "repro.json").read_text())
    watchdog = threading.Timer(max(settings["timeout"], 30), give_up)
    watchdog.daemon = True
    watchdog.start()
    try:
        fault = find_fault(settings)
    except (ImportError, OSError):
        raise
    except Exception as error:
        fault = f"the device gives no result: {error}"
    print(f"MISMATCH: {fault}" if fault else "OK: the outputs are as expected")
    return 1 if fault else 0


if __name__ == "__main__":
    sys.exit(main())
