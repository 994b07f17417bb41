"""The triage of a source model, which checks the converter first and the device after it."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinfer.runtime.conversion import tasks
from twinfer.runtime.conversion.bundle import write_bundle
from twinfer.runtime.conversion.check import ConversionFailure, RandomModelError, check_conversion
from twinfer.runtime.conversion.faults import Testimony, describe_fault
from twinfer.runtime.conversion.origins import describe_operator, trace_origins
from twinfer.runtime.conversion.search import Culprits, CutSearch
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.request import REFERENCE, DiffRequest
from twinfer.runtime.diff.sweep import SweptInputs, plan_sweep
from twinfer.runtime.errors import DeadlineError, InputError, TwinferError, UnsupportedError
from twinfer.runtime.frameworks import FRAMEWORKS, TORCH
from twinfer.runtime.graph import Graph
from twinfer.runtime.triage import DEFAULT_BUDGET, Control, Fault, TriageResult, triage
from twinfer.runtime.triage.run import device_of
from twinfer.runtime.triage.trials import BudgetError
from twinfer.runtime.workers import DisposableWorkers

_MOST_REPRODUCERS = 5
_DEVICE_FOLDER = "device"
_SEARCH_SHARE = 0.9


class SourceTriage(NamedTuple):
    result: TriageResult
    graph: Graph
    """The result's layers are those of this converted model. It has only ports if the converter failed."""


def triage_source(
    source: SourceFile,
    request: DiffRequest,
    workers: DisposableWorkers,
    bundle: Path | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    synthetic: bool = False,
    depth: bool = False,
    control: Control | None = None,
) -> SourceTriage:
    """Find out whether the converter or the device is at fault, and where. The options are those of `triage`."""
    started, control = time.monotonic(), control or Control()
    stage = _ConverterStage(source, source.add_examples(request), workers, control, started + budget * _SEARCH_SHARE)
    stage.run(bundle, synthetic)
    result = stage.result
    if result.complete and (not result.faults or any(fault.cancelled_by for fault in result.faults)):
        folder = bundle and (bundle / _DEVICE_FOLDER if result.faults else bundle)
        left = max(budget - (time.monotonic() - started), 0)
        on_device = triage(
            stage.graph, stage.request, workers, folder, budget=left, synthetic=synthetic, depth=depth, control=control
        )
        result = _combine(result, on_device)
    origins = trace_origins(stage.graph, source.outline.operators)
    for fault in result.faults:
        if fault.converter:
            fault.converted_layers = [
                layer for layer, origin in reversed(origins.items()) if origin.name in fault.layers
            ]
        else:
            found = (origins.get(fault.inside[0] if fault.inside else layer) for layer in fault.layers)
            fault.sources = [describe_operator(origin) if origin else None for origin in found]
    return SourceTriage(replace(result, seconds=time.monotonic() - started), stage.graph)


def _combine(converter: TriageResult, device: TriageResult) -> TriageResult:
    """Join the results of the two stages. The converter's faults come first."""
    notes, trials = converter.notes + device.notes, converter.trials + device.trials
    if converter.faults:
        for fault in device.faults:
            fault.reproducer = fault.reproducer and str(Path(_DEVICE_FOLDER, fault.reproducer))
        result = replace(converter, faults=converter.faults + device.faults, computed_in=device.computed_in)
    elif device.faults or device.outlier or not converter.explanation:
        result, notes = device, [*filter(None, [converter.explanation]), *notes]
    else:
        finding = converter.finding if converter.finding == "rounding" else device.finding
        explanation = f"{converter.explanation} {device.explanation}"
        result = replace(device, finding=finding, explanation=explanation, outlier=converter.outlier)
    return replace(result, notes=notes, trials=trials)


