"""Diff and triage of a served model. One that was uploaded as ONNX is compared with its original."""

from pathlib import Path
from typing import Any

from twinfer.runtime.conversion.diff import diff_source
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.conversion.triage import SourceTriage, triage_source
from twinfer.runtime.conversion.worker import FrameworkWorker
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.diff import DiffReport, DiffRequest, diff
from twinfer.runtime.diff.request import REFERENCE
from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks import FRAMEWORKS, ONNX
from twinfer.runtime.workers import DisposableWorkers
from twinfer.service.errors import ConflictError
from twinfer.service.models.model import Model


def choose_baseline(model: Model) -> str:
    """Return the baseline for a request that names none."""
    return ONNX.device if model.original and not model.source.options and ONNX.is_installed else REFERENCE


def needs_original(model: Model, request: DiffRequest) -> bool:
    """Tell whether a request names a framework's device, and refuse one that the model cannot be given to."""
    tested, baseline = request.resolve_devices()
    named = [device for device in (*tested.values(), baseline) if device and device.family in FRAMEWORKS]
    for device in named:
        if device.name != ONNX.device or not model.original:
            raise InputError(f"{device} runs no IR; on a server, {ONNX.device} runs the models that came as ONNX")
        if model.source.options:
            raise InputError(f"model {model.name!r} has options that change its graph, so {device} cannot run it")
        ONNX.require()
    return bool(named)


def diff_model(model: Model, request: DiffRequest, workers: DisposableWorkers, progress: Progress) -> DiffReport:
    if not needs_original(model, request):
        return diff(model.source, request, workers, progress, model.signature)
    with FrameworkWorker() as worker:
        return diff_source(_open_original(model, worker), request, workers, progress)


def triage_original(
    model: Model, request: DiffRequest, workers: DisposableWorkers, bundle: Path, **options: Any
) -> SourceTriage:
    with FrameworkWorker() as worker:
        return triage_source(_open_original(model, worker), request, workers, bundle, **options)


def _open_original(model: Model, worker: FrameworkWorker) -> SourceFile:
    if model.retired or not model.original:
        raise ConflictError(f"model {model.name!r} has been deleted or replaced")
    return SourceFile(model.original, worker, converted=model.source)
