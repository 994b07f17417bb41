"""Maps a file into memory without keeping a descriptor open.

Python's own mmap holds one for as long as the mapping lives (until `trackfd`, in 3.13), so a process could have only as
many models loaded as it may have files open.
"""

import ctypes
import mmap
import os
import weakref
from typing import BinaryIO

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    """The owner of a read-only mapping, which lasts as long as any array that looks at it."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # threads may still read it at exit


def map_file(file: BinaryIO) -> np.ndarray:
    """Return all of an open file's bytes as a read-only array, which stays valid when the file is closed."""
    if not (size := os.fstat(file.fileno()).st_size):
        return np.frombuffer(b"", np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


def is_mapped(data: np.ndarray) -> bool:
    """Tell whether an array looks at a file that `map_file` mapped."""
    owner: object = data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, _Mapping)


def drop_pages(data: np.ndarray) -> None:
    """If these bytes are mapped from a file, stop counting them as this process's. A later read maps them again."""
    if data.size and is_mapped(data):
        _libc.madvise(data.ctypes.data - data.ctypes.data % mmap.PAGESIZE, data.nbytes, mmap.MADV_DONTNEED)
