"""Settles which node's device a call goes to, and then queues it as on one machine."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import NodeLostError
from twinfer.runtime.fleet.cluster import Cluster
from twinfer.runtime.fleet.pools import least_loaded
from twinfer.runtime.workers import CrashError, DisposableWorkers, Run, ServingWorkers
from twinfer.service.models.model import Model
from twinfer.service.scheduling.model_queue import QueuedCall
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.settings import Settings


class SpreadingScheduler(Scheduler):
    def __init__(
        self, cluster: Cluster, settings: Settings, serving: ServingWorkers, disposable: DisposableWorkers
    ) -> None:
        super().__init__(settings, serving, disposable)
        self._cluster = cluster
        self._load: Counter[str] = Counter()
        """It counts, by device, this replica's calls that wait or run."""

    def place_sequence(self, target: DeviceId) -> DeviceId:
        return self._choose(self._cluster.like(target))

    async def run(self, model: Model, target: DeviceId, call: QueuedCall) -> Run:
        if target.site:
            return await self._run_on(model, target, call)
        lost: set[str] = set()
        while devices := [device for device in self._cluster.like(target) if device.site not in lost]:
            device = self._choose(devices)
            try:
                return await self._run_on(model, device, QueuedCall(call.inputs, call.deadline, None, call.priority))
            except NodeLostError:
                lost.add(device.site)
            except CrashError as error:
                if not error.was_killed:  # a fault would only crash the next node too
                    raise
                lost.add(device.site)
        raise NodeLostError(f"every node with a device {target.name} was lost, or its worker killed")

    async def poll(self, model: Model, target: DeviceId, call: QueuedCall) -> Run:
        with self._count(target):
            return await super().poll(model, target, call)

    async def _run_on(self, model: Model, device: DeviceId, call: QueuedCall) -> Run:
        with self._count(device):
            return await super().run(model, device, call)

    @contextlib.contextmanager
    def _count(self, device: DeviceId) -> Iterator[None]:
        self._load[device.name] += 1
        try:
            yield
        finally:
            self._load -= Counter([device.name])

    def _choose(self, devices: list[DeviceId]) -> DeviceId:
        return least_loaded(devices, lambda device: self._load[device.name])
