"""An inference call over arrays, whatever protocol brought it: its model, sequence, deadline and statistics."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.workers import Run, SequenceStep
from twinfer.service.dataplane.sequences import SequenceDirectory, Sequences
from twinfer.service.errors import CallerTimeoutError
from twinfer.service.models.model import Model
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.model_queue import QueuedCall
from twinfer.service.scheduling.scheduler import Scheduler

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
    def __init__(
        self, repository: Repository, scheduler: Scheduler, directory: SequenceDirectory, timeout: float
    ) -> None:
        self._repository = repository
        self._scheduler = scheduler
        self._sequences = Sequences(repository, scheduler, directory)
        self._timeout = timeout

    async def infer(self, name: str, version: str | None, codec: Codec[Reply]) -> Reply:
        """Answer one request. Cancelling the awaiting task takes the call from its queue, or stops it on the device."""
        started = time.monotonic()
        model = await self._repository.get(name, version)
        step = owner = call = None
        try:
            options = await codec.read_options()
            if (step := options.step) and not step.start:
                model, owner = await self._sequences.resume(step, model, version is not None, options.device)
            inputs = _arrange_inputs(model, await codec.read_inputs(model))
            device = owner.device if owner else self._scheduler.device_for(model, options.device)
            if step:
                owner = owner or await self._sequences.start(step, model, device)
                step = step._replace(generation=owner.generation)
                device = owner.device
            timeout = min(options.timeout_microseconds / 1e6 or self._timeout, self._timeout)
            call = QueuedCall(inputs, started + timeout, step, options.priority)
            try:
                run = await self._scheduler.run(model, device, call)
            except DeadlineError:
                if timeout < self._timeout:  # the caller's choice, which is no fault of the server's
                    message = f"the call's own timeout of {options.timeout_microseconds} µs has passed"
                    raise CallerTimeoutError(message) from None
                raise
            computed = time.monotonic()
            reply = await codec.write_reply(model, run)
            if step and owner and step.end:
                await self._sequences.forget(step, model, owner)
        except BaseException as error:
            model.statistics.stages.fail.add(time.monotonic() - started)
            if step and owner:
                await self._sequences.settle_failure(step, model, owner, error, call is not None and call.may_have_run)
            raise
        finished = time.monotonic()
        model.statistics.stages.compute_input.add(call.arrived - started)
        model.statistics.stages.compute_output.add(finished - computed)
        model.statistics.record_success(finished - started)
        return reply


def _arrange_inputs(model: Model, named: NamedArrays) -> list[np.ndarray]:
    """Check the inputs, and return them in the model's order. Most calls have the form of the one before."""
    form = [(name, array.dtype, array.shape) for name, array in named]
    if form != model.checked_form:
        inputs = model.signature.arrange(named)
        if model.options.max_batch_size and len(sizes := set(map(len, inputs))) > 1:
            raise InputError(f"the inputs must share one batch size, but have {sorted(sizes)}")
        if all(model.signature.input_index(name) == n for n, (name, _) in enumerate(named)):
            model.checked_form = form
        return inputs
    return [array for _, array in named]
