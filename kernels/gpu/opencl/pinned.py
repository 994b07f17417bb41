"""Host memory that the card writes to directly, several times faster than to ordinary pages."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict

import numpy as np
import pyopencl as cl

_SMALLEST = 64 << 10
_MOST_BYTES = 256 << 20
"""Pinned pages cannot be swapped out, and callers may keep their results for as long as they like."""


class PinnedPool:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._held_bytes = queue, 0
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, size: int) -> np.ndarray:
        """Bytes that return to the pool with the last view of them, or ordinary ones if it has none to spare."""
        capacity = 1 << (size - 1).bit_length()
        idle = self._idle[capacity]
        if size < _SMALLEST or (not idle and self._held_bytes + capacity > _MOST_BYTES):
            return np.empty(size, np.uint8)
        block = idle.pop() if idle else self._new_block(capacity)
        lease = (ctypes.c_uint8 * size).from_address(block.ctypes.data)  # NumPy's views all keep this alive
        weakref.finalize(lease, idle.append, block)
        return np.ctypeslib.as_array(lease)

    def _new_block(self, capacity: int) -> np.ndarray:
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, capacity)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        block, _ = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (capacity,), np.uint8)
        self._held_bytes += capacity
        return block
