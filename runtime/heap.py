"""When glibc's allocator hands memory back to the system. Under another C library these do nothing."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BYTES = 32 << 20
"""This is the most that glibc allows."""


def reuse_freed_memory() -> None:
    """Keep freed memory, in a process that serves. New pages for each call's tensors cost more than copying them."""
    if hasattr(_LIBC, "gnu_get_libc_version"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED_BYTES)


def return_freed_memory() -> None:
    gc.collect()
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
