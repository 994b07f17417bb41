"""Recorded launches. OpenCL binds arguments to a kernel object, so each call has one of its own."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyopencl as cl

from twinfer.kernels.backend import Memory
from twinfer.kernels.gpu.driver import Call, Recording
from twinfer.kernels.gpu.function import ArgumentBlock
from twinfer.kernels.gpu.opencl.commands import Command, CopyCommand, KernelCommand, enqueue_all
from twinfer.kernels.gpu.opencl.errors import translate_errors
from twinfer.kernels.gpu.opencl.programs import ProgramCache
from twinfer.kernels.gpu.opencl.stream import OpenCLStream

_ALIGNMENT = 128
"""A buffer's copy in an argument block starts at a multiple of this, as a buffer of its own would."""


class OpenCLRecording(Recording):
    def __init__(self, slots: int, programs: ProgramCache) -> None:
        self._programs = programs
        self._commands: list[list[Command]] = [[] for _ in range(slots)]
        self._kernels: dict[tuple[int, int, str, bool], cl.Kernel] = {}
        self._blocks: dict[tuple[int, int], Memory] = {}
        """A kernel object does not keep its argument block alive."""

    def bind(self, slot: int, calls: Sequence[Call], stream: OpenCLStream) -> None:
        commands: list[Command] = []
        with translate_errors():
            for n, (function, wide, groups, memories, numbers) in enumerate(calls):
                if (key := (slot, n, function.name, wide)) not in self._kernels:
                    self._kernels[key] = self._programs.create_kernel(function, wide)
                kernel, number_type = self._kernels[key], np.int64 if wide else np.int32
                for position, number in enumerate(function.buffers):
                    kernel.set_arg(position, memories[number])
                for position, number in enumerate(function.symbols, len(function.buffers)):
                    kernel._set_arg_buf(position, number_type(numbers[number]))  # where `set_arg` ends up, 10 µs later
                command = KernelCommand(kernel, groups, function.group)
                if function.block is None:
                    commands.append(command)
                else:
                    self._blocks[slot, n], copies_in, copies_out = _build_block(
                        function.block, memories, numbers, stream
                    )
                    kernel.set_arg(len(function.buffers), self._blocks[slot, n])
                    commands += [*copies_in, command, *copies_out]
        self._commands[slot] = commands

    def launch(self, stream: OpenCLStream, slot: int | None = None) -> None:
        with translate_errors():
            enqueue_all(stream.queue, chain.from_iterable(self._commands) if slot is None else self._commands[slot])

    def measure(self, stream: OpenCLStream) -> float:
        return sum(self.profile(stream))  # the host's clock would show only what it costs to launch a short kernel

    def profile(self, stream: OpenCLStream) -> list[float]:
        stream.synchronise()
        with translate_errors():
            events = [[command.enqueue(stream.timed_queue) for command in commands] for commands in self._commands]
            stream.timed_queue.finish()
            return [sum(event.profile.end - event.profile.start for event in own) * 1e-9 for own in events]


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
    stream.write(block, table)
    copies_in = [CopyCommand(block, offsets[n], memory, 0, memory.size) for n, memory in copied.items()]
    copies_out = [CopyCommand(m, 0, block, offsets[n], m.size) for n, m in copied.items() if n in layout.stored]
    return block, copies_in, copies_out
