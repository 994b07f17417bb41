"""Replays a list of launches on several threads, with no Python between them.

Every thread walks the same list. It claims units from its own range of a launch, which keeps its caches and
its prefetching useful, then from the others' ranges, and moves on once a counter says that all are done.
So nobody waits for a thread that has not started.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinfer.kernels.cpu.memory import CACHE_LINE, Block
from twinfer.kernels.cpu.module import NOTE, SCRATCH_HEADER, SIZE

STEP_FIELDS = 4
"""A launch is its function, its count of units, and the addresses of its slots and its arguments."""
_FINISHED = 2
_SPINS = 2000
_LIBC = ctypes.CDLL(None)
_YIELD, _CLOCK = (ctypes.cast(f, ctypes.c_void_p).value for f in (_LIBC.sched_yield, _LIBC.clock_gettime))
_MONOTONIC = int(time.CLOCK_MONOTONIC)


@intrinsic
def _call(typing: Any, function: Any, args: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [builder.extract_value(values[1], n) for n in range(len(args))]
        pointer = ir.FunctionType(ir.VoidType(), [word.type for word in words]).as_pointer()
        builder.call(builder.inttoptr(values[0], pointer), words)
        return context.get_dummy_value()

    return types.none(function, args), write


@intrinsic
def _fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], ir.IntType(64).as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), write


@intrinsic
def _read(typing: Any, address: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), "acquire", 8)

    return types.int64(types.int64), write


def _compiled(function: Callable[..., None]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return numba.njit(nogil=True)(function)


@_compiled
def _work(steps: Any, progress: Any, table: int, me: int, scratch: Any, sched_yield: int, clock: int) -> None:
    threads, own_memory = progress.shape[1] - 1, np.int64(scratch[SCRATCH_HEADER:].ctypes.data)
    for n in range(len(steps)):
        units, done = steps[n, 1], np.int64(progress[n, threads].ctypes.data)
        scratch[SCRATCH_HEADER + NOTE] = 0
        owner = me
        while owner < me + threads and _read(done) < units:
            first, stop = units * (owner % threads) // threads, units * (owner % threads + 1) // threads
            claimed = np.int64(progress[n, owner % threads].ctypes.data)
            left = stop - first - _read(claimed)
            if left <= 0:
                owner += 1
                continue
            share = left if threads == 1 else max(1, left // 3)
            begin = first + _fetch_add(claimed, share)
            end = min(begin + share, stop)
            if begin < end:
                _call(steps[n, 0], (table, steps[n, 2], steps[n, 3], begin, end, own_memory))
                if _fetch_add(done, end - begin) + end - begin == units and clock:
                    _call(clock, (_MONOTONIC, done + 8 * _FINISHED))
                    _fetch_add(done, 1)
        spins = 0
        while _read(done) < units + (clock != 0):
            spins += 1
            if spins > _SPINS:
                _call(sched_yield, (spins,))


class _Scratch(threading.local):
    block = Block.allocated(0)

    def words(self, size: int) -> np.ndarray:
        count = SCRATCH_HEADER + (size + 7) // 8
        if self.block.size < 8 * count:
            self.block = Block.allocated(8 * count)
        words = self.block.bytes.view(np.int64)
        words[SCRATCH_HEADER + SIZE] = size
        return words


_scratch = _Scratch()


class Crew:
    """The caller's thread, and helpers that sleep between runs."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._hiring = threading.Lock()
        weakref.finalize(self, _dismiss, self._jobs, threads - 1)

    def run(self, steps: np.ndarray, table: int, scratch: int, threads: int, timed: bool = False) -> list[float]:
        """If timed, gives the seconds that each launch took. Each must have at least one unit."""
        shape = len(steps), threads + 1, CACHE_LINE // 8  # a counter for each thread's range, and one of units done
        progress = Block.allocated(8 * math.prod(shape)).bytes.view(np.int64).reshape(shape)
        progress.fill(0)

        def work(me: int) -> None:
            _work(steps, progress, table, me, _scratch.words(scratch), _YIELD, _CLOCK if timed else 0)

        _scratch.words(scratch)  # if memory is short, fail before any helper has started
        if threads > 1:
            self._hire()
        for helper in range(1, threads):
            self._jobs.put(partial(work, helper))
        start = time.clock_gettime_ns(_MONOTONIC)
        try:
            work(0)
        except KeyboardInterrupt:
            work(0)  # helpers may be using memory that the caller is about to drop
            raise
        if not timed:
            return []
        finished = progress[:, -1, _FINISHED] * 10**9 + progress[:, -1, _FINISHED + 1]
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
