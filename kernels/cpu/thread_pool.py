"""The thread pool: one set of helper threads, shared fairly among the runs in progress.

A caller always works on its own run, so it never waits for another's. Whenever a run starts or ends, the cores are
shared out again. A helper whose seat is gone leaves after the units that it has claimed, and sleeps until a run has
a seat for it. So a lone caller has every core, and as many callers as cores have one each.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from twinfer.kernels.cpu.helpers import Helper
from twinfer.kernels.cpu.runs import CpuRun

_CROWD_SECONDS = 1.0
"""For this long after a crowd, the callers who are missing are taken to be between runs, if many are still here."""


class ThreadPool:
    def __init__(self, threads: int) -> None:
        """`threads` counts the callers too, so there is one helper fewer."""
        self.threads = threads
        self._runs: dict[CpuRun, list[Helper]] = {}
        """The helpers of each run in progress are listed by seat."""
        self._has_seated_helpers = False
        self._crowd_until = 0.0
        self._lock = threading.Lock()
        self._helpers: list[Helper] = []
        self._idle: list[Helper] = []
        """It is a stack, so that a seat has the same thread in one run after another, with its weights in the cache."""
        self._process = os.getpid()
        weakref.finalize(self, _stop_helpers, self._helpers)

    def estimate_share(self, most: int) -> int:
        """Return about how many threads a run that started now would get, up to `most`. There are few answers."""
        if not self._runs:
            return most
        share = max(1, self.threads // (len(self._runs) + 1))
        return min(most, 1 << (share - 1).bit_length())

    def execute(self, run: CpuRun, wanted: int, stop: Callable[[], object] | None) -> None:
        """Do a run on its share of the threads, or on `wanted` if that is less. `stop` is as for `CommandList.run`."""
        run.wanted = wanted
        try:
            with self._lock:
                self._runs[run] = []
                self._rebalance()
            execute_alone(run, stop)
        except BaseException:
            run.abandon()  # helpers may be using memory that the caller is about to drop
            raise
        finally:
            with self._lock:
                self._idle += reversed(self._runs.pop(run, ()))
                self._rebalance()

    def _rebalance(self) -> None:
        runs, now = len(self._runs), time.monotonic()
        if _is_crowded(self.threads, runs):
            self._crowd_until = now + _CROWD_SECONDS
        has_crowd = now < self._crowd_until and runs > max(self.threads // 4, 1)
        if not runs or (has_crowd and not self._has_seated_helpers):
            return
        shares = [1] * runs if has_crowd else share_threads(self.threads, [run.wanted for run in self._runs])
        self._has_seated_helpers = max(shares) > 1
        if self._has_seated_helpers:
            self._start_helpers()
        leaving = []
        for seated, share in zip(self._runs.values(), shares, strict=True):
            leaving += seated[share - 1 :]
            del seated[share - 1 :]
        self._idle += reversed(leaving)
        for helper in leaving:
            helper.send(None)
        for (run, seated), share in zip(self._runs.items(), shares, strict=True):
            seats = min(share, len(seated) + len(self._idle) + 1)
            if seats != run.seats:
                run.set_seats(seats)
            while len(seated) < seats - 1:
                seated.append(self._idle.pop())
                seated[-1].send(run, len(seated))

    def _start_helpers(self) -> None:
        if self._process != os.getpid():  # threads do not survive a fork
            self._process = os.getpid()
            self._helpers.clear()
            self._idle.clear()
        if len(self._helpers) == self.threads - 1:
            return
        with contextlib.suppress(RuntimeError):  # at the system's limit on threads, the others do the work
            while len(self._helpers) < self.threads - 1:
                self._helpers.append(Helper())
                self._idle.append(self._helpers[-1])


def execute_alone(run: CpuRun, stop: Callable[[], object] | None) -> None:
    """Work on a run from the caller's seat until it is done, calling `stop` at each pause."""
    while not run.work():
        if stop:
            stop()


def share_threads(threads: int, wanted: Sequence[int]) -> list[int]:
    """Share threads among runs, max-min fairly. Each gets at least its caller's, and at most what it wants."""
    if len(wanted) == 1:
        return [min(threads, wanted[0])]
    shares = [1] * len(wanted)
    if _is_crowded(threads, len(wanted)):
        return shares
    spare = threads
    for served, run in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[run] = min(wanted[run], spare // (len(wanted) - served))
        spare -= shares[run]
    return shares


def _is_crowded(threads: int, runs: int) -> bool:
    """Tell whether so few cores are spare that they are best left to the callers who are between runs."""
    return 4 * runs > 3 * threads


def _stop_helpers(helpers: Sequence[Helper]) -> None:
    for helper in helpers:
        helper.stop()
    for helper in helpers:
        helper.join()
