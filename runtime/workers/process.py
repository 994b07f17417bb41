"""A Host in a child process. Each request in flight has a channel to itself, and a thread at the other end."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from typing import IO, Any

from twinfer.runtime.errors import CrashError, DeadlineError, DeviceError
from twinfer.runtime.workers import serialisation
from twinfer.runtime.workers.arena import Arena
from twinfer.runtime.workers.channel import Channel
from twinfer.runtime.workers.messages import Request
from twinfer.runtime.workers.readiness import ReadWatcher
from twinfer.runtime.workers.transport import INLINE_COPY_BYTES, OnOutcome, PendingCall

logger = logging.getLogger(__name__)

_serials = itertools.count(1)


class ProcessTransport:
    def __init__(
        self,
        grace: float = 5.0,
        memory_budget: int | None = None,
        python: str | None = None,
        arena: Arena | None = None,
    ) -> None:
        """`grace` is how many seconds past its deadline a request gets to stop by itself before the process is killed.

        `python` is the interpreter of another environment, which keeps to its own packages. Inputs that lie in the
        `arena` reach the process without a copy.
        """
        self.grace = grace
        self._lock = threading.Lock()
        self._is_idle: dict[Channel, bool] = {}
        """It lists every channel, the oldest first."""
        self._watchers: dict[Channel, ReadWatcher] = {}
        self.arena = arena
        self._is_closed = False
        shared = [arena.descriptor] if arena else []
        program = [python or sys.executable, "-P", "-m", "twinfer.runtime.workers.child"]
        path = {} if python else {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # A fresh interpreter: drivers do not survive a fork, and multiprocessing would import the caller's script.
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), str(memory_budget or 0), *map(str, shared)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno(), *shared],
                process_group=0,  # Ctrl-C is for the parent, which may want to finish its calls
                env={**os.environ, **path},
            )
            self._control = socket.socket(fileno=ours.detach())
        self.pid = self._process.pid
        self._output: collections.deque[str] = collections.deque(maxlen=8)
        self._relay = threading.Thread(target=self._relay_output, args=[self._process.stdout], daemon=True)
        self._relay.start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def submit(self, request: Request) -> PendingCall:
        self._output.clear()
        return _ProcessCall(self, self._take_channel(), request)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill_and_reap()
        with self._lock:
            self._is_closed = True
            self._control.close()
            for channel, is_idle in self._is_idle.items():
                if is_idle:  # the others are closed as they are released
                    channel.close()
        if self._process.stdin:
            self._process.stdin.close()

    def release_channel(self, channel: Channel, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and not self._is_closed:
                self._is_idle[channel] = True
            else:
                channel.close()

    def watch(self, channel: Channel) -> ReadWatcher:
        if (watcher := self._watchers.get(channel)) is None or not watcher.is_usable:
            has_message = partial(channel.has_message, INLINE_COPY_BYTES)
            watcher = self._watchers[channel] = ReadWatcher(channel.fileno(), has_message)
        return watcher

    def kill_and_reap(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver may linger
            self._process.wait(10)

    def explain_death(self) -> CrashError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.kill_and_reap()
        self._relay.join(1)
        return CrashError.of_exit("the device's worker", self._process.returncode, list(self._output))

    def _take_channel(self) -> Channel:
        with self._lock:
            if self._is_closed:
                raise DeviceError("the device's worker has been stopped")
            for channel, is_idle in self._is_idle.items():
                if is_idle:
                    self._is_idle[channel] = False
                    return channel
            channel = Channel.connect(self._control)
            self._is_idle[channel] = False
            return channel

    def _relay_output(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self._output.append(text := line.decode(errors="replace").rstrip()[:500])
                logger.info("worker %d: %s", self.pid, text)


class _ProcessCall(PendingCall):
    def __init__(self, transport: ProcessTransport, channel: Channel, request: Request) -> None:
        self._transport = transport
        self._channel = channel
        self._request = request
        self._submitted = time.monotonic()
        wanted_by = max([call.deadline for call in request.calls], default=request.deadline)
        self._overdue_at = max(wanted_by, self._submitted) + transport.grace
        self._is_sent = False
        if request.count_bytes() <= INLINE_COPY_BYTES:
            try:
                self._send()
            except BaseException:
                self._abandon()
                raise

    def wait(self) -> Any:
        try:
            if not self._is_sent:
                self._send()
            kind, content = self._receive_answer()
        except (EOFError, ConnectionError):
            self._transport.release_channel(self._channel, is_reusable=False)
            raise self._transport.explain_death() from None
        except BaseException:
            self._abandon()
            self._transport.kill_and_reap()
            raise
        self._transport.release_channel(self._channel, is_reusable=True)
        if kind == "error":
            raise content
        return serialisation.unpack_result(self._request, content)

    def wait_on_loop(self, on_outcome: OnOutcome) -> None:
        if self._is_sent and not self._request.progress:
            with contextlib.suppress(OSError):  # there is no descriptor to watch with, and a thread needs none
                self._transport.watch(self._channel).wait(self._overdue_at, partial(self._wake, on_outcome))
                return
        super().wait_on_loop(on_outcome)

    def _wake(self, on_outcome: OnOutcome, is_answered: bool) -> None:
        if not is_answered:
            super().wait_on_loop(on_outcome)
            return
        try:
            result = self.wait()
        except Exception as error:
            on_outcome(error)
        else:
            on_outcome(result)

    def _send(self) -> None:
        serial = next(_serials)
        for position, call in enumerate(self._request.calls):
            call.forward_cancel(partial(self._channel.cancel, serial, position))
        packed = serialisation.pack_request(self._request, self._transport.arena)
        with contextlib.suppress(ConnectionError):  # the wait finds that the process has died
            self._channel.send((serial, packed), lend=bool(self._request.calls))
        self._is_sent = True

    def _receive_answer(self) -> tuple[str, Any]:
        while self._wait_for_message():
            kind, content = self._channel.receive()
            if kind != "progress":
                return kind, content
            if self._request.progress:
                self._request.progress(*content)
        waited = time.monotonic() - self._submitted
        raise DeadlineError(f"the device gave no answer in {waited:.3g} s, so its worker was killed")

    def _wait_for_message(self) -> bool:
        """Wait until the request's deadline and grace are over, and tell whether a message came.

        A call that overruns its own, earlier deadline may only be in a long kernel, and killing the process would cost
        other callers their sequences. So it is spared for as long as the process answers a ping.
        """
        while not self._channel.wait(self._overdue_at - time.monotonic()):
            kill_at = self._request.deadline + self._transport.grace
            if time.monotonic() >= kill_at or not self._answers_ping():
                return False
            self._overdue_at = min(time.monotonic() + self._transport.grace, kill_at)
        return True

    def _answers_ping(self) -> bool:
        try:
            with contextlib.suppress(OSError, DeviceError):  # no descriptor to ask with, or a death that the wait finds
                self._transport.submit(Request("ping", time.monotonic())).wait()
        except DeadlineError:
            return False
        return True

    def _abandon(self) -> None:
        """Kill the process, as nobody is left to notice if this request never ends."""
        self._transport.kill()
        self._transport.release_channel(self._channel, is_reusable=False)
