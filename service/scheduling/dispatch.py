"""A dispatch takes some of one queue's calls to the device's worker, and brings their outcomes back."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import (
    DEFAULT_TIMEOUT,
    INLINE_COPY_BYTES,
    MAX_CALLS,
    Call,
    CrashError,
    Request,
    Run,
    ServingWorkers,
    wait_in_thread,
)
from twinfer.service.scheduling.device_queues import DeviceQueues
from twinfer.service.scheduling.model_queue import ModelQueue, QueuedCall

Outcomes = Sequence[Run | Exception]
"""They belong to the first calls, and usually to all."""


class Dispatch:
    def __init__(self, workers: ServingWorkers, device: DeviceQueues, queue: ModelQueue, server_timeout: float) -> None:
        """Take the queue's next calls. `run` must follow."""
        self._workers = workers
        self._device = device
        self._queue = queue
        self._server_timeout = server_timeout
        self._calls = queue.take(device.most_streams)
        self._started = time.monotonic()
        self._was_batched = False
        device.dispatches += 1

    async def run(self, on_load: Callable[[], None]) -> None:
        """Settle the calls that the worker answers, and put the others back. A load may let other queues start."""
        try:
            try:
                outcomes = await self._attempt(on_load)
            except CrashError as error:
                if not error.was_killed or any(call.step and not call.step.start for call in self._calls):
                    raise  # a fault would recur, and a sequence's state has gone with the worker
                outcomes = await self._attempt(on_load)
        except Exception as error:
            outcomes = [error] * len(self._calls)
        self._device.dispatches -= 1
        self._queue.finish(self._calls)
        self._queue.put_back(self._calls[len(outcomes) :])
        for call, outcome in zip(self._calls, outcomes, strict=False):
            call.settle(outcome)
        self._record(outcomes)

    async def _attempt(self, on_load: Callable[[], None]) -> Outcomes:
        queue = self._queue
        if not queue.warm:  # on the server's time, or callers with short deadlines would never get it compiled
            deadline = time.monotonic() + self._server_timeout
            load = Request("load", deadline, queue.device, queue.model.source)
            self._device.most_streams = await self._workers.ask_async(load)
            on_load()
        if queue.batches and len(self._calls) > 1 and (outcomes := await self._run_as_batch()):
            return outcomes
        calls = self._calls[:MAX_CALLS]
        for call in calls:
            if call.answer.done():  # its caller has just been told that it did not run
                call.cancel()
            else:
                call.may_have_run = True
        answers: Outcomes = await self._workers.ask_async(self._make_request(calls))
        for call, outcome in zip(calls, answers, strict=False):
            call.may_have_run = isinstance(outcome, Run)
        return answers

    async def _run_as_batch(self) -> Outcomes | None:
        """Return None if the calls must run one by one after all, as one's bad input must not fail the others."""
        calls = self._calls
        is_small = self._make_request(calls).count_bytes() <= INLINE_COPY_BYTES
        inputs = _concatenate(calls) if is_small else await wait_in_thread(_concatenate, calls)
        batch = Call(inputs, max(call.deadline for call in calls))

        def cancel_if_unwanted() -> None:
            if all(call.is_cancelled for call in calls):
                batch.cancel()

        for call in calls:
            call.forward_cancel(cancel_if_unwanted)
        try:
            (run,) = await self._workers.ask_async(self._make_request([batch]))
        finally:
            for call in calls:
                call.forward_cancel(None)
        if not isinstance(run, Run):
            return None if isinstance(run, InputError) else [run] * len(calls)
        ends = np.cumsum([call.rows for call in calls])
        if any(output.shape[:1] != (ends[-1],) for output in run.outputs):
            return None
        self._was_batched = True
        parts = [np.split(output, ends[:-1]) for output in run.outputs]
        return [run._replace(outputs=list(outputs)) for outputs in zip(*parts, strict=True)]

    def _make_request(self, calls: Sequence[Call]) -> Request:
        return make_request(self._queue, calls, self._server_timeout)

    def _record(self, outcomes: Outcomes) -> None:
        queue = self._queue
        statistics = queue.model.statistics
        for call, run in zip(self._calls, outcomes, strict=False):
            if not isinstance(run, Run):
                continue
            queue.warm = True
            queue.record_time(run.seconds)
            statistics.stages.queue.add(self._started - call.arrived)
            statistics.stages.compute_infer.add(run.seconds)
            if not self._was_batched:
                statistics.record_execution(call.rows if queue.model.options.max_batch_size else 1, run.seconds)
        if self._was_batched:
            statistics.record_execution(sum(call.rows for call in self._calls), queue.call_seconds)


def make_request(queue: ModelQueue, calls: Sequence[Call], server_timeout: float) -> Request:
    deadline = time.monotonic() + max(server_timeout, DEFAULT_TIMEOUT)  # no caller's timeout kills a worker
    return Request("run", deadline, queue.device, queue.model.source, (), calls, queue.fixed_streams or 1)


def _concatenate(calls: Sequence[QueuedCall]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*(call.inputs for call in calls), strict=True)]
