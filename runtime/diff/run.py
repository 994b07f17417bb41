"""Runs a diff: settles the inputs, runs each device, has its outputs judged, and says what the verdict is worth."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import caveats
from twinfer.runtime.diff.execution import DeviceRunner
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.diff.judge import Judge
from twinfer.runtime.diff.report import EXPECTED, DeviceResult, DiffReport
from twinfer.runtime.diff.request import REFERENCE, DiffRequest
from twinfer.runtime.diff.simulation import RoundedModel, Rounding
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Graph
from twinfer.runtime.workers import DisposableWorkers, ModelSource

_REFERENCE_ID = DeviceId.parse(REFERENCE)


def diff(
    model: ModelSource,
    request: DiffRequest,
    workers: DisposableWorkers,
    progress: Progress | None = None,
    signature: Signature | None = None,
) -> DiffReport:
    """Compare the devices, and raise InputError for a bad request. Whatever the devices do is in the report."""
    graph = model.read()
    signature = signature or Signature.of(graph)
    runner = DeviceRunner(workers, [spec.name for spec in signature.outputs], request.timeout, progress)
    return _Diff(model, graph, signature, request, runner).report()


class _Diff:
    def __init__(
        self, model: ModelSource, graph: Graph, signature: Signature, request: DiffRequest, runner: DeviceRunner
    ) -> None:
        self._model = model
        self._graph = graph
        self._signature = signature
        self._request = request
        self._runner = runner
        self._expected = {self._name_output(name): array for name, array in request.expected}
        if len(self._expected) < len(request.expected):
            raise InputError("an output is given twice in `expected`")
        self._asked = [*map(self._name_output, request.outputs)] or [spec.name for spec in signature.outputs]
        if self._expected and not self._expected.keys() & set(self._asked):
            raise InputError("`expected` holds none of the outputs that were asked for")
        self._tested, self._baseline_id = request.resolve_devices()
        self._last_reference: tuple[list[np.ndarray], DeviceResult] | None = None

    def report(self) -> DiffReport:
        given, shapes = self._request.given(self._signature)
        inputs = generate(
            self._graph, given, shapes, self._request.seed, lambda x: list(self._run_reference(x).outputs.values())
        )
        judge = Judge(self._graph, inputs, self._request.tolerance, lambda way: self._run_reference(inputs, way))
        baseline = self._run_baseline(inputs)
        results = [self._test(name, inputs, baseline, judge) for name in self._tested]
        named = {spec.name: array for spec, array in zip(self._signature.inputs, inputs, strict=True)}
        generated = tuple(name for index, name in enumerate(named) if index not in given)
        void = self._explain_void(inputs, baseline, results, bool(generated))
        warnings = [
            *caveats.doubt_baseline(baseline, {} if self._request.tolerance else judge.levels),
            *self._doubt_request(bool(generated)),
            *([f"nothing was compared: {void}"] if void else []),
            *self._arbitrate(inputs, baseline, results, judge),
        ]
        if self._baseline_id not in self._tested.values():
            results.append(baseline)
        devices = results[:-1] if self._expected else results
        warnings += [doubt for result in devices for doubt in caveats.doubt_device(result)]
        return DiffReport(baseline.device, tuple(results), named, generated, tuple(warnings), bool(void))

    def _name_output(self, name: str) -> str:
        return self._signature.outputs[self._signature.output_index(name)].name

    def _run_reference(self, inputs: list[np.ndarray], rounding: Rounding | None = None) -> DeviceResult:
        """Return all of the reference's outputs. Its last exact run is remembered."""
        if rounding:
            return self._runner.run("measuring rounding", _REFERENCE_ID, RoundedModel(self._model, rounding), inputs)
        if not self._last_reference or self._last_reference[0] is not inputs:
            self._last_reference = inputs, self._runner.run(REFERENCE, _REFERENCE_ID, self._model, inputs)
        return self._last_reference[1]

    def _run(self, name: str, device: DeviceId, inputs: list[np.ndarray]) -> DeviceResult:
        is_reference = device == _REFERENCE_ID
        result = self._run_reference(inputs) if is_reference else self._runner.run(name, device, self._model, inputs)
        return replace(result, device=name, outputs={y: result.outputs[y] for y in self._asked if result.outputs})

    def _run_baseline(self, inputs: list[np.ndarray]) -> DeviceResult:
        if self._baseline_id:
            return self._run(self._request.baseline, self._baseline_id, inputs)
        return DeviceResult(EXPECTED, "ok", outputs={y: self._expected[y] for y in self._asked if y in self._expected})

    def _test(self, name: str, inputs: list[np.ndarray], baseline: DeviceResult, judge: Judge) -> DeviceResult:
        if self._tested[name] == self._baseline_id:
            return replace(baseline, device=name)
        result = self._run(name, self._tested[name], inputs)
        return judge.judge(result, baseline) if result.status == "ok" else result

    def _explain_void(
        self, inputs: list[np.ndarray], baseline: DeviceResult, results: Sequence[DeviceResult], is_generated: bool
    ) -> str | None:
        """Return why there is no evidence for a match although every device ran, or None if there is some."""
        if any(result.status != "ok" for result in (baseline, *results)):
            return None
        if not baseline.outputs:
            return "the model has no outputs"
        if set(self._tested.values()) == {self._baseline_id}:
            return None if self._baseline_id == _REFERENCE_ID else "the only device is the baseline itself"
        if is_generated and caveats.holds_nothing(self._graph, inputs, baseline.outputs):
            return "the generated inputs leave every output empty or NaN; give inputs of your own"
        return None

    def _doubt_request(self, is_generated: bool) -> Iterator[str]:
        if set(self._tested.values()) == {self._baseline_id} == {_REFERENCE_ID}:
            yield "only the reference ran, which is right by definition; no other device was compared"
        if self._expected and is_generated:
            yield "`expected` is compared with the outputs for generated inputs"
        if self._expected and (unchecked := [name for name in self._asked if name not in self._expected]):
            yield f"`expected` has no {', '.join(map(repr, unchecked))}, so nothing was compared there"

    def _arbitrate(
        self, inputs: list[np.ndarray], baseline: DeviceResult, results: Sequence[DeviceResult], judge: Judge
    ) -> Iterator[str]:
        """Where a device differs from a baseline other than the reference, say if the reference differs from it too."""
        disputes = [(r, names) for r in results if (names := [c.output for c in r.comparisons if not c.match])]
        if not disputes or self._baseline_id == _REFERENCE_ID:
            return
        with contextlib.suppress(InputError):
            if (reference := self._run_reference(inputs)).status != "ok":
                return
            label = "`expected`" if self._expected else f"the baseline {baseline.device}"
            for result, names in disputes:
                if judge.agrees(baseline, reference, names):
                    continue
                if judge.agrees(result, reference, names):
                    yield f"{label} is the wrong side: it differs from the reference, and {result.device} does not"
                else:
                    yield f"both {label} and {result.device} differ from the reference"
