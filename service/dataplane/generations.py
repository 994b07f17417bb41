"""Polls a worker's generation engine for an answer's tokens."""

from collections import Counter
from collections.abc import AsyncGenerator

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import CrashError
from twinfer.runtime.generation.answers import Delta, Generation
from twinfer.runtime.generation.errors import GenerationLostError
from twinfer.runtime.workers import Run, SequenceStep
from twinfer.service.errors import BusyError
from twinfer.service.models.model import Model
from twinfer.service.scheduling.model_queue import QueuedCall
from twinfer.service.scheduling.scheduler import Scheduler

_MOST_RESTARTS = 2
"""An answer is taken up again this many times after its worker was killed."""


class Generations:
    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self._scheduler = scheduler
        self._max_queue = max_queue
        self._open: Counter[str] = Counter()
        """It counts each device's generations, those that wait for memory included."""

    async def run(
        self, model: Model, asked: DeviceId, generation: Generation, deadline: float
    ) -> AsyncGenerator[tuple[Delta, Run]]:
        """Yield each token's delta. Closing this, or cancelling its task, stops the answer and frees its cache."""
        device = self._scheduler.place_sequence(asked)
        if self._open[device.name] >= self._max_queue:
            raise BusyError(f"{self._open[device.name]} answers are already being generated on {device} (--max-queue)")
        self._open[device.name] += 1
        restarts = 0
        try:
            with self._scheduler.hold(model, device):
                while not generation.finish_reason:
                    call = QueuedCall([], deadline, poll=generation.make_poll())
                    try:
                        run = await self._scheduler.poll(model, device, call)
                    except (GenerationLostError, CrashError) as error:
                        restarts += 1
                        if restarts > _MOST_RESTARTS or (isinstance(error, CrashError) and not error.was_killed):
                            raise
                        generation.restart()
                        continue
                    assert run.new_tokens is not None
                    for delta in generation.accept(run.new_tokens):
                        yield delta, run
        finally:
            self._scheduler.free_sequence(model, device, SequenceStep(generation.id))
            self._open -= Counter([device.name])
