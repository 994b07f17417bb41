"""OpenVINO's own plugins, as devices under test. Tensors go in and out in their declared types."""

from __future__ import annotations

import copy
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinfer.runtime import packing
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome, Progress, State
from twinfer.runtime.devices.openvino_options import PRECISION, configuration
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeviceError, InputError, UnsupportedError
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.writer import write_model

_DETAILS = ("DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES", "GPU_UARCH_VERSION", "GPU_EXECUTION_UNITS_COUNT")
_KERNEL_FACTS = ("layerType", "primitiveType", "runtimePrecision", "outputLayouts", "originalLayersNames")


def _openvino() -> Any:
    """Import openvino with its telemetry package hidden, or it would report usage."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    import openvino

    return openvino


def openvino_devices() -> list[Device]:
    core = _openvino().Core()
    return [OpenVinoDevice(core, plugin) for plugin in core.available_devices]


class OpenVinoDevice(Device):
    def __init__(self, core: Any, plugin: str) -> None:
        self._core, self._plugin = core, plugin
        self._options: Mapping[str, str] = {}
        offered = core.get_property(plugin, "SUPPORTED_PROPERTIES")
        self.info = DeviceInfo(
            "OV:GPU.0" if plugin == "GPU" else f"OV:{plugin}",
            core.get_property(plugin, "FULL_DEVICE_NAME").strip(),
            f"OpenVINO {_openvino().__version__}",
            details={key.lower(): str(core.get_property(plugin, key)) for key in _DETAILS if key in offered},
        )

    def with_options(self, options: Mapping[str, str]) -> Device:
        """Try the options on a trivial model, so that a misspelt one is not taken for a fault in the user's."""
        ov = _openvino()
        x = ov.opset13.parameter([1], np.float32)
        try:
            self._core.compile_model(ov.Model([ov.opset13.relu(x)], [x]), self._plugin, dict(options))
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"{self.info.id} refuses the options {dict(options)}: {reason}") from None
        configured = copy.copy(self)
        configured._options = options
        return configured

    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        if progress:
            progress("compiling with OpenVINO", 0, 1)
        try:
            with tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
                write_model(graph, xml := Path(folder, "model.xml"))
                model = self._core.read_model(xml)
            compiled = self._core.compile_model(
                model, self._plugin, configuration(self._plugin, precision, self._options)
            )
            return OpenVinoExecutable(compiled, graph)
        except RuntimeError as error:
            raise UnsupportedError(f"OpenVINO does not compile the model: {str(error).strip()}") from None


class OpenVinoExecutable(Executable):
    def __init__(self, compiled: Any, graph: Graph) -> None:
        self._compiled, self._request = compiled, compiled.create_infer_request()
        self._input_types = [port.value.dtype for port in graph.inputs]
        if PRECISION in compiled.get_property("SUPPORTED_PROPERTIES"):
            taken = compiled.get_property(PRECISION).to_string()
            self.precision = taken if taken in ("f16", "bf16") else "f32"

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        try:
            request = self._request_for(state)
            tensors = [_tensor(array, dtype) for array, dtype in zip(inputs, self._input_types, strict=True)]
            for index, tensor in enumerate(tensors):
                request.set_input_tensor(index, tensor)
            # `infer` would convert the outputs its own way.
            request.start_async()
            request.wait()
            return Outcome([_array(request.get_output_tensor(n)) for n in range(len(self._compiled.outputs))])
        except RuntimeError as error:
            raise DeviceError(f"OpenVINO failed to run the model: {str(error).strip()}") from None

    def sources(self) -> dict[str, str]:
        """List the kernel that the plugin chose for each layer, as it shows no source."""
        facts = (op.get_rt_info() for op in self._compiled.get_runtime_model().get_ordered_ops())
        rows = [
            _KERNEL_FACTS,
            *([fact[key].astype(str) if key in fact else "" for key in _KERNEL_FACTS] for fact in facts),
        ]
        lines = ["  ".join(cell.ljust(18) for cell in row).rstrip() for row in rows]
        if "INFERENCE_NUM_THREADS" in self._compiled.get_property("SUPPORTED_PROPERTIES"):
            lines.append(f"threads: {self._compiled.get_property('INFERENCE_NUM_THREADS')}")
        return {"kernels.txt": "\n".join(lines) + "\n"}

    def _request_for(self, state: State | None) -> Any:
        if state is None:
            self._request.reset_state()
            return self._request
        if "request" not in state:  # the plugin keeps the variables inside it
            state["request"] = self._compiled.create_infer_request()
        return state["request"]


def _tensor(array: np.ndarray, dtype: DType) -> Any:
    ov = _openvino()
    tensor = ov.Tensor(getattr(ov.Type, dtype.name), ov.Shape(array.shape))
    if array.size and dtype is DType.string:
        tensor.bytes_data = array.astype(bytes)
    elif array.size:
        packed = packing.pack(dtype, array)
        tensor.data.reshape(-1).view(np.uint8)[: packed.size] = packed
    return tensor


def _array(tensor: Any) -> np.ndarray:
    name, shape = tensor.element_type.to_string(), tuple(tensor.shape)
    dtype = DType[name]
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if dtype is DType.string:
        return np.array(tensor.bytes_data.tolist(), object).reshape(shape)
    data = np.array(tensor.data).reshape(-1).view(np.uint8)
    return (data != 0 if dtype is DType.boolean else packing.unpack(dtype, data, math.prod(shape))).reshape(shape)
