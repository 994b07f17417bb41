"""PyTorch and ONNX Runtime as devices. Each runs its own kind of file, and no IR."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from twinfer.runtime.devices.base import Device, DeviceInfo, Executable, Outcome, Progress, State
from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks import Framework, find_framework, open_source
from twinfer.runtime.frameworks.base import SourceGraph, SourceModel
from twinfer.runtime.graph import Graph


class FrameworkDevice(Device):
    def __init__(self, framework: Framework) -> None:
        framework.require()
        self._framework = framework
        self.info = DeviceInfo(framework.device, "CPU", framework.describe())

    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        if not isinstance(graph, SourceGraph) or find_framework(graph.path) is not self._framework:
            raise InputError(f"{self.info.id} runs only {self._framework.suffix} files, in a diff or a triage")
        return _FrameworkExecutable(open_source(graph.path))


class _FrameworkExecutable(Executable):
    def __init__(self, model: SourceModel) -> None:
        self._model = model

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        return Outcome(self._model.run(inputs, state))
