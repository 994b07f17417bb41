"""Memory on the device, and the copies to and from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pyopencl.tools

from twinfer.kernels.backend import BackendError, Memory
from twinfer.kernels.gpu.opencl.pinned import PinnedPool

_LARGEST_POOLED = 64 << 20
_MOST_IDLE_BYTES = 256 << 20


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if isinstance(error, cl.MemoryError) or error.code == cl.status_code.INVALID_BUFFER_SIZE:
            raise MemoryError(f"the OpenCL device is out of memory: {error}") from error
        raise BackendError(f"the OpenCL driver failed: {error}") from error


class Heap:
    """Freed memory may be handed out again at once, since all work goes through one queue, in order."""

    def __init__(self, queue: cl.CommandQueue, pooled: bool) -> None:
        self._queue = queue
        self._pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue)) if pooled else None
        self._pinned = PinnedPool(queue) if pooled else None

    def allocate(self, size: int) -> Memory:
        size = max(size, 1)  # OpenCL has no empty buffers
        if size > self._queue.device.global_mem_size:
            raise MemoryError(f"{size} bytes are more than the OpenCL device has")
        with driver_errors():
            if self._pool is None or size > _LARGEST_POOLED:
                return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)
            if self._pool.managed_bytes - self._pool.active_bytes > _MOST_IDLE_BYTES:
                self._pool.free_held()
            return self._pool.allocate(size)

    def upload(self, data: np.ndarray) -> Memory:
        memory = self.allocate(data.nbytes)
        if data.nbytes:
            with driver_errors():
                cl.enqueue_copy(self._queue, memory, data)
        return memory

    def download(self, memory: Memory, size: int) -> np.ndarray:
        with driver_errors():
            data = self._pinned.empty(size) if self._pinned else np.empty(size, np.uint8)
            if size:
                cl.enqueue_copy(self._queue, data, memory)
        return data
