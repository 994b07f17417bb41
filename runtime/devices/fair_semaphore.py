"""A semaphore that serves its callers in the order in which they came."""

from __future__ import annotations

import threading
from collections import deque


class FairSemaphore:
    """With threading's own, a thread that calls in a loop takes its turn straight back, and the others starve."""

    def __init__(self, turns: int) -> None:
        self._free = turns
        self._waiting: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn := threading.Event())
        try:
            turn.wait()
        except BaseException:  # an interrupted waiter must not take a turn with it
            with self._lock:
                if turn.is_set():
                    self._pass_on()
                else:
                    self._waiting.remove(turn)
            raise

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._pass_on()

    def _pass_on(self) -> None:
        if self._waiting:
            self._waiting.popleft().set()
        else:
            self._free += 1
