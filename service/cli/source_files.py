"""Opens the model of a diff or a triage, which may be a .pt2 or an .onnx file in place of an IR."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.diff import diff_source
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.conversion.triage import triage_source
from twinfer.runtime.conversion.worker import FrameworkWorker
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.diff import DiffReport, DiffRequest
from twinfer.runtime.errors import InputError, TwinferError, UnsupportedError
from twinfer.runtime.frameworks import find_framework
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage import TriageResult
from twinfer.runtime.workers import DEFAULT_TIMEOUT, DisposableWorkers, ModelFiles
from twinfer.service.cli.files import OpenModel, ask_for_ir


class OpenSource(OpenModel):
    """A framework's file has a `graph` only after a triage, whose device says which converter makes it."""

    def __init__(self, path: Path, source: SourceFile) -> None:
        self._source = source
        self.path, self.signature, self.baseline = path, source.signature, source.framework.device

    @property
    def files(self) -> ModelFiles:
        raise ask_for_ir(self.path)

    def diff(self, request: DiffRequest, workers: DisposableWorkers, progress: Progress) -> DiffReport:
        return diff_source(self._source, request, workers, progress)

    def triage(self, request: DiffRequest, workers: DisposableWorkers, bundle: Path, **options: Any) -> TriageResult:
        result, self.graph = triage_source(self._source, request, workers, bundle, **options)
        return result


def convert_onnx(path: Path, xml: Path) -> None:
    if xml.suffix.lower() != ".xml" or not xml.parent.is_dir():
        raise InputError(f"the output is an .xml file in a folder that exists, which {xml} is not")
    with FrameworkWorker() as worker:
        if isinstance(converted := SourceFile(path, worker).convert(Converter.of_openvino()), TwinferError):
            raise UnsupportedError(f"OpenVINO does not convert the model: {converted}")
        write_model(converted.read(), xml)


@contextlib.contextmanager
def open_any_model(path: Path, weights: Path | None, timeout: float) -> Iterator[OpenModel]:
    if path.is_dir() or not find_framework(path):
        yield OpenModel(path, weights)
        return
    if weights:
        raise InputError(f"--weights is for an IR; {path.name} holds its weights, or says where they are")
    with FrameworkWorker(max(timeout, DEFAULT_TIMEOUT)) as worker:
        yield OpenSource(path, SourceFile(path, worker))
