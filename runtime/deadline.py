"""When a call must stop: at a time, or as soon as its caller leaves."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar

from twinfer.runtime.errors import DeadlineError

_watched: ContextVar[float | None] = ContextVar("deadline", default=None)


class Deadline(float):
    """A `time.monotonic()` reading, which may be infinite, for one call that can also be cancelled.

    It is a float so that a device which only compares it with the clock keeps working.
    """

    __slots__ = ("cancelled",)
    cancelled: Callable[[], object]

    def __new__(cls, at: float, cancelled: Callable[[], object]) -> Deadline:
        deadline = super().__new__(cls, at)
        deadline.cancelled = cancelled
        return deadline


def check_deadline(deadline: float | None) -> None:
    """Raise DeadlineError if the call's time is up, or if it has been cancelled."""
    if deadline is None:
        return
    if time.monotonic() > deadline:
        raise DeadlineError("the call did not finish before its deadline")
    if isinstance(deadline, Deadline) and deadline.cancelled():
        raise DeadlineError("the call was given up by its caller")


class WatchedDeadline:
    """Inside this context, `poll_deadline` on the same thread checks the deadline."""

    def __init__(self, deadline: float | None) -> None:
        self._deadline = deadline

    def __enter__(self) -> None:
        self._token = _watched.set(self._deadline)

    def __exit__(self, *error: object) -> None:
        _watched.reset(self._token)


def poll_deadline() -> None:
    """Check the deadline of the call that this thread is serving. Any loop on the host that may be long calls it."""
    check_deadline(_watched.get())
