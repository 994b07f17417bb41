"""A stream on an OpenCL device: an in-order command queue, with the memory pool and the copies that go with it.

While a blocking copy waits for its queue's kernels, NVIDIA's driver lets no other call into the context. So a stream
waits in `clFinish`, which locks nothing, and copies once it is idle.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyopencl as cl
import pyopencl.tools

from twinfer.kernels.backend import Memory
from twinfer.kernels.gpu.driver import GpuStream
from twinfer.kernels.gpu.opencl.errors import translate_errors
from twinfer.kernels.gpu.pinned import PinnedPool

_MOST_IDLE_BYTES = 512 << 20
"""A pool keeps this much, since NVIDIA's driver frees memory only when every stream's kernels have ended."""
_LARGEST_UNAWAITED = 64 << 10
_MOST_UPLOADS = 64


class OpenCLStream(GpuStream):
    def __init__(self, context: cl.Context, pooled: bool, pinned: PinnedPool | None) -> None:
        super().__init__()
        self.queue = cl.CommandQueue(context)
        self._pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(self.queue)) if pooled else None
        self._pinned = pinned
        self._device_bytes = self.queue.device.global_mem_size
        self._uploads: list[cl.Event] = []
        """Each holds the bytes of a copy that nobody has waited for, and waits with the GIL held if it is dropped."""

    @cached_property
    def timed_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def synchronise(self) -> None:
        with self.lock, translate_errors():
            self.queue.finish()
            self._uploads.clear()

    def allocate(self, size: int) -> Memory:
        size = max(size, 1)  # OpenCL has no empty buffers
        if size > self._device_bytes:
            raise MemoryError(f"{size} bytes are more than the OpenCL device has")
        with self.lock, translate_errors():
            if self._pool is None or size > _MOST_IDLE_BYTES:
                return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
            if self._pool.managed_bytes - self._pool.active_bytes > _MOST_IDLE_BYTES:
                self._pool.free_held()
            return self._pool.allocate(size)

    def upload(self, data: np.ndarray) -> Memory:
        memory = self.allocate(data.nbytes)
        self.write(memory, data)
        return memory

    def write(self, memory: Memory, data: np.ndarray) -> None:
        """Copy an array to the start of some memory. The array may change as soon as this returns."""
        with self.lock, translate_errors():
            if data.nbytes > _LARGEST_UNAWAITED or len(self._uploads) == _MOST_UPLOADS:
                self.synchronise()
            if data.nbytes > _LARGEST_UNAWAITED:
                cl.enqueue_copy(self.queue, memory, data)
            elif data.nbytes:
                self._uploads.append(cl.enqueue_copy(self.queue, memory, data.copy(), is_blocking=False))

    def download(self, memory: Memory, size: int) -> np.ndarray:
        with self.lock, translate_errors():
            pinned = self._pinned.allocate(size) if self._pinned else None
            data = np.empty(size, np.uint8) if pinned is None else pinned
            if size:
                self.synchronise()
                cl.enqueue_copy(self.queue, data, memory)
        return data

    def identify(self, memories: Sequence[Memory]) -> list[object]:
        return list(memories)
