"""Turns launches into the list of steps that the replay loop walks, for given sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinfer.kernels.backend import Launch
from twinfer.kernels.cpu.compiled import CpuKernel
from twinfer.kernels.cpu.memory import HostMemory
from twinfer.kernels.cpu.module import SCRATCH
from twinfer.kernels.cpu.run_layout import STEP_FIELDS

_WORK_FOR_A_THREAD = 1 << 18
"""With less than this to do, a run is over before another thread has woken."""


class StepList(NamedTuple):
    """A step list holds a command list's launches for one set of arguments and one number of threads."""

    steps: HostMemory
    launches: np.ndarray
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


class StepLister:
    """Launches of one kernel with the same arguments are measured once, so a model's repeated layers cost little."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        kinds = [(launch.compiled, launch.arguments) for launch in launches]
        self._kinds = Counter(kinds)
        numbers = {kind: n for n, kind in enumerate(self._kinds)}
        self._kind_of = np.array([numbers[kind] for kind in kinds], np.int64)
        self._slots = np.array([slot for launch in launches for slot in launch.memories], np.int64)
        lengths = np.array([len(launch.memories) for launch in launches], np.int64)
        self._slots_at = self._slots.ctypes.data + 8 * (lengths.cumsum() - lengths)

    def list_steps(self, arguments: tuple[int, ...], threads: int) -> StepList:
        values: list[int] = []
        steps: list[tuple[int, ...]] = []
        ends = [0]
        work = parallel_work = scratch = workspace = 0
        for (compiled, positions), count in self._kinds.items():
            assert isinstance(compiled, CpuKernel)
            listed = (threads, *[arguments[position] for position in positions])
            for stage in compiled.measure_stages(listed):
                for number in range(stage.rounds if stage.units > 0 else 0):
                    steps.append((stage.address, stage.units, 0, 8 * (len(values) + 2)))
                    values += number, *listed
                    work += count * stage.work
                    parallel_work += count * stage.work if stage.units > 1 else 0
                    scratch = max(scratch, stage.scratch)
                    workspace = max(workspace, stage.workspace)
            ends.append(len(steps))
        firsts, counts = np.array(ends)[self._kind_of], np.diff(ends)[self._kind_of]
        owners = np.arange(len(counts)).repeat(counts)
        rows = np.arange(len(owners)) + (firsts - counts.cumsum() + counts)[owners]
        table, kept = np.array(steps, np.int64).reshape(-1, STEP_FIELDS)[rows], np.array(values, np.int64)
        table[:, -2] = self._slots_at[owners]
        table[:, -1] += kept.ctypes.data
        itemsize = SCRATCH.type.numpy.itemsize
        useful_threads = max(1, parallel_work // _WORK_FOR_A_THREAD)
        return StepList(
            HostMemory(table),
            owners,
            kept,
            scratch * itemsize,
            workspace * itemsize,
            useful_threads,
            ranges=min(threads, useful_threads),
            is_brief=work < 2 * _WORK_FOR_A_THREAD,
        )
