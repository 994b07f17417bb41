"""A supervised Host: started when first needed, and again after it dies."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twinfer.runtime.devices.base import DeviceInfo, Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError, DeviceError, TwinferError
from twinfer.runtime.workers.host import Calls, ModelSource, Run, SequenceStep
from twinfer.runtime.workers.process import ProcessTransport
from twinfer.runtime.workers.transport import Connect, Transport

DEFAULT_TIMEOUT = 600.0
_START_TIMEOUT = 120.0
_FIRST_PAUSE = 0.1


class Trip:
    """Calls that a worker's process has been sent. The worker takes no others until this is finished."""

    def __init__(self, transport: ProcessTransport, end_turn: Callable[[bool], None]) -> None:
        self.transport, self._end_turn, self._finishing = transport, end_turn, threading.Lock()

    def finish(self) -> list[Run | TwinferError]:
        """From any thread. Waits, answers and raises as `Worker.run_each` does."""
        if not self._finishing.acquire(blocking=False):
            raise DeviceError("the device's worker has been stopped")
        failed = True
        try:
            outcomes: list[Run | TwinferError] = self.transport.collect()
            failed = False
            return outcomes
        finally:
            self._end_turn(failed)


class Worker:
    """Safe to share between threads: calls take turns, and the wait counts against each one's timeout."""

    def __init__(self, connect: Connect = ProcessTransport, longest_pause: float = 5.0) -> None:
        """After each death in a row it waits twice as long to restart, up to `longest_pause` seconds."""
        self._connect, self._longest_pause = connect, longest_pause
        self._turn = threading.Lock()
        self._transport: Transport | None = None
        self._trip: Trip | None = None
        self._opened: set[str] = set()
        self._models: set[ModelSource] = set()
        self._pause = self._restart_at = 0.0
        self._closed = False
        self.deaths = 0

    @property
    def pid(self) -> int | None:
        """Of its process, while it has one."""
        return getattr(self._transport, "pid", None)

    @property
    def closed(self) -> bool:
        return self._closed

    def survey(self, family: str) -> list[DeviceInfo]:
        return self._call("survey", [family], _START_TIMEOUT)

    def describe(self, device: DeviceId) -> DeviceInfo:
        return self._call("describe", [device], _START_TIMEOUT)

    def load(
        self, device: DeviceId, model: ModelSource, timeout: float = DEFAULT_TIMEOUT, progress: Progress | None = None
    ) -> None:
        self._call("load", [], timeout, progress, (device, model))

    def run(
        self,
        device: DeviceId,
        model: ModelSource,
        inputs: Sequence[np.ndarray],
        timeout: float = DEFAULT_TIMEOUT,
        progress: Progress | None = None,
        sequence: SequenceStep | None = None,
    ) -> Run:
        """Loads the model if need be. The inputs are in the model's order, and already checked."""
        return self._call("run", [list(inputs), sequence], timeout, progress, (device, model))

    def run_each(self, device: DeviceId, model: ModelSource, calls: Calls, timeout: float) -> list[Run | TwinferError]:
        """Several quick calls in one trip, each with its own outcome.

        If they turn out to be slow, only the first ones are run and answered, so that no answer is held back.
        """
        return self._call("run_each", [calls], timeout, None, (device, model))

    def send_each(self, device: DeviceId, model: ModelSource, calls: Calls, timeout: float) -> Trip | None:
        """Starts `run_each` without waiting for anything, or gives None if that cannot be done."""
        if timeout <= 0 or not self._turn.acquire(blocking=False):
            return None
        transport = self._transport
        if not isinstance(transport, ProcessTransport) or device.name not in self._opened or not transport.alive:
            self._turn.release()
            return None
        self._models.add(model)
        try:
            transport.post("run_each", [device, model, calls], timeout)
        except BaseException:
            self._end_turn(failed=True)
            raise
        self._trip = Trip(transport, self._end_turn)
        return self._trip

    def interrupt(self) -> None:
        """See `ProcessTransport.interrupt`. A call on another kind of transport runs on."""
        if isinstance(transport := self._transport, ProcessTransport):
            transport.interrupt()

    def profile(
        self, device: DeviceId, model: ModelSource, inputs: Sequence[np.ndarray], timeout: float = DEFAULT_TIMEOUT
    ) -> list[Any]:
        """Each kernel's `layers` and `seconds`, in the order in which they ran."""
        return self._call("profile", [list(inputs)], timeout, None, (device, model))

    def sources(self, device: DeviceId, model: ModelSource) -> dict[str, str]:
        return self._call("sources", [], DEFAULT_TIMEOUT, None, (device, model))

    def unload(self, model: ModelSource, thorough: bool = True) -> None:
        """Free its executables and sequences. `thorough` also hands the pages back to the system, which is slower."""
        if model not in self._models:
            return
        with self._turn:
            self._models.discard(model)
            if self._transport and self._transport.alive:
                try:
                    self._transport.call("unload", [model, thorough], _START_TIMEOUT, None)
                except (DeviceError, DeadlineError):
                    self._bury()  # which frees it as well

    def close(self) -> None:
        """For good, from any thread. A call in flight fails."""
        self._closed = True
        if transport := self._transport:
            transport.kill()
        if trip := self._trip:  # whoever would finish it may be the caller
            with contextlib.suppress(TwinferError):
                trip.finish()
        with self._turn:
            self._bury()

    def _call(
        self,
        method: str,
        arguments: list[Any],
        timeout: float,
        progress: Progress | None = None,
        target: tuple[DeviceId, ModelSource] | None = None,
    ) -> Any:
        deadline = time.monotonic() + timeout
        if not self._turn.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX)):
            raise DeadlineError(f"the device was busy with other calls for all of {timeout:.3g} s")
        failed = True
        try:
            transport = self._living(deadline)
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise DeadlineError("the deadline passed before the call reached the device")
            if target:
                self._models.add(target[1])
                self._open(transport, target[0])
            answer = transport.call(method, [*(target or ()), *arguments], remaining, progress)
            failed = False
            return answer
        finally:
            self._end_turn(failed)

    def _end_turn(self, failed: bool) -> None:
        try:
            if not failed:
                self._pause = 0.0
            elif self._transport and not self._transport.alive:
                self._note_death()
        finally:
            self._trip = None
            self._turn.release()

    def _open(self, transport: Transport, device: DeviceId) -> None:
        """Starting up has its own timeout, or callers with short ones would kill each new process in turn."""
        if device.name not in self._opened:
            transport.call("describe", [device], _START_TIMEOUT, None)
            self._opened.add(device.name)

    def _living(self, deadline: float) -> Transport:
        if self._transport and not self._transport.alive:
            self._note_death()
        if self._transport is None and not self._closed:
            if self._restart_at > deadline:
                raise DeadlineError("the device's worker keeps dying, and will not restart before the deadline")
            time.sleep(max(self._restart_at - time.monotonic(), 0))
            self._transport = self._connect()
        if self._closed or self._transport is None:
            raise DeviceError("the device's worker has been stopped")
        return self._transport

    def _note_death(self) -> None:
        self._bury()
        self.deaths += 1
        self._restart_at = time.monotonic() + self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), self._longest_pause)

    def _bury(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None
        self._opened.clear()
        self._models.clear()
