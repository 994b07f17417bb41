"""Shared memory that a server receives requests into, so that its workers read the tensors where they lie."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections import defaultdict

import numpy as np

from twinfer.kernels.cpu.memory import CACHE_LINE, address_of

_ARENA_BYTES = 64 << 20
_LARGEST_BLOCK = 8 << 20
_LEAST_ALIGNMENT = 16
"""A tensor that is aligned less well than NumPy would have it is copied instead."""


def create_shared_memory(size: int) -> int:
    """Return a descriptor of memory that has no name, and so goes with the last process that holds it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("twinfer-tensors")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Arena:
    """One thread allocates from it. A block is free again once nothing refers to it, and a call in flight does."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Make a new arena, or map the one that another process has made."""
        self.descriptor = create_shared_memory(_ARENA_BYTES) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        self.memory = memoryview(mmap.mmap(self.descriptor, _ARENA_BYTES))
        self._address = address_of(self.memory)
        self._free_blocks: defaultdict[int, list[int]] = defaultdict(list)
        """It holds offsets by the size of their blocks, which is a power of two."""
        self._owners: dict[int, weakref.ref[np.ndarray]] = {}
        self._unused_from = 0

    def allocate(self, size: int, aligned_at: int = 0) -> memoryview | None:
        """Return a buffer in which a certain position starts a cache line, or None if there is no room."""
        padding = -aligned_at % CACHE_LINE
        block_size = max(1 << (size + padding - 1).bit_length(), mmap.PAGESIZE)
        if block_size > _LARGEST_BLOCK:
            return None
        if free := self._free_blocks[block_size]:
            offset = free.pop()
        elif (offset := self._unused_from) + block_size <= _ARENA_BYTES:
            self._unused_from += block_size
        else:
            return None
        owner = np.ndarray(size, np.uint8, self.memory, offset + padding)
        self._owners[offset] = weakref.ref(owner, lambda _: free.append(offset))
        return owner.data

    def locate(self, part: memoryview) -> int | None:
        """Return the offset of some bytes, if they lie in the arena and can be read there."""
        offset = -1 if part.readonly else address_of(part) - self._address
        return offset if 0 <= offset < _ARENA_BYTES and not offset % _LEAST_ALIGNMENT else None
