"""Every call that twinfer makes into OpenVINO.

It is imported for the release that is installed beside twinfer, and run as a program by another environment's
interpreter. So it needs only openvino, numpy and Python 3.8, and it takes and gives only built-in types: NumPy's
pickles do not load across its releases.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import platform
import signal
import socket
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    PackedTensor = tuple[str, tuple[int, ...], Any]
    """It holds a type's name, a shape, and the packed bytes or a list of the strings."""

PICKLE_PROTOCOL = 5
ROOT_HANDLE = 0

_DETAILS = ("DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES", "GPU_UARCH_VERSION", "GPU_EXECUTION_UNITS_COUNT")


def _import_openvino() -> Any:
    """Import openvino with its telemetry package hidden, or it would report usage."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    import openvino

    return openvino


class Release:
    """This is the OpenVINO that the running interpreter imports."""

    def __init__(self) -> None:
        self._core: Any = None

    def _open_core(self) -> Any:
        self._core = self._core or _import_openvino().Core()
        return self._core

    def get_versions(self) -> dict[str, str]:
        openvino = _import_openvino().get_version()
        return {"Python": platform.python_version(), "NumPy": sys.modules["numpy"].__version__, "OpenVINO": openvino}

    def list_plugins(self) -> list[str]:
        return list(self._open_core().available_devices)

    def describe(self, plugin: str) -> tuple[str, dict[str, str], list[str]]:
        """Return the plugin's device name, the details for a bug report, and the names of its properties."""
        core = self._open_core()
        offered = [str(key) for key in core.get_property(plugin, "SUPPORTED_PROPERTIES")]
        details = {key.lower(): str(core.get_property(plugin, key)) for key in _DETAILS if key in offered}
        return core.get_property(plugin, "FULL_DEVICE_NAME").strip(), details, offered

    def compile(self, xml: str, plugin: str, config: dict[str, str]) -> PluginModel:
        core = self._open_core()
        return PluginModel(core.compile_model(core.read_model(xml), plugin, config))

    def convert(self, source: str, xml: str, as_if_unsaved: bool) -> None:
        """Convert a .pt2 or an .onnx file as OpenVINO's users do, and keep the weights' types."""
        ov = _import_openvino()
        loaded = _load_program(source, as_if_unsaved) if source.lower().endswith(".pt2") else source
        try:
            model = ov.convert_model(loaded)
        except Exception as error:  # its front ends raise errors of many classes
            raise RuntimeError(str(error).strip() or type(error).__name__) from None
        for parameter in model.get_parameters():
            if parameter.get_element_type().is_dynamic():
                if parameter.output(0).get_target_inputs():
                    raise RuntimeError(f"input {parameter.get_friendly_name()!r} is given no element type")
                model.remove_parameter(parameter)  # it stands for an argument that the export made a constant
        ov.save_model(model, xml, compress_to_fp16=False)

    def evaluate(self, xml: str, inputs: list[PackedTensor]) -> list[PackedTensor]:
        """Run a model on OpenVINO's own reference implementations, which not every op has."""
        ov, model = _import_openvino(), self._open_core().read_model(xml)
        model.reshape({port: ov.PartialShape(list(tensor[1])) for port, tensor in zip(model.inputs, inputs)})  # noqa: B905
        outputs = [ov.Tensor(port.get_element_type(), [0]) for port in model.outputs]
        if not model.evaluate(outputs, [_make_tensor(*tensor) for tensor in inputs]):
            raise RuntimeError("an op has no reference implementation")
        return [_read_tensor(tensor) for tensor in outputs]


class PluginModel:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def get_property(self, key: str) -> str | None:
        """Return a property as text, or None if the plugin has no such property."""
        if key not in self._compiled.get_property("SUPPORTED_PROPERTIES"):
            return None
        value = self._compiled.get_property(key)
        return value.to_string() if isinstance(value, _import_openvino().Type) else str(value)

    def list_kernels(self, keys: tuple[str, ...]) -> list[list[str]]:
        """Return these facts about each kernel that the plugin chose."""
        facts = (op.get_rt_info() for op in self._compiled.get_runtime_model().get_ordered_ops())
        return [[fact[key].astype(str) if key in fact else "" for key in keys] for fact in facts]

    def create_request(self) -> PluginRequest:
        return PluginRequest(self._compiled)


