"""Turns launches into a list of steps for given sizes, and replays it on a stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from twinfer.kernels.backend import BackendError, CommandList, Launch, Stream
from twinfer.kernels.cpu.compiled import CpuKernel
from twinfer.kernels.cpu.memory import HostMemory, address_of
from twinfer.kernels.cpu.module import SCRATCH, TABLE_HEADER
from twinfer.kernels.cpu.run_layout import STEP_FIELDS
from twinfer.kernels.cpu.runs import CpuRun
from twinfer.kernels.cpu.thread_pool import ThreadPool, execute_alone

_CACHED_STEP_LISTS = 128
_NO_FAULT = bytes(8)
_NO_WORKSPACE = HostMemory.allocate(0)
_WORK_FOR_A_THREAD = 1 << 18
"""With less than this to do, a run is over before another thread has woken."""


class CpuStream(Stream):
    """A CPU stream has its own workspace, and takes up to `threads` threads from the back end's pool."""

    def __init__(self, pool: ThreadPool, threads: int) -> None:
        self.pool = pool
        self.threads = threads
        self.idle_workspaces: list[HostMemory] = []
        """There is more than one only if several threads have used the stream at once."""

    def take_workspace(self, size: int) -> HostMemory:
        try:
            workspace = self.idle_workspaces.pop()
        except IndexError:
            workspace = _NO_WORKSPACE
        return workspace if workspace.size >= size else HostMemory.allocate(size)


class _StepList(NamedTuple):
    """A step list holds a command list's launches for one set of arguments and one number of threads."""

    steps: HostMemory
    launches: list[int]
    """Each step is a stage of the launch at this position."""
    arguments: np.ndarray
    """The steps point into this array."""
    scratch: int
    workspace: int
    useful_threads: int
    ranges: int
    """Each step's units are dealt into this many ranges, one for each thread that is expected."""
    is_brief: bool
    """A brief run is over too soon to be worth a place in the thread pool."""


class CpuCommandList(CommandList):
    def __init__(self, launches: Sequence[Launch], default_stream: Stream) -> None:
        self._launches = list(launches)
        self._default_stream = default_stream
        slots = np.array([slot for launch in launches for slot in launch.memories], np.int64)
        # Every call looks here, and the standard library's cache is the quickest.
        self._list_steps = lru_cache(_CACHED_STEP_LISTS)(partial(_list_steps, self._launches, slots))

    def run(
        self,
        memories: Sequence[HostMemory],
        arguments: tuple[int, ...],
        stream: Stream | None = None,
        stop: Callable[[], object] | None = None,
    ) -> None:
        self._replay(memories, arguments, stream, stop, None)

    def profile(
        self, memories: Sequence[HostMemory], arguments: tuple[int, ...], stream: Stream | None = None
    ) -> list[float]:
        seconds = [0.0] * len(self._launches)
        self._replay(memories, arguments, stream, None, seconds)
        return seconds

    def _replay(
        self,
        memories: Sequence[HostMemory],
        arguments: tuple[int, ...],
        stream: Stream | None,
        stop: Callable[[], object] | None,
        seconds: list[float] | None,
    ) -> None:
        """Run the launches, and add the time of each to `seconds` if that is given."""
        stream = stream or self._default_stream
        assert isinstance(stream, CpuStream)
        threads = stream.pool.estimate_share(stream.threads)
        listed = self._list_steps(arguments, threads)
        workspace = stream.take_workspace(listed.workspace) if listed.workspace else _NO_WORKSPACE
        table = bytearray().join([_NO_FAULT, workspace.entry, *[memory.entry for memory in memories]])
        table_address = address_of(table) + 8 * TABLE_HEADER
        timed = seconds is not None
        run = CpuRun(listed.steps, table_address, listed.scratch, listed.ranges, timed)
        start = time.clock_gettime_ns(time.CLOCK_MONOTONIC) if timed else 0
        if listed.is_brief:
            execute_alone(run, stop)
        else:
            stream.pool.execute(run, min(stream.threads, listed.useful_threads), stop)
        if listed.workspace:
            stream.idle_workspaces.append(workspace)
        if not table.startswith(_NO_FAULT):
            raise BackendError("a kernel reached outside one of its buffers")
        if seconds is not None:
            for launch, taken in zip(listed.launches, run.read_seconds(start), strict=True):
                seconds[launch] += taken


def _list_steps(launches: Sequence[Launch], slots: np.ndarray, arguments: tuple[int, ...], threads: int) -> _StepList:
    slots_at = slots.ctypes.data
    values: list[int] = []
    steps, owners = [], []
    work = parallel_work = scratch = workspace = 0
    for n, launch in enumerate(launches):
        assert isinstance(launch.compiled, CpuKernel)
        listed = (threads, *[arguments[position] for position in launch.arguments])
        for stage in launch.compiled.measure_stages(listed):
            for number in range(stage.rounds if stage.units > 0 else 0):
                steps.append((stage.address, stage.units, slots_at, 8 * (len(values) + 2)))
                values += number, *listed
                owners.append(n)
                work += stage.work
                parallel_work += stage.work if stage.units > 1 else 0
                scratch = max(scratch, stage.scratch)
                workspace = max(workspace, stage.workspace)
        slots_at += 8 * len(launch.memories)
    table, kept = np.array(steps, np.int64).reshape(-1, STEP_FIELDS), np.array(values, np.int64)
    table[:, -1] += kept.ctypes.data
    itemsize = SCRATCH.type.numpy.itemsize
    useful_threads = max(1, parallel_work // _WORK_FOR_A_THREAD)
    return _StepList(
        HostMemory(table),
        owners,
        kept,
        scratch * itemsize,
        workspace * itemsize,
        useful_threads,
        ranges=min(threads, useful_threads),
        is_brief=work < 2 * _WORK_FOR_A_THREAD,
    )
