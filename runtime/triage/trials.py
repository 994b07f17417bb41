"""Tries cases on the device under test, within a budget."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.bounds import Bound, Tolerance
from twinfer.runtime.diff.compare import Comparison, agree, compare
from twinfer.runtime.diff.execution import find_precision
from twinfer.runtime.diff.noise import narrow_precision
from twinfer.runtime.diff.report import Status, status_of
from twinfer.runtime.errors import InputError, NodeLostError, TwinferError
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.workers import DisposableWorkers, ModelFiles, Worker

_REPEATS_WHEN_VARYING = 5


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
    """Repeating the last call gave other outputs."""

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
        """Open a runner on another device, with this one's deadline and tolerance."""
        with self.open(self._workers, device, self._control, self.deadline - time.monotonic(), self.timeout) as other:
            other.tolerance = self.tolerance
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
        """Compile the case, make its calls, and repeat the last, which shows results that vary or go stale.

        A `variant` is the same device with another precision or other options.
        """
        self.check()
        device = variant or self.device
        self._worker.describe(device)  # a worker that cannot even start is no fault of this case's
        self.trials += 1
        self.announce(self.stage)
        self.precision, self.outputs = None, []
        calls = [*case.calls, *[case.calls[-1]] * (_REPEATS_WHEN_VARYING if self.varies else 1)]
        with self._store(case) as model:
            try:
                runs = [self._worker.run(device, model, call.inputs, self._time_left()) for call in calls]
                self.precision = find_precision(self._worker, device, model)
            except TwinferError as error:
                self.check()
                if isinstance(error, NodeLostError):  # or a layer would be blamed for it
                    raise
                signal = getattr(error, "signal", None)
                return Failure(case, status_of(error), narrow_precision(device.precision), str(error), signal)
        self.fallback_layers = runs[0].fallback_layers
        earlier = [run.outputs for run in runs[: len(case.calls) - 1]]
        self.outputs, *repeated = (run.outputs for run in runs[len(earlier) :])
        differing = [other for other in repeated if not all(map(agree, other, self.outputs))]
        self.varies |= bool(differing)
        precision = narrow_precision(self.precision)
        for last in (self.outputs, *differing):
            if found := tuple(self._find_mismatches(case, [*earlier, last], precision)):
                return Failure(
                    case, "ok", precision, mismatches=found, outputs=(*earlier, last), varies=bool(differing)
                )
        return None

    def sources(self, case: ReferenceCase) -> dict[str, str]:
        """Return the kernels that the device generates or chooses for the case, if it gets that far."""
        with self._store(case) as model, contextlib.suppress(TwinferError):
            self._worker.run(self.device, model, case.calls[-1].inputs, self._time_left())
            return self._worker.sources(self.device, model)
        return {}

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
