"""One run of a list of steps, as the threads that work on it see it."""

from __future__ import annotations

import ctypes
import importlib.metadata
import struct
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from twinfer.kernels.cpu.codegen_cache import fetch_or_generate
from twinfer.kernels.cpu.jit import MachineCode
from twinfer.kernels.cpu.memory import CACHE_LINE, HostMemory, address_of
from twinfer.kernels.cpu.module import SCRATCH_HEADER, SIZE
from twinfer.kernels.cpu.run_layout import HEADER_LINES, SEATS, STEP_FIELDS, STOPPED
from twinfer.kernels.cpu.target import host

_loading = threading.Lock()
_LIBC = ctypes.CDLL(None)
_YIELD, _CLOCK = (ctypes.cast(f, ctypes.c_void_p).value for f in (_LIBC.sched_yield, _LIBC.clock_gettime))
_Replay = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 12)
_write_word = struct.Struct("q").pack_into


@cache
def _build_replay() -> MachineCode:
    def write() -> str:
        from twinfer.kernels.cpu import replay  # Numba costs 70 MB and half a second, which a warm cache saves

        return replay.write_source()

    return MachineCode(fetch_or_generate(("replay", importlib.metadata.version("numba"), host()), write), host())


@cache
def _load_replay() -> Callable[..., int]:
    with _loading:  # a second copy would be unloaded while its thread was in it
        return _Replay(_build_replay().address)


class _Scratch:
    """Each thread has scratch memory for its kernels, and a word for the result of the replay loop."""

    def __init__(self) -> None:
        self.result = ctypes.c_int64()
        self.result_address = ctypes.addressof(self.result)
        self._memory = HostMemory.allocate(0)
        self._size = -1

    def reserve(self, size: int) -> int:
        """Return the address of this many bytes."""
        if size != self._size:
            if self._memory.size < 8 * SCRATCH_HEADER + size:
                self._memory = HostMemory.allocate_huge_pages(8 * SCRATCH_HEADER + size)
            _write_word(self._memory.bytes.data, 8 * (SCRATCH_HEADER + SIZE), size)
            self._size = size
        return self._memory.address + 8 * SCRATCH_HEADER


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.scratch = _Scratch()


_this_thread = _ThisThread()


class CpuRun:
    """A run is worked on by its caller, in seat 0, and by whichever helpers the thread pool seats beside it."""

    def __init__(self, steps: HostMemory, table: int, scratch: int, ranges: int, timed: bool) -> None:
        """Each step must have at least one unit, and is dealt into `ranges`."""
        self.wanted = 1
        """This many threads could be kept busy."""
        self.seats = 1
        self.taken = {0}
        """A thread is in each of these seats, or on its way to it."""
        self._steps = steps
        self._count = steps.size // (8 * STEP_FIELDS)
        self._table = table
        self._scratch = scratch
        self._ranges = ranges
        self._timed = timed
        self._replay = _load_replay()
        self._memory = bytearray(CACHE_LINE * (HEADER_LINES + self._count * (ranges + 1) + 1))
        address = address_of(self._memory)
        self._offset = -address % CACHE_LINE
        self._control = address + self._offset
        _write_word(self._memory, self._offset + 8 * SEATS, 1)

    def reserve_scratch(self) -> None:
        """Raise MemoryError now if the calling thread cannot have its scratch memory."""
        _this_thread.scratch.reserve(self._scratch)

    def set_seats(self, seats: int) -> None:
        self.seats = seats
        # Other threads are reading the word, so it must change in one store. `struct` would clear it first.
        ctypes.c_int64.from_address(self._control + 8 * SEATS).value = seats

    def work(self, seat: int) -> bool:
        """Work from a seat, and tell whether the run is done. If not, the seat was lost or the caller has paused."""
        scratch = _this_thread.scratch
        self._replay(
            scratch.result_address,
            0,  # where Numba would report an exception, of which the loop raises none
            self._steps.address,
            self._count,
            self._control,
            self._table,
            seat,
            self._ranges,
            scratch.reserve(self._scratch),
            _YIELD,
            _CLOCK,
            self._timed,
        )
        return not scratch.result.value

    def abandon(self) -> None:
        """Skip whatever has not started, and wait until no thread is using the run's memories."""
        self._memory[self._offset + 8 * STOPPED] = 1
        while not self.work(0):
            pass

    def read_seconds(self, start: int) -> list[float]:
        """Return how long each step of a timed run took, given the monotonic nanoseconds at its start."""
        shape = self._count, self._ranges + 1, CACHE_LINE // 8
        lines = np.ndarray(shape, np.int64, self._memory, self._offset + HEADER_LINES * CACHE_LINE)
        finished = lines[:, -1, 1] * 10**9 + lines[:, -1, 2]
        return list(map(float, np.diff(finished, prepend=start) / 1e9))
