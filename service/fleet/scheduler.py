"""Settles which node's device a call goes to, and then queues it as on one machine."""

from collections import Counter

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import InputError, NodeLostError
from twinfer.runtime.fleet.cluster import Cluster
from twinfer.runtime.fleet.pools import least_loaded
from twinfer.runtime.workers import CrashError, DisposableWorkers, Run, SequenceStep, ServingWorkers
from twinfer.service.fleet.sequences import Sequences
from twinfer.service.models.model import Model
from twinfer.service.scheduling.lane import Call
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.settings import Settings


class SpreadingScheduler(Scheduler):
    def __init__(
        self, cluster: Cluster, settings: Settings, serving: ServingWorkers, disposable: DisposableWorkers
    ) -> None:
        super().__init__(settings, serving, disposable)
        self._cluster, self._sequences = cluster, Sequences(cluster.scope)
        self._load: Counter[str] = Counter()
        """This replica's calls that wait or run, by device."""

    async def run(self, model: Model, target: DeviceId, call: Call) -> Run:
        if target.site:
            return await self._run_on(model, target, call)
        if call.step:
            return await self._run_on(model, await self._holder(model, target, call.step), call)
        lost: set[str] = set()
        while devices := [device for device in self._cluster.like(target) if device.site not in lost]:
            device = self._best(devices)
            try:
                return await self._run_on(model, device, Call(call.inputs, call.deadline, None, call.priority))
            except NodeLostError:
                lost.add(device.site)
            except CrashError as error:
                if error.signal not in ("SIGKILL", "SIGTERM"):  # a fault would only crash the next node too
                    raise
                lost.add(device.site)
        raise NodeLostError(f"every node with a device {target.name} was lost, or its worker killed")

    async def _run_on(self, model: Model, device: DeviceId, call: Call) -> Run:
        self._load[device.name] += 1
        try:
            return await super().run(model, device, call)
        finally:
            self._load[device.name] -= 1
            if not self._load[device.name]:
                del self._load[device.name]

    def _best(self, devices: list[DeviceId]) -> DeviceId:
        return least_loaded(devices, lambda device: self._load[device.name])

    async def _holder(self, model: Model, target: DeviceId, step: SequenceStep) -> DeviceId:
        devices, key = self._cluster.like(target), (model.name, str(target), step.id)
        if holder := await self._sequences.holder(key, step.start, self._best(devices), devices):
            return holder
        raise InputError(f"sequence {step.id!r} is not open: it never started, has ended, or was lost")
