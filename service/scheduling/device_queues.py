"""One device's queues: which is dispatched next, and what share of the device its calls get."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.service.models.model import Model
from twinfer.service.scheduling.model_queue import ModelQueue

_MOST_DISPATCHES = 32
"""This bounds the threads and descriptors of one device's worker, unless the device has more streams than this."""
_CROWD_SECONDS = 0.1
"""A crowd is remembered for this long, or a call that came in a brief lull would take every core from the next."""


@dataclass(eq=False)
class DeviceQueues:
    name: str
    queues: dict[tuple[Model, DeviceId], ModelQueue] = field(default_factory=dict)
    most_streams: int = 1
    """The worker says at each load how many calls are worth running side by side. 1 means that none can."""
    dispatches: int = 0
    """It counts the dispatches in flight."""
    is_waking: bool = False
    """A task is about to look at the queues."""
    timer: asyncio.TimerHandle | None = None
    timer_due: float = math.inf
    _crowd: int = 1
    _crowd_until: float = 0.0

    def find_next(self) -> tuple[ModelQueue | None, float]:
        """Return the due queue that has waited longest for a dispatch, or else the time at which one will be due."""
        soonest = math.inf
        chosen = None
        if self.dispatches >= (max(self.most_streams, _MOST_DISPATCHES) if self.most_streams > 1 else 1):
            return None, soonest
        now = time.monotonic()
        for queue in self.queues.values():
            if not queue.waiting or not self._has_room_for(queue):
                continue
            if (due := queue.due) > now:
                soonest = min(soonest, due)
            elif chosen is None or queue.last_dispatch < chosen.last_dispatch:
                chosen = queue
        return chosen, soonest

    def count_streams(self, queue: ModelQueue) -> int:
        """Return into how many shares the device is cut for this queue's next dispatch: one for each busy stream."""
        if queue.fixed_streams:
            return queue.fixed_streams
        busy = sum([other.count_demand(self.most_streams) for other in self.queues.values()])
        now = time.monotonic()
        if busy >= self._crowd or now > self._crowd_until:
            self._crowd = max(busy, 1)
            self._crowd_until = now + _CROWD_SECONDS
        return min(self._crowd, self.most_streams)

    def drop_unused(self) -> None:
        for key in [key for key, queue in self.queues.items() if queue.is_unused]:
            del self.queues[key]

    def _has_room_for(self, queue: ModelQueue) -> bool:
        """Tell whether it may have one more dispatch. Its first never waits for another model's calls."""
        if not queue.dispatches:
            return True
        is_tuned = queue.fixed_streams or queue.model.options.nireq
        has_free_stream = is_tuned or self.dispatches < self.most_streams
        return bool(has_free_stream) and queue.dispatches < queue.limit_dispatches(self.most_streams)
