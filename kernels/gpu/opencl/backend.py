"""The OpenCL back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import pyopencl as cl

from twinfer.kernels.backend import (
    Backend,
    CommandList,
    CompiledKernel,
    Launch,
    Memory,
    MissingFeatureError,
    argument_values,
)
from twinfer.kernels.gpu import index_width
from twinfer.kernels.gpu.dialect import NARROW_LIMIT, prelude
from twinfer.kernels.gpu.gemm_schedule import schedule_gemm
from twinfer.kernels.gpu.general import GeneralSchedule
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.opencl.command_list import GpuKernel, OpenCLCommandList
from twinfer.kernels.gpu.opencl.memory import Heap, driver_errors
from twinfer.kernels.gpu.opencl.programs import ProgramCache
from twinfer.kernels.gpu.schedule import LaunchPlan
from twinfer.kernels.ir.expr import F64
from twinfer.kernels.ir.kernel import Kernel

_REMEMBERED_ROUTINES = 4096
_REMEMBERED_PLANS = 256


class OpenCLBackend(Backend):
    source_suffix = ".cl"
    prefers_wide_products = True

    def __init__(self, device: cl.Device, hardware: Hardware) -> None:
        self.hardware = hardware
        with driver_errors():
            context = cl.Context([device])
            self._queue = cl.CommandQueue(context)
        # A pool rounds sizes up, which would hide an overrun from a simulator, and saves a CPU nothing.
        self._heap = Heap(self._queue, pooled=not hardware.emulated)
        self._programs = ProgramCache(context)
        self._routine = lru_cache(_REMEMBERED_ROUTINES)(self._new_routine)

    def allocate(self, size: int) -> Memory:
        return self._heap.allocate(size)

    def upload(self, data: np.ndarray) -> Memory:
        return self._heap.upload(data)

    def download(self, memory: Memory, size: int) -> np.ndarray:
        return self._heap.download(memory, size)

    def schedule(self, kernel: Kernel) -> CompiledKernel:
        return self._routine(kernel)

    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> CommandList:
        routines = [launch.compiled for launch in launches if isinstance(launch.compiled, GpuKernel)]
        self._programs.build([function for routine in routines for function in routine.functions], False, progress)
        self.builds = self._programs.count
        return OpenCLCommandList(launches, self._queue, self._programs, self._heap)

    def _new_routine(self, kernel: Kernel) -> GpuKernel:
        if not self.hardware.has_f64 and any(e.type is F64 for e in kernel.walk()):
            raise MissingFeatureError(f"{self._queue.device.name} has no 64-bit floats")
        schedule = schedule_gemm(kernel, self.hardware) or GeneralSchedule(kernel)
        symbols, positions = kernel.symbols, index_width.positions(kernel)

        @lru_cache(_REMEMBERED_PLANS)
        def plan(arguments: tuple[int, ...]) -> tuple[LaunchPlan, bool]:
            sizes = argument_values(symbols, arguments)
            made = schedule.plan(sizes)
            items = [step.groups * step.function.group for step in made.grids]
            return made, max(index_width.largest(positions, sizes), made.scratch_bytes, *items) >= NARROW_LIMIT

        touched = {number for function in schedule.functions for number in function.buffers}
        unused = frozenset(buffer.id for buffer in kernel.buffers) - touched
        source = "\n".join([prelude(wide=False), *(function.source for function in schedule.functions)])
        return GpuKernel(schedule.relayouts, unused, source, schedule.functions, plan)
