"""The calls that wait for one model on one device."""

import asyncio
import bisect
import math
import time
from dataclasses import dataclass, field

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError
from twinfer.runtime.workers import MAX_CALLS, Call, Run
from twinfer.service.models.model import Model

_DISPATCH_SECONDS = 0.004
"""Calls that together take less than this share one dispatch, as the round trip costs more than they do."""
_QUICK_CALL_SECONDS = 0.0005
"""Calls quicker than this are mostly Python, which a second stream cannot run any sooner."""
_FORGETTING = 1.05
"""The quickest recent time grows by this factor with each call that is slower."""
_STRAGGLER_SECONDS = 0.01
"""If a dispatch of quick calls has not come back by then, the calls behind it take another stream."""
_VERDICT_SECONDS = 0.5
"""A sequence's step that is running at its deadline gets this long to say whether it changed the state."""


@dataclass(eq=False, slots=True)
class QueuedCall(Call):
    priority: int = 0
    """1 is the most urgent, and 0 the least."""
    arrived: float = field(default_factory=time.monotonic)
    answer: asyncio.Future[Run] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    may_have_run: bool = False
    """It has been sent to the worker, which has not said that it failed or was left out."""

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def settle(self, outcome: Run | Exception) -> None:
        """Give the caller an outcome, unless it has one already or has left."""
        if self.answer.done():
            return
        if isinstance(outcome, Exception):
            self.answer.set_exception(outcome)
        else:
            self.answer.set_result(outcome)

    def expire(self) -> None:
        error = DeadlineError("the call's deadline has passed (--timeout)")
        if self.step and self.may_have_run:
            asyncio.get_running_loop().call_later(_VERDICT_SECONDS, self.settle, error)
        else:
            self.settle(error)


@dataclass(eq=False)
class ModelQueue:
    model: Model
    device: DeviceId
    waiting: list[QueuedCall] = field(default_factory=list)
    callers: int = 0
    """It counts those who wait and those who are being served."""
    dispatches: int = 0
    """It counts the dispatches in flight, which may outlast their callers."""
    warm: bool = False
    """The queue has answered a call, so its kernels are compiled."""
    precompile: asyncio.Task[None] | None = None
    """This task compiles the model in a disposable worker. Nothing is dispatched until it is over."""
    last_dispatch: float = -math.inf
    call_seconds: float = math.inf
    """The latest call took this long on the device."""
    quickest_seconds: float = math.inf
    """This is the least of the recent calls' times. Streams wait for each other's GIL, which inflates the others."""

    running_sequences: set[int | str] = field(default_factory=set)
    """The later steps of these sequences wait, so that a sequence's steps run in the order in which they came."""

    def __post_init__(self) -> None:
        streams = self.model.options.plugin_config.num_streams
        self.fixed_streams = streams if isinstance(streams, int) else 0
        """This is the model's NUM_STREAMS, or 0 if the number follows the load."""
        self.is_tuned = bool(self.fixed_streams or self.model.options.nireq)
        self.batches = self.model.options.dynamic_batching is not None and self.model.options.max_batch_size > 0

    @property
    def is_unused(self) -> bool:
        """Tell whether it can be forgotten: it is empty, and has nothing compiled that a later call would use."""
        if self.callers or self.dispatches:
            return False
        return self.model.retired or not (self.warm or self.precompile)

    def limit_dispatches(self, most_streams: int) -> int:
        """Return how many of its dispatches may be in flight at once."""
        options = self.model.options
        if not self.warm:
            return 1
        if self.is_tuned:
            return min(limit for limit in (options.nireq, self.fixed_streams) if limit)
        return 1 if self.batches or options.plugin_config.performance_hint == "LATENCY" else most_streams

    @property
    def _is_quick(self) -> bool:
        return self.quickest_seconds < _QUICK_CALL_SECONDS and not self.is_tuned

    @property
    def due(self) -> float:
        """Return the time at which it next wants a dispatch."""
        if not self.waiting or (self.precompile and not self.precompile.done()):
            return math.inf
        if self.running_sequences and all(map(self._is_blocked, self.waiting)):
            return math.inf
        if self.dispatches and self._is_quick:
            return self.last_dispatch + _STRAGGLER_SECONDS
        options = self.model.options
        if not self.batches or sum(call.rows for call in self.waiting) >= options.max_batch_size:
            return 0.0
        delay = options.dynamic_batching.max_queue_delay_microseconds / 1e6 if options.dynamic_batching else 0
        return min(call.arrived for call in self.waiting) + delay

    def add(self, call: QueuedCall) -> None:
        bisect.insort(self.waiting, call, key=_rank)

    def put_back(self, calls: list[QueuedCall]) -> None:
        for call in calls:
            call.may_have_run = False
            if not call.answer.done():
                self.add(call)

    def take(self, most_streams: int) -> list[QueuedCall]:
        """Remove and return the calls of its next dispatch, which lasts until `finish`."""
        taken = self._select_batch() if self.batches else self._select_run(most_streams)
        for call in taken:
            self.waiting.remove(call)
            if call.step:
                self.running_sequences.add(call.step.id)
        self.dispatches += 1
        self.last_dispatch = time.monotonic()
        return taken

    def record_time(self, seconds: float) -> None:
        self.call_seconds = seconds
        self.quickest_seconds = min(seconds, self.quickest_seconds * _FORGETTING)

    def finish(self, taken: list[QueuedCall]) -> None:
        if self.running_sequences:
            self.running_sequences.difference_update([call.step.id for call in taken if call.step])
        self.dispatches -= 1
        self.last_dispatch = time.monotonic()

    def _is_blocked(self, call: QueuedCall) -> bool:
        return call.step is not None and call.step.id in self.running_sequences

    def _select_run(self, most_streams: int) -> list[QueuedCall]:
        """Return calls to run one after another: as many as are quick enough, but no more than one stream's share."""
        ready = (
            [call for call in self.waiting if not self._is_blocked(call)] if self.running_sequences else self.waiting
        )
        if len(ready) == 1:
            return ready[:]
        fitting = int(_DISPATCH_SECONDS / (self.call_seconds or 1e-9))
        half = (self.callers + 1) // 2  # the server then answers one half while the worker runs the other
        share = half if self._is_quick else len(ready) // self.limit_dispatches(most_streams)
        return ready[: max(min(fitting, share, MAX_CALLS), 1)]

    def _select_batch(self) -> list[QueuedCall]:
        """Return the first call, and as many as fit of those whose rows have the same shapes."""
        room = self.model.options.max_batch_size
        shapes = _row_shapes(self.waiting[0])
        taken = []
        for call in self.waiting:
            if call.rows <= room and _row_shapes(call) == shapes:
                taken.append(call)
                room -= call.rows
        return taken


def _rank(call: QueuedCall) -> tuple[float, float]:
    return call.priority or math.inf, call.arrived


def _row_shapes(call: QueuedCall) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in call.inputs]
