"""A CUDA stream, with the copies that go with it.

The card reads only pinned memory at full speed, and one core fills that at a fraction of the bus's rate. So a large
input is staged in chunks by several threads, and each chunk sets off as soon as it is there.

While a copy to ordinary pages waits for its stream, no thread can allocate memory. So none is ever left to wait.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from operator import attrgetter

import numpy as np

from twinfer.kernels.backend import Memory
from twinfer.kernels.gpu.cuda.api import Context, fetch
from twinfer.kernels.gpu.cuda.memory import MemoryPool, pin
from twinfer.kernels.gpu.driver import GpuStream
from twinfer.kernels.gpu.pinned import SMALLEST, PinnedPool

_NON_BLOCKING = 1
_LARGEST_UNSTAGED = 64 << 10
"""The driver sends this much along with its commands."""
_CHUNK = 1 << 20
_MOST_STAGED = 32 << 20
_MOST_COPIERS = 6
_get_identity = attrgetter("identity")


class CudaStream(GpuStream):
    def __init__(self, context: Context, pool: MemoryPool, pinned: PinnedPool) -> None:
        super().__init__()
        self._context, self._pool, self._pinned = context, pool, pinned
        with context as api:
            self.handle: int = fetch(api.cuStreamCreate, _NON_BLOCKING)
        context.release_with(self, api.cuStreamDestroy, self.handle)
        self._staging = np.empty(0, np.uint8)
        self._staged = 0
        """The card may still be reading this many bytes of the staging memory."""
        self._small_result = pin(context, SMALLEST)

    def synchronise(self) -> None:
        with self.lock, self._context as api:
            api.cuStreamSynchronize(self.handle)
            self._staged = 0

    def allocate(self, size: int) -> Memory:
        with self.lock:
            return self._pool.allocate(size)

    def identify(self, memories: Sequence[Memory]) -> list[object]:
        return list(map(_get_identity, memories))

    def upload(self, data: np.ndarray) -> Memory:
        size = data.nbytes
        with self.lock:
            memory = self._pool.allocate(size)
            if size > _LARGEST_UNSTAGED:
                for start in range(0, size, _MOST_STAGED):
                    self._stage(memory.address + start, data.ctypes.data + start, min(size - start, _MOST_STAGED))
            elif size:
                # From pinned memory, such as an earlier result, the driver would read after this has returned.
                with self._context as api:
                    api.cuMemcpyHtoDAsync(memory.address, data.tobytes(), size, self.handle)
        return memory

    def download(self, memory: Memory, size: int) -> np.ndarray:
        is_small = size < SMALLEST
        data = self._small_result[:size] if is_small else self._pinned.allocate(size)
        with self.lock, self._context as api:
            if data is None:
                data = np.empty(size, np.uint8)
                api.cuStreamSynchronize(self.handle)
            if size:
                api.cuMemcpyDtoHAsync(data.ctypes.data, memory.address, size, self.handle)
            api.cuStreamSynchronize(self.handle)
            self._staged = 0
            return data.copy() if is_small else data

    def _stage(self, target: int, source: int, size: int) -> None:
        if (wanted := self._staged + size) > len(self._staging):
            self.synchronise()
            if len(self._staging) < _MOST_STAGED:
                self._staging = pin(self._context, min(1 << wanted.bit_length(), _MOST_STAGED))
        staging = self._staging.ctypes.data + self._staged
        self._staged += size
        starts = iter(range(0, size, _CHUNK))

        def copy_chunks() -> None:
            with self._context as api:
                for start in starts:
                    length = min(size - start, _CHUNK)
                    ctypes.memmove(staging + start, source + start, length)
                    api.cuMemcpyHtoDAsync(target + start, staging + start, length, self.handle)

        copiers = min(size // _CHUNK, _count_copiers())
        helpers = [_open_copiers().submit(copy_chunks) for _ in range(1, copiers)]
        try:
            copy_chunks()
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()


@cache
def _count_copiers() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_COPIERS)


@cache
def _open_copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_COPIERS, "twinfer-staging")
