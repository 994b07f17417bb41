"""A semaphore whose waiters do not starve."""

from __future__ import annotations

import threading
import time
from collections import deque

_SLICE_SECONDS = 0.04
"""Waiters are served no oftener than this while others are ready, since a core idles at each change of threads."""


class FairSemaphore:
    """With threading's own, a thread that calls in a loop always takes its turn straight back.

    Here it may do so only for a moment after a waiter has been served. Waiters are served in order.
    """

    def __init__(self, turns: int) -> None:
        self._free = turns
        self._waiting: deque[threading.Condition] = deque()
        self._may_overtake_until = 0.0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._free or (self._waiting and time.monotonic() >= self._may_overtake_until):
                self._wait_in_line()
            self._free -= 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._free += 1
            self._wake_first()

    def _wait_in_line(self) -> None:
        self._waiting.append(place := threading.Condition(self._lock))
        try:
            place.wait_for(lambda: self._free and self._waiting[0] is place)
        finally:
            self._waiting.remove(place)
            self._wake_first()
        self._may_overtake_until = time.monotonic() + _SLICE_SECONDS

    def _wake_first(self) -> None:
        if self._free and self._waiting:
            self._waiting[0].notify()
