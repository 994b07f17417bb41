"""The GPU back end on an OpenCL device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import pyopencl as cl

from twinfer.kernels.backend import Backend, CommandList, CompiledKernel, Launch, Memory, Stream
from twinfer.kernels.gpu.compiler import GpuKernel, compile_kernel
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.opencl.command_list import OpenCLCommandList
from twinfer.kernels.gpu.opencl.errors import translate_errors
from twinfer.kernels.gpu.opencl.pinned import PinnedPool
from twinfer.kernels.gpu.opencl.programs import ProgramCache
from twinfer.kernels.gpu.opencl.stream import OpenCLStream, as_opencl
from twinfer.kernels.ir.kernel import Kernel

_MOST_KERNELS = 4096


class OpenCLBackend(Backend):
    source_suffix = ".cl"
    prefers_wide_products = True

    def __init__(self, device: cl.Device, hardware: Hardware) -> None:
        self.hardware = hardware
        self.has_f64 = hardware.has_f64
        with translate_errors():
            self._context = cl.Context([device])
            self._pinned = None if hardware.emulated else PinnedPool(self._context)
            self._loading_stream = OpenCLStream(self._context, pooled=False, pinned=None)
        self.default_stream = self.open_stream()
        self._programs = ProgramCache(self._context)
        self._compile = lru_cache(_MOST_KERNELS)(partial(compile_kernel, hardware=hardware))

    @property
    def loading_stream(self) -> Stream:
        return self._loading_stream

    def open_stream(self, threads: int | None = None) -> Stream:
        # A pool rounds sizes up, which would hide an overrun from a simulator, and saves a CPU nothing.
        with translate_errors():
            return OpenCLStream(self._context, pooled=not self.hardware.emulated, pinned=self._pinned)

    def allocate(self, size: int, stream: Stream | None = None) -> Memory:
        return as_opencl(stream or self.default_stream).allocate(size)

    def upload(self, data: np.ndarray, stream: Stream | None = None) -> Memory:
        memory = as_opencl(stream or self.default_stream).upload(data)
        if stream is self._loading_stream:
            stream.synchronise()  # a blocking copy promises only that the host's bytes have been read
        return memory

    def download(self, memory: Memory, size: int, stream: Stream | None = None) -> np.ndarray:
        return as_opencl(stream or self.default_stream).download(memory, size)

    def schedule(self, kernel: Kernel) -> CompiledKernel:
        return self._compile(kernel)

    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> CommandList:
        kernels = [launch.compiled for launch in launches if isinstance(launch.compiled, GpuKernel)]
        self._programs.build([function for kernel in kernels for function in kernel.functions], False, progress)
        self.builds = self._programs.count
        return OpenCLCommandList(launches, self._programs, self.default_stream, stops=self.hardware.emulated)
