"""Gives each device's waiting calls their turns. All of its state belongs to the event loop."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.errors import DeadlineError, InputError, TwinferError
from twinfer.runtime.workers import CrashError, DisposableWorkers, Run, ServingWorkers
from twinfer.service.errors import BusyError
from twinfer.service.models.model import Model
from twinfer.service.scheduling.lane import Call, Lane
from twinfer.service.scheduling.turn import Turn, take_turn
from twinfer.service.settings import Settings

_IN_USE_SECONDS = 5.0
_CACHING_FAMILIES = ("CPU", "GPU")
_RELEASE_PATIENCE = 5.0
_THREADS = 256
"""They only wait for workers, and are started as needed."""

Result = TypeVar("Result")

logger = logging.getLogger(__name__)
parse_device = lru_cache(maxsize=256)(DeviceId.parse)


@dataclass
class _Device:
    lanes: dict[tuple[Model, DeviceId], Lane] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Scheduler:
    def __init__(self, settings: Settings, serving: ServingWorkers, disposable: DisposableWorkers) -> None:
        self._settings, self._serving, self._disposable = settings, serving, disposable
        self._devices: dict[str, _Device] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "device")
        self._tasks: set[asyncio.Task[None]] = set()

    def lanes(self) -> Iterator[Lane]:
        return (lane for device in self._devices.values() for lane in device.lanes.values())

    def device_for(self, model: Model, asked: str | None) -> DeviceId:
        return parse_device(asked or model.options.default_device(self._settings.device))

    async def run(self, model: Model, target: DeviceId, call: Call) -> Run:
        """Cancelling it takes the call out of the queue, or interrupts its turn if no other call there is wanted."""
        device, lane = self._lane(model, target)
        if len(lane.waiting) >= self._settings.max_queue:
            raise BusyError(f"{len(lane.waiting)} calls already wait for model {model.name!r} on {target}")
        if not lane.warm and not lane.rehearsal and self._would_stall(device, lane):
            lane.rehearsal = self._spawn(self._rehearse(device, lane, call.inputs))
        lane.callers += 1
        lane.add(call)
        device.changed.set()
        timer = asyncio.get_running_loop().call_later(call.deadline - call.arrived, _expire, call)
        try:
            return await call.answer
        finally:
            timer.cancel()
            lane.callers -= 1
            if call in lane.waiting:
                lane.waiting.remove(call)
            elif call in lane.running and all(other.answer.done() for other in lane.running):
                self._serving.interrupt(target)
            if not lane.callers and model.retired:
                self._spawn(self._unload(model))
            elif not lane.callers and not lane.warm:
                device.changed.set()

    async def warm(self, model: Model, predecessor: Model | None) -> None:
        """Compile it wherever its predecessor is in use. Raises if its own default device cannot run it."""
        own = self.device_for(model, None)
        targets = {lane.device for lane in self.lanes() if lane.model is predecessor and lane.warm}
        if model.options.warm_up or self._settings.warm_up:
            targets.add(own)
        try:
            inputs = await asyncio.to_thread(lambda: generate(model.source.read(), {}, {}, 0)) if targets else []
        except InputError as error:
            logger.warning("model %r is not warmed up: %s", model.name, error)
            return
        for target in targets:
            try:
                await self.run(model, target, Call(inputs, time.monotonic() + self._settings.timeout))
            except TwinferError as error:
                if target == own and not isinstance(error, InputError | BusyError):  # the inputs are only a guess
                    model.retired = True
                    await self.release(model)
                    raise
                logger.warning("model %r is not warmed up on %s: %s", model.name, target, error)

    async def release(self, model: Model) -> None:
        """Free a retired model's executables: now if its devices are free, or else once its last call is over."""
        await asyncio.wait([self._spawn(self._unload(model))], timeout=_RELEASE_PATIENCE)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _lane(self, model: Model, target: DeviceId) -> tuple[_Device, Lane]:
        if (device := self._devices.get(target.name)) is None:
            device = self._devices[target.name] = _Device()
            self._spawn(self._serve(target.name, device))
        if (lane := device.lanes.get((model, target))) is None:
            lane = device.lanes[model, target] = Lane(model, target)
        return device, lane

    async def _serve(self, name: str, device: _Device) -> None:
        """Lanes that are due take turns, the one that has gone longest without first."""
        while device.lanes:
            now, soonest, chosen = time.monotonic(), math.inf, None
            for key, lane in list(device.lanes.items()):
                if not lane.callers and (lane.model.retired or not lane.warm):
                    del device.lanes[key]
                elif (due := lane.due) > now:
                    soonest = min(soonest, due)
                elif chosen is None or lane.last_turn < chosen.last_turn:
                    chosen = lane
            if chosen:
                await self._give_turn(chosen)
            elif device.lanes:
                device.changed.clear()
                timer = soonest < math.inf and asyncio.get_running_loop().call_later(soonest - now, device.changed.set)
                await device.changed.wait()
                if timer:
                    timer.cancel()
        del self._devices[name]

    async def _give_turn(self, lane: Lane) -> None:
        calls, started = lane.take(), time.monotonic()
        lane.running = calls
        turn = await take_turn(self._serving, lane, calls, self._settings.timeout, self._in_thread)
        lane.running = []
        lane.last_turn = time.monotonic()
        calls, unserved = calls[: len(turn.outcomes)], calls[len(turn.outcomes) :]
        lane.put_back(unserved)
        for call, outcome in zip(calls, turn.outcomes, strict=True):
            call.settle(outcome)
        _record(lane, calls, turn, started)
        if lane.model.retired and not lane.callers:
            self._spawn(self._unload(lane.model))

    def _would_stall(self, device: _Device, lane: Lane) -> bool:
        """Whether compiling this lane in the serving worker would hold up a model that is in use."""
        recently = time.monotonic() - _IN_USE_SECONDS
        return lane.device.family in _CACHING_FAMILIES and any(
            other.warm and not other.model.retired and (other.callers or other.last_turn > recently)
            for other in device.lanes.values()
        )

    async def _rehearse(self, device: _Device, lane: Lane, inputs: list[np.ndarray]) -> None:
        """Fill the disk cache from another process. A crash there is the answer, and spares the serving worker."""

        def compile_aside() -> None:
            with self._disposable.lease(lane.device) as worker:
                worker.run(lane.device, lane.model.source, inputs, self._settings.timeout)
                worker.unload(lane.model.source)

        try:
            await self._in_thread(compile_aside)
        except (CrashError, DeadlineError) as error:
            for call in lane.waiting:
                call.settle(error)
            lane.waiting, lane.rehearsal = [], None
        except TwinferError:
            pass  # each call will meet its own error
        finally:
            device.changed.set()

    async def _unload(self, model: Model) -> None:
        for device in self._devices.values():
            device.changed.set()
        sharing = [lane for lane in self.lanes() if lane.model.source == model.source]
        if any(lane.callers or not lane.model.retired for lane in sharing):
            return  # its last caller comes back here, and a successor with the same graph keeps the executables
        await self._in_thread(self._serving.unload, model.source)

    def _in_thread(self, work: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """In a context of its own, as it outlives the request that happened to start it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _expire(call: Call) -> None:
    call.settle(DeadlineError("the call's deadline has passed (--timeout)"))


def _record(lane: Lane, calls: list[Call], turn: Turn, started: float) -> None:
    statistics = lane.model.statistics
    served = [(call, run) for call, run in zip(calls, turn.outcomes, strict=True) if isinstance(run, Run)]
    for call, run in served:
        lane.warm, lane.seconds = True, run.seconds
        statistics.stages.queue.add(started - call.arrived)
        statistics.stages.compute_infer.add(run.seconds)
        if not turn.batched:
            statistics.record_execution(call.rows if lane.model.options.max_batch_size else 1, run.seconds)
    if turn.batched:
        statistics.record_execution(sum(call.rows for call in calls), lane.seconds)
