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
from twinfer.runtime.diff.compare import Comparison, Noise, Tolerance, compare
from twinfer.runtime.diff.report import Status, status_of
from twinfer.runtime.errors import NodeLostError, TwinferError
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
    bound: Tolerance | Noise


@dataclass(frozen=True)
class Failure:
    case: ReferenceCase
    status: Status
    """With "ok", the device answered, but wrongly."""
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
    def __init__(
        self, worker: Worker, device: DeviceId, folder: Path, control: Control, budget: float, timeout: float
    ) -> None:
        self._worker, self._folder, self._control = worker, folder, control
        self.device, self.info = device, worker.describe(device)
        self.deadline, self.timeout = time.monotonic() + budget, timeout
        self.tolerance: Tolerance | None = None
        self.stage, self.trials = "starting", 0
        self.varies = False
        self.fallback_layers = 0
        """The reference computed this many layers in the device's place in the last trial."""

    @staticmethod
    @contextlib.contextmanager
    def open(
        workers: DisposableWorkers, device: DeviceId, control: Control, budget: float, timeout: float
    ) -> Iterator[TrialRunner]:
        with workers.lease(device) as worker, tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
            control.worker = worker
            try:
                yield TrialRunner(worker, device, Path(folder), control, budget, timeout)
            finally:
                control.worker = None

    def announce(self, stage: str) -> None:
        self.stage = stage
        self._control.announce(stage, self.trials)

    def check(self) -> None:
        if self._control.cancelled:
            raise CancelledError("cancelled")
        if time.monotonic() >= self.deadline:
            raise BudgetError("the budget is spent")

    def test(self, case: ReferenceCase, full_precision: bool = False) -> Failure | None:
        """Compile the case, make its calls, and repeat the last, which shows results that vary or go stale."""
        self.check()
        self._worker.describe(self.device)  # a worker that cannot even start is no fault of this case's
        self.trials += 1
        self.announce(self.stage)
        device = replace(self.device, precision=None) if full_precision else self.device
        repeats = _REPEATS_WHEN_VARYING if self.varies else 1
        with self._store(case) as model:
            try:
                runs = [
                    self._worker.run(device, model, call.inputs, self._time_left())
                    for call in [*case.calls, *[case.calls[-1]] * repeats]
                ]
            except TwinferError as error:
                self.check()
                if isinstance(error, NodeLostError):  # or a layer would be blamed for it
                    raise
                return Failure(case, status_of(error), str(error), getattr(error, "signal", None))
        self.fallback_layers = runs[0].fallback_layers
        outputs = [run.outputs for run in runs]
        earlier, lasts = outputs[: len(case.calls) - 1], outputs[len(case.calls) - 1 :]
        differing = [other for other in lasts[1:] if not _identical(other, lasts[0])]
        self.varies |= bool(differing)
        for last in (lasts[0], *differing):
            if mismatches := tuple(self._mismatches(case, [*earlier, last], device.precision)):
                return Failure(case, "ok", mismatches=mismatches, outputs=(*earlier, last), varies=bool(differing))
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

    def _mismatches(
        self, case: ReferenceCase, outputs: list[list[np.ndarray]], precision: str | None
    ) -> Iterator[Mismatch]:
        for number, (call, arrays) in enumerate(zip(case.calls, outputs, strict=True)):
            for n, (port, actual) in enumerate(zip(case.graph.outputs, arrays, strict=True)):
                bound = self.tolerance or case.noise(call, n, precision)
                if not (comparison := compare(port.name, actual, call.expected[n], bound)).match:
                    yield Mismatch(number, n, comparison, bound)


def _identical(these: list[np.ndarray], those: list[np.ndarray]) -> bool:
    return all(compare("", a, b, Tolerance()).match for a, b in zip(these, those, strict=True))
