"""OpenVINO's own plugins, as devices under test. Tensors go in and out in their declared types."""

from __future__ import annotations

import copy
import math
import pickle
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from twinfer.runtime import packing
from twinfer.runtime.boundary import parameter
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome, Progress, State
from twinfer.runtime.devices.openvino_bridge import PluginModel, Release
from twinfer.runtime.devices.openvino_options import PRECISION, configuration, list_defaults
from twinfer.runtime.devices.openvino_remote import BridgeProcess, Proxy
from twinfer.runtime.devices.openvino_state import SequenceRequest
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeviceError, InputError, UnsupportedError
from twinfer.runtime.graph import Graph, Port
from twinfer.runtime.ir.writer import write_model

_KERNEL_FACTS = ("layerType", "primitiveType", "runtimePrecision", "outputLayouts", "originalLayersNames")

OpenRelease = Callable[[], Release]
"""It returns the same release each time, until the process that holds it dies."""


def openvino_devices() -> list[Device]:
    release = Release()
    return [OpenVinoDevice(lambda: release, plugin) for plugin in release.list_plugins()]


def environment_devices(name: str, python: str) -> list[Device]:
    """Return the plugins of the OpenVINO that another environment has."""
    open_release = _RemoteRelease(name, python).open
    try:
        return [OpenVinoDevice(open_release, plugin, name) for plugin in open_release().list_plugins()]
    except (DeviceError, RuntimeError) as error:
        raise InputError(f"environment {name!r} cannot load openvino: {error}") from None


class _RemoteRelease:
    def __init__(self, name: str, python: str) -> None:
        self._start = partial(BridgeProcess, name, python)
        self._lock = threading.Lock()
        self._process = self._start()
        self._proxy = Proxy(self._process)

    def open(self) -> Release:
        with self._lock:
            if not self._process.alive:
                self._process = self._start()
                self._proxy = Proxy(self._process)
            return cast(Release, self._proxy)


