"""Runs kernels on this machine's processor."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np

from twinfer.kernels.backend import Backend, BackendError, Batch, Launch, Routine
from twinfer.kernels.contraction import contraction
from twinfer.kernels.cpu.driver import STEP_FIELDS, Crew
from twinfer.kernels.cpu.jit import Function
from twinfer.kernels.cpu.memory import Block
from twinfer.kernels.cpu.module import SCRATCH, THREADS, Module
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.target import Target, host
from twinfer.kernels.cpu.tiles import write_product
from twinfer.kernels.evaluate import evaluate_at
from twinfer.kernels.kernel import Kernel

_KEPT_ROUTINES = 2048
_KEPT_PLANS = 64
_WORK_FOR_A_THREAD = 1 << 18
"""With less than this to do, a run is over before another thread has woken."""


class CpuRoutine(Routine):
    def __init__(self, kernel: Kernel, target: Target, checked: bool) -> None:
        module = Module(target, checked)
        product = contraction(kernel)
        schedule = write_nest(module, kernel) if product is None else write_product(module, product)
        unused = frozenset(buffer.id for buffer in kernel.buffers) - module.touched
        super().__init__(schedule.relayouts, unused, module.source())
        self._target = target
        sizes, symbols = (schedule.units, schedule.work, schedule.scratch), [THREADS, *kernel.symbols]

        @lru_cache(_KEPT_PLANS)
        def measure(arguments: tuple[int, ...]) -> list[int]:
            """The units, work and scratch of a launch, given the thread count and then its arguments."""
            return evaluate_at(sizes, symbols, [arguments[symbol.value[0] + 1] for symbol in symbols])

        self.measure = measure

    @cached_property
    def function(self) -> Function:
        return Function(self.source, self._target)

    @property
    def is_built(self) -> bool:
        return "function" in vars(self)


class _Plan(NamedTuple):
    """A batch's launches for one set of arguments."""

    steps: np.ndarray
    launches: list[int]
    """Which launch each step is. One with nothing to do has no step."""
    arguments: np.ndarray
    """The steps point into this."""
    scratch: int
    threads: int


class CpuBatch(Batch):
    def __init__(self, launches: Sequence[Launch], crew: Crew) -> None:
        self._launches, self._crew = list(launches), crew
        self._slots = np.array([slot for launch in launches for slot in launch.memories], np.int64)
        self._plans: dict[tuple[int, ...], _Plan] = {}

    def run(self, memories: Sequence[Block], arguments: tuple[int, ...]) -> None:
        self._replay(self._plan(arguments), memories, timed=False)

    def profile(self, memories: Sequence[Block], arguments: tuple[int, ...]) -> list[float]:
        plan = self._plan(arguments)
        seconds = dict(zip(plan.launches, self._replay(plan, memories, timed=True), strict=True))
        return [seconds.get(n, 0.0) for n in range(len(self._launches))]

    def _replay(self, plan: _Plan, memories: Sequence[Block], timed: bool) -> list[float]:
        table = np.frombuffer(bytearray(8) + b"".join([memory.entry for memory in memories]), np.int64)
        seconds = self._crew.run(plan.steps, table.ctypes.data + 8, plan.scratch, plan.threads, timed)
        if table[0]:
            raise BackendError("a kernel reached outside one of its buffers")
        return seconds

    def _plan(self, arguments: tuple[int, ...]) -> _Plan:
        plan = self._plans.get(arguments)
        if plan is None:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[arguments] = self._planned(arguments)
        return plan

    def _planned(self, arguments: tuple[int, ...]) -> _Plan:
        threads = self._crew.threads
        lists = [(threads, *[arguments[n] for n in launch.arguments]) for launch in self._launches]
        values = np.array([value for listed in lists for value in listed], np.int64)
        slots_at, values_at = self._slots.ctypes.data, values.ctypes.data
        steps, total, scratch = {}, 0, 0
        for n, (launch, listed) in enumerate(zip(self._launches, lists, strict=True)):
            assert isinstance(launch.routine, CpuRoutine)
            units, work, elements = launch.routine.measure(listed)
            if units > 0:
                steps[n] = launch.routine.function.address, units, slots_at, values_at + 8
                total, scratch = total + work * (units > 1), max(scratch, elements)
            slots_at, values_at = slots_at + 8 * len(launch.memories), values_at + 8 * len(listed)
        table = np.array(list(steps.values()), np.int64).reshape(-1, STEP_FIELDS)
        busy = min(threads, max(1, total // _WORK_FOR_A_THREAD))
        return _Plan(table, list(steps), values, scratch * SCRATCH.type.numpy.itemsize, busy)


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

    def describe(self) -> dict[str, Any]:
        return {
            "name": _processor_name() or self._target.cpu,
            "driver": f"Numba {numba.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}",
            "instruction_set": self._target.instruction_set,
            "threads": self.threads,
        }

    def allocate(self, size: int) -> Block:
        return Block.allocated(size)

    def upload(self, data: np.ndarray) -> Block:
        return Block(data.reshape(-1).view(np.uint8))

    def download(self, memory: Block, size: int) -> np.ndarray:
        return memory.bytes[:size]

    def schedule(self, kernel: Kernel) -> Routine:
        return _routine(kernel, self._target, self._checked)

    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> Batch:
        routines = dict.fromkeys(launch.routine for launch in launches)
        fresh = [routine for routine in routines if isinstance(routine, CpuRoutine) and not routine.is_built]
        for done, routine in enumerate(fresh, 1):
            routine.function  # noqa: B018 - builds it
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
