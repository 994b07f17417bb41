"""Turns a kernel into GPU functions. It needs no driver, only a description of the hardware."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from twinfer.kernels.attention import match_attention
from twinfer.kernels.backend import CompiledKernel, argument_values
from twinfer.kernels.gpu import index_width
from twinfer.kernels.gpu.attention import AttentionSchedule
from twinfer.kernels.gpu.dialect import NARROW_LIMIT, Dialect
from twinfer.kernels.gpu.function import GpuFunction, write_program
from twinfer.kernels.gpu.gemm_schedule import schedule_gemm
from twinfer.kernels.gpu.general import GeneralSchedule
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.schedule import Choice, Schedule
from twinfer.kernels.gpu.soft_f64 import SoftF64Dialect
from twinfer.kernels.ir.expr import F64
from twinfer.kernels.ir.kernel import Kernel

_MOST_PLANS = 256


@dataclass(eq=False)
class GpuKernel(CompiledKernel):
    functions: Sequence[GpuFunction]
    plan: Callable[[tuple[int, ...]], tuple[Choice, bool]]
    """Given a launch's arguments, it returns what to launch, and whether they alone call for 64-bit positions."""


def compile_kernel(kernel: Kernel, hardware: Hardware) -> GpuKernel:
    """Schedule a kernel and write its source. Raise MissingFeatureError if the hardware cannot run it."""
    is_soft = not hardware.has_f64 and any(e.type is F64 for e in kernel.walk())
    dialect = SoftF64Dialect() if is_soft else Dialect()
    if attention := match_attention(kernel):
        schedule: Schedule = AttentionSchedule(kernel, attention, hardware, dialect)
    else:
        schedule = schedule_gemm(kernel, hardware, dialect) or GeneralSchedule(kernel, hardware, dialect)
    symbols = kernel.symbols
    positions = index_width.find_positions(kernel)

    @lru_cache(_MOST_PLANS)
    def plan(arguments: tuple[int, ...]) -> tuple[Choice, bool]:
        sizes = argument_values(symbols, arguments)
        made = schedule.plan(sizes)
        choice = made if isinstance(made, Choice) else Choice("", (made,))
        items = [grid.groups * grid.function.group for each in choice.plans for grid in each.grids]
        scratch = [each.scratch_bytes for each in choice.plans]
        return choice, max(index_width.bound_magnitude(positions, sizes), *scratch, *items) >= NARROW_LIMIT

    touched = {number for function in schedule.functions for number in function.touched}
    unused = frozenset(buffer.id for buffer in kernel.buffers) - touched
    source = write_program(schedule.functions, hardware, wide=False)
    return GpuKernel(schedule.relayouts, unused, source, schedule.functions, plan)
