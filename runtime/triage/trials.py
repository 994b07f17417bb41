"""Tries cases on the device under test, within a budget."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.bounds import Bound, Tolerance
from twinfer.runtime.diff.compare import Comparison, agree, compare
from twinfer.runtime.diff.execution import StepOutputs, are_identical, find_precision, place_step, query_variables
from twinfer.runtime.diff.noise import narrow_precision
from twinfer.runtime.diff.report import Status, status_of
from twinfer.runtime.errors import InputError, NodeLostError, TwinferError
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.workers import DisposableWorkers, ModelFiles, Worker

_RUNS_WHEN_VARYING = 6


class CancelledError(TwinferError):
    """Whoever asked for the work no longer wants it."""


class BudgetError(TwinferError):
    """The time for the work is spent."""


@dataclass
class Control:
    """The caller's hold on work that runs in another thread."""

    progress: Callable[[str, int], None] | None = None
    """This is told the stage, and how many trials the device has run."""
    cancelled: bool = field(default=False, init=False)
    worker: Worker | None = field(default=None, init=False)

    def announce(self, stage: str, trials: int) -> None:
        if self.progress:
            self.progress(stage, trials)

    def cancel(self) -> None:
        self.cancelled = True
        if worker := self.worker:
            worker.close()


class Mismatch(NamedTuple):
    call: int
    output: int
    comparison: Comparison
    bound: Bound


