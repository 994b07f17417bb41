"""Runs a diff: settles the inputs, runs each device in a worker of its own, and compares."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import noise
from twinfer.runtime.diff.compare import Tolerance, compare
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.diff.report import EXPECTED, DeviceResult, DiffReport, status_of
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, TwinferError
from twinfer.runtime.graph import Graph
from twinfer.runtime.workers import DEFAULT_TIMEOUT, DisposableWorkers, ModelSource

REFERENCE = "REF"
_RETIMED_BELOW = 60.0

Tensors = Sequence[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class DiffRequest:
    inputs: Tensors = ()
    """Those left out are generated."""
    outputs: Sequence[str] = ()
    """Empty for all."""
    devices: Sequence[str] = ("CPU", "GPU")
    baseline: str = REFERENCE
    expected: Tensors = ()
    """If there are any, they are the baseline."""
    tolerance: Tolerance | None = None
    seed: int = 0
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For inputs that are generated."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds for each device, compiling included."""

    def given(self, signature: Signature) -> tuple[dict[int, np.ndarray], dict[int, tuple[int, ...]]]:
        """Its inputs and shapes by position, checked."""
        shapes = {signature.input_index(name): tuple(shape) for name, shape in self.shapes.items()}
        for index, shape in shapes.items():
            if min(shape, default=0) < 0 or len(shape) > 32:
                raise InputError(f"no tensor has the shape {list(shape)}, given for {signature.inputs[index].name!r}")
            signature.inputs[index].check_shape(shape)
        return signature.given(self.inputs), shapes


def diff(
    model: ModelSource,
    request: DiffRequest,
    workers: DisposableWorkers,
    progress: Progress | None = None,
    signature: Signature | None = None,
) -> DiffReport:
    """Blocks. Raises InputError for a bad request; whatever the devices do is in the report."""
    graph = model.read()
    return _Diff(model, graph, signature or Signature.of(graph), request, workers, progress).report()


