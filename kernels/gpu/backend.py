"""The GPU back end, over either driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from twinfer.kernels.backend import Backend, CommandList, CompiledKernel, Launch, Memory, Stream
from twinfer.kernels.gpu.attention import list_attention_precisions
from twinfer.kernels.gpu.autotune import Autotuner
from twinfer.kernels.gpu.command_list import GpuCommandList
from twinfer.kernels.gpu.compiler import GpuKernel, compile_kernel
from twinfer.kernels.gpu.driver import GpuDevice, GpuStream
from twinfer.kernels.gpu.tiles import WIDEST_HEAD
from twinfer.kernels.ir.kernel import Kernel

_MOST_KERNELS = 4096


class GpuBackend(Backend):
    prefers_wide_products = True
    widest_attention_head = WIDEST_HEAD

    def __init__(self, device: GpuDevice) -> None:
        self.hardware = device.hardware
        self.has_f64 = device.hardware.has_f64
        self.attention_precisions = list_attention_precisions(device.hardware)
        self._driver = device.open_driver(device.handle, device.hardware)
        self.source_suffix = self._driver.source_suffix
        self._loading_stream = self._driver.open_stream(is_for_weights=True)
        self.default_stream = self.open_stream()
        self._autotuner = Autotuner(self._driver, (device.name, device.driver))
        self._compile = lru_cache(_MOST_KERNELS)(partial(compile_kernel, hardware=device.hardware))

    @property
    def loading_stream(self) -> Stream:
        return self._loading_stream

    def open_stream(self, threads: int | None = None) -> Stream:
        return self._driver.open_stream(is_for_weights=False)

    def allocate(self, size: int, stream: Stream | None = None) -> Memory:
        return self._resolve(stream).allocate(size)

    def upload(self, data: np.ndarray, stream: Stream | None = None) -> Memory:
        memory = self._resolve(stream).upload(data)
        if stream is self._loading_stream:
            stream.synchronise()  # an upload promises only that the host's bytes have been read
        return memory

    def download(self, memory: Memory, size: int, stream: Stream | None = None) -> np.ndarray:
        return self._resolve(stream).download(memory, size)

    def schedule(self, kernel: Kernel) -> CompiledKernel:
        compiled = self._compile(kernel)
        self._driver.anticipate(compiled.functions)
        return compiled

    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> CommandList:
        kernels = [launch.compiled for launch in launches if isinstance(launch.compiled, GpuKernel)]
        self._driver.build([function for kernel in kernels for function in kernel.functions], progress)
        self.builds = self._driver.builds
        return GpuCommandList(launches, self._driver, self._autotuner, self._resolve, stops=self.hardware.emulated)

    def _resolve(self, stream: Stream | None) -> GpuStream:
        stream = stream or self.default_stream
        assert isinstance(stream, GpuStream), "the stream is another back end's"
        return stream
