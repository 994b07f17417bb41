"""Replays a list of launches on a stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter

from twinfer.kernels.backend import BackendError, CommandList, Launch, Stream
from twinfer.kernels.cpu.memory import HostMemory, address_of
from twinfer.kernels.cpu.module import TABLE_HEADER
from twinfer.kernels.cpu.runs import CpuRun
from twinfer.kernels.cpu.step_list import StepLister
from twinfer.kernels.cpu.thread_pool import ThreadPool, execute_alone

_CACHED_STEP_LISTS = 128
_NO_FAULT = bytes(8)
_NO_WORKSPACE = HostMemory.allocate(0)
_get_entry = attrgetter("entry")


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


class CpuCommandList(CommandList):
    def __init__(self, launches: Sequence[Launch], default_stream: Stream) -> None:
        self._launches = list(launches)
        self._default_stream = default_stream
        # Every call looks here, and the standard library's cache is the quickest.
        self._list_steps = lru_cache(_CACHED_STEP_LISTS)(StepLister(launches).list_steps)
        self._kept_entries = b""

    def keep(self, memories: Sequence[HostMemory]) -> None:
        super().keep(memories)
        self._kept_entries = b"".join(map(_get_entry, memories))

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
        table = bytearray().join([_NO_FAULT, workspace.entry, *map(_get_entry, memories), self._kept_entries])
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
