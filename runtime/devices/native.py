"""CPU and GPU: the passes and the executor, on each of the back ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import numpy as np

from twinfer.kernels.backend import Backend, BackendError, Stream
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome, Progress, State
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeviceError, InputError, UnsupportedError
from twinfer.runtime.executor.context import ExecutionContext
from twinfer.runtime.executor.model import CompiledModel
from twinfer.runtime.executor.program import KernelTime
from twinfer.runtime.graph import Graph
from twinfer.runtime.ops.control.state import copy_variables
from twinfer.runtime.passes.pipeline import FUSE, INT8, PAGE, Capabilities, read_skipped_passes, trace_passes


class NativeExecutable(Executable):
    """An execution context over a compiled model.

    The int8 pass adds outputs that tell when a NaN was lost in a byte. Such a call runs again on `compile_floats()`.
    """

    native_context: ExecutionContext

    def __init__(
        self, model: CompiledModel, output_count: int, compile_floats: Callable[[], CompiledModel], stream: Stream
    ) -> None:
        self.native_context = ExecutionContext(model, stream)
        self._output_count = output_count
        self._compile_floats = compile_floats
        self._floats: ExecutionContext | None = None

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        trial = None if state is None else dict(state)  # a call that fails must leave the state as it was
        outputs, fallback_layers = self.native_context.run(inputs, trial, deadline)
        if any(map(np.isnan, outputs[self._output_count :])):
            self._floats = self._floats or ExecutionContext(self._compile_floats(), self.native_context.stream)
            trial = None if state is None else dict(state)
            outputs, fallback_layers = self._floats.run(inputs, trial, deadline)
        if state is not None and trial is not None:
            state.update(trial)
        return Outcome(outputs[: self._output_count], fallback_layers)

    def open_context(self, threads: int | None = None) -> Executable:
        model = self.native_context.model
        return NativeExecutable(model, self._output_count, self._compile_floats, model.backend.open_stream(threads))

    def profile(self, inputs: Sequence[np.ndarray], state: State | None = None) -> list[KernelTime]:
        return self.native_context.profile(inputs, state)

    def read_variables(self, state: State) -> dict[str, np.ndarray]:
        return copy_variables(state)

    def sources(self) -> dict[str, str]:
        floats = self._floats.model.sources() if self._floats else {}
        return self.native_context.model.sources() | {f"floats_{name}": text for name, text in floats.items()}


class NativeDevice(Device):
    def __init__(self, info: DeviceInfo, open_backend: Callable[[], Backend]) -> None:
        self.info, self._open = info, open_backend

    @cached_property
    def backend(self) -> Backend:
        try:
            return self._open()
        except BackendError as error:
            raise DeviceError(f"{self.info.id} could not be opened: {error}") from error

    @property
    def capabilities(self) -> Capabilities:
        backend = self.backend
        return Capabilities(
            True,
            backend.multiplies_bytes,
            backend.prefers_wide_products,
            backend.has_lockstep,
            backend.attention_precisions,
            backend.prefers_narrow_weights,
            backend.widest_attention_head,
        )

    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        for port in () if self.backend.has_f64 else (*graph.inputs, *graph.outputs):
            if port.value.dtype is DType.f64:
                raise UnsupportedError(f"{self.info.name} has no 64-bit floats, and {port.name!r} is f64")

        def build(skipped: frozenset[str]) -> CompiledModel:
            graphs = dict(trace_passes(graph, self.capabilities, precision, skipped))
            paged = graphs.pop(PAGE, None)
            *_, lowered = graphs.values()
            return CompiledModel(
                lowered, self.backend, progress, FUSE not in skipped, None if paged is lowered else paged
            )

        skipped = read_skipped_passes()
        compile_floats = cache(partial(build, skipped | {INT8}))
        return NativeExecutable(build(skipped), len(graph.outputs), compile_floats, self.backend.open_stream())


def cpu_device(threads: int | None = None) -> NativeDevice:
    from twinfer.kernels.cpu.backend import CpuBackend  # LLVM is large, and a GPU worker has no use for it

    backend = CpuBackend(threads)
    details = dict(backend.describe())
    return NativeDevice(
        DeviceInfo("CPU", str(details.pop("name")), str(details.pop("driver")), False, details), lambda: backend
    )


def gpu_devices() -> list[NativeDevice]:
    """Return the GPUs, or raise InputError with what to install."""
    from twinfer.kernels.gpu.backend import GpuBackend
    from twinfer.kernels.gpu.discovery import find_devices

    try:
        found = find_devices()
    except BackendError as error:
        raise InputError(str(error)) from error
    return [
        NativeDevice(DeviceInfo(f"GPU.{n}", gpu.name, gpu.driver, gpu.emulated, gpu.details), partial(GpuBackend, gpu))
        for n, gpu in enumerate(found)
    ]
