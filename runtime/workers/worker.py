"""A supervised Host: started when first needed, and again after it dies."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twinfer.runtime.devices.base import DeviceInfo, Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError, DeviceError, TwinferError
from twinfer.runtime.workers.messages import Call, Request, Run, SequenceStep
from twinfer.runtime.workers.process import ProcessTransport
from twinfer.runtime.workers.sources import ModelSource
from twinfer.runtime.workers.transport import (
    Connect,
    OnOutcome,
    PendingCall,
    Transport,
    pass_on_outcome,
    wait_in_thread,
)

DEFAULT_TIMEOUT = 600.0
_START_TIMEOUT = 120.0
_FIRST_PAUSE = 0.1


class Worker:
    """Threads and event loops may share a worker. Every method blocks, except `ask_on_loop`."""

    def __init__(self, connect: Connect = ProcessTransport, longest_pause: float = 5.0) -> None:
        """After each death in a row it waits twice as long to restart, up to `longest_pause` seconds."""
        self._connect = connect
        self._longest_pause = longest_pause
        self._lifecycle = threading.Lock()
        """It is held while the Host starts, opens a device or is disposed of, and never during other requests."""
        self._transport: Transport | None = None
        self._opened: set[str] = set()
        self._models: set[ModelSource] = set()
        self._pause = 0.0
        self._restart_at = 0.0
        self._closed = False
        self.deaths = 0

    @property
    def pid(self) -> int | None:
        """Return the id of its process, while it has one."""
        return getattr(self._transport, "pid", None)

    @property
    def closed(self) -> bool:
        return self._closed

    def ask(self, request: Request) -> Any:
        """Submit a request, and return or raise what the Host does."""
        return self._wait(self._start(request.device, request.deadline), request)

    def ask_on_loop(self, request: Request, on_outcome: OnOutcome) -> None:
        """Do as `ask` does, from an event loop. To give up, cancel the request's calls.

        It takes a callback, as a task would wait for its turn on a busy loop both before the request and after it.
        """
        if not (transport := self._find_running(request.device)):
            pass_on_outcome(wait_in_thread(self.ask, request), on_outcome)
            return

        def finish(outcome: Any) -> None:
            _stop_forwarding(request)
            if not isinstance(outcome, Exception):
                self._pause = 0.0
                on_outcome(outcome)
            elif transport.alive:
                on_outcome(outcome)
            else:
                pass_on_outcome(wait_in_thread(self._check_for_death), lambda _: on_outcome(outcome))

        try:
            self._submit(transport, request).wait_on_loop(finish)
        except Exception as error:
            asyncio.get_running_loop().call_soon(finish, error)

    def survey(self, family: str) -> list[DeviceInfo]:
        return self._ask_within(_START_TIMEOUT, "survey", arguments=(family,))

    def describe(self, device: DeviceId) -> DeviceInfo:
        return self._ask_within(_START_TIMEOUT, "describe", device)

    def perform(self, task: Callable[[], Any], timeout: float = DEFAULT_TIMEOUT) -> Any:
        """Return the result of a picklable function that may crash or hang, such as another project's converter."""
        return self._ask_within(timeout, "perform", arguments=(task,))

    def load(
        self, device: DeviceId, model: ModelSource, timeout: float = DEFAULT_TIMEOUT, progress: Progress | None = None
    ) -> None:
        self._ask_within(timeout, "load", device, model=model, progress=progress)

    def run(
        self,
        device: DeviceId,
        model: ModelSource,
        inputs: Sequence[np.ndarray],
        timeout: float = DEFAULT_TIMEOUT,
        progress: Progress | None = None,
        sequence: SequenceStep | None = None,
    ) -> Run:
        """Run one call, and load the model if need be. The inputs are in the model's order, and already checked."""
        transport = self._start(device, time.monotonic() + timeout)
        call = Call(list(inputs), time.monotonic() + timeout, sequence)
        (outcome,) = self._wait(
            transport, Request("run", call.deadline, device, model, calls=[call], progress=progress)
        )
        if isinstance(outcome, TwinferError):
            raise outcome
        return outcome

    def profile(
        self, device: DeviceId, model: ModelSource, inputs: Sequence[np.ndarray], timeout: float = DEFAULT_TIMEOUT
    ) -> list[Any]:
        """Return each kernel's `layers` and `seconds`, in the order in which they ran."""
        return self._ask_within(timeout, "profile", device, model=model, arguments=(list(inputs),))

    def sources(self, device: DeviceId, model: ModelSource) -> dict[str, str]:
        return self._ask_within(DEFAULT_TIMEOUT, "sources", device, model=model)

    def precision(self, device: DeviceId, model: ModelSource) -> str | None:
        """Return the precision that the device really took for this model, if it says."""
        return self._ask_within(DEFAULT_TIMEOUT, "precision", device, model=model)

    def read_variables(self, device: DeviceId, model: ModelSource, sequence_id: int | str) -> dict[str, np.ndarray]:
        """Return what the variables of an open sequence hold between its steps, if the device tells."""
        arguments = (SequenceStep(sequence_id),)
        return self._ask_within(DEFAULT_TIMEOUT, "read_variables", device, model=model, arguments=arguments)

    def unload(self, model: ModelSource, thorough: bool = True) -> None:
        """Free its executables and sequences. `thorough` also hands the pages back to the system, which is slower."""
        if model not in self._models or not (transport := self._find_running(None)):
            return
        try:
            self._wait(transport, Request("unload", time.monotonic() + _START_TIMEOUT, None, model, (thorough,)))
        except (DeviceError, DeadlineError):
            transport.kill()  # which frees it as well
        self._models.discard(model)

    def end_sequence(self, device: DeviceId, model: ModelSource, step: SequenceStep) -> None:
        """Free a sequence's state. A Host that is not running holds none, and is not started for this."""
        if transport := self._find_running(device):
            self._wait(transport, Request("end_sequence", time.monotonic() + _START_TIMEOUT, device, model, (step,)))

    def close(self) -> None:
        """Stop it for good, from any thread. The requests in flight fail."""
        self._closed = True
        if transport := self._transport:
            transport.kill()
        with self._lifecycle:
            self._dispose()

    def _ask_within(self, timeout: float, method: str, device: DeviceId | None = None, **rest: Any) -> Any:
        """Ask with a timeout that does not count the time that the Host takes to start."""
        transport = self._start(device, time.monotonic() + timeout)
        return self._wait(transport, Request(method, time.monotonic() + timeout, device, **rest))

    def _wait(self, transport: Transport, request: Request) -> Any:
        try:
            result = self._submit(transport, request).wait()
        except BaseException:
            if not transport.alive:
                self._check_for_death()
            raise
        finally:
            _stop_forwarding(request)
        self._pause = 0.0
        return result

    def _submit(self, transport: Transport, request: Request) -> PendingCall:
        if request.deadline <= time.monotonic():
            raise DeadlineError("the deadline passed before the call reached the device")
        if request.model:
            self._models.add(request.model)
        return transport.submit(request)

    def _find_running(self, device: DeviceId | None) -> Transport | None:
        transport = self._transport
        is_open = device is None or device.name in self._opened
        return transport if transport and is_open and transport.alive else None

    def _start(self, device: DeviceId | None, deadline: float) -> Transport:
        """Return a living transport on which the device is open."""
        if transport := self._find_running(device):
            return transport
        with self._lifecycle:
            self._note_death()
            if self._transport is None and not self._closed:
                if self._restart_at > deadline:
                    raise DeadlineError("the device's worker keeps dying, and will not restart before the deadline")
                time.sleep(max(self._restart_at - time.monotonic(), 0))
                self._transport = self._connect()
            if self._closed or (transport := self._transport) is None:
                raise DeviceError("the device's worker has been stopped")
            if device and device.name not in self._opened:
                # Starting up has its own timeout, or callers with short ones would kill each new process in turn.
                try:
                    transport.submit(Request("describe", time.monotonic() + _START_TIMEOUT, device)).wait()
                except BaseException:
                    self._note_death()
                    raise
                self._opened.add(device.name)
            return transport

    def _check_for_death(self) -> None:
        with self._lifecycle:
            self._note_death()

    def _note_death(self) -> None:
        """If the Host has died, dispose of it and set the time of the restart. The caller holds the lock."""
        if self._transport and not self._transport.alive:
            self._dispose()
            self.deaths += 1
            self._restart_at = time.monotonic() + self._pause
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), self._longest_pause)

    def _dispose(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None
        self._opened.clear()
        self._models.clear()


def _stop_forwarding(request: Request) -> None:
    for call in request.calls:
        call.forward_cancel(None)
