"""Turns pyopencl's errors into those that the back end's callers know."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from twinfer.kernels.backend import BackendError


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if isinstance(error, cl.MemoryError) or error.code == cl.status_code.INVALID_BUFFER_SIZE:
            raise MemoryError(f"the OpenCL device is out of memory: {error}") from error
        raise BackendError(f"the OpenCL driver failed: {error}") from error
