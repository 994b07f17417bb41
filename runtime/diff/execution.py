"""Runs a model on one device, in a worker of its own. Whatever the device does becomes a result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.report import DeviceResult, status_of
from twinfer.runtime.diff.request import REFERENCE
from twinfer.runtime.errors import InputError, TwinferError
from twinfer.runtime.workers import DisposableWorkers, ModelSource, Worker

_RETIMED_BELOW = 60.0


def find_precision(worker: Worker, device: DeviceId, model: ModelSource) -> str:
    """Return the precision that the device really computes a model in. "f32" stands for the declared types."""
    return worker.precision(device, model) or device.precision or "f32"


@dataclass(frozen=True)
class DeviceRunner:
    workers: DisposableWorkers
    output_names: Sequence[str]
    """These name all of the model's outputs, in order."""
    timeout: float
    progress: Progress | None = None

    def run(self, name: str, device: DeviceId, model: ModelSource, inputs: list[np.ndarray]) -> DeviceResult:
        """Return a result that is not yet compared. Raise InputError if the reference refuses the inputs."""
        try:
            return self._attempt(name, device, model, inputs)
        except TwinferError as error:
            if isinstance(error, InputError) and device.name == REFERENCE:
                raise
            signal = getattr(error, "signal", None)
            return DeviceResult(name, status_of(error), str(error), signal, options=dict(device.options))

    def _attempt(self, name: str, device: DeviceId, model: ModelSource, inputs: list[np.ndarray]) -> DeviceResult:
        def progress(what: str, done: int, total: int) -> None:
            if self.progress:
                self.progress(f"{name}: {what}", done, total)

        progress("starting", 0, 0)
        with self.workers.lease(device) as worker:
            info = worker.describe(device)
            started = time.monotonic()
            first = last = worker.run(device, model, inputs, self.timeout, progress)
            spent = time.monotonic() - started
            # The first call's time includes compiling kernels.
            if device.name != REFERENCE and spent < min(_RETIMED_BELOW, self.timeout / 2):
                last = worker.run(device, model, inputs, self.timeout - spent)
            precision = find_precision(worker, device, model)
            worker.unload(model, thorough=spent > 1)
        return DeviceResult(
            name,
            "ok",
            emulated=info.emulated,
            fallback_layers=first.fallback_layers,
            seconds=last.seconds,
            outputs=dict(zip(self.output_names, first.outputs, strict=True)),
            precision=precision,
            options=dict(device.options),
            varies=not all(map(agree, last.outputs, first.outputs)),
        )