class _Diff:
    def __init__(
        self,
        model: ModelSource,
        graph: Graph,
        signature: Signature,
        request: DiffRequest,
        workers: DisposableWorkers,
        progress: Progress | None,
    ) -> None:
        self._model, self._graph, self._signature, self._request = model, graph, signature, request
        self._workers, self._progress = workers, progress
        self._expected = {self._output_name(name): array for name, array in request.expected}
        if len(self._expected) < len(request.expected):
            raise InputError("an output is given twice in `expected`")
        self._asked = [*map(self._output_name, request.outputs)] or [spec.name for spec in signature.outputs]
        if self._expected and not self._expected.keys() & set(self._asked):
            raise InputError("`expected` holds none of the outputs that were asked for")
        names = [*request.devices, *([] if self._expected else [request.baseline])]
        self._ids = {name: DeviceId.parse(name) for name in names}
        levels = noise.levels(graph)
        self._levels = {port.name: levels[port.value] for port in graph.outputs}
        self._tried: tuple[list[np.ndarray], DeviceResult] | None = None
        self._warnings: list[str] = []

    def report(self) -> DiffReport:
        given, shapes = self._request.given(self._signature)
        if self._expected and len(given) < len(self._signature.inputs):
            self._warnings.append("`expected` is compared with the outputs for generated inputs")
        inputs = generate(self._graph, given, shapes, self._request.seed, self._trial)
        baseline = self._baseline(inputs)
        results = [self._result(name, inputs, baseline) for name in dict.fromkeys(self._request.devices)]
        if self._expected or not any(self._is_baseline(result.device) for result in results):
            results.append(baseline)
        named = {spec.name: array for spec, array in zip(self._signature.inputs, inputs, strict=True)}
        generated = tuple(name for index, name in enumerate(named) if index not in given)
        warnings = (*self._warnings, *self._doubts(baseline, results))
        return DiffReport(baseline.device, tuple(results), named, generated, warnings)

    def _output_name(self, name: str) -> str:
        return self._signature.outputs[self._signature.output_index(name)].name

    def _is_baseline(self, name: str) -> bool:
        return not self._expected and self._ids[name] == self._ids[self._request.baseline]

    def _trial(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        self._tried = inputs, self._run(REFERENCE, inputs)
        return list(self._tried[1].outputs.values())

    def _baseline(self, inputs: list[np.ndarray]) -> DeviceResult:
        if self._expected:
            outputs = {name: self._expected[name] for name in self._asked if name in self._expected}
            return DeviceResult(EXPECTED, "ok", outputs=outputs)
        return self._run(self._request.baseline, inputs)

    def _result(self, name: str, inputs: list[np.ndarray], baseline: DeviceResult) -> DeviceResult:
        if self._is_baseline(name):
            return replace(baseline, device=name)
        result = self._run(name, inputs)
        if result.status != "ok":
            return result
        sides = [name] if self._expected else [name, baseline.device]
        coarseness = max(noise.precision_level(self._ids[side].precision) for side in sides)

        bounds = {
            output: self._request.tolerance or noise.noise_for(expected, max(self._levels[output], coarseness), inputs)
            for output, expected in baseline.outputs.items()
        }
        comparisons = (compare(y, result.outputs[y], baseline.outputs[y], bound) for y, bound in bounds.items())
        return replace(result, comparisons=tuple(comparisons), bounds=bounds)

    def _run(self, name: str, inputs: list[np.ndarray]) -> DeviceResult:
        device = DeviceId.parse(name)
        if str(device) == REFERENCE and self._tried and self._tried[0] is inputs:
            return replace(self._tried[1], device=name)
        try:
            return self._attempt(name, device, inputs)
        except TwinferError as error:
            if isinstance(error, InputError) and device.name == REFERENCE:
                raise  # the reference is the judge of what the model accepts
            return DeviceResult(name, status_of(error), str(error), getattr(error, "signal", None))

    def _attempt(self, name: str, device: DeviceId, inputs: list[np.ndarray]) -> DeviceResult:
        def progress(what: str, done: int, total: int) -> None:
            if self._progress:
                self._progress(f"{name}: {what}", done, total)

        progress("starting", 0, 0)
        with self._workers.lease(device) as worker:
            info, started = worker.describe(device), time.monotonic()
            run = worker.run(device, self._model, inputs, self._request.timeout, progress)
            seconds, spent = run.seconds, time.monotonic() - started
            # The first call's time includes compiling kernels.
            if device.name != REFERENCE and spent < min(_RETIMED_BELOW, self._request.timeout / 2):
                again = worker.run(device, self._model, inputs, self._request.timeout - spent)
                seconds = again.seconds
                if not all(
                    compare("", *pair, Tolerance()).match for pair in zip(again.outputs, run.outputs, strict=True)
                ):
                    self._warnings.append(f"{name} gave different outputs on two runs of the same inputs")
            worker.unload(self._model, thorough=spent > 1)
        outputs = dict(zip((spec.name for spec in self._signature.outputs), run.outputs, strict=True))
        asked = {output: outputs[output] for output in self._asked}
        return DeviceResult(name, "ok", None, None, info.emulated, run.fallback_layers, seconds, asked)

    def _doubts(self, baseline: DeviceResult, results: Sequence[DeviceResult]) -> Iterator[str]:
        for name, array in baseline.outputs.items():
            is_float = DType.of(array).is_float
            if array.size == 0:
                yield f"the baseline's {name!r} is empty, so a match proves little"
            elif is_float and not np.isfinite(array).any():
                yield f"the baseline's {name!r} is all NaN or infinite, so a match proves little"
            elif is_float and array.size > 1 and not array.any():
                yield f"the baseline's {name!r} is all zeros, so a match proves little"
            elif is_float and self._levels[name] >= noise.QUANTISED and not self._request.tolerance:
                yield f"{name!r} comes through quantised layers, whose noise can hide a fault; triage looks closer"
        if self._expected and (unchecked := [name for name in self._asked if name not in self._expected]):
            yield f"`expected` has no {', '.join(map(repr, unchecked))}, so nothing was compared there"
        for result in results:
            if result.fallback_layers:
                yield f"the reference computed {result.fallback_layers} layers in place of {result.device}"
