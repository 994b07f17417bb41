"""A loaded model's execution contexts, of which each call in flight has one to itself."""

from __future__ import annotations

import threading
import time

from twinfer.runtime.devices.base import DeviceInfo, Executable

_STREAMS_WITHOUT_THREADS = 4
"""A device that does not run on our threads, such as a GPU, overlaps this many calls' copies and kernels."""


class ContextPool:
    def __init__(self, info: DeviceInfo, executable: Executable) -> None:
        self.executable = executable
        """It runs on the device's default stream. Every other context shares its programs and weights."""
        threads = info.details.get("threads")
        self._threads = threads if isinstance(threads, int) else None
        self.has_contexts = type(executable).open_context is not Executable.open_context
        self._idle: dict[int | None, list[tuple[Executable, float]]] = {}
        """They are keyed by their cap on threads, and each comes with the time of its last call."""
        self._lock = threading.Lock()

    @property
    def most_streams(self) -> int:
        """Return how many calls are worth running side by side, which is 1 only if the device cannot."""
        return max(self._threads or _STREAMS_WITHOUT_THREADS, 2) if self.has_contexts else 1

    def take(self, streams: int) -> Executable:
        """Return a context for one of so many streams, or the executable itself if the device has no contexts."""
        threads = self._count_threads(streams)
        with self._lock:
            if idle := self._idle.get(threads):
                return idle.pop()[0]
        return self.executable.open_context(threads)

    def give_back(self, context: Executable, streams: int) -> None:
        with self._lock:
            self._idle.setdefault(self._count_threads(streams), []).append((context, time.monotonic()))

    def trim(self, idle_seconds: float) -> bool:
        """Drop the contexts that have been idle for so long, and an unused KV cache. Tell whether there were any."""
        oldest = time.monotonic() - idle_seconds
        native = self.executable.native_context
        had_pages = bool(native and native.model.cache and native.model.cache.pool.trim())
        with self._lock:
            before = sum(map(len, self._idle.values()))
            self._idle = {threads: [x for x in idle if x[1] > oldest] for threads, idle in self._idle.items()}
            return had_pages or sum(map(len, self._idle.values())) < before

    def _count_threads(self, streams: int) -> int | None:
        """Return the cap on a stream's threads. Without one, the device shares them among the calls that run."""
        return max(self._threads // streams, 1) if self._threads and streams > 1 else None
