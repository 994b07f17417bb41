"""Waiting on an event loop for a socket that threads also use."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable


class ReadWatcher:
    """It stays registered between waits, as registering takes several system calls.

    It watches a descriptor of its own, so any thread may close the socket's. It ends when a wait brings no message, or
    the socket turns readable while nobody here waits: then a thread is using the socket, or the peer has gone.
    """

    def __init__(self, descriptor: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._descriptor = os.dup(descriptor)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._waiter: asyncio.Future[None] | None = None
        self._loop.add_reader(self._descriptor, self._wake)
        os.set_blocking(descriptor, True)  # uvloop has unset that

    @property
    def is_usable(self) -> bool:
        return self._close.alive and self._loop is asyncio.get_running_loop()

    async def wait(self, seconds: float, has_message: Callable[[], bool]) -> bool:
        """Wait until the socket may be readable or the time is up, and tell whether a message has come."""
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(seconds, self._wake)
        has_come = False
        try:
            await self._waiter
            has_come = has_message()
        finally:
            timer.cancel()
            self._waiter = None
            if not has_come:  # after a socket's error, uvloop refuses its descriptor's number until it is removed
                self._end()
        return has_come

    def _wake(self) -> None:
        if self._waiter is None:
            self._end()
        elif not self._waiter.done():
            self._waiter.set_result(None)

    def _end(self) -> None:
        if self._close.alive:
            self._loop.remove_reader(self._descriptor)
            self._close()
