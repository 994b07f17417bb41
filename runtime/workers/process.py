"""A Host in a child process."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Any

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.errors import DeadlineError
from twinfer.runtime.workers import parcels
from twinfer.runtime.workers.channel import Channel, shared_memory
from twinfer.runtime.workers.transport import CrashError

logger = logging.getLogger(__name__)


class ProcessTransport:
    def __init__(self, grace: float = 5.0, memory_budget: int | None = None, python: str | None = None) -> None:
        """`grace` is how many seconds past its timeout a call gets to stop by itself before the process is killed.

        `python` is the interpreter of another environment, which keeps to its own packages.
        """
        self._grace, self._timeout, self._is_parcel = grace, 0.0, False
        self._progress: Progress | None = None
        self.due = 0.0
        """The `time.monotonic()` at which the call in flight is given up."""
        program = [python or sys.executable, "-P", "-m", "twinfer.runtime.workers.child"]
        path = {} if python else {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._channel = Channel(ours.detach(), memory := shared_memory())
            shared = theirs.fileno(), memory
            # A fresh interpreter: drivers do not survive a fork, and multiprocessing would import the caller's script.
            self._process = subprocess.Popen(
                [*program, *map(str, (*shared, memory_budget or 0))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=shared,
                process_group=0,  # Ctrl-C is for the parent, which may want to finish its calls
                env={**os.environ, **path},
            )
        self.pid = self._process.pid
        self._output: collections.deque[str] = collections.deque(maxlen=8)
        self._relay = threading.Thread(target=self._relay_output, args=[self._process.stdout], daemon=True)
        self._relay.start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, arguments: Sequence[Any], timeout: float, progress: Progress | None) -> Any:
        self.post(method, arguments, timeout, progress)
        return self.collect()

    def post(self, method: str, arguments: Sequence[Any], timeout: float, progress: Progress | None = None) -> None:
        """The first half of `call`. It never waits for the process."""
        self._output.clear()
        self._timeout, self._progress, self.due = timeout, progress, time.monotonic() + timeout + self._grace
        self._channel.flag[0] = False
        self._is_parcel = method == parcels.METHOD
        try:
            given = parcels.pack_calls(*arguments) if self._is_parcel else arguments
            self._channel.send((method, given, timeout, progress is not None), lend=self._is_parcel)
        except ConnectionError:
            pass  # `collect` finds that it has died
        except BaseException:
            self._end()
            raise

    def fileno(self) -> int:
        """Readable once there is something to collect."""
        return self._channel.fileno()

    def has_answered(self, most_bytes: int) -> bool:
        """Whether `collect` would neither wait nor copy more than this, for a call without progress."""
        try:
            return self._channel.wait(0) and self._channel.next_size() <= most_bytes
        except (EOFError, ConnectionError):
            return False

    def collect(self) -> Any:
        try:
            failed, answer = self._await_answer()
        except (EOFError, ConnectionError):
            raise self._crash() from None
        except BaseException:
            self._end()  # or its late answer would be taken for the next call's
            raise
        if failed:
            raise answer
        return parcels.unpack_outcomes(answer) if self._is_parcel else answer

    def interrupt(self) -> None:
        """From any thread: the call in flight, if any, fails when it next checks its deadline."""
        self._channel.flag[0] = True

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._end()
        self._channel.close()
        if self._process.stdin:
            self._process.stdin.close()

    def _await_answer(self) -> tuple[bool, Any]:
        progress, self._progress = self._progress, None
        while self._channel.wait(self.due - time.monotonic()):
            kind, content = self._channel.receive()
            if kind != "progress":
                return kind == "error", content
            if progress:
                progress(*content)
        raise DeadlineError(f"the device gave no answer in {self._timeout:.3g} s, so its worker was killed")

    def _end(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver may linger
            self._process.wait(10)

    def _crash(self) -> CrashError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._end()
        self._relay.join(1)
        code = self._process.returncode
        name = next((known.name for known in signal.Signals if -known == code), None)
        cause = f"died of {name} ({signal.strsignal(-code)})" if name else f"exited with status {code}"
        last_words = "; it last printed:\n" + "\n".join(self._output) if self._output else ""
        return CrashError(f"the device's worker {cause}{last_words}", name)

    def _relay_output(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self._output.append(text := line.decode(errors="replace").rstrip()[:500])
                logger.info("worker %d: %s", self.pid, text)
