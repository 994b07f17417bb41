"""One triage, from the request to the result and the bundle."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinfer.runtime.analysis.signature import Signature, admits
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff import DiffRequest, compare
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.graph import Extent, Graph, Node, Value
from twinfer.runtime.triage.anonymise import anonymise
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.depth import measure
from twinfer.runtime.triage.faults import describe, examine, reproduce
from twinfer.runtime.triage.locate import Locator, Suspects
from twinfer.runtime.triage.result import DepthPoint, Fault, PrecisionAdvice, TriageResult
from twinfer.runtime.triage.shrink import shrink
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import BudgetError, Control, Failure, TrialRunner
from twinfer.runtime.workers import DisposableWorkers

DEFAULT_BUDGET = 900.0
DEFAULT_TIMEOUT = 180.0

_MOST_REPRODUCERS = 5
_SEARCH_SHARE = 0.8
"""The search may take this share of the budget. The rest is kept for shrinking."""
_CLEAN = {
    "none": "The device agrees with the reference.",
    "rounding": "The outputs differ, but each step is within its bound: the error only accumulates.",
}


def device_of(request: DiffRequest) -> DeviceId:
    if len(request.devices) != 1:
        raise InputError(f"triage takes one device, not {len(request.devices)}")
    if str(DeviceId.parse(request.baseline)) != "REF":
        raise InputError("triage needs every layer's values, so its baseline is always REF")
    return DeviceId.parse(request.devices[0])


def triage(
    graph: Graph,
    request: DiffRequest,
    workers: DisposableWorkers,
    bundle: Path | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    synthetic: bool = False,
    depth: bool = False,
    control: Control | None = None,
) -> TriageResult:
    """Run a triage, and write its reproducers to `bundle`. The request's timeout is for one trial on the device."""
    started = time.monotonic()
    with TrialRunner.open(
        workers, device_of(request), control or Control(), budget * _SEARCH_SHARE, request.timeout
    ) as runner:
        runner.tolerance = request.tolerance
        work = _Triage(runner, graph, request)
        work.search()
        runner.deadline += budget * (1 - _SEARCH_SHARE)
        work.advise()
        if bundle:
            work.write_reproducers(bundle, synthetic)
        points = work.depth() if depth else []
        return replace(work.result(), depth=points, seconds=time.monotonic() - started)


