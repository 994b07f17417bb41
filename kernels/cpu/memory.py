"""The CPU back end's handle to some bytes."""

from __future__ import annotations

import ctypes
import mmap
import struct
from typing import Any

import numpy as np

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WORTH_A_HUGE_PAGE = 64 << 10


class HostMemory:
    __slots__ = ("address", "bytes", "entry", "size")

    def __init__(self, data: np.ndarray, address: int | None = None) -> None:
        self.bytes = data
        if address is None:
            address = address_of(data) if data.size and data.flags.carray else data.ctypes.data
        self.address = address
        self.size: int = data.nbytes
        self.entry = struct.pack("Pq", self.address, self.size)
        """This is the memory's row in a run's table of memories."""

    @classmethod
    def allocate(cls, size: int) -> HostMemory:
        try:
            padded = np.empty(size + CACHE_LINE, np.uint8)
        except ValueError as error:
            raise MemoryError(f"cannot allocate {size} bytes") from error
        start = -(address := address_of(padded)) % CACHE_LINE
        return cls(padded[start : start + size], address + start)

    @classmethod
    def allocate_huge_pages(cls, size: int) -> HostMemory:
        """Use huge pages where the system has them: small ones fall unevenly on the sets of the level 2 cache."""
        if size < _WORTH_A_HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return cls.allocate(size)
        size += -size % _HUGE_PAGE
        try:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
        except (OSError, OverflowError):
            return cls.allocate(size)
        return cls(np.frombuffer(pages, np.uint8, size, -address_of(pages) % _HUGE_PAGE))


def address_of(writable: Any) -> int:
    """Return a buffer's address, several times quicker than NumPy does, which would be a fifth of a small call."""
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))
