"""Runs a generation's steps through the scheduler, as a sequence that only this request knows of."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError, DeviceError
from twinfer.runtime.generation.engine import Delta, Generation
from twinfer.runtime.workers import Run, SequenceNotOpenError, SequencesFullError, SequenceStep
from twinfer.service.errors import BusyError
from twinfer.service.models.model import Model
from twinfer.service.scheduling.model_queue import QueuedCall
from twinfer.service.scheduling.scheduler import Scheduler

_MOST_RETRIES = 2
"""This bounds the fresh starts of a generation that lost its state, or found no room and nobody to wait for."""


class Generations:
    """Each step queues anew, so answers and the chunks of prompts share a device's streams in the order of arrival.

    A generation whose state no longer fits the worker's budget is pre-empted: it frees its state, waits for another
    to end, and then computes the state again from its tokens.
    """

    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self._scheduler = scheduler
        self._max_queue = max_queue
        self._open: Counter[str] = Counter()
        """It counts each device's generations, the pre-empted ones included."""
        self._preempted: defaultdict[str, deque[asyncio.Event]] = defaultdict(deque)
        self._freeing: set[asyncio.Task[None]] = set()

    async def run(
        self, model: Model, asked: DeviceId, generation: Generation, deadline: float
    ) -> AsyncGenerator[tuple[Delta | None, Run]]:
        """Yield each step's result. Closing this, or cancelling its task, stops the step and frees the state."""
        device = self._scheduler.place_sequence(asked)
        if self._open[device.name] >= self._max_queue:
            raise BusyError(f"{self._open[device.name]} answers are already being generated on {device} (--max-queue)")
        self._open[device.name] += 1
        retries = 0
        try:
            with self._scheduler.hold(model, device):
                while not generation.finish_reason:
                    try:
                        async with contextlib.aclosing(self._run_steps(model, device, generation, deadline)) as steps:
                            async for result in steps:
                                yield result
                    except SequencesFullError as error:
                        retries += not await self._wait_for_room(device.name, deadline)
                        if retries > _MOST_RETRIES:
                            raise BusyError(str(error)) from None
                        if self._freeing:  # or the states of those that have just ended would still count
                            await asyncio.wait(self._freeing, timeout=deadline - time.monotonic())
                    except SequenceNotOpenError:
                        retries += 1
                        if retries > _MOST_RETRIES:
                            raise DeviceError(f"the worker of {device} keeps losing the answer's state") from None
        finally:
            self._leave(device.name)

    async def _run_steps(
        self, model: Model, device: DeviceId, generation: Generation, deadline: float
    ) -> AsyncGenerator[tuple[Delta | None, Run]]:
        step = SequenceStep(uuid.uuid4().hex, start=True)
        generation.rewind()
        try:
            while not generation.finish_reason:
                call = QueuedCall([], deadline, step, decode=generation.next_step())
                run = await self._scheduler.run(model, device, call)
                step = step._replace(start=False)
                yield generation.accept(run.outputs), run
        finally:
            self._freeing.add(task := self._scheduler.free_sequence(model, device, step))
            task.add_done_callback(self._freeing.discard)

    async def _wait_for_room(self, device: str, deadline: float) -> bool:
        """Wait until another generation on the device ends. Return False at once if none is running."""
        waiting = self._preempted[device]
        if self._open[device] - len(waiting) <= 1:
            return False
        waiting.append(has_room := asyncio.Event())
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await has_room.wait()
        except TimeoutError:
            raise DeadlineError("the deadline passed while waiting for memory (--timeout, --memory-budget)") from None
        finally:
            if has_room in waiting:
                waiting.remove(has_room)

    def _leave(self, device: str) -> None:
        self._open[device] -= 1
        if waiting := self._preempted.get(device):
            waiting.popleft().set()
        if not self._open[device]:
            del self._open[device]
            self._preempted.pop(device, None)
