"""One OpenCL device, opened."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import pyopencl as cl

from twinfer.kernels.gpu.driver import Driver, GpuStream, Recording
from twinfer.kernels.gpu.function import GpuFunction
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.opencl.errors import translate_errors
from twinfer.kernels.gpu.opencl.programs import ProgramCache
from twinfer.kernels.gpu.opencl.recording import OpenCLRecording
from twinfer.kernels.gpu.opencl.stream import OpenCLStream
from twinfer.kernels.gpu.pinned import PinnedPool


class OpenCLDriver(Driver):
    source_suffix = ".cl"

    def __init__(self, device: cl.Device, hardware: Hardware) -> None:
        with translate_errors():
            self._context = cl.Context([device])
            # The pool maps memory on a queue of its own, so it waits for no stream.
            self._pinned = None if hardware.emulated else PinnedPool(partial(_pin, cl.CommandQueue(self._context)))
        self._programs = ProgramCache(self._context, hardware)
        self._is_emulated = hardware.emulated

    def open_stream(self, is_for_weights: bool) -> GpuStream:
        # A pool rounds sizes up, which would hide an overrun from a simulator, and saves a CPU nothing.
        with translate_errors():
            if is_for_weights or self._is_emulated:
                return OpenCLStream(self._context, pooled=False, pinned=None)
            return OpenCLStream(self._context, pooled=True, pinned=self._pinned)

    def anticipate(self, functions: Iterable[GpuFunction]) -> None:
        """OpenCL's drivers build one program at a time, so an early start would only hold up what is needed now."""

    def build(self, functions: Iterable[GpuFunction], progress: Callable[[int, int], None] | None) -> None:
        self._programs.build(functions, False, progress)
        self.builds = self._programs.count

    def record(self, slots: int) -> Recording:
        return OpenCLRecording(slots, self._programs)


def _pin(queue: cl.CommandQueue, size: int) -> np.ndarray:
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
    return cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (size,), np.uint8)[0]