@dataclass(frozen=True)
class Failure:
    case: ReferenceCase
    status: Status
    """With "ok", the device answered, but wrongly."""
    precision: str | None = None
    """This is "f16" or "bf16" if the device computed in one of those."""
    error: str = ""
    signal: str | None = None
    mismatches: tuple[Mismatch, ...] = ()
    outputs: tuple[list[np.ndarray], ...] = ()
    """These are the device's outputs for each call."""
    varies: bool = False
    """Another run gave other outputs."""
    call: int = 0
    """This call is the first to fail."""

    @property
    def is_wrong(self) -> bool:
        return self.status == "ok"

    @property
    def is_costly(self) -> bool:
        """Return whether each trial that shows it costs a new process."""
        return self.status in ("crashed", "timeout")

    def sides(self, mismatch: Mismatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the actual and the expected tensor."""
        return self.outputs[mismatch.call][mismatch.output], self.case.calls[mismatch.call].expected[mismatch.output]


@dataclass
class _Runs:
    """What the runs of one trial have shown so far."""

    count: int = 0
    failed: int = 0
    varies: bool = False
    failure: Failure | None = None


class TrialRunner:
    """Runs cases on one device. Each graph that the device compiles is one trial."""

    def __init__(
        self,
        workers: DisposableWorkers,
        worker: Worker,
        device: DeviceId,
        folder: Path,
        control: Control,
        budget: float,
        timeout: float,
    ) -> None:
        self._workers = workers
        self._worker = worker
        self._folder = folder
        self._control = control
        self.device = device
        self.info = worker.describe(device)
        self.deadline = time.monotonic() + budget
        self.timeout = timeout
        self.tolerance: Tolerance | None = None
        self.stage = "starting"
        self.trials = 0
        self.varies = False
        self.repeats = 1
        """A case passes only if it is right on this many runs, and on at least two."""
        self.fallback_layers = 0
        """The reference computed this many layers in the device's place in the last trial."""
        self.precision: str | None = None
        """The device really computed in this precision in the last trial, if it gave a result."""
        self.outputs: list[np.ndarray] = []
        """The device gave these outputs for the last call of the last trial, if it gave a result."""

    @staticmethod
    @contextlib.contextmanager
    def open(
        workers: DisposableWorkers, device: DeviceId, control: Control, budget: float, timeout: float
    ) -> Iterator[TrialRunner]:
        with workers.lease(device) as worker, tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
            outer, control.worker = control.worker, worker
            try:
                yield TrialRunner(workers, worker, device, Path(folder), control, budget, timeout)
            finally:
                control.worker = outer

    @contextlib.contextmanager
    def beside(self, device: DeviceId) -> Iterator[TrialRunner]:
        """Open a runner on another device, with this one's deadline, tolerance and repeats."""
        with self.open(self._workers, device, self._control, self.deadline - time.monotonic(), self.timeout) as other:
            other.tolerance, other.repeats = self.tolerance, self.repeats
            other.stage = f"running {device}"
            yield other

    def offers(self, device: DeviceId) -> bool:
        """Tell whether the device takes the options of this variant of it."""
        with contextlib.suppress(InputError):
            return bool(self._worker.describe(device))
        return False

    def announce(self, stage: str) -> None:
        self.stage = stage
        self._control.announce(stage, self.trials)

    def check(self) -> None:
        if self._control.cancelled:
            raise CancelledError("cancelled")
        if time.monotonic() >= self.deadline:
            raise BudgetError("the budget is spent")

    def test(self, case: ReferenceCase, variant: DeviceId | None = None) -> Failure | None:
        """Compile the case, and make its calls more than once, which shows results that vary or go stale.

        A `variant` is the same device with another precision or other options.
        """
        most_runs = max(self.repeats, _RUNS_WHEN_VARYING if self.varies else 2)

        def is_enough(runs: _Runs) -> bool:
            if runs.failure and runs.failure.is_wrong:  # it remains to be seen whether the wrong values vary
                return runs.varies or (runs.count > 1 and not self.varies) or runs.count >= most_runs
            return runs.failure is not None or runs.count >= most_runs

        runs = self._run(case, variant or self.device, is_enough)
        return runs.failure and replace(runs.failure, varies=runs.varies)

    def count_failures(self, case: ReferenceCase, wanted: int, most_runs: int) -> tuple[int, int]:
        """Run the case until it has failed so often. Return how many runs failed, and how many there were."""
        runs = self._run(case, self.device, lambda runs: runs.failed >= wanted or runs.count >= most_runs)
        return runs.failed, runs.count

    def repeats_all_calls(self, case: ReferenceCase) -> bool:
        """Tell whether a further run of the case makes every call again, and not just the last."""
        return case.shares_state or self.repeats > 1

    def _run(self, case: ReferenceCase, device: DeviceId, is_enough: Callable[[_Runs], bool]) -> _Runs:
        self.check()
        self._worker.describe(device)  # a worker that cannot even start is no fault of this case's
        self.trials += 1
        self.announce(self.stage)
        self.precision, self.outputs = None, []
        runs, first = _Runs(), StepOutputs()
        first_failure: Failure | None = None
        failure: Failure | None
        with self._store(case) as model:
            while not is_enough(runs):
                outputs = [] if self.repeats_all_calls(case) else first[:-1]
                try:
                    self._make_calls(case, device, model, outputs)
                    self.precision = self.precision or find_precision(self._worker, device, model)
                except TwinferError as error:
                    self.precision, self.outputs, first = None, [], []
                    failure = runs.failure = self._describe_error(case, device, error, len(outputs))
                else:
                    if not first:
                        first, first_failure, self.outputs = outputs, self._judge(case, outputs), outputs[-1]
                    is_same = outputs is first or are_identical(outputs, first)
                    failure = first_failure if is_same else self._judge(case, outputs)
                    runs.varies |= not is_same
                runs.count += 1
                runs.failed += failure is not None
                runs.failure = runs.failure or failure
        self.varies |= runs.varies
        return runs

    def _make_calls(self, case: ReferenceCase, device: DeviceId, model: ModelFiles, outputs: StepOutputs) -> None:
        """Make the calls that have no outputs yet, and add theirs."""
        for number in range(len(outputs), len(case.calls)):
            place = place_step(number, case.shares_state)
            run = self._worker.run(device, model, case.calls[number].inputs, self._time_left(), sequence=place)
            self.fallback_layers = run.fallback_layers
            outputs.append(run.outputs)

    def _describe_error(self, case: ReferenceCase, device: DeviceId, error: TwinferError, call: int) -> Failure:
        self.check()
        if isinstance(error, NodeLostError):  # or a layer would be blamed for it
            raise error
        signal, call = getattr(error, "signal", None), min(call, len(case.calls) - 1)
        return Failure(case, status_of(error), narrow_precision(device.precision), str(error), signal, call=call)

    def _judge(self, case: ReferenceCase, outputs: StepOutputs) -> Failure | None:
        precision = narrow_precision(self.precision)
        if not (found := tuple(self._find_mismatches(case, outputs, precision))):
            return None
        return Failure(case, "ok", precision, mismatches=found, outputs=tuple(outputs), call=found[0].call)

    def sources(self, case: ReferenceCase) -> dict[str, str]:
        """Return the kernels that the device generates or chooses for the case, if it gets that far."""
        with self._store(case) as model, contextlib.suppress(TwinferError):
            self._make_calls(case, self.device, model, [])
            return self._worker.sources(self.device, model)
        return {}

    def query_variables(self, case: ReferenceCase) -> list[dict[str, np.ndarray]]:
        """Return what the device says that its variables hold after each call, if it says."""
        self.check()
        self.trials += 1
        with self._store(case) as model:
            calls = [call.inputs for call in case.calls]
            return list(query_variables(self._worker, self.device, model, calls, self._time_left()))

    def _time_left(self) -> float:
        return min(self.timeout, self.deadline - time.monotonic())

    @contextlib.contextmanager
    def _store(self, case: ReferenceCase) -> Iterator[ModelFiles]:
        write_model(case.graph, xml := self._folder / "model.xml")
        model = ModelFiles(xml, revision=str(self.trials))
        try:
            yield model
        finally:
            self._worker.unload(model, thorough=len(case.layers) > 100)

    def _find_mismatches(
        self, case: ReferenceCase, outputs: list[list[np.ndarray]], precision: str | None
    ) -> Iterator[Mismatch]:
        for number, (call, arrays) in enumerate(zip(case.calls, outputs, strict=True)):
            for n, (port, actual) in enumerate(zip(case.graph.outputs, arrays, strict=True)):
                bound = self.tolerance or case.bound(number, n, actual, precision)
                if not agree(actual, call.expected[n], bound):
                    yield Mismatch(number, n, compare(port.name, actual, call.expected[n], bound), bound)
