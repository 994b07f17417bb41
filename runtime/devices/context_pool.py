"""Lends execution contexts to threads, so that their calls run side by side on one compiled model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from twinfer.runtime.devices.base import Executable


class ContextPool:
    """A context is opened when all the others are busy. Past the limit, or on a device without contexts, calls wait."""

    def __init__(self, executable: Executable, limit: int) -> None:
        self._executable = executable
        first = executable.open_context()
        self._idle = [first]
        self._places = threading.Semaphore(1 if first is executable else limit)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Executable]:
        with self._places:
            try:
                context = self._idle.pop()  # the latest has the warmest scratch memory
            except IndexError:
                context = self._executable.open_context()
            try:
                yield context
            finally:
                self._idle.append(context)
