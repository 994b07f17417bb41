"""Host memory that the card writes to directly, several times faster than to ordinary pages."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import defaultdict

import numpy as np
import pyopencl as cl

_SMALLEST = 64 << 10
_MOST_BYTES = 256 << 20
"""Pinned pages cannot be swapped out, and callers may keep their results for as long as they like."""


class PinnedPool:
    """All streams share one pool. It maps memory on a queue of its own, so it waits for none of them."""

    def __init__(self, context: cl.Context) -> None:
        self._queue = cl.CommandQueue(context)
        self._held_bytes = 0
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)
        self._lock = threading.Lock()

    def allocate(self, size: int) -> np.ndarray:
        """Return bytes that go back to the pool with the last view of them, or ordinary ones if none are spare."""
        if size < _SMALLEST:
            return np.empty(size, np.uint8)
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            idle = self._idle[capacity]
            if not idle and self._held_bytes + capacity > _MOST_BYTES:
                return np.empty(size, np.uint8)
            block = idle.pop() if idle else self._map_block(capacity)
        lease = (ctypes.c_uint8 * size).from_address(block.ctypes.data)  # NumPy's views all keep this alive
        weakref.finalize(lease, idle.append, block)
        return np.ctypeslib.as_array(lease)

    def _map_block(self, capacity: int) -> np.ndarray:
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, capacity)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        block, _ = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (capacity,), np.uint8)
        self._held_bytes += capacity
        return block
