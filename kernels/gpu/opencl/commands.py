"""The commands of a command list, and how they are enqueued.

Kernels are enqueued without asking for events, which pyopencl always does, and which is slow on NVIDIA's driver.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import pyopencl as cl

from twinfer.kernels.backend import BackendError, Memory


class KernelCommand:
    """It runs a kernel whose arguments are set."""

    def __init__(self, kernel: cl.Kernel, groups: int, group: int) -> None:
        self._kernel = kernel
        self._sizes = ((groups * group,), (group,))
        sizes = (ctypes.byref(ctypes.c_size_t(size)) for (size,) in self._sizes)
        self.raw_arguments = (ctypes.c_void_p(kernel.int_ptr), 1, None, *sizes, 0, None, None)

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self._kernel, *self._sizes)


class CopyCommand(NamedTuple):
    """It copies bytes between two memories on the device."""

    target: Memory
    target_offset: int
    source: Memory
    source_offset: int
    size: int

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        offsets = {"dst_offset": self.target_offset, "src_offset": self.source_offset}
        return cl.enqueue_copy(queue, self.target, self.source, byte_count=self.size, **offsets)


Command = KernelCommand | CopyCommand


def enqueue_all(queue: cl.CommandQueue, commands: Iterable[Command]) -> None:
    call = _find_entry_point()
    handle = ctypes.c_void_p(queue.int_ptr)
    for command in commands:
        if call is None or type(command) is not KernelCommand:
            command.enqueue(queue)
        elif status := call(handle, *command.raw_arguments):
            raise BackendError(f"the OpenCL driver refused a launch: {cl.status_code.to_string(status, '%d')}")
    queue.flush()


@cache
def _find_entry_point() -> Any:
    """Return clEnqueueNDRangeKernel from the library that pyopencl is linked to, or None if it cannot be looked up."""
    for library in (None, cl._cl.__file__):  # a preloaded library, such as Oclgrind's, overrides it
        try:
            return ctypes.CDLL(library).clEnqueueNDRangeKernel
        except (AttributeError, OSError, TypeError):
            continue
    return None
