"""Chooses among a launch's plans by timing them on the device, once for each key, and keeps the answer on disk."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence

from cachetools import LRUCache

from twinfer.kernels import cache
from twinfer.kernels.gpu.driver import Call, Driver, GpuStream, Recording
from twinfer.kernels.gpu.schedule import Choice, LaunchPlan

_MOST_CHOICES = 1 << 14
_TRIAL_SECONDS = 3e-4
_MOST_REPEATS = 16
"""A trial repeats a plan up to this often to last that long, so that the cost of waiting for it matters little."""
_ROUNDS = (math.inf, 1.5, 1.15)
"""Each round times again the plans that are within this factor of the best so far."""
_TIE = 1.02
"""Among plans this close to the best the first is taken, so that noise seldom decides."""


class Autotuner:
    def __init__(self, driver: Driver, identity: tuple[str, ...]) -> None:
        self._driver = driver
        self._identity = identity
        self._known: LRUCache[str, int] = LRUCache(_MOST_CHOICES)
        self._lock = threading.Lock()

    def recall(self, choice: Choice) -> LaunchPlan | None:
        """Return the best plan, or None if they have yet to be timed."""
        if len(choice.plans) == 1:
            return choice.plans[0]
        with self._lock:
            if choice.key not in self._known:
                if (stored := cache.fetch("tuning", self._name_entry(choice))) is None:
                    return None
                self._known[choice.key] = int(stored)
            return choice.plans[self._known[choice.key]]

    def tune(self, choice: Choice, make_calls: Callable[[LaunchPlan, int], Sequence[Call]], stream: GpuStream) -> None:
        """Time the plans, for `recall` to give the best. `make_calls` gives a plan's calls for its n-th repeat."""

        def record(plan: LaunchPlan, repeats: int) -> Recording:
            recording = self._driver.record(1)
            recording.bind(0, [call for n in range(repeats) for call in make_calls(plan, n)], stream)
            recording.measure(stream)  # the first launch is slow
            return recording

        once = record(choice.plans[0], 1).measure(stream)
        repeats = min(math.ceil(_TRIAL_SECONDS / max(once, 1e-9)), _MOST_REPEATS)
        recordings = [record(plan, repeats) for plan in choice.plans]
        seconds = [math.inf] * len(recordings)
        for factor in _ROUNDS:
            limit = factor * min(seconds)
            for n, recording in enumerate(recordings):
                if seconds[n] <= limit:
                    seconds[n] = min(seconds[n], recording.measure(stream), recording.measure(stream))
        best = next(n for n, taken in enumerate(seconds) if taken <= _TIE * min(seconds))
        with self._lock:
            if choice.key not in self._known:  # another stream may have results from its own choice already
                self._known[choice.key] = best
                cache.keep("tuning", self._name_entry(choice), b"%d" % best)

    def _name_entry(self, choice: Choice) -> str:
        return cache.key(*self._identity, choice.key, len(choice.plans))
