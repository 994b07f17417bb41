"""The workers that serve, and, apart from them, those that diff and triage may crash."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import DeviceInfo, Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeviceError, InputError, TwinferError
from twinfer.runtime.workers.messages import Request, Run, SequenceStep
from twinfer.runtime.workers.process import ProcessTransport
from twinfer.runtime.workers.sources import ModelSource
from twinfer.runtime.workers.transport import Connect, OnOutcome, pass_on_outcome, wait_in_thread
from twinfer.runtime.workers.worker import DEFAULT_TIMEOUT, Worker


@dataclass(frozen=True)
class Listing:
    devices: tuple[DeviceInfo, ...]
    unavailable: dict[str, str]
    """It says why a family ("GPU", "OV") has no devices, and what to install."""


def list_devices(connect: Connect = ProcessTransport) -> Listing:
    """Ask a short-lived worker, so that no driver is loaded here and a broken one hides no other."""
    devices = []
    unavailable = {}
    with contextlib.closing(Worker(connect, longest_pause=0)) as worker:
        for family in catalog.families() + catalog.list_environment_families():
            try:
                devices += worker.survey(family)
            except TwinferError as error:
                unavailable[family] = str(error)
    return Listing(tuple(devices), unavailable)


class _Pool:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._all: set[Worker] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers = list(self._all)
        for worker in workers:
            worker.close()

    def _connection(self, device: DeviceId) -> Connect:
        return self._connect

    def _adopt(self, worker: Worker) -> Worker:
        """Count a worker among those that `close` ends. The caller holds the lock."""
        if self._closed:
            raise DeviceError("the workers have been stopped")
        self._all.add(worker)
        return worker

    def _discard(self, worker: Worker) -> None:
        with self._lock:
            self._all.discard(worker)
        worker.close()


class ServingWorkers(_Pool):
    """This pool has one long-lived worker for each device. Any thread may use it."""

    def __init__(self, connect: Connect = ProcessTransport) -> None:
        super().__init__(connect)
        self.by_device: dict[str, Worker] = {}
        self._opening: dict[str, Worker] = {}
        self._listing: Listing | None = None
        self._listing_lock = threading.Lock()

    def devices(self) -> Listing:
        with self._listing_lock:
            self._listing = self._listing or list_devices(self._connect)
            return self._listing

    def ask_on_loop(self, request: Request, on_outcome: OnOutcome) -> None:
        """Ask the worker of the request's device, as `Worker.ask_on_loop` does."""
        device = request.device
        assert device
        if worker := self.by_device.get(device.name):
            worker.ask_on_loop(request, on_outcome)
        else:
            pass_on_outcome(wait_in_thread(lambda: self._open_worker(device).ask(request)), on_outcome)

    def run(
        self,
        device: str,
        model: ModelSource,
        inputs: Sequence[np.ndarray],
        timeout: float = DEFAULT_TIMEOUT,
        progress: Progress | None = None,
        sequence: SequenceStep | None = None,
    ) -> Run:
        """Run one call as `Worker.run` does. A device that is not here is an InputError."""
        wanted = DeviceId.parse(device)
        return self._open_worker(wanted).run(wanted, model, inputs, timeout, progress, sequence)

    def end_sequence(self, device: DeviceId, model: ModelSource, step: SequenceStep) -> None:
        if worker := self.by_device.get(device.name):
            worker.end_sequence(device, model, step)

    def unload(self, model: ModelSource) -> None:
        """Unload it from every device, at every precision."""
        for worker in list(self.by_device.values()):
            worker.unload(model)

    def _open_worker(self, device: DeviceId) -> Worker:
        if worker := self.by_device.get(device.name):
            return worker
        with self._lock:
            worker = self.by_device.get(device.name) or self._opening.get(device.name)
            worker = self._opening[device.name] = worker or self._adopt(Worker(self._connection(device)))
        try:
            worker.describe(device)
        except InputError:  # no process is kept for a device that does not exist
            self._opening.pop(device.name, None)
            self._discard(worker)
            raise
        self.by_device[device.name] = worker
        return worker


class DisposableWorkers(_Pool):
    """Each borrower has a worker to itself. A healthy one is kept for the next, as starting one takes seconds."""

    def __init__(self, connect: Connect | None = None, idle_seconds: float = 120.0) -> None:
        super().__init__(connect or partial(ProcessTransport, grace=1.0))
        self._idle_seconds = idle_seconds
        self._idle: dict[str, tuple[Worker, threading.Timer]] = {}

    def like(self, device: DeviceId) -> list[DeviceId]:
        """Return the devices that this id stands for, which on a cluster may be several."""
        return [device]

    @contextlib.contextmanager
    def lease(self, device: DeviceId) -> Iterator[Worker]:
        """Lend a worker. The borrower unloads what it loads, or closes the worker."""
        with self._lock:
            idle = self._idle.pop(device.name, None)
            worker, timer = idle or (self._adopt(Worker(self._connection(device), 0)), None)
        if timer:
            timer.cancel()
        try:
            yield worker
        except BaseException:
            self._discard(worker)
            raise
        if worker.closed or not self._keep_idle(device.name, worker):
            self._discard(worker)

    def close(self) -> None:
        super().close()
        with self._lock:
            while self._idle:
                self._idle.popitem()[1][1].cancel()

    def _keep_idle(self, name: str, worker: Worker) -> bool:
        timer = threading.Timer(self._idle_seconds, self._expire, [name, worker])
        timer.daemon = True
        with self._lock:
            if self._closed or name in self._idle:
                return False
            self._idle[name] = worker, timer
        timer.start()
        return True

    def _expire(self, name: str, worker: Worker) -> None:
        with self._lock:
            if name not in self._idle or self._idle[name][0] is not worker:
                return
            del self._idle[name]
        self._discard(worker)