class _Triage:
    def __init__(self, runner: TrialRunner, graph: Graph, request: DiffRequest) -> None:
        self._runner, self._request, self._signature = runner, request, Signature.of(graph)
        asked = dict.fromkeys(map(self._signature.output_index, request.outputs))
        self._graph = replace(graph, outputs=tuple(graph.outputs[n] for n in asked)) if asked else graph
        self._found: list[tuple[Fault, Failure]] = []
        self._whole: Failure | None = None
        self._extractor: SubgraphExtractor | None = None
        self._notes: list[str] = []
        self._advice: PrecisionAdvice | None = None
        self._complete, self._rounds = True, False

    def search(self) -> None:
        runner, locator = self._runner, None
        try:
            extractor = self._extractor = self._first_look()
            locator = Locator(runner, extractor)
            runner.announce("locating")
            for suspects in locator.faults(self._whole):
                self._record(suspects)
                examine(runner, *self._found[-1])
            self._rounds = locator.saw_rounding
            if (
                self._whole and not self._found and not self._rounds
            ):  # no layer is needed: a result passed straight through
                self._record(Suspects(extractor.layers(), self._whole, []))
        except (BudgetError, DeadlineError):
            if not runner.trials or (locator is None and not self._whole):
                raise DeadlineError("the budget was spent before the device had run the model once") from None
            self._complete = False
            self._notes.append("The budget ended the search, so there may be fewer layers at fault, or more faults.")
            if locator and locator.narrowest:
                self._record(locator.narrowest)
            elif self._whole and not self._found:
                self._record(Suspects(self._whole.case.layers, self._whole, []))

    def _first_look(self) -> SubgraphExtractor:
        """Run the whole model. If it is right, try it once more after a call of other shapes and values."""
        runner, graph = self._runner, self._graph
        runner.announce("running the reference")
        reference = ReferenceDevice().compile(graph)
        given, shapes = self._request.given(self._signature)
        inputs = generate(
            graph, given, shapes, self._request.seed, lambda x: reference.run(x, None, runner.deadline).outputs
        )
        extractor = SubgraphExtractor(graph, [inputs], runner.deadline)
        self._check_expected(whole := extractor.whole())
        runner.announce("running the model")
        self._whole = runner.test(whole)
        if runner.fallback_layers:
            self._notes.append(f"The reference computed {runner.fallback_layers} layers in the device's place.")
        if self._whole is None and not extractor.segments() and (earlier := self._other_inputs(inputs)):
            with contextlib.suppress(InputError, BudgetError, DeadlineError):
                self._whole = runner.test(ReferenceCase(graph, [*ReferenceCase.of(graph, earlier).calls, *whole.calls]))
            if self._whole:
                self._notes.append("These inputs alone are right. The fault showed once another call was made first.")
                return SubgraphExtractor(graph, [earlier, inputs], runner.deadline)
        return extractor

    def _other_inputs(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Return inputs with one more in each dynamic batch. Integers are repeated, so as to stay the caller's own."""
        others = []
        for spec, array in zip(self._signature.inputs, inputs, strict=True):
            first = spec.shape[0] if spec.shape else None
            grows = isinstance(first, Extent) and admits(first, len(array) + 1)
            other = np.concatenate([array, array[:1]]) if grows else array
            flipped = spec.dtype.is_float and other.size > 8
            others.append(np.flip(other).copy() if flipped else other)
        return others if any(a is not b for a, b in zip(others, inputs, strict=True)) else None

    def _check_expected(self, whole: ReferenceCase) -> None:
        positions = {port.name: n for n, port in enumerate(self._graph.outputs)}
        for name, array in self._request.expected:
            n = positions.get(self._signature.outputs[self._signature.output_index(name)].name)
            if n is not None:
                bound = self._runner.tolerance or whole.noise(whole.calls[0], n, None)
                if not compare(name, whole.calls[0].expected[n], array, bound).match:
                    self._notes.append(
                        f"The reference itself differs from `expected` at {name!r}; it was the baseline."
                    )

    def _record(self, suspects: Suspects) -> None:
        self._found.append((describe(suspects.layers, suspects.failure), suspects.failure))

    def advise(self) -> None:
        if not self._runner.device.precision:
            return
        order = {node.name: number for number, node in enumerate(self._graph.nodes)}
        faults = [fault for fault, _ in self._found if "reduced precision" in fault.needs]
        faults.sort(key=lambda fault: order[fault.layers[0]] if fault.layers else 0)
        overflows = (fault.layers[0] for fault in faults if fault.layers and fault.cause in ("overflow", "nan_made"))
        self._advice = advice = PrecisionAdvice(
            next(overflows, None), [name for fault in faults for name in fault.layers]
        )

        def marked(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
            return replace(node, inputs=inputs, precise=True).outputs if node.name in advice.keep_in_f32 else None

        if advice.keep_in_f32 and self._whole:
            with contextlib.suppress(BudgetError):
                advice.mends = not self._runner.test(replace(self._whole.case, graph=self._graph.rewritten(marked)))

    def write_reproducers(self, bundle: Path, synthetic: bool) -> None:
        """Write one reproducer for each kind of fault, however many layers have it."""
        runner, places = self._runner, dict[object, str]()
        for fault, failure in self._found:
            kind = (*fault.ops, fault.cause)
            if kind not in places and len(places) < _MOST_REPRODUCERS:
                runner.announce("shrinking")
                if source := self._shareable(failure) if synthetic else failure:
                    places[kind] = f"fault{len(places) + 1}" if places else "."
                    reproduce(runner, fault, shrink(runner, source), bundle / places[kind])
            fault.reproducer = places.get(kind)

    def _shareable(self, failure: Failure) -> Failure | None:
        with contextlib.suppress(BudgetError):
            if found := anonymise(self._runner, failure):
                return found
        self._notes.append("A fault could not be shown with synthetic weights and names, so it has no reproducer.")
        return None

    def depth(self) -> list[DepthPoint]:
        if self._extractor and (self._whole is None or self._whole.is_wrong):
            self._runner.announce("measuring the error along the depth")
            with contextlib.suppress(BudgetError):
                return measure(self._runner, self._extractor, [fault for fault, _ in self._found])
        return []

    def result(self) -> TriageResult:
        runner, faults = self._runner, [fault for fault, _ in self._found]
        finding = faults[0].finding if faults else "rounding" if self._rounds else "none"
        return TriageResult(
            finding,
            list(dict.fromkeys(name for fault in faults for name in fault.layers)),
            faults[0].explanation if faults else _CLEAN[finding],
            runner.info.id + runner.device.suffix,
            faults,
            self._advice,
            runner.varies,
            self._complete,
            runner.trials,
            notes=self._notes,
        )