class _ConverterStage:
    def __init__(
        self, source: SourceFile, request: DiffRequest, workers: DisposableWorkers, control: Control, deadline: float
    ) -> None:
        self._source, self._workers, self._control, self._deadline = source, workers, control, deadline
        self._device = device = device_of(request)
        if device.family in FRAMEWORKS:
            raise InputError(f"{device} is the baseline of a triage; name the device that is to be compared with it")
        if (baseline := request.resolve_devices()[1]) and baseline.family in FRAMEWORKS:
            source.require_own(baseline)
            request = replace(request, baseline=REFERENCE)
        with workers.lease(device) as worker:
            self.result = TriageResult("none", [], "", worker.describe(device).id + device.suffix)
        self.request = request
        """This is what the triage of the device is to be asked."""
        self._converter = source.choose_converter(device)
        control.worker = source.worker.worker
        control.announce("converting the model", 0)
        self._name = source.worker.call(self._converter.describe)
        self.graph = source.make_guide([self._converter]).read()

    def run(self, bundle: Path | None, synthetic: bool) -> None:
        result, framework = self.result, self._source.framework
        try:
            whole = self._check_whole_model()
        except (RandomModelError, UnsupportedError) as error:
            if isinstance(refusal := self._source.convert(self._converter), TwinferError):
                raise UnsupportedError(f"{self._name} does not convert the model ({refusal}), and {error}") from None
            result.notes.append(f"The conversion was not checked: {error}")
            return
        if not whole:
            result.explanation = f"The IR that {self._name} makes agrees with {framework.name}."
            return
        if whole.calls > 1:
            result.faults.append(replace(describe_fault(Culprits([], whole), self._name), needs=["earlier steps"]))
            result.first_mismatch_step = 1
            result.notes.append("The program changes its buffers. The IR is right on one call, and wrong on a second.")
            self._conclude(whole, saw_rounding=False)
            return
        search = CutSearch(whole, self._converter, self._control, self._deadline, self.request.tolerance)
        try:
            for culprits in search.find():
                self._record(search, culprits, bundle, synthetic)
        except BudgetError:
            result.complete = False
            result.notes.append(
                "The budget ended the search, so there may be fewer operators at fault, or more faults."
            )
            if search.narrowest:
                self._record(search, search.narrowest, None if synthetic else bundle, False)
        result.trials = search.trials + 1
        self._conclude(whole, search.saw_rounding)

    def _check_whole_model(self) -> ConversionFailure | None:
        """Check the conversion on the request's inputs, or on a sweep's until one set fails."""
        source, request = self._source, self.request
        self._control.announce(f"comparing the converted model with {source.framework.name}", 0)
        outputs = [source.signature.outputs[source.signature.output_index(name)].name for name in request.outputs]

        def run_source(inputs: tasks.Arrays) -> tasks.Arrays:
            return source.worker.call(tasks.run_source, source.path, inputs)

        for plan in plan_sweep(self.graph, source.signature, request, run_source):
            if not request.sweep and request.steps is None and not self.graph.sinks:
                self._fix_inputs(plan.name_inputs(0))
            inputs = plan.calls[0]
            check = partial(
                check_conversion, source, self._converter, inputs, request.tolerance, self._deadline, outputs
            )
            try:
                if failure := check() or (check(2) if self._has_state(inputs) else None):
                    if request.sweep:
                        self.result.notes.append(f"The sweep found the difference with {SweptInputs.of(plan)}.")
                    return failure
            except DeadlineError:
                raise DeadlineError("the time was spent before the converted model had been run once") from None
        return None

    def _has_state(self, inputs: tasks.Arrays) -> bool:
        """Tell whether a second call gives other outputs, as it may if a program changes its buffers."""
        if self._source.framework is not TORCH:
            return False
        first, second = (self._source.worker.call(tasks.run_source, self._source.path, inputs, n) for n in (1, 2))
        return not all(map(agree, first, second))

    def _fix_inputs(self, inputs: dict[str, np.ndarray]) -> None:
        """Have the device run the IR just as it was converted, on the inputs that the conversion was checked on."""
        self.request = replace(self.request, inputs=list(inputs.items()), shapes={})
        if not isinstance(converted := self._source.convert(self._converter), TwinferError):
            self.graph = converted.read()

    def _record(self, search: CutSearch, culprits: Culprits, bundle: Path | None, synthetic: bool) -> None:
        result, failure = self.result, culprits.failure
        fault = describe_fault(culprits, self._name)
        if same := next((f for f in result.faults if (f.ops[:1], f.cause) == (fault.ops, fault.cause)), None):
            same.layers += fault.layers
            same.ops += fault.ops
            same.sources += fault.sources
            return
        testimony = Testimony.gather(failure, self._converter)
        if testimony.outlier:
            self._clear_converter(fault, testimony)
            return
        if self._is_cancelled(failure):
            fault.cancelled_by = result.device
            fault.explanation += (
                f" Two errors cancel: {result.device} departs from the IR here, and so gives the right values. "
                "A device that follows the IR is wrong."
            )
        result.faults.append(fault)
        count = sum(bool(other.reproducer) for other in result.faults)
        if not bundle or count >= _MOST_REPRODUCERS:
            return
        if not testimony.shown_by:
            result.notes.append(f"OpenVINO alone cannot show the fault of {fault.ops[0]}, so it has no reproducer.")
        elif shown := search.disguise(culprits) if synthetic else failure:
            fault.reproducer = f"fault{count + 1}" if count else "."
            write_bundle(bundle / fault.reproducer, fault, shown, testimony.shown_by)
        else:
            result.notes.append("A fault could not be shown with synthetic weights and names, so it has no reproducer.")

    def _clear_converter(self, fault: Fault, testimony: Testimony) -> None:
        result, framework = self.result, self._source.framework.name
        witness = (
            f"ONNX's own reference implementation agrees with the IR, so {framework} is the wrong side"
            if testimony.outlier == "baseline"
            else f"OpenVINO runs that IR as {framework} does, so twinfer's reference is the wrong side"
        )
        if not result.outlier:
            result.outlier = testimony.outlier
            result.explanation = (
                f"On the reference, the IR differs from {framework} at {fault.sources[0]}. But {witness}."
            )

    def _is_cancelled(self, failure: ConversionFailure) -> bool:
        """Tell whether the device under test gives the framework's result from the wrong IR."""
        if not failure.converted or not failure.mismatches:
            return False
        with contextlib.suppress(TwinferError), self._workers.lease(self._device) as worker:
            run = worker.run(self._device, failure.converted, failure.inputs, self.request.timeout)
            worker.unload(failure.converted)
            return failure.is_mended_in(run.outputs)
        return False

    def _conclude(self, whole: ConversionFailure, saw_rounding: bool) -> None:
        result, framework = self.result, self._source.framework.name
        if not result.faults and not result.outlier:
            if whole.converted and (saw_rounding or whole.is_within_rounding()):
                result.finding = "rounding"
                result.explanation = (
                    f"The IR's outputs differ from those of {framework}, but so do its own once each value is moved "
                    "by a few ULP: the model magnifies rounding."
                )
                return
            result.faults.append(describe_fault(Culprits([], whole), self._name))
            if result.complete:
                result.notes.append(
                    "No cut of the source graph shows the fault, so only the whole model reproduces it."
                )
        if result.faults:
            result.notes += filter(None, [result.explanation])
            result.finding, result.explanation, result.outlier = "conversion", result.faults[0].explanation, None
            result.layers = list(dict.fromkeys(name for fault in result.faults for name in fault.layers))
