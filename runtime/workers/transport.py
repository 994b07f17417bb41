"""How calls reach a Host: in this process, in a child process, or on another machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.errors import DeviceError
from twinfer.runtime.workers.host import Host


class CrashError(DeviceError):
    """The worker died."""

    def __init__(self, message: str, signal: str | None = None) -> None:
        super().__init__(message)
        self.signal = signal
        """Its name, such as "SIGFPE", if a signal was the cause."""


class Transport(Protocol):
    """One life of one Host. Making it starts the Host; once it is not `alive`, it is only closed."""

    @property
    def alive(self) -> bool: ...

    def call(self, method: str, arguments: Sequence[Any], timeout: float, progress: Progress | None) -> Any:
        """`Host.handle`, one call at a time.

        Raises CrashError if the Host dies. One that overruns its timeout is ended, with a DeadlineError.
        """

    def kill(self) -> None:
        """End the Host, from any thread. A call in flight fails."""

    def close(self) -> None:
        """End the Host and free what was held for it. No call is in flight."""


Connect = Callable[[], Transport]


class LocalTransport:
    """A Host in the caller's own process. Nothing is isolated, and deadlines are only cooperative."""

    def __init__(self) -> None:
        self._host = Host()
        self.alive = True

    def call(self, method: str, arguments: Sequence[Any], timeout: float, progress: Progress | None) -> Any:
        return self._host.handle(method, arguments, timeout, progress)

    def kill(self) -> None:
        self.alive = False

    close = kill
