"""Host memory that the card writes to directly, several times faster than to ordinary pages."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

SMALLEST = 64 << 10
_MOST_BYTES = 256 << 20
"""Pinned pages cannot be swapped out, and callers may keep their results for as long as they like."""


class PinnedPool:
    """All the streams of a device share one pool."""

    def __init__(self, pin: Callable[[int], np.ndarray]) -> None:
        """`pin` returns that many new pinned bytes, which last as long as the array does."""
        self._pin = pin
        self._held_bytes = 0
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)
        self._lock = threading.Lock()

    def allocate(self, size: int) -> np.ndarray | None:
        """Return bytes that go back to the pool with the last view of them, or None if too few are asked or spare."""
        if size < SMALLEST:
            return None
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            idle = self._idle[capacity]
            if not idle:
                if self._held_bytes + capacity > _MOST_BYTES:
                    return None
                idle.append(self._pin(capacity))
                self._held_bytes += capacity
            block = idle.pop()
        lease = (ctypes.c_uint8 * size).from_address(block.ctypes.data)  # NumPy's views all keep this alive
        weakref.finalize(lease, idle.append, block)
        return np.ctypeslib.as_array(lease)
