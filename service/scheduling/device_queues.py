"""One device's queues, and which of them is dispatched next."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.service.models.model import Model
from twinfer.service.scheduling.model_queue import ModelQueue

_MOST_DISPATCHES = 32
"""This bounds the threads and descriptors of one device's worker, unless the device has more streams than this."""


@dataclass(eq=False)
class DeviceQueues:
    name: str
    queues: dict[tuple[Model, DeviceId], ModelQueue] = field(default_factory=dict)
    most_streams: int = 1
    """The worker says at each load how many calls are worth running side by side. 1 means that none can."""
    dispatches: int = 0
    """It counts the dispatches in flight."""
    is_waking: bool = False
    """The scheduler is about to look at the queues."""
    timer: asyncio.TimerHandle | None = None
    timer_due: float = math.inf

    def find_next(self) -> tuple[ModelQueue | None, float]:
        """Return the due queue that has waited longest for a dispatch, or else the time at which one will be due."""
        soonest = math.inf
        chosen = None
        for queue in self.queues.values():
            if not queue.waiting or not self._has_room_for(queue):
                continue
            if (due := queue.due) and due > time.monotonic():
                soonest = min(soonest, due)
            elif chosen is None or queue.last_dispatch < chosen.last_dispatch:
                chosen = queue
        return chosen, soonest

    def drop_unused(self) -> None:
        for key in [key for key, queue in self.queues.items() if queue.is_unused]:
            del self.queues[key]

    def _has_room_for(self, queue: ModelQueue) -> bool:
        """Tell whether it may have one more dispatch. Its first never waits for another model's calls."""
        if self.dispatches >= self.most_streams and (self.most_streams == 1 or self.dispatches >= _MOST_DISPATCHES):
            return False
        if not queue.dispatches:
            return True
        has_free_stream = queue.is_tuned or self.dispatches < self.most_streams
        return has_free_stream and queue.dispatches < queue.limit_dispatches(self.most_streams)
