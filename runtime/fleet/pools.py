"""The two pools of workers, over a cluster's nodes."""

from __future__ import annotations

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.fleet.cluster import Cluster, joined
from twinfer.runtime.workers import Connect, DisposableWorkers, Listing, ServingWorkers, Worker

_DISPOSABLE_GRACE = 1.0


def least_loaded(devices: Sequence[DeviceId], load: Callable[[DeviceId], int]) -> DeviceId:
    """Return the device with the least load. Ties are drawn, or every replica would favour the same node."""
    return min(devices, key=lambda device: (load(device), random.random()))


class ClusterServingWorkers(ServingWorkers):
    """Every device is given with its node."""

    def __init__(self, cluster: Cluster, grace: float, memory_budget: int | None) -> None:
        super().__init__()
        self._cluster, self._grace, self._memory_budget = cluster, grace, memory_budget

    def devices(self) -> Listing:
        return self._cluster.listing()

    def _connection(self, device: DeviceId) -> Connect:
        return partial(self._cluster.transport, device, self._grace, True, self._memory_budget)


class ClusterDisposableWorkers(DisposableWorkers):
    """An id without a node leases any device that it matches. Plain REF stays here, where no node can take it."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._cluster = cluster
        self._leases: Counter[str] = Counter()

    @contextlib.contextmanager
    def lease(self, device: DeviceId) -> Iterator[Worker]:
        chosen = least_loaded(self.like(device), lambda other: self._leases[other.name])
        with self._lock:
            self._leases[chosen.name] += 1
        try:
            with super().lease(chosen) as worker:
                yield worker
        finally:
            with self._lock:
                self._leases -= Counter([chosen.name])

    def like(self, device: DeviceId) -> list[DeviceId]:
        if device.site or device.name == "REF":
            return [device]
        self._cluster.wait_for_surveys()
        return self._cluster.like(device)

    def _connection(self, device: DeviceId) -> Connect:
        if not device.node:
            return super()._connection(device)
        return partial(self._cluster.transport, device, _DISPOSABLE_GRACE, False)


@contextlib.contextmanager
def disposable_workers(address: str) -> Iterator[ClusterDisposableWorkers]:
    with joined(address) as cluster, ClusterDisposableWorkers(cluster) as workers:
        yield workers
