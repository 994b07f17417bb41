"""Timers for the limits that every call sets, and that hardly any call reaches."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from collections.abc import Callable
from functools import lru_cache

Callback = Callable[[], object]
_RESOLUTION = 0.001
"""uvloop counts whole milliseconds, and may ring that much early."""


class Timers:
    """They share one timer of the event loop, as making and closing several for each call slows a busy server."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: dict[Callback, float] = {}
        self._handle: asyncio.TimerHandle | None = None
        self._soonest = math.inf

    def set(self, callback: Callback, due: float) -> None:
        """Have it called at this `time.monotonic()` reading, in place of any time that it had."""
        self._due[callback] = due
        if due < self._soonest:
            self._arm(due)

    def cancel(self, callback: Callback) -> None:
        self._due.pop(callback, None)

    def _arm(self, due: float) -> None:
        if self._handle:
            self._handle.cancel()
        self._soonest = due
        delay = due - time.monotonic() + _RESOLUTION
        self._handle = self._loop.call_later(delay, self._ring, context=contextvars.Context())

    def _ring(self) -> None:
        now, self._soonest = time.monotonic(), math.inf
        try:
            for callback in [callback for callback, due in self._due.items() if due <= now]:
                if self._due.get(callback, math.inf) <= now:  # an earlier one may have cancelled it
                    del self._due[callback]
                    callback()
        finally:
            if (due := min(self._due.values(), default=math.inf)) < self._soonest:
                self._arm(due)


get_timers = lru_cache(maxsize=1)(Timers)
"""It returns a loop's timers. Whoever sets one keeps the result, to cancel it with."""