class OpenVinoDevice(Device):
    def __init__(self, open_release: OpenRelease, plugin: str, environment: str = "") -> None:
        self._open_release = open_release
        self._plugin = plugin
        self._is_remote = bool(environment)
        self._options: Mapping[str, str] = {}
        name, details, self._offered = open_release().describe(plugin)
        versions = open_release().get_versions()
        self.info = DeviceInfo(
            (f"+{environment}/" if environment else "") + ("OV:GPU.0" if plugin == "GPU" else f"OV:{plugin}"),
            name,
            f"OpenVINO {versions['OpenVINO']}",
            details=details | versions if environment else details,
        )

    def with_options(self, options: Mapping[str, str]) -> Device:
        """Try the options on a trivial model, so that a misspelt one is not taken for a fault in the user's."""
        x = parameter("x", DType.f32, (1,))
        try:
            self._compile_graph(self._open_release(), Graph((Port("x", x),), (Port("y", x),)), dict(options))
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"{self.info.id} refuses the options {dict(options)}: {reason}") from None
        configured = copy.copy(self)
        configured._options = options
        return configured

    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        if progress:
            progress("compiling with OpenVINO", 0, 1)
        config = configuration(self._plugin, precision, self._options)
        for key in list_defaults(self._plugin, precision, self._options):
            if key not in self._offered:  # a release that lacks the switch lacks what it switches off
                del config[key]

        def compile_with(release: Release) -> Executable:
            try:
                return OpenVinoExecutable(self._compile_graph(release, graph, config), graph)
            except RuntimeError as error:
                raise UnsupportedError(f"OpenVINO does not compile the model: {str(error).strip()}") from None

        if self._is_remote:
            return _RecompilingExecutable(self._open_release, compile_with)
        return compile_with(self._open_release())

    def convert(self, source: Path, xml: Path, as_if_unsaved: bool) -> None:
        """Write the IR that this release's converter makes of a framework's file."""
        try:
            self._open_release().convert(str(source), str(xml), as_if_unsaved)
        except RuntimeError as error:
            raise UnsupportedError(str(error)) from None

    def evaluate(self, xml: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run an IR on this release's reference implementations, and not on the plugin."""
        try:
            outputs = self._open_release().evaluate(str(xml), [_pack_tensor(x, DType.of(x)) for x in inputs])
        except RuntimeError as error:
            raise UnsupportedError(str(error)) from None
        return [_unpack_tensor(*tensor) for tensor in outputs]

    def _compile_graph(self, release: Release, graph: Graph, config: dict[str, str]) -> PluginModel:
        with tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
            write_model(graph, xml := Path(folder, "model.xml"))
            return release.compile(str(xml), self._plugin, config)


class OpenVinoExecutable(Executable):
    def __init__(self, compiled: PluginModel, graph: Graph) -> None:
        self._compiled = compiled
        self._request = compiled.create_request()
        self._input_types = [port.value.dtype for port in graph.inputs]
        if taken := compiled.get_property(PRECISION):
            self.precision = taken if taken in ("f16", "bf16") else "f32"

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        tensors = [_pack_tensor(array, dtype) for array, dtype in zip(inputs, self._input_types, strict=True)]
        try:
            outputs = self._request.run(tensors, True) if state is None else self._find_request(state).run_step(tensors)
        except RuntimeError as error:
            raise DeviceError(f"OpenVINO failed to run the model: {str(error).strip()}") from None
        return Outcome([_unpack_tensor(*tensor) for tensor in outputs])

    def read_variables(self, state: State) -> dict[str, np.ndarray]:
        try:
            variables = self._find_request(state).request.read_variables()
        except RuntimeError as error:
            raise DeviceError(f"OpenVINO failed to read the variables: {str(error).strip()}") from None
        return {name: _unpack_tensor(*tensor) for name, tensor in variables.items()}

    def sources(self) -> dict[str, str]:
        """List the kernel that the plugin chose for each layer, as it shows no source."""
        rows = [list(_KERNEL_FACTS), *self._compiled.list_kernels(_KERNEL_FACTS)]
        lines = ["  ".join(cell.ljust(18) for cell in row).rstrip() for row in rows]
        if threads := self._compiled.get_property("INFERENCE_NUM_THREADS"):
            lines.append(f"threads: {threads}")
        return {"kernels.txt": "\n".join(lines) + "\n"}

    def _find_request(self, state: State) -> SequenceRequest:
        if "request" not in state:
            state["request"] = SequenceRequest(self._compiled.create_request())
        return state["request"]


class _RecompilingExecutable(Executable):
    """This model is in another environment's process, and is compiled again once that has died and been replaced."""

    def __init__(self, open_release: OpenRelease, compile_with: Callable[[Release], Executable]) -> None:
        self._open_release = open_release
        self._compile_with = compile_with
        self._release = open_release()
        self._executable = compile_with(self._release)
        self.precision = self._executable.precision

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        return self._refresh().run(inputs, state, deadline)

    def read_variables(self, state: State) -> dict[str, np.ndarray]:
        return self._refresh().read_variables(state)

    def sources(self) -> dict[str, str]:
        return self._refresh().sources()

    def _refresh(self) -> Executable:
        if (release := self._open_release()) is not self._release:
            self._executable = self._compile_with(release)
            self._release = release
        return self._executable


def _pack_tensor(array: np.ndarray, dtype: DType) -> tuple[str, tuple[int, ...], Any]:
    if dtype is DType.string:
        return dtype.name, array.shape, array.reshape(-1).tolist()
    return dtype.name, array.shape, pickle.PickleBuffer(packing.pack(dtype, array).data)


def _unpack_tensor(type_name: str, shape: tuple[int, ...], data: Any) -> np.ndarray:
    dtype = DType[type_name]
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if dtype is DType.string:
        return np.array(data, object).reshape(shape)
    packed = np.frombuffer(data, np.uint8)
    return (packed != 0 if dtype is DType.boolean else packing.unpack(dtype, packed, math.prod(shape))).reshape(shape)
