"""Replays a list of launches, setting again only the kernel arguments that have changed.

OpenCL binds arguments to a kernel object, so each stream that runs a command list has kernel objects of its own.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from twinfer.kernels.backend import CommandList, Launch, Memory, StoppedError, Stream
from twinfer.kernels.gpu.compiler import GpuKernel
from twinfer.kernels.gpu.dialect import NARROW_LIMIT
from twinfer.kernels.gpu.function import ArgumentBlock
from twinfer.kernels.gpu.opencl.commands import Command, CopyCommand, KernelCommand, enqueue_all
from twinfer.kernels.gpu.opencl.errors import translate_errors
from twinfer.kernels.gpu.opencl.programs import ProgramCache
from twinfer.kernels.gpu.opencl.stream import OpenCLStream, as_opencl

_ALIGNMENT = 128
"""A buffer's copy in an argument block starts at a multiple of this, as a buffer of its own would."""


class OpenCLCommandList(CommandList):
    def __init__(self, launches: Sequence[Launch], programs: ProgramCache, default_stream: Stream, stops: bool) -> None:
        """If it `stops`, a run that is given a stop hook waits for each launch. That would leave a real card idle."""
        self._stops = stops
        self._launches = launches
        self._programs = programs
        self._default_stream = default_stream
        self._bindings: weakref.WeakKeyDictionary[Stream, _Bindings] = weakref.WeakKeyDictionary()

    def run(
        self,
        memories: Sequence[Memory],
        arguments: tuple[int, ...],
        stream: Stream | None = None,
        stop: Callable[[], object] | None = None,
    ) -> None:
        stream = as_opencl(stream or self._default_stream)
        with stream.lock, translate_errors():
            bindings = self._bind(memories, arguments, stream)
            if stop is None or not self._stops:
                enqueue_all(stream.queue, bindings.commands)
                return
            for slot in bindings.slots:
                if stop():
                    raise StoppedError
                enqueue_all(stream.queue, slot.commands)
                stream.synchronise()

    def profile(
        self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: Stream | None = None
    ) -> list[float]:
        stream = as_opencl(stream or self._default_stream)
        with stream.lock, translate_errors():
            slots = self._bind(memories, arguments, stream).slots
            stream.synchronise()
            timed = cl.CommandQueue(stream.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events = [[command.enqueue(timed) for command in slot.commands] for slot in slots]
            timed.finish()
            return [sum(event.profile.end - event.profile.start for event in own) * 1e-9 for own in events]

    def _bind(self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: OpenCLStream) -> _Bindings:
        if (bindings := self._bindings.get(stream)) is None:
            bindings = self._bindings[stream] = _Bindings(self._launches, self._programs)
        bindings.update(memories, arguments, stream)
        return bindings


@dataclass
class _Slot:
    """A slot is one launch with its own kernel objects, which hold on to their arguments between runs."""

    launch: Launch
    compiled: GpuKernel
    kernels: dict[tuple[str, bool], cl.Kernel] = field(default_factory=dict)
    commands: list[Command] = field(default_factory=list)
    sizes: tuple[int, ...] | None = None
    """The kernels are bound to these sizes. None means that they must be bound again."""
    temporaries: list[Memory] = field(default_factory=list)
    """The slot keeps these alive, which a kernel object does not do for its arguments."""


class _Bindings:
    """This is a command list's state on one stream. It keeps no reference to the stream, and so is dropped with it."""

    def __init__(self, launches: Sequence[Launch], programs: ProgramCache) -> None:
        self.slots: list[_Slot] = []
        self.commands: list[Command] = []
        self._programs = programs
        self._users: dict[int, list[_Slot]] = defaultdict(list)
        for launch in launches:
            assert isinstance(launch.compiled, GpuKernel)
            self.slots.append(_Slot(launch, launch.compiled))
            for position in launch.memories:
                self._users[position].append(self.slots[-1])
        self._memories: list[Memory] = []
        self._arguments: tuple[int, ...] | None = None
        self._scratch: Memory = None

    def update(self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: OpenCLStream) -> None:
        if len(memories) == len(self._memories):
            moved = [n for n, memory in enumerate(memories) if memory is not self._memories[n]]
        else:
            moved = list(range(len(memories)))
        is_resized = arguments != self._arguments
        if not moved and not is_resized:
            return
        for position in moved:
            for slot in self._users[position]:
                slot.sizes = None
        self._memories, self._arguments = [], None  # so that after a failure below, everything is bound again
        for slot in self.slots:
            if slot.sizes is None or is_resized:
                sizes = tuple([arguments[position] for position in slot.launch.arguments])
                if sizes != slot.sizes:
                    self._bind_slot(slot, [memories[position] for position in slot.launch.memories], sizes, stream)
        self._memories, self._arguments = list(memories), arguments
        self.commands = [command for slot in self.slots for command in slot.commands]

    def _bind_slot(self, slot: _Slot, memories: list[Memory], sizes: tuple[int, ...], stream: OpenCLStream) -> None:
        plan, wide = slot.compiled.plan(sizes)
        if plan.scratch_bytes and (self._scratch is None or self._scratch.size < plan.scratch_bytes):
            self._scratch = stream.allocate(plan.scratch_bytes)
        wide = wide or any(memory.size >= NARROW_LIMIT // 2 for memory in memories)  # a byte may hold two elements
        slot.sizes = None
        slot.commands = []
        slot.temporaries = [self._scratch]
        memories.append(self._scratch)
        numbers = (*sizes, plan.splits)
        number_type = np.int64 if wide else np.int32
        for function, groups in plan.grids:
            if (function.name, wide) not in slot.kernels:
                slot.kernels[function.name, wide] = self._programs.create_kernel(function, wide)
            kernel = slot.kernels[function.name, wide]
            for position, number in enumerate(function.buffers):
                kernel.set_arg(position, memories[number])
            for position, number in enumerate(function.symbols, len(function.buffers)):
                kernel._set_arg_buf(position, number_type(numbers[number]))  # where `set_arg` ends up, 10 µs later
            if not groups:
                continue
            command = KernelCommand(kernel, groups, function.group)
            if function.block is None:
                slot.commands.append(command)
            else:
                block, copies_in, copies_out = _build_block(function.block, memories, numbers, stream)
                kernel.set_arg(len(function.buffers), block)
                slot.temporaries.append(block)
                slot.commands += [*copies_in, command, *copies_out]
        slot.sizes = sizes


def _build_block(
    layout: ArgumentBlock, memories: Sequence[Memory], numbers: Sequence[int], stream: OpenCLStream
) -> tuple[Memory, list[CopyCommand], list[CopyCommand]]:
    """Return an argument block with its table written, the copies into it, and the copies back out of it."""
    copied = {number: memories[number] for number in layout.buffers if memories[number] is not None}
    offsets = dict.fromkeys(layout.buffers, 0)
    end = 8 * (len(layout.buffers) + len(layout.symbols))
    for number, memory in copied.items():
        offsets[number] = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = offsets[number] + memory.size
    block = stream.allocate(end)
    table = np.array([*offsets.values(), *(numbers[number] for number in layout.symbols)], np.int64)
    cl.enqueue_copy(stream.queue, block, table)
    copies_in = [CopyCommand(block, offsets[n], memory, 0, memory.size) for n, memory in copied.items()]
    copies_out = [CopyCommand(m, 0, block, offsets[n], m.size) for n, m in copied.items() if n in layout.stored]
    return block, copies_in, copies_out
