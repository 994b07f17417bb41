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
from twinfer.runtime.errors import DeadlineError, InputError, TwinferError
from twinfer.runtime.workers import DisposableWorkers, Run, SequenceStep, ServingWorkers, wait_in_thread
from twinfer.service.errors import BusyError
from twinfer.service.models.model import Model
from twinfer.service.scheduling.device_queues import DeviceQueues
from twinfer.service.scheduling.dispatch import Dispatch, make_request
from twinfer.service.scheduling.model_queue import ModelQueue, QueuedCall
from twinfer.service.scheduling.precompile import Precompiler
from twinfer.service.settings import Settings

_IN_USE_SECONDS = 5.0
_RELEASE_PATIENCE = 5.0
_VERDICT_SECONDS = 0.5
"""A sequence's step that is running at its deadline gets this long to say whether it changed the state."""

logger = logging.getLogger(__name__)
parse_device = lru_cache(maxsize=256)(DeviceId.parse)


class Scheduler:
    def __init__(self, settings: Settings, serving: ServingWorkers, disposable: DisposableWorkers) -> None:
        self._settings = settings
        self._serving = serving
        self._precompiler = Precompiler(serving, disposable, settings.timeout, settings.resolve_memory_budget())
        self._devices: dict[str, DeviceQueues] = {}
        self._tasks: set[asyncio.Task[None]] = set()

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
        self._wake_if_due(device)
        timer = asyncio.get_running_loop().call_later(call.deadline - time.monotonic(), _expire, call)
        try:
            return await call.answer
        finally:
            timer.cancel()
            call.cancel()
            if call in queue.waiting:
                queue.waiting.remove(call)
            self._leave(device, queue)

    async def poll(self, model: Model, target: DeviceId, call: QueuedCall) -> Run:
        """Ask for a generation's next tokens. Once the model is compiled, a poll takes no stream: it only waits."""
        _, queue = self._find_queue(model, target)
        if not queue.warm:
            return await self.run(model, target, call)

        async def ask() -> None:
            request = make_request(queue, [call], self._settings.timeout)
            try:
                (outcome,) = await self._serving.ask_async(request)
            except Exception as error:
                outcome = error
            call.settle(outcome)

        self._spawn(ask())  # a task of its own, as cancelling a request in flight would kill the worker
        queue.last_dispatch = time.monotonic()
        timer = asyncio.get_running_loop().call_later(call.deadline - time.monotonic(), _expire, call)
        try:
            return await call.answer
        finally:
            timer.cancel()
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
        for device in self._devices.values():
            device.is_waking = True  # for good, so that nothing more is dispatched

    def _find_queue(self, model: Model, target: DeviceId) -> tuple[DeviceQueues, ModelQueue]:
        if (device := self._devices.get(target.name)) is None:
            device = self._devices[target.name] = DeviceQueues(target.name)
        if (queue := device.queues.get((model, target))) is None:
            queue = device.queues[model, target] = ModelQueue(model, target)
        return device, queue

    def _leave(self, device: DeviceQueues, queue: ModelQueue) -> None:
        queue.callers -= 1
        if not queue.callers and queue.model.retired:
            self._spawn(self._unload(queue.model))
        elif not queue.callers and not queue.warm:
            self._wake(device)

    def _wake(self, device: DeviceQueues) -> None:
        """Start a task that serves the queues. The calls that arrive before it runs can share its dispatch."""
        if not device.is_waking:
            device.is_waking = True
            self._spawn(self._serve(device))

    def _wake_if_due(self, device: DeviceQueues) -> None:
        if not device.is_waking and self._find_due(device):
            self._wake(device)

    def _find_due(self, device: DeviceQueues) -> ModelQueue | None:
        """Return the queue to dispatch now. If one will be due later, see that the device is woken then."""
        queue, soonest = device.find_next()
        if queue is None and soonest < device.timer_due:
            if device.timer:
                device.timer.cancel()
            device.timer_due = soonest
            device.timer = asyncio.get_running_loop().call_later(soonest - time.monotonic(), self._ring, device)
        return queue

    def _ring(self, device: DeviceQueues) -> None:
        device.timer_due = math.inf
        self._wake_if_due(device)

    async def _serve(self, device: DeviceQueues) -> None:
        """Run one dispatch after another while any is due. Each stream that is busy has one such task."""
        device.is_waking = False
        while queue := self._find_due(device):
            dispatch = Dispatch(self._serving, device, queue, self._settings.timeout)
            self._wake_if_due(device)
            await dispatch.run(on_load=lambda: self._wake_if_due(device))
            if queue.model.retired and not queue.callers:
                self._spawn(self._unload(queue.model))
        device.drop_unused()
        if not device.queues and self._devices.get(device.name) is device:
            del self._devices[device.name]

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


def _expire(call: QueuedCall) -> None:
    error = DeadlineError("the call's deadline has passed (--timeout)")
    if call.step and call.may_have_run:
        asyncio.get_running_loop().call_later(_VERDICT_SECONDS, call.settle, error)
    else:
        call.settle(error)
