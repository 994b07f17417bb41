"""Runs a model on one device, in a worker of its own. Whatever the device does becomes a result."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.report import DeviceResult, status_of
from twinfer.runtime.diff.request import REFERENCE
from twinfer.runtime.diff.steps import StepPlan
from twinfer.runtime.errors import DeadlineError, DeviceError, InputError, TwinferError
from twinfer.runtime.workers import DisposableWorkers, ModelSource, RoutedSource, SequenceStep, Worker

Calls = Sequence[list[np.ndarray]]
"""These are the inputs of each step."""
StepOutputs = list[list[np.ndarray]]
"""These are all of the model's outputs at each step."""

_RETIMED_BELOW = 60.0
_SEQUENCE_ID = "diff"


def find_precision(worker: Worker, device: DeviceId, model: ModelSource) -> str:
    """Return the precision that the device really computes a model in. "f32" stands for the declared types."""
    return worker.precision(device, model) or device.precision or "f32"


def place_step(number: int, shares_state: bool) -> SequenceStep | None:
    """Return a call's place in the one sequence that a leased worker has. Unloading the model ends it."""
    return SequenceStep(_SEQUENCE_ID, start=not number) if shares_state else None


def query_variables(
    worker: Worker, device: DeviceId, model: ModelSource, calls: Calls, timeout: float
) -> Iterator[dict[str, np.ndarray]]:
    """Make the calls, and yield after each what the device says that its variables hold, for as long as it says."""
    with contextlib.suppress(DeviceError, DeadlineError):
        for number, inputs in enumerate(calls):
            worker.run(device, model, inputs, timeout, sequence=place_step(number, shares_state=True))
            if not (variables := worker.read_variables(device, model, _SEQUENCE_ID)):
                return
            yield variables


def are_identical(first: StepOutputs, second: StepOutputs) -> bool:
    return all(all(map(agree, a, b)) for a, b in zip(first, second, strict=True))


@dataclass
class Trace:
    """What one device did over all of the steps."""

    result: DeviceResult
    """The result has no outputs yet."""
    steps: StepOutputs = field(default_factory=list)
    """The device's first run gave these outputs."""


Inspect = Callable[[DeviceResult, StepOutputs], None]
"""It is shown each run of the steps, as they are too many to keep."""
RunStep = Callable[[list[np.ndarray], int], list[np.ndarray]]
"""It runs one step of a sequence, given its inputs and its number. Step 0 starts from fresh state."""
Sequel = Callable[[StepOutputs, RunStep], None]
"""It is shown the first run of the steps, and may make further calls while the model is still loaded."""


@dataclass(frozen=True)
class DeviceRunner:
    workers: DisposableWorkers
    is_stateful: bool
    timeout: float
    progress: Progress | None = None
    trim: Callable[[list[np.ndarray]], list[np.ndarray]] | None = None
    """It gives the part of a call's outputs that is kept."""

    def run(
        self,
        name: str,
        device: DeviceId,
        model: ModelSource,
        calls: Calls | StepPlan,
        repeat: int = 1,
        inspect: Inspect | None = None,
        sequel: Sequel | None = None,
    ) -> Trace:
        """Make the calls, or let the device settle a plan's. Raise InputError if the reference refuses the inputs."""
        trace = Trace(DeviceResult(name, "ok", options=dict(device.options)))
        try:
            self._announce(name, "starting")
            model = model.route_to(device) if isinstance(model, RoutedSource) else model
            with self.workers.lease(device) as worker:
                session = _Session(self, worker, name, device, model)
                self._repeat(session, trace, calls, repeat, inspect)
                if sequel:
                    sequel(trace.steps, partial(session.call, shares_state=True))
                worker.unload(model, thorough=session.spent > 1)
        except _RefusedError as refused:
            raise refused.error from None
        except TwinferError as error:
            if isinstance(error, InputError) and device.name == REFERENCE:
                raise
            is_later_step = trace.steps and not trace.result.repeats
            message = f"step {len(trace.steps)}: {error}" if is_later_step else str(error)
            signal = getattr(error, "signal", None)
            return Trace(DeviceResult(name, status_of(error), message, signal, options=dict(device.options)))
        return trace

    def _repeat(
        self, session: _Session, trace: Trace, calls: Calls | StepPlan, repeat: int, inspect: Inspect | None
    ) -> None:
        worker, device = session.worker, session.device
        emulated = worker.describe(device).emulated
        if isinstance(calls, StepPlan):
            session.settle(calls, trace.steps)
            calls = calls.calls
        else:
            session.replay(calls, trace.steps)
        precision = find_precision(worker, device, session.model)
        trace.result = replace(trace.result, emulated=emulated, precision=precision, repeats=1)
        # A second run is for timing too, as the first includes compiling kernels.
        is_quick = device.name != REFERENCE and session.spent < min(_RETIMED_BELOW, self.timeout / 2)
        outputs, varies = trace.steps, False
        while True:
            if inspect:
                inspect(trace.result, outputs)
            if trace.result.repeats >= max(repeat, 2 if is_quick else 1) or session.spent > self.timeout:
                break
            self._announce(trace.result.device, "repeating", trace.result.repeats, max(repeat, 2))
            session.replay(calls, outputs := [])
            varies = varies or not are_identical(outputs, trace.steps)
            trace.result = replace(trace.result, repeats=trace.result.repeats + 1)
        trace.result = replace(
            trace.result, fallback_layers=session.fallback_layers, seconds=session.seconds, varies=varies
        )

    def _announce(self, name: str, what: str, done: int = 0, total: int = 0) -> None:
        if self.progress:
            self.progress(f"{name}: {what}", done, total)


class _RefusedError(Exception):
    """The request is at fault for a step's inputs, whichever device was running when that showed."""

    def __init__(self, error: TwinferError) -> None:
        self.error = error


@dataclass
class _Session:
    """A model on a device in a leased worker."""

    runner: DeviceRunner
    worker: Worker
    name: str
    device: DeviceId
    model: ModelSource
    spent: float = 0.0
    seconds: float | None = None
    fallback_layers: int = 0

    def replay(self, calls: Calls, outputs: StepOutputs) -> None:
        for inputs in calls:
            outputs.append(self.call(inputs, len(outputs), self.runner.is_stateful and len(calls) > 1))

    def settle(self, plan: StepPlan, outputs: StepOutputs) -> None:
        inputs: list[np.ndarray] | None = plan.calls[0]
        while inputs is not None:
            try:
                outputs.append(self.call(inputs, len(outputs), self.runner.is_stateful))
            except InputError as error:
                if self.device.name != REFERENCE and not plan.may_stop_at(len(outputs)):
                    raise
                plan.stop_at(len(outputs), error)
                return
            try:
                inputs = plan.extend(outputs[-1])
            except TwinferError as error:
                raise _RefusedError(error) from None

    def call(self, inputs: list[np.ndarray], step: int, shares_state: bool) -> list[np.ndarray]:
        def progress(what: str, done: int, total: int) -> None:
            if self.runner.progress:
                self.runner.progress(f"{self.name}: {what}", done, total)

        if step:
            progress(f"step {step}", 0, 0)
        started = time.monotonic()
        place = place_step(step, shares_state)
        run = self.worker.run(self.device, self.model, inputs, self.runner.timeout, progress, place)
        self.spent += time.monotonic() - started
        self.seconds, self.fallback_layers = run.seconds, max(self.fallback_layers, run.fallback_layers)
        return self.runner.trim(run.outputs) if self.runner.trim else run.outputs
