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
    pass_on_outcome,
    wait_in_thread,
)
from twinfer.service.scheduling.device_queues import DeviceQueues
from twinfer.service.scheduling.model_queue import ModelQueue, QueuedCall

Outcomes = Sequence[Run | Exception]
"""They belong to the first calls, and usually to all."""


class Dispatch:
    """Each of its steps asks the worker, and names the step that takes the answer."""

    def __init__(
        self,
        workers: ServingWorkers,
        device: DeviceQueues,
        queue: ModelQueue,
        server_timeout: float,
        on_change: Callable[[DeviceQueues, ModelQueue], None],
    ) -> None:
        """Take the queue's next calls. `start` must follow. `on_change` hears of a load, and of the dispatch's end."""
        self._workers = workers
        self._device = device
        self._queue = queue
        self._server_timeout = server_timeout
        self._on_change = on_change
        self._calls = queue.take(device.most_streams)
        self._started = time.monotonic()
        self._was_batched = self._was_retried = False
        device.dispatches += 1

    def start(self) -> None:
        queue = self._queue
        if queue.warm:
            self._run()
        else:  # on the server's time, or callers with short deadlines would never get it compiled
            load = Request("load", time.monotonic() + self._server_timeout, queue.device, queue.model.source)
            self._workers.ask_on_loop(load, self._take_load)

    def _take_load(self, most_streams: int | Exception) -> None:
        if isinstance(most_streams, Exception):
            self._fail(most_streams)
            return
        self._device.most_streams = most_streams
        self._run()
        self._on_change(self._device, self._queue)

    def _run(self) -> None:
        if not self._queue.batches or len(self._calls) == 1:
            self._run_one_by_one()
        elif self._make_request(self._calls).count_bytes() <= INLINE_COPY_BYTES:
            self._run_as_batch(_concatenate(self._calls))
        else:
            pass_on_outcome(wait_in_thread(_concatenate, self._calls), self._run_as_batch)

    def _run_one_by_one(self) -> None:
        calls = self._calls[:MAX_CALLS]
        for call in calls:
            if call.answer.done():  # its caller has just been told that it did not run
                call.cancel()
            else:
                call.may_have_run = True
        self._workers.ask_on_loop(self._make_request(calls), self._take_answers)

    def _take_answers(self, answers: Outcomes | Exception) -> None:
        if isinstance(answers, Exception):
            self._fail(answers)
            return
        for call, outcome in zip(self._calls, answers, strict=False):
            call.may_have_run = isinstance(outcome, Run)
        self._finish(answers)

    def _run_as_batch(self, inputs: list[np.ndarray] | Exception) -> None:
        if isinstance(inputs, Exception):
            self._fail(inputs)
            return
        calls = self._calls
        batch = Call(inputs, max(call.deadline for call in calls))

        def cancel_if_unwanted() -> None:
            if all(call.is_cancelled for call in calls):
                batch.cancel()

        for call in calls:
            call.forward_cancel(cancel_if_unwanted)
        self._workers.ask_on_loop(self._make_request([batch]), self._take_batch)

    def _take_batch(self, answers: Outcomes | Exception) -> None:
        for call in self._calls:
            call.forward_cancel(None)
        if isinstance(answers, Exception):
            self._fail(answers)
        elif outcomes := self._share_out(answers[0]):
            self._finish(outcomes)
        else:
            self._run_one_by_one()

    def _share_out(self, run: Run | Exception) -> Outcomes | None:
        """Return None if the calls must run one by one after all, as one's bad input must not fail the others."""
        if not isinstance(run, Run):
            return None if isinstance(run, InputError) else [run] * len(self._calls)
        ends = np.cumsum([call.rows for call in self._calls])
        if any(output.shape[:1] != (ends[-1],) for output in run.outputs):
            return None
        self._was_batched = True
        parts = [np.split(output, ends[:-1]) for output in run.outputs]
        return [run._replace(outputs=list(outputs)) for outputs in zip(*parts, strict=True)]

    def _fail(self, error: Exception) -> None:
        """Try once more if the worker was killed. A fault would recur, and a sequence's state has gone with it."""
        was_killed = isinstance(error, CrashError) and error.was_killed
        if not was_killed or self._was_retried or any(call.step and not call.step.start for call in self._calls):
            self._finish([error] * len(self._calls))
        else:
            self._was_retried = True
            self.start()

    def _finish(self, outcomes: Outcomes) -> None:
        """Settle the calls that have an outcome, and put the others back."""
        self._device.dispatches -= 1
        self._queue.finish(self._calls)
        self._queue.put_back(self._calls[len(outcomes) :])
        for call, outcome in zip(self._calls, outcomes, strict=False):
            call.settle(outcome)
        self._record(outcomes)
        self._on_change(self._device, self._queue)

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


def _concatenate(calls: Sequence[QueuedCall]) -> list[np.ndarray] | MemoryError:
    try:
        return [np.concatenate(arrays) for arrays in zip(*(call.inputs for call in calls), strict=True)]
    except MemoryError as error:
        return error
