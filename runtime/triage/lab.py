"""Tries specimens on the device under test, within a budget."""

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
from twinfer.runtime.triage.specimen import Specimen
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
    """Told the stage, and how many trials the device has run."""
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
    specimen: Specimen
    status: Status
    """With "ok", the device answered, but wrongly."""
    error: str = ""
    signal: str | None = None
    mismatches: tuple[Mismatch, ...] = ()
    outputs: tuple[list[np.ndarray], ...] = ()
    """The device's, for each call."""
    varies: bool = False
    """Repeating the last call gave other outputs."""

    @property
    def is_wrong(self) -> bool:
        return self.status == "ok"

    @property
    def is_costly(self) -> bool:
        """Whether each trial that shows it costs a new process."""
        return self.status in ("crashed", "timeout")

    def sides(self, mismatch: Mismatch) -> tuple[np.ndarray, np.ndarray]:
        """Actual and expected."""
        return self.outputs[mismatch.call][mismatch.output], self.specimen.calls[mismatch.call].expected[
            mismatch.output
        ]


class Lab:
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
        """In the last trial."""

    @staticmethod
    @contextlib.contextmanager
    def open(
        workers: DisposableWorkers, device: DeviceId, control: Control, budget: float, timeout: float
    ) -> Iterator[Lab]:
        with workers.lease(device) as worker, tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
            control.worker = worker
            try:
                yield Lab(worker, device, Path(folder), control, budget, timeout)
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

    def test(self, specimen: Specimen, full_precision: bool = False) -> Failure | None:
        """Compiles it, makes its calls, and repeats the last, which shows results that vary or go stale."""
        self.check()
        self._worker.describe(self.device)  # a worker that cannot even start is no fault of this specimen's
        self.trials += 1
        self.announce(self.stage)
        device = replace(self.device, precision=None) if full_precision else self.device
        repeats = _REPEATS_WHEN_VARYING if self.varies else 1
        with self._stored(specimen) as model:
            try:
                runs = [
                    self._worker.run(device, model, call.inputs, self._time_left())
                    for call in [*specimen.calls, *[specimen.calls[-1]] * repeats]
                ]
            except TwinferError as error:
                self.check()
                if isinstance(error, NodeLostError):  # or a layer would be blamed for it
                    raise
                return Failure(specimen, status_of(error), str(error), getattr(error, "signal", None))
        self.fallback_layers = runs[0].fallback_layers
        outputs = [run.outputs for run in runs]
        earlier, lasts = outputs[: len(specimen.calls) - 1], outputs[len(specimen.calls) - 1 :]
        differing = [other for other in lasts[1:] if not _identical(other, lasts[0])]
        self.varies |= bool(differing)
        for last in (lasts[0], *differing):
            if mismatches := tuple(self._mismatches(specimen, [*earlier, last], device.precision)):
                return Failure(specimen, "ok", mismatches=mismatches, outputs=(*earlier, last), varies=bool(differing))
        return None

    def sources(self, specimen: Specimen) -> dict[str, str]:
        """The kernels that the device generates or chooses for it, if it gets that far."""
        with self._stored(specimen) as model, contextlib.suppress(TwinferError):
            self._worker.run(self.device, model, specimen.calls[-1].inputs, self._time_left())
            return self._worker.sources(self.device, model)
        return {}

    def _time_left(self) -> float:
        return min(self.timeout, self.deadline - time.monotonic())

    @contextlib.contextmanager
    def _stored(self, specimen: Specimen) -> Iterator[ModelFiles]:
        write_model(specimen.graph, xml := self._folder / "model.xml")
        model = ModelFiles(xml, revision=str(self.trials))
        try:
            yield model
        finally:
            self._worker.unload(model, thorough=len(specimen.layers) > 100)

    def _mismatches(
        self, specimen: Specimen, outputs: list[list[np.ndarray]], precision: str | None
    ) -> Iterator[Mismatch]:
        for number, (call, arrays) in enumerate(zip(specimen.calls, outputs, strict=True)):
            for n, (port, actual) in enumerate(zip(specimen.graph.outputs, arrays, strict=True)):
                bound = self.tolerance or specimen.noise(call, n, precision)
                if not (comparison := compare(port.name, actual, call.expected[n], bound)).match:
                    yield Mismatch(number, n, comparison, bound)


def _identical(these: list[np.ndarray], those: list[np.ndarray]) -> bool:
    return all(compare("", a, b, Tolerance()).match for a, b in zip(these, those, strict=True))
