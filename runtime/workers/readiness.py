"""Waiting on an event loop for a socket that threads also use."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable

from twinfer.runtime.timers import get_timers


class ReadWatcher:
    """It stays registered between waits, as registering takes several system calls.

    It watches a descriptor of its own, so any thread may close the socket's. It ends when a wait brings no message, or
    the socket turns readable while nobody here waits: then a thread is using the socket, or the peer has gone.
    """

    def __init__(self, descriptor: int, has_message: Callable[[], bool]) -> None:
        self._loop = asyncio.get_running_loop()
        self._timers = get_timers(self._loop)
        self._has_message = has_message
        self._descriptor = os.dup(descriptor)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._on_wake: Callable[[bool], None] | None = None
        self._loop.add_reader(self._descriptor, self._wake)
        os.set_blocking(descriptor, True)  # uvloop has unset that

    @property
    def is_usable(self) -> bool:
        return self._close.alive and self._loop is asyncio.get_running_loop()

    def wait(self, until: float, on_wake: Callable[[bool], None]) -> None:
        """Call back once the socket is readable or the time has come, and say whether there is a message."""
        self._on_wake = on_wake
        self._timers.set(self._wake, until)

    def _wake(self) -> None:
        self._timers.cancel(self._wake)
        on_wake, self._on_wake = self._on_wake, None
        has_come = on_wake is not None and self._has_message()
        if not has_come:  # after a socket's error, uvloop refuses its descriptor's number until it is removed
            self._loop.remove_reader(self._descriptor)
            self._close()
        if on_wake:
            on_wake(has_come)
