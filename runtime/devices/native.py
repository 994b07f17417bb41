"""CPU and GPU: the compiler on each of its back ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

from twinfer.kernels.backend import Backend, BackendError
from twinfer.kernels.gpu.opencl import discovery
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Progress
from twinfer.runtime.errors import DeviceError
from twinfer.runtime.executor.executable import CompiledExecutable
from twinfer.runtime.graph import Graph
from twinfer.runtime.passes.int8 import ByteExecutable, with_byte_products
from twinfer.runtime.passes.precision import as_computed
from twinfer.runtime.passes.projections import merge_projections

GPU_ADVICE = discovery.ADVICE


class NativeDevice(Device):
    def __init__(self, info: DeviceInfo, open_backend: Callable[[], Backend]) -> None:
        self.info, self._open = info, open_backend

    @cached_property
    def backend(self) -> Backend:
        try:
            return self._open()
        except BackendError as error:
            raise DeviceError(f"{self.info.id} could not be opened: {error}") from error

    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        return CompiledExecutable(as_computed(graph, precision), self.backend, progress)


class _GpuDevice(NativeDevice):
    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        return super().compile(merge_projections(graph), precision, progress)


class _ByteDevice(NativeDevice):
    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        graph = as_computed(graph, precision)
        build = partial(CompiledExecutable, backend=self.backend, progress=progress)
        quick = with_byte_products(graph)
        return build(graph) if quick is graph else ByteExecutable(graph, quick, build)


def cpu_device(threads: int | None = None) -> NativeDevice:
    from twinfer.kernels.cpu.backend import CpuBackend  # LLVM is large, and a GPU worker has no use for it

    backend = CpuBackend(threads)
    details = dict(backend.describe())
    return (_ByteDevice if backend.multiplies_bytes else NativeDevice)(
        DeviceInfo("CPU", str(details.pop("name")), str(details.pop("driver")), False, details), lambda: backend
    )


def gpu_devices() -> list[NativeDevice]:
    return [
        _GpuDevice(DeviceInfo(f"GPU.{n}", found.name, found.driver, found.emulated, found.details), found.open)
        for n, found in enumerate(discovery.find_devices())
    ]
