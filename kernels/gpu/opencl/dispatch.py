"""Enqueues kernels without asking for events, which pyopencl always does, and which is slow on NVIDIA's driver."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import pyopencl as cl

from twinfer.kernels.backend import BackendError


class Dispatch:
    """A kernel whose arguments are set, and the size to run it at."""

    def __init__(self, kernel: cl.Kernel, groups: int, group: int) -> None:
        self._kernel, self._sizes = kernel, ((groups * group,), (group,))
        sizes = (ctypes.byref(ctypes.c_size_t(size)) for (size,) in self._sizes)
        self.raw = (ctypes.c_void_p(kernel.int_ptr), 1, None, *sizes, 0, None, None)

    def with_event(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self._kernel, *self._sizes)


def enqueue(queue: cl.CommandQueue, dispatches: Sequence[Dispatch]) -> None:
    call, handle = _entry_point(), ctypes.c_void_p(queue.int_ptr)
    for dispatch in dispatches:
        if call is None:
            dispatch.with_event(queue)
        elif status := call(handle, *dispatch.raw):
            raise BackendError(f"the OpenCL driver refused a launch: {cl.status_code.to_string(status, '%d')}")
    queue.flush()


@cache
def _entry_point() -> Any:
    """From the library that pyopencl is linked to; None where the system cannot look it up that way."""
    for library in (None, cl._cl.__file__):  # a preloaded library, such as Oclgrind's, overrides it
        try:
            return ctypes.CDLL(library).clEnqueueNDRangeKernel
        except (AttributeError, OSError, TypeError):
            continue
    return None
