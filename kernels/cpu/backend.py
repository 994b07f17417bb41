"""Runs kernels on this machine's processor."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from twinfer.kernels.backend import Backend, BackendError, CommandList, CompiledKernel, Launch, Stream
from twinfer.kernels.cpu.driver import NUMBA_VERSION, Crew
from twinfer.kernels.cpu.memory import Block, address_of
from twinfer.kernels.cpu.module import SCRATCH, TABLE_HEADER
from twinfer.kernels.cpu.routine import CpuRoutine, remembered
from twinfer.kernels.cpu.target import Target, host
from twinfer.kernels.ir.kernel import Kernel

_KEPT_ROUTINES = 2048
_NO_FAULT = bytes(8)
_WORK_FOR_A_THREAD = 1 << 18
"""With less than this to do, a run is over before another thread has woken."""


class _Plan(NamedTuple):
    """A batch's launches for one set of arguments."""

    steps: Block
    launches: list[int]
    """Which launch each step is a stage of."""
    arguments: np.ndarray
    """The steps point into this."""
    scratch: int
    workspace: int
    threads: int


class CpuBatch(CommandList):
    def __init__(self, launches: Sequence[Launch], crew: Crew) -> None:
        self._launches, self._crew = list(launches), crew
        self._slots = np.array([slot for launch in launches for slot in launch.memories], np.int64)
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._workspace = Block.allocated(0)

    def run(self, memories: Sequence[Block], arguments: tuple[int, ...], stream: Stream | None = None) -> None:
        self._replay(remembered(self._plans, arguments, self._planned), memories, timed=False)

    def profile(
        self, memories: Sequence[Block], arguments: tuple[int, ...], stream: Stream | None = None
    ) -> list[float]:
        plan, seconds = remembered(self._plans, arguments, self._planned), [0.0] * len(self._launches)
        for launch, taken in zip(plan.launches, self._replay(plan, memories, timed=True), strict=True):
            seconds[launch] += taken
        return seconds

    def _replay(self, plan: _Plan, memories: Sequence[Block], timed: bool) -> list[float]:
        if self._workspace.size < plan.workspace:
            self._workspace = Block.allocated(plan.workspace)
        entries = [_NO_FAULT, self._workspace.entry, *[memory.entry for memory in memories]]
        table = bytearray().join(entries)
        seconds = self._crew.run(plan.steps, address_of(table) + 8 * TABLE_HEADER, plan.scratch, plan.threads, timed)
        if not table.startswith(_NO_FAULT):
            raise BackendError("a kernel reached outside one of its buffers")
        return seconds

    def _planned(self, arguments: tuple[int, ...]) -> _Plan:
        threads = self._crew.threads
        lists = [(threads, *[arguments[n] for n in launch.arguments]) for launch in self._launches]
        values = np.array([value for listed in lists for value in listed], np.int64)
        slots_at, values_at = self._slots.ctypes.data, values.ctypes.data
        steps, owners, work, scratch, workspace = [], [], 0, 0, 0
        for n, (launch, listed) in enumerate(zip(self._launches, lists, strict=True)):
            for stage in _own(launch).stages(listed):
                if stage.units > 0:
                    steps.append((stage.address, stage.units, slots_at, values_at + 8))
                    owners.append(n)
                    work += stage.work * (stage.units > 1)
                    scratch, workspace = max(scratch, stage.scratch), max(workspace, stage.workspace)
            slots_at, values_at = slots_at + 8 * len(launch.memories), values_at + 8 * len(listed)
        busy, size = min(threads, max(1, work // _WORK_FOR_A_THREAD)), SCRATCH.type.numpy.itemsize
        return _Plan(Block(np.array(steps, np.int64)), owners, values, scratch * size, workspace * size, busy)


def _own(launch: Launch) -> CpuRoutine:
    assert isinstance(launch.compiled, CpuRoutine)
    return launch.compiled


class CpuBackend(Backend):
    source_suffix = ".ll"

    def __init__(self, threads: int | None = None, checked: bool = False, target: Target | None = None) -> None:
        """`checked` tests every load and store against its buffer's size, as does TWINFER_BOUNDS_CHECK=1."""
        self.threads = _default_threads() if threads is None else threads
        if self.threads < 1:
            raise BackendError(f"the number of threads must be at least 1, not {self.threads}")
        self._checked = checked or os.environ.get("TWINFER_BOUNDS_CHECK") == "1"
        self._target = target or host()
        self._crew = Crew(self.threads)
        self.multiplies_bytes = self._target.is_x86

    def describe(self) -> dict[str, Any]:
        return {
            "name": _processor_name() or self._target.cpu,
            "driver": f"Numba {NUMBA_VERSION}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}",
            "instruction_set": self._target.instruction_set,
            "threads": self.threads,
        }

    def allocate(self, size: int, stream: Stream | None = None) -> Block:
        return Block.allocated(size)

    def upload(self, data: np.ndarray, stream: Stream | None = None) -> Block:
        return Block(data.reshape(-1).view(np.uint8))

    def download(self, memory: Block, size: int, stream: Stream | None = None) -> np.ndarray:
        return memory.bytes[:size]

    def schedule(self, kernel: Kernel) -> CompiledKernel:
        return _routine(kernel, self._target, self._checked)

    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> CommandList:
        fresh = [routine for routine in dict.fromkeys(map(_own, launches)) if not routine.functions]
        for done, routine in enumerate(fresh, 1):
            routine.build()
            self.builds += 1
            if progress is not None:
                progress(done, len(fresh))
        return CpuBatch(launches, self._crew)


_routine = lru_cache(_KEPT_ROUTINES)(CpuRoutine)


def _default_threads() -> int:
    if chosen := os.environ.get("TWINFER_THREADS"):
        if not chosen.isdecimal():
            raise BackendError(f"TWINFER_THREADS must be a whole number, not {chosen!r}")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor_name() -> str | None:
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    except OSError:
        return None
