"""Compiles a model in a disposable worker, which fills the disk cache while the serving worker goes on serving."""

import asyncio
import os
import time

import psutil

from twinfer.runtime.errors import TwinferError
from twinfer.runtime.workers import (
    Call,
    CrashError,
    DisposableWorkers,
    Request,
    ServingWorkers,
    wait_in_thread,
)
from twinfer.service.scheduling.model_queue import ModelQueue

_PATIENCE_SECONDS = 5.0
"""After waiting this long for another model's precompile, a model is compiled in the serving worker after all."""
_PROCESS_BYTES = 150 << 20
"""A worker takes about this much memory before it holds any weights."""


class Precompiler:
    """It compiles one model at a time, so that first calls to many models cost one more process in all."""

    def __init__(self, serving: ServingWorkers, workers: DisposableWorkers, load_timeout: float, budget: int) -> None:
        self._serving = serving
        self._workers = workers
        self._budget = budget
        self._load_timeout = load_timeout
        self._slot = asyncio.Lock()

    async def compile(self, queue: ModelQueue) -> None:
        """Compile for the first waiting call. A crash is its callers' answer, and spares the serving worker."""
        try:
            await asyncio.wait_for(self._slot.acquire(), _PATIENCE_SECONDS)
        except TimeoutError:
            return
        try:
            if queue.waiting and self._fits_budget(queue):
                first = queue.waiting[0]
                trial = Call(first.inputs, first.deadline, poll=first.poll)
                first.forward_cancel(trial.cancel)
                await wait_in_thread(self._run, queue, trial)
        except CrashError as error:
            if not error.was_killed:
                for call in queue.waiting:
                    call.settle(error)
                queue.waiting = []
                queue.precompile = None
        except (TwinferError, OSError):
            pass  # each call will meet its own error, if it has one
        finally:
            self._slot.release()

    def _fits_budget(self, queue: ModelQueue) -> bool:
        """Tell whether the device's budget has room for another process, with the weights as read and as packed."""
        weights = queue.model.source.weights
        needed = _PROCESS_BYTES + (2 * os.path.getsize(weights) if weights else 0)
        worker = self._serving.by_device.get(queue.device.name)
        pid = worker.pid if worker else None
        try:
            resident = psutil.Process(pid).memory_info().rss if pid else 0
        except psutil.Error:  # the worker has just died, so there is nobody to disturb
            return False
        return resident + needed <= self._budget

    def _run(self, queue: ModelQueue, trial: Call) -> None:
        """Load on the server's time, as a dispatch does, and then run until the call's own deadline."""
        source = queue.model.source
        with self._workers.lease(queue.device) as worker:
            worker.load(queue.device, source, self._load_timeout)
            if trial.deadline > time.monotonic() and not trial.is_cancelled:
                worker.ask(Request("run", trial.deadline, queue.device, source, calls=[trial]))
            worker.unload(source)
