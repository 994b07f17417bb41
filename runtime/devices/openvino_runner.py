"""The part of a reproducer's script that runs the model on OpenVINO alone. It is copied into that script."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def open_device(xml: Path, settings: dict[str, Any], inputs: Any) -> Callable[[str, bool], list[np.ndarray]]:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # or importing openvino reports usage
    import openvino as ov

    print("running on OpenVINO", ov.get_version(), file=sys.stderr, flush=True)
    core = ov.Core()
    unknown = set(settings["defaults"]) - set(core.get_property(settings["plugin"], "SUPPORTED_PROPERTIES"))
    config = {key: value for key, value in settings["config"].items() if key not in unknown}
    compiled = core.compile_model(xml, settings["plugin"], config)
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
            constant = (ov.op if hasattr(ov, "op") else ov.runtime.op).Constant(output)
            return constant.get_data(dtype=np.float32, copy=True).reshape(tuple(output.shape))
        return np.array(output.data)

    def run(call: str, keeps_state: bool) -> list[np.ndarray]:
        if not keeps_state:
            request.reset_state()
        tensors = [tensor(f"{call}_{n}", port.element_type) for n, port in enumerate(compiled.inputs)]
        for n, made in enumerate(tensors):
            request.set_input_tensor(n, made)
        request.start_async()
        request.wait()
        return [values(request.get_output_tensor(n)) for n in range(len(compiled.outputs))]

    return run