class PluginRequest:
    """This is an infer request, which holds the model's variables."""

    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()
        self._outputs = len(compiled.outputs)

    def run(self, inputs: list[PackedTensor], reset: bool) -> list[PackedTensor]:
        """Run one call, on fresh variables if `reset` is set."""
        if reset:
            self._request.reset_state()
        tensors = [_make_tensor(*tensor) for tensor in inputs]
        for index, tensor in enumerate(tensors):
            self._request.set_input_tensor(index, tensor)
        # `infer` would convert the outputs its own way.
        self._request.start_async()
        self._request.wait()
        return [_read_tensor(self._request.get_output_tensor(n)) for n in range(self._outputs)]

    def read_variables(self) -> dict[str, PackedTensor]:
        return {variable.name: _read_tensor(variable.state) for variable in self._request.query_state()}

    def count_variable_bytes(self) -> int:
        return sum(variable.state.byte_size for variable in self._request.query_state())


CLASSES = (Release, PluginModel, PluginRequest)
"""Their objects stay in the process that made them."""


def _load_program(path: str, as_if_unsaved: bool) -> Any:
    """Load a .pt2. Saving forgets which tensors are views of others, which the converter needs to follow a write."""
    import torch  # pyright: ignore[reportMissingImports]
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp  # pyright: ignore[reportMissingImports]

    program = torch.export.load(path)
    schemas = (getattr(node.target, "_schema", None) for node in program.graph.nodes)
    if as_if_unsaved and any(schema and schema.is_mutable for schema in schemas):
        values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        propagation = FakeTensorProp(program.graph_module, torch._guards.detect_fake_mode(values))
        with torch.no_grad():
            propagation.propagate_dont_convert_inputs(*values)
    return program


def _make_tensor(type_name: str, shape: tuple[int, ...], data: Any) -> Any:
    import numpy as np

    ov = _import_openvino()
    tensor = ov.Tensor(getattr(ov.Type, type_name), ov.Shape(shape))
    if 0 not in shape and type_name == "string":
        tensor.bytes_data = np.array(data, bytes).reshape(shape)
    elif 0 not in shape:
        packed = np.frombuffer(data, np.uint8)
        tensor.data.reshape(-1).view(np.uint8)[: packed.size] = packed
    return tensor


def _read_tensor(tensor: Any) -> PackedTensor:
    type_name, shape = tensor.element_type.to_string(), tuple(tensor.shape)
    if 0 in shape:
        return type_name, shape, None
    if type_name == "string":
        return type_name, shape, tensor.bytes_data.tolist()
    return type_name, shape, bytearray(tensor.data.reshape(-1).view("u1").data)


def _die_with_parent() -> None:
    """Have the kernel end this process, even inside a hung plugin, when the parent's pipe on standard input closes."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


def _call(objects: dict[int, Any], handle: int, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        result = getattr(objects[handle], method)(*arguments)
    except RuntimeError as error:
        return "refusal", str(error)
    except Exception as error:
        return "failure", f"{type(error).__name__}: {error}"
    if isinstance(result, CLASSES):
        objects[id(result)] = result
        return "handle", id(result)
    return "value", result


def _serve(descriptor: int) -> None:
    """Answer calls of the methods above. A message without a method frees its object, and has no answer."""
    objects: dict[int, Any] = {ROOT_HANDLE: Release()}
    with contextlib.suppress(EOFError, ConnectionError), socket.socket(fileno=descriptor).makefile("rwb") as stream:
        while True:
            handle, method, arguments = pickle.load(stream)
            if method is None:
                del objects[handle]
                continue
            pickle.dump(_call(objects, handle, method, arguments), stream, PICKLE_PROTOCOL)
            stream.flush()


if __name__ == "__main__":
    _die_with_parent()
    _serve(int(sys.argv[1]))
