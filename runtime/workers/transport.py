"""How requests reach a Host: in this process, in a child process, or on another machine."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from twinfer.runtime.workers.host import Host
from twinfer.runtime.workers.messages import Request

INLINE_COPY_BYTES = 4 << 20
"""An event loop copies tensors up to this size itself, in about a millisecond."""

Result = TypeVar("Result")
OnOutcome = Callable[[Any], None]
"""It gets a result, or the exception in its place. The event loop calls it, never before its giver has returned."""

_WAITERS = ThreadPoolExecutor(256, "worker-wait")
"""These threads start as they are needed. They are apart from asyncio's own, which slow uploads could use up."""
_awaited: set[asyncio.Future[Any]] = set()
"""An event loop holds its tasks only weakly."""


def wait_in_thread(blocking: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
    """Return the outcome as a future, even if it is that the system will not start another thread."""
    loop = asyncio.get_running_loop()
    try:
        return loop.run_in_executor(_WAITERS, blocking, *arguments)
    except RuntimeError as error:
        (failed := loop.create_future()).set_exception(error)
        return failed


def pass_on_outcome(work: Awaitable[Any], on_outcome: OnOutcome) -> None:
    def finish(done: asyncio.Future[Any]) -> None:
        _awaited.discard(done)
        if not done.cancelled():
            on_outcome(done.exception() or done.result())

    _awaited.add(future := asyncio.ensure_future(work))
    future.add_done_callback(finish)


class PendingCall(ABC):
    """This is a submitted request. Its submitter waits for it exactly once, from a thread or from an event loop."""

    @abstractmethod
    def wait(self) -> Any:
        """Return or raise what `Host.handle` did.

        If the Host dies, this raises CrashError. A Host that overruns the deadline is ended, with a DeadlineError.
        """

    def wait_on_loop(self, on_outcome: OnOutcome) -> None:
        """Do the same without blocking the event loop. Transports override this to spare small calls the thread."""
        pass_on_outcome(wait_in_thread(self.wait), on_outcome)


class Transport(Protocol):
    """A transport is one life of one Host. Making it starts the Host; once it is not `alive`, it is only closed."""

    @property
    def alive(self) -> bool: ...

    def submit(self, request: Request) -> PendingCall:
        """Start a request, beside any others in flight, and pass on its calls' cancellations.

        This never blocks: whatever would, such as copying large tensors, is left to the wait.
        """

    def kill(self) -> None:
        """End the Host, from any thread. The requests in flight fail."""

    def close(self) -> None:
        """End the Host, and free what was held for it."""


Connect = Callable[[], Transport]


class _LocalCall(PendingCall):
    def __init__(self, host: Host, request: Request) -> None:
        self._host = host
        self._request = request

    def wait(self) -> Any:
        return self._host.handle(self._request, lambda position: self._request.calls[position].is_cancelled)


class LocalTransport:
    """The Host runs in whichever thread waits for it. Nothing is isolated, and deadlines are only cooperative."""

    def __init__(self) -> None:
        self._host = Host()
        self.alive = True

    def submit(self, request: Request) -> PendingCall:
        return _LocalCall(self._host, request)

    def kill(self) -> None:
        self.alive = False

    close = kill
