"""Queues calls for each model and device, and dispatches them. All of its state belongs to the event loop."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import Coroutine, Iterator
from functools import lru_cache
from typing import Any

from twinfer.runtime.devices.catalog import DeviceId, family_of
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.errors import InputError, TwinferError
from twinfer.runtime.timers import get_timers
from twinfer.runtime.workers import DisposableWorkers, Run, SequenceStep, ServingWorkers, wait_in_thread
from twinfer.service.errors import BusyError
from twinfer.service.models.model import Model
from twinfer.service.scheduling.device_queues import DeviceQueues
from twinfer.service.scheduling.dispatch import Dispatch, Outcomes, make_request
from twinfer.service.scheduling.model_queue import ModelQueue, QueuedCall
from twinfer.service.scheduling.precompile import Precompiler
from twinfer.service.settings import Settings

_IN_USE_SECONDS = 5.0
_RELEASE_PATIENCE = 5.0

logger = logging.getLogger(__name__)
parse_device = lru_cache(maxsize=256)(DeviceId.parse)


class Scheduler:
    def __init__(self, settings: Settings, serving: ServingWorkers, disposable: DisposableWorkers) -> None:
        self._settings = settings
        self._serving = serving
        self._precompiler = Precompiler(serving, disposable, settings.timeout, settings.resolve_memory_budget())
        self._devices: dict[str, DeviceQueues] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def queues(self) -> Iterator[ModelQueue]:
        return (queue for device in self._devices.values() for queue in device.queues.values())

    def device_for(self, model: Model, asked: str | None) -> DeviceId:
        return parse_device(asked or model.options.default_device(self._settings.device))

    def place_sequence(self, target: DeviceId) -> DeviceId:
        """Return the one device that a new sequence gets, if the id stands for several."""
        return target

    async def run(self, model: Model, target: DeviceId, call: QueuedCall) -> Run:
        """Queue a call and await its answer. Cancelling this takes it out of the queue, or stops it on the device."""
        device, queue = self._find_queue(model, target)
        if len(queue.waiting) >= self._settings.max_queue:
            raise BusyError(f"{len(queue.waiting)} calls already wait for model {model.name!r} on {target}")
        queue.callers += 1
        queue.add(call)
        if not queue.warm and not queue.precompile and self._would_disturb(device, queue):
            queue.precompile = self._spawn(self._precompiler.compile(queue))
            queue.precompile.add_done_callback(lambda _: self._wake(device))
        if queue.batches:
            self._wake(device)
        else:
            self._dispatch_due(device)
        timers = get_timers(asyncio.get_running_loop())
        timers.set(call.expire, call.deadline)
        try:
            return await call.answer
        finally:
            timers.cancel(call.expire)
            call.cancel()
            if call in queue.waiting:
                queue.waiting.remove(call)
            self._leave(device, queue)

    async def poll(self, model: Model, target: DeviceId, call: QueuedCall) -> Run:
        """Ask for a generation's next tokens. Once the model is compiled, a poll takes no stream: it only waits."""
        _, queue = self._find_queue(model, target)
        if not queue.warm:
            return await self.run(model, target, call)

        def settle(answers: Outcomes | Exception) -> None:
            call.settle(answers if isinstance(answers, Exception) else answers[0])

        self._serving.ask_on_loop(make_request(queue, [call], self._settings.timeout), settle)
        queue.last_dispatch = time.monotonic()
        timers = get_timers(asyncio.get_running_loop())
        timers.set(call.expire, call.deadline)
        try:
            return await call.answer
        finally:
            timers.cancel(call.expire)
            call.cancel()

    @contextlib.contextmanager
    def hold(self, model: Model, target: DeviceId) -> Iterator[None]:
        """Count as one of the model's callers between calls too, so that it is not unloaded if it is retired."""
        device, queue = self._find_queue(model, target)
        queue.callers += 1
        try:
            yield
        finally:
            self._leave(device, queue)

    def free_sequence(self, model: Model, target: DeviceId, step: SequenceStep) -> None:
        """Have the worker drop a sequence's state, without waiting for it. If that fails, the state expires."""

        async def free() -> None:
            with contextlib.suppress(TwinferError, OSError):
                await wait_in_thread(self._serving.end_sequence, target, model.source, step)

        self._spawn(free())

    async def warm(self, model: Model, predecessor: Model | None) -> None:
        """Compile it wherever its predecessor is in use. Raise if its own default device cannot run it."""
        own = self.device_for(model, None)
        targets = {queue.device for queue in self.queues() if queue.model is predecessor and queue.warm}
        if model.options.warm_up or self._settings.warm_up:
            targets.add(own)
        try:
            inputs = await asyncio.to_thread(lambda: generate(model.source.read(), {}, {}, 0)) if targets else []
        except InputError as error:
            logger.warning("model %r is not warmed up: %s", model.name, error)
            return
        for target in targets:
            try:
                await self.run(model, target, QueuedCall(inputs, time.monotonic() + self._settings.timeout))
            except TwinferError as error:
                if target == own and not isinstance(error, InputError | BusyError):  # the inputs are only a guess
                    model.retired = True
                    await self.release(model)
                    raise
                logger.warning("model %r is not warmed up on %s: %s", model.name, target, error)

    async def release(self, model: Model) -> None:
        """Free a retired model's executables: now if it has no calls, or else once its last call is over."""
        await asyncio.wait([self._spawn(self._unload(model))], timeout=_RELEASE_PATIENCE)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._is_closed = True

    def _find_queue(self, model: Model, target: DeviceId) -> tuple[DeviceQueues, ModelQueue]:
        if (device := self._devices.get(target.name)) is None:
            device = self._devices[target.name] = DeviceQueues(target.name)
        if (queue := device.queues.get((model, target))) is None:
            queue = device.queues[model, target] = ModelQueue(model, target)
        return device, queue

    def _leave(self, device: DeviceQueues, queue: ModelQueue) -> None:
        queue.callers -= 1
        if not queue.callers:
            self._tidy(device, queue)

    def _tidy(self, device: DeviceQueues, queue: ModelQueue) -> None:
        """Unload or forget what a queue that has no callers need not keep."""
        if queue.model.retired:
            self._spawn(self._unload(queue.model))
        elif not queue.warm:
            self._wake(device)

    def _wake(self, device: DeviceQueues) -> None:
        """Look at the queues on the loop's next turn. The calls that arrive until then can share a batch."""
        if not device.is_waking:
            device.is_waking = True
            asyncio.get_running_loop().call_soon(self._review, device, context=contextvars.Context())

    def _review(self, device: DeviceQueues) -> None:
        device.is_waking = False
        self._dispatch_due(device)
        device.drop_unused()
        if not device.queues and self._devices.get(device.name) is device:
            del self._devices[device.name]

    def _dispatch_due(self, device: DeviceQueues) -> None:
        """Start every dispatch that is due. If one will be due later, see that the device is woken then."""
        if self._is_closed:
            return
        queue, soonest = device.find_next()
        while queue:
            Dispatch(self._serving, device, queue, self._settings.timeout, self._follow_dispatch).start()
            queue, soonest = device.find_next()
        if soonest < device.timer_due:
            if device.timer:
                device.timer.cancel()
            device.timer_due = soonest
            device.timer = asyncio.get_running_loop().call_later(soonest - time.monotonic(), self._ring, device)

    def _ring(self, device: DeviceQueues) -> None:
        device.timer_due = math.inf
        self._dispatch_due(device)

    def _follow_dispatch(self, device: DeviceQueues, queue: ModelQueue) -> None:
        self._dispatch_due(device)
        if not queue.callers:
            self._tidy(device, queue)

    def _would_disturb(self, device: DeviceQueues, queue: ModelQueue) -> bool:
        """Tell whether compiling in the serving worker would slow a model that is in use, and can be done elsewhere."""
        recently = time.monotonic() - _IN_USE_SECONDS
        return family_of(queue.device).caches_kernels and any(
            other.warm and not other.model.retired and (other.callers or other.last_dispatch > recently)
            for other in device.queues.values()
        )

    async def _unload(self, model: Model) -> None:
        sharing = [queue for queue in self.queues() if queue.model.source == model.source]
        for device in self._devices.values():
            self._wake(device)
        if any(queue.callers or queue.dispatches or not queue.model.retired for queue in sharing):
            return  # its last call comes back here, and a successor with the same graph keeps the executables
        await wait_in_thread(self._serving.unload, model.source)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task in a context of its own, as it outlives the request that happened to start it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
