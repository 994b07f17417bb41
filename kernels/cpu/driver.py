"""The threads that run a batch."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import queue
import struct
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from twinfer.kernels.cpu.jit import Function
from twinfer.kernels.cpu.listings import kept
from twinfer.kernels.cpu.memory import CACHE_LINE, Block, address_of
from twinfer.kernels.cpu.module import SCRATCH_HEADER, SIZE, STEP_FIELDS
from twinfer.kernels.cpu.target import host

NUMBA_VERSION = importlib.metadata.version("numba")
_loading = threading.Lock()
_LIBC = ctypes.CDLL(None)
_YIELD, _CLOCK = (ctypes.cast(f, ctypes.c_void_p).value for f in (_LIBC.sched_yield, _LIBC.clock_gettime))
_Replay = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.POINTER(ctypes.c_int64)] * 2, *[ctypes.c_int64] * 9)


@cache
def _cached_replay() -> Function:
    def write() -> str:
        from twinfer.kernels.cpu import replay  # Numba costs 70 MB and half a second, which a warm cache saves

        return replay.source()

    return Function(kept(("replay", NUMBA_VERSION, host()), write), host())


@cache
def _replay() -> Callable[..., int]:
    with _loading:  # a second copy would be unloaded while its thread was in it
        return _Replay(_cached_replay().address)


class _Scratch(threading.local):
    block = Block.allocated(0)

    def address(self, size: int) -> int:
        if self.block.size < 8 * SCRATCH_HEADER + size:
            self.block = Block.on_huge_pages(8 * SCRATCH_HEADER + size)
        struct.pack_into("q", self.block.bytes.data, 8 * (SCRATCH_HEADER + SIZE), size)
        return self.block.address + 8 * SCRATCH_HEADER


_scratch = _Scratch()


class Crew:
    """The caller's thread, and helpers that sleep between runs."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._hiring = threading.Lock()
        weakref.finalize(self, _dismiss, self._jobs, threads - 1)

    def run(self, steps: Block, table: int, scratch: int, threads: int, timed: bool = False) -> list[float]:
        """If timed, gives the seconds that each step took. Each must have at least one unit."""
        count = steps.size // (8 * STEP_FIELDS)
        # For each step, a counter for each thread's range, and one of units done.
        counters = bytearray(CACHE_LINE * (count * (threads + 1) + 1))
        replay, clock = _replay(), _CLOCK if timed else 0

        def work(me: int) -> None:
            first = (address_of(counters) + CACHE_LINE - 1) & -CACHE_LINE
            own, unused = _scratch.address(scratch), ctypes.c_int64()
            replay(unused, unused, steps.address, count, first, table, me, threads, own, _YIELD, clock)

        if threads > 1:
            _scratch.address(scratch)  # if memory is short, fail before any helper has started
            self._hire()
        for helper in range(1, threads):
            self._jobs.put(partial(work, helper))
        start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        try:
            work(0)
        except KeyboardInterrupt:
            work(0)  # helpers may be using memory that the caller is about to drop
            raise
        if not timed:
            return []
        shape = count, threads + 1, CACHE_LINE // 8
        progress = np.ndarray(shape, np.int64, counters, -address_of(counters) % CACHE_LINE)
        finished = progress[:, -1, 1] * 10**9 + progress[:, -1, 2]
        return list(map(float, np.diff(finished, prepend=start) / 1e9))

    def _hire(self) -> None:
        with self._hiring:
            self._helpers = [helper for helper in self._helpers if helper.is_alive()]
            while len(self._helpers) < self.threads - 1:
                self._helpers.append(
                    threading.Thread(target=_help, args=(self._jobs,), name="twinfer-cpu", daemon=True)
                )
                self._helpers[-1].start()


def _help(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        with contextlib.suppress(MemoryError):  # the others do its share
            job()


def _dismiss(jobs: queue.SimpleQueue[Callable[[], None] | None], helpers: int) -> None:
    for _ in range(helpers):
        jobs.put(None)
