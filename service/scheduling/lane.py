"""The calls that wait for one model on one device."""

import asyncio
import bisect
import math
import time
from dataclasses import dataclass, field

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.workers import Run, SequenceStep
from twinfer.service.models.model import Model

_TURN_SECONDS = 0.004
"""Calls that together take less than this share one trip to the worker, as the trip costs more than they do."""


@dataclass(eq=False, slots=True)
class Call:
    inputs: list[np.ndarray]
    deadline: float
    """A `time.monotonic()` reading."""
    step: SequenceStep | None = None
    priority: int = 0
    """1 is the most urgent, and 0 the least."""
    arrived: float = field(default_factory=time.monotonic)
    answer: asyncio.Future[Run] = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def settle(self, outcome: Run | Exception) -> None:
        """The first outcome stands: the caller may have left, or run out of time."""
        if self.answer.done():
            return
        if isinstance(outcome, Exception):
            self.answer.set_exception(outcome)
        else:
            self.answer.set_result(outcome)


@dataclass(eq=False)
class Lane:
    model: Model
    device: DeviceId
    waiting: list[Call] = field(default_factory=list)
    running: list[Call] = field(default_factory=list)
    callers: int = 0
    """Those waiting and those being served."""
    warm: bool = False
    """It has answered a call, so its kernels are compiled."""
    rehearsal: asyncio.Task[None] | None = None
    """Its compile in a disposable worker. The lane takes no turn until that is over."""
    last_turn: float = -math.inf
    seconds: float = math.inf
    """What a call took in its last turn."""

    def add(self, call: Call) -> None:
        bisect.insort(self.waiting, call, key=_order)

    def put_back(self, calls: list[Call]) -> None:
        for call in calls:
            if not call.answer.done():
                self.add(call)

    @property
    def due(self) -> float:
        """When it next wants a turn."""
        if not self.waiting or (self.rehearsal and not self.rehearsal.done()):
            return math.inf
        options = self.model.options
        if not self.batches or sum(call.rows for call in self.waiting) >= options.max_batch_size:
            return 0.0
        delay = options.dynamic_batching.max_queue_delay_microseconds / 1e6 if options.dynamic_batching else 0
        return min(call.arrived for call in self.waiting) + delay

    @property
    def batches(self) -> bool:
        return self.model.options.dynamic_batching is not None and self.model.options.max_batch_size > 0

    def take(self) -> list[Call]:
        """The calls of its next turn."""
        fitting = max(int(_TURN_SECONDS / (self.seconds or 1e-9)), 1)
        taken = self._batch() if self.batches else self.waiting[:fitting]
        self.waiting = [call for call in self.waiting if call not in taken]
        return taken

    def _batch(self) -> list[Call]:
        """The first call, and as many as fit of those whose other dimensions are the same."""
        room, taken = self.model.options.max_batch_size, []
        kind = _kind(self.waiting[0])
        for call in self.waiting:
            if call.rows <= room and _kind(call) == kind:
                taken.append(call)
                room -= call.rows
        return taken


def _order(call: Call) -> tuple[float, float]:
    return call.priority or math.inf, call.arrived


def _kind(call: Call) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in call.inputs]
