"""When glibc's allocator hands memory back to the system. Under another C library these do nothing."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_REUSED_BYTES = 32 << 20
"""This is the most that glibc allows."""
_LARGEST_FREE_END = 1 << 30


def reuse_freed_memory() -> None:
    """Keep freed memory, in a process that serves. New pages for each call's tensors cost more than copying them."""
    if hasattr(_LIBC, "gnu_get_libc_version"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED_BYTES)


def reuse_large_blocks() -> None:
    """Keep freed blocks of any size too. The caller must then call `trim_heap` now and then."""
    if hasattr(_LIBC, "gnu_get_libc_version"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _LARGEST_FREE_END)


def return_freed_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
