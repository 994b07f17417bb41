"""A .pt2 or an .onnx file under test, and what the converters make of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.conversion import tasks
from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.worker import FrameworkWorker
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import CrashError, DeadlineError, InputError, TwinferError, UnsupportedError
from twinfer.runtime.frameworks import ONNX, find_framework
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.workers import ModelFiles, ModelSource

CONVERTER_FAILURES = (UnsupportedError, CrashError, DeadlineError)
"""With these errors the converter refused, died or hung."""


class SourceFile:
    def __init__(
        self,
        path: str | os.PathLike[str],
        worker: FrameworkWorker,
        converted: ModelSource | None = None,
        folder: Path | None = None,
        is_in_memory: bool = False,
    ) -> None:
        """`converted` is the IR that OpenVINO's converter has made of the file already, if it has.

        A cut or a sample goes through only one converter, and has its IR in this `folder`. With `is_in_memory`, the
        file only carries a program that the user has not saved.
        """
        self._folder, self._is_in_memory = folder, is_in_memory
        self.path, self.worker = Path(os.path.abspath(path)), worker
        framework = find_framework(path)
        assert framework
        framework.require()
        self.framework = framework
        if not self.path.is_file():
            raise InputError(f"there is no file {path}")
        if framework is ONNX and not folder:
            self.path = worker.call(tasks.follow_links, self.path, worker.make_folder())
        self.outline = worker.call(tasks.read_outline, self.path)
        self.signature = self.outline.signature
        self._conversions: dict[Converter, ModelSource | TwinferError] = {}
        if converted:
            self._conversions[Converter.of_openvino()] = converted

    def choose_converter(self, device: DeviceId) -> Converter:
        return replace(Converter.choose(self.framework, device), as_if_unsaved=self._is_in_memory)

    def convert(self, converter: Converter) -> ModelSource | TwinferError:
        """Return the converted model, or the error with which the converter failed."""
        if converter not in self._conversions:
            xml = (self._folder or self.worker.make_folder()) / "model.xml"
            try:
                self.worker.call(tasks.convert, self.path, converter, xml)
                self._conversions[converter] = ModelFiles(xml)
            except CONVERTER_FAILURES as error:
                if isinstance(error, CrashError) and error.was_killed:
                    raise
                self._conversions[converter] = error
        return self._conversions[converter]

    def make_guide(self, converters: Iterable[Converter]) -> Guide:
        models = (model for model in map(self.convert, converters) if not isinstance(model, TwinferError))
        return Guide(self.signature, next(models, None))

    def add_examples(self, request: DiffRequest) -> DiffRequest:
        """Let the inputs that the file was exported with stand for those that the request leaves open.

        A seed, a sweep or steps ask for other values. So does an example that only gives a shape.
        """
        if request.sweep or request.steps is not None or not (examples := self.outline.examples):
            return request
        given, shapes = request.given(self.signature)
        fixed = shapes | {n: array.shape for n, array in given.items()}
        if any(shape != examples[n].shape for n, shape in fixed.items()):
            return request
        unset = {spec.name: examples[n] for n, spec in enumerate(self.signature.inputs) if n not in fixed}
        kept = [(name, example) for name, example in unset.items() if not request.seed and not _is_blank(example)]
        sizes = {name: example.shape for name, example in unset.items()}
        return replace(request, inputs=[*request.inputs, *kept], shapes={**request.shapes, **sizes})

    def require_own(self, device: DeviceId) -> None:
        """Refuse the device of another framework."""
        if device.name != self.framework.device:
            raise InputError(f"{device} does not run {self.path.name}, whose framework is {self.framework.device}")


def _is_blank(example: np.ndarray) -> bool:
    """Tell whether an example is floats that are all 0 or all 1, and so was only meant to give a shape."""
    return DType.of(example).is_float and any((example == filler).all() for filler in (0, 1))


@dataclass(frozen=True)
class Guide:
    """Inputs are generated for this graph, and bounds follow from it: a conversion, with the source's input shapes.

    If there is no conversion, the graph has the right ports and nothing between them.
    """

    signature: Signature
    converted: ModelSource | None

    def read(self) -> Graph:
        inputs = tuple(Port(spec.name, parameter(spec.name, spec.dtype, spec.shape)) for spec in self.signature.inputs)
        if not self.converted:
            outputs = (Port(spec.name, constant(spec.name, 0, DType.f32)) for spec in self.signature.outputs)
            return Graph(inputs, tuple(outputs))
        graph = self.converted.read()
        declared: Mapping[Node, Sequence[Value]] = {
            old.value.node: [new.value] for old, new in zip(graph.inputs, inputs, strict=True)
        }
        return graph.rewritten(lambda node, _: declared.get(node))
