"""An inference call over arrays, whatever protocol brought it: its model, sequence, deadline and statistics."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from cachetools import LRUCache

from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.workers import Run, SequenceStep
from twinfer.service.errors import CallerTimeoutError
from twinfer.service.models.model import Model
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.lane import Call
from twinfer.service.scheduling.scheduler import Scheduler

_REMEMBERED_SEQUENCES = 100_000

Reply = TypeVar("Reply", covariant=True)
NamedArrays = Sequence[tuple[str, np.ndarray]]


class CallOptions(NamedTuple):
    device: str | None = None
    step: SequenceStep | None = None
    priority: int = 0
    timeout_microseconds: int = 0
    """Zero leaves the timeout to the server."""


class Codec(Protocol[Reply]):
    """A codec stands for one request in one protocol. The data plane awaits its three methods in order.

    They run inside the call, so that their time and their failures count in the model's statistics.
    """

    async def read_options(self) -> CallOptions: ...

    async def read_inputs(self, model: Model) -> NamedArrays:
        """Return the inputs in any order. The data plane checks their names, types and shapes."""

    async def write_reply(self, model: Model, run: Run) -> Reply: ...


class DataPlane:
    def __init__(self, repository: Repository, scheduler: Scheduler, timeout: float) -> None:
        self._repository = repository
        self._scheduler = scheduler
        self._timeout = timeout
        self._sequence_versions: LRUCache[tuple[str, int | str], int] = LRUCache(_REMEMBERED_SEQUENCES)

    async def infer(self, name: str, version: str | None, codec: Codec[Reply]) -> Reply:
        """Answer one request. Cancelling the awaiting task takes the call from its queue, or stops it on the device."""
        started = time.monotonic()
        model = await self._repository.get(name, version)
        try:
            options = await codec.read_options()
            if options.step and version is None:
                model = await self._find_owner(options.step, model)
            inputs = _arrange_inputs(model, await codec.read_inputs(model))
            timeout = min(options.timeout_microseconds / 1e6 or self._timeout, self._timeout)
            call = Call(inputs, started + timeout, options.step, options.priority)
            try:
                run = await self._scheduler.run(model, self._scheduler.device_for(model, options.device), call)
            except DeadlineError:
                if timeout < self._timeout:  # the caller's choice, which is no fault of the server's
                    message = f"the call's own timeout of {options.timeout_microseconds} µs has passed"
                    raise CallerTimeoutError(message) from None
                raise
            computed = time.monotonic()
            reply = await codec.write_reply(model, run)
        except BaseException:
            model.statistics.stages.fail.add(time.monotonic() - started)
            raise
        finished = time.monotonic()
        model.statistics.stages.compute_input.add(call.arrived - started)
        model.statistics.stages.compute_output.add(finished - computed)
        model.statistics.record_success(finished - started)
        return reply

    async def _find_owner(self, step: SequenceStep, newest: Model) -> Model:
        """Return the version that the sequence started on, as its state is there."""
        key = newest.name, step.id
        started_on = self._sequence_versions.get(key, newest.version)
        model = newest
        if not step.start and str(started_on) in self._repository.versions(newest.name):
            model = await self._repository.get(newest.name, str(started_on))
        self._sequence_versions[key] = model.version
        return model


def _arrange_inputs(model: Model, named: NamedArrays) -> list[np.ndarray]:
    inputs = model.signature.arrange(named)
    if model.options.max_batch_size and len(sizes := set(map(len, inputs))) > 1:
        raise InputError(f"the inputs must share one batch size, but have {sorted(sizes)}")
    return inputs
