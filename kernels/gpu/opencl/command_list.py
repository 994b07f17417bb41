"""Replays a list of launches, setting again only the kernel arguments that have changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from twinfer.kernels.backend import CommandList, CompiledKernel, Launch, Memory, Stream
from twinfer.kernels.gpu.dialect import NARROW_LIMIT
from twinfer.kernels.gpu.opencl.dispatch import Dispatch, enqueue
from twinfer.kernels.gpu.opencl.memory import Heap, driver_errors
from twinfer.kernels.gpu.opencl.programs import ProgramCache
from twinfer.kernels.gpu.schedule import GpuFunction, LaunchPlan


@dataclass(eq=False)
class GpuKernel(CompiledKernel):
    functions: Sequence[GpuFunction]
    plan: Callable[[tuple[int, ...]], tuple[LaunchPlan, bool]]
    """From a launch's arguments to its plan, and whether those alone call for 64-bit positions."""


@dataclass
class _Slot:
    """One launch, with its own kernel objects, which hold on to their arguments between runs."""

    launch: Launch
    routine: GpuKernel
    kernels: dict[tuple[str, bool], cl.Kernel] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)
    sizes: tuple[int, ...] | None = None
    scratch: Memory = None


class OpenCLCommandList(CommandList):
    def __init__(self, launches: Sequence[Launch], queue: cl.CommandQueue, programs: ProgramCache, heap: Heap) -> None:
        self._queue, self._programs, self._heap = queue, programs, heap
        self._slots: list[_Slot] = []
        self._users: dict[int, list[_Slot]] = defaultdict(list)
        for launch in launches:
            assert isinstance(launch.compiled, GpuKernel)
            self._slots.append(_Slot(launch, launch.compiled))
            for position in launch.memories:
                self._users[position].append(self._slots[-1])
        self._memories: list[Memory] = []
        self._arguments: tuple[int, ...] | None = None
        self._dispatches: list[Dispatch] = []
        self._scratch: Memory = None

    def run(self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: Stream | None = None) -> None:
        with driver_errors():
            self._update(memories, arguments)
            enqueue(self._queue, self._dispatches)

    def profile(
        self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: Stream | None = None
    ) -> list[float]:
        with driver_errors():
            self._update(memories, arguments)
            self._queue.finish()
            timed = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = [[each.with_event(timed) for each in slot.dispatches] for slot in self._slots]
            timed.finish()
            return [sum(event.profile.end - event.profile.start for event in own) * 1e-9 for own in events]

    def _update(self, memories: Sequence[Memory], arguments: tuple[int, ...]) -> None:
        if len(memories) == len(self._memories):
            moved = [n for n, memory in enumerate(memories) if memory is not self._memories[n]]
        else:
            moved = list(range(len(memories)))
        if not moved and arguments == self._arguments:
            return
        for position in moved:
            for slot in self._users[position]:
                slot.sizes = None
        is_resized, self._arguments = arguments != self._arguments, None  # so that a failure below is not forgotten
        for slot in self._slots:
            if slot.sizes is None or is_resized:
                sizes = tuple([arguments[position] for position in slot.launch.arguments])
                if sizes != slot.sizes:
                    self._bind(slot, [memories[position] for position in slot.launch.memories], sizes)
        self._memories, self._arguments = list(memories), arguments
        self._dispatches = [dispatch for slot in self._slots for dispatch in slot.dispatches]

    def _bind(self, slot: _Slot, memories: list[Memory], sizes: tuple[int, ...]) -> None:
        plan, wide = slot.routine.plan(sizes)
        if plan.scratch_bytes and (self._scratch is None or self._scratch.size < plan.scratch_bytes):
            self._scratch = self._heap.allocate(plan.scratch_bytes)
        wide = wide or any(memory.size >= NARROW_LIMIT // 2 for memory in memories)  # a byte may hold two elements
        slot.sizes, slot.scratch, slot.dispatches = None, self._scratch, []
        memories.append(slot.scratch)
        numbers, number_type = (*sizes, plan.splits), np.int64 if wide else np.int32
        for function, groups in plan.grids:
            if (function.name, wide) not in slot.kernels:
                slot.kernels[function.name, wide] = self._programs.kernel(function, wide)
            kernel = slot.kernels[function.name, wide]
            for position, number in enumerate(function.buffers):
                kernel.set_arg(position, memories[number])
            for position, number in enumerate(function.symbols, len(function.buffers)):
                kernel._set_arg_buf(position, number_type(numbers[number]))  # where `set_arg` ends up, 10 µs later
            if groups:
                slot.dispatches.append(Dispatch(kernel, groups, function.group))
        slot.sizes = sizes
