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
from twinfer.kernels.cpu.module import SCRATCH_HEADER
from twinfer.kernels.cpu.run_layout import DONE, MAILBOX_WORDS, ORDER, RESULT, SEATS, STEP_FIELDS, STOPPED
from twinfer.kernels.cpu.target import host

_loading = threading.Lock()
_LIBC = ctypes.CDLL(None)
_YIELD, _CLOCK = (ctypes.cast(f, ctypes.c_void_p).value for f in (_LIBC.sched_yield, _LIBC.clock_gettime))
_Replay = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 7)
_write_header = struct.Struct("8q").pack_into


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


class Mailbox:
    """A thread takes its orders from a mailbox, and has scratch memory of its own for their kernels."""

    def __init__(self) -> None:
        self._memory = HostMemory.allocate(8 * MAILBOX_WORDS)
        self._memory.bytes[:] = 0
        self.words = self._memory.bytes.data.cast("q")
        self._scratch = HostMemory.allocate(8 * SCRATCH_HEADER)
        self._replay = _load_replay()

    def reserve_scratch(self, size: int) -> None:
        if self._scratch.size < 8 * SCRATCH_HEADER + size:
            self._scratch = HostMemory.allocate_huge_pages(8 * SCRATCH_HEADER + size)

    def serve(self) -> bool:
        """Work as ordered, and tell whether the last run is done. If not, the order was withdrawn or is paused."""
        address = self._memory.address
        while True:
            scratch = self._scratch.address + 8 * SCRATCH_HEADER, self._scratch.size - 8 * SCRATCH_HEADER
            # The second argument is where Numba would report an exception, of which the loop raises none.
            self._replay(address + 8 * RESULT, 0, address, *scratch, _YIELD, _CLOCK)
            if (result := self.words[RESULT]) <= DONE:
                return result == DONE
            self.reserve_scratch(result)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mailbox: Mailbox | None = None


_this_thread = _ThisThread()


class CpuRun:
    """A run is worked on by its caller, in seat 0, and by whichever helpers the thread pool seats beside it."""

    def __init__(self, steps: HostMemory, table: int, scratch: int, ranges: int, timed: bool) -> None:
        """Each step must have at least one unit, and is dealt into `ranges`.

        If the caller cannot have its scratch memory, this raises MemoryError, before any helper has started.
        """
        self.wanted = 1
        """This many threads could be kept busy."""
        self.seats = 1
        self._steps = steps
        self._count = steps.size // (8 * STEP_FIELDS)
        self._ranges = ranges
        self._mailbox = _this_thread.mailbox = _this_thread.mailbox or Mailbox()
        self._mailbox.reserve_scratch(scratch)
        self._memory = bytearray(CACHE_LINE * (self._count * (ranges + 1) + 2))
        address = address_of(self._memory)
        self._offset = -address % CACHE_LINE
        self.control = address + self._offset
        _write_header(self._memory, self._offset, 1, 0, steps.address, self._count, table, ranges, timed, scratch)

    def set_seats(self, seats: int) -> None:
        self.seats = seats
        # Other threads are reading the word, so it must change in one store. `struct` would clear it first.
        ctypes.c_int64.from_address(self.control + 8 * SEATS).value = seats

    def work(self) -> bool:
        """Work from the caller's seat, and tell whether the run is done. If not, the caller has paused."""
        self._mailbox.words[ORDER] = self.control
        return self._mailbox.serve()

    def abandon(self) -> None:
        """Skip whatever has not started, and wait until no thread is using the run's memories."""
        self._memory[self._offset + 8 * STOPPED] = 1
        while not self.work():
            pass

    def read_seconds(self, start: int) -> list[float]:
        """Return how long each step of a timed run took, given the monotonic nanoseconds at its start."""
        shape = self._count, self._ranges + 1, CACHE_LINE // 8
        lines = np.ndarray(shape, np.int64, self._memory, self._offset + CACHE_LINE)
        finished = lines[:, -1, 1] * 10**9 + lines[:, -1, 2]
        return list(map(float, np.diff(finished, prepend=start) / 1e9))
