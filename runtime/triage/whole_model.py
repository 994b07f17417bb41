"""The first stage of a triage: runs the whole model, on the inputs that show a fault if any do."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.signature import Signature, admits
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff.prompt import prompt_of
from twinfer.runtime.diff.request import REFERENCE, DiffRequest
from twinfer.runtime.diff.steps import StepPlan
from twinfer.runtime.diff.sweep import NOTHING_TO_VARY, SweptInputs, plan_sweep
from twinfer.runtime.errors import DeadlineError, InputError
from twinfer.runtime.graph import Extent, Graph
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.outlier import Dissent, check_baseline, check_expected
from twinfer.runtime.triage.result import TriageResult
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.sequences import cut_short, find_wrong_token, settle_steps
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import BudgetError, Failure, TrialRunner
from twinfer.runtime.wording import count_of


class _Attempt(NamedTuple):
    plan: StepPlan
    whole: ReferenceCase
    extractor: SubgraphExtractor | None
    """A sequence has none yet, as only the steps up to its fault are worth keeping."""


def _as_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


class WholeModel:
    def __init__(self, runner: TrialRunner, graph: Graph, request: DiffRequest, result: TriageResult) -> None:
        """What the runs show is added to `result`."""
        self._runner = runner
        self._request = request
        self._result = result
        self._signature = Signature.of(graph)
        asked = dict.fromkeys(map(self._signature.output_index, request.outputs))
        self._asked = list(asked or range(len(graph.outputs)))
        graph = prompt.trim_graph(graph) if (prompt := prompt_of(request)) else graph
        self.graph = replace(graph, outputs=tuple(graph.outputs[n] for n in asked)) if asked else graph
        """It has only the outputs that were asked for."""
        baseline = request.resolve_devices()[1]
        self.baseline = baseline if str(baseline) != REFERENCE and baseline != runner.device else None
        """This is the user's baseline, if it is a device other than the reference and the one under test."""
        self.failure: Failure | None = None
        self.dissent: Dissent | None = None

    def run(self) -> SubgraphExtractor:
        """Run the whole model. If it is right, try it once more after a call of other shapes and values."""
        runner, graph = self._runner, self.graph
        plan, whole, extractor = self._find_failing_inputs()
        if runner.precision and (runner.device.precision or "f32") not in (runner.precision, "default"):
            self._result.notes.append(f"The device really computed in {runner.precision}, and was judged as that.")
        if runner.fallback_layers:
            self._result.notes.append(
                f"The reference computed {count_of(runner.fallback_layers, 'layer')} in the device's place."
            )
        for doubt in plan.doubt():
            self._result.notes.append(_as_sentence(doubt))
        if self.failure and self.failure.is_wrong:
            self._result.first_mismatch_step = self.failure.call
        self.dissent = self._check_other_side(whole)
        if extractor is None:
            return self._extract_steps(whole)
        inputs = plan.calls[0]
        if not (self.failure or graph.sinks or extractor.segments()) and (earlier := self._other_inputs(inputs)):
            with contextlib.suppress(InputError, BudgetError, DeadlineError):
                self.failure = runner.test(
                    ReferenceCase(graph, [*ReferenceCase.of(graph, earlier).calls, *whole.calls])
                )
            if self.failure and is_rounding(self.failure):  # on inputs that the user did not ask about
                self.failure = None
            if self.failure:
                self._result.notes.append(
                    "These inputs alone are right. The fault showed once another call was made first."
                )
                return SubgraphExtractor(graph, [earlier, inputs], runner.deadline)
        return extractor

    def _find_failing_inputs(self) -> _Attempt:
        """Run the model on its inputs, or on a sweep's until one set fails. If none does, return the first."""
        runner, graph = self._runner, self.graph
        runner.announce("running the reference")
        reference = ReferenceDevice().compile(graph)
        signature = replace(self._signature, outputs=tuple(self._signature.outputs[n] for n in self._asked))
        plans = plan_sweep(graph, signature, self._request, lambda x: reference.run(x, None, runner.deadline).outputs)
        usual, tried = self._attempt(next(plans)), 1
        for plan in () if self.failure else plans:
            attempt, tried = self._attempt(plan), tried + 1
            if self.failure:
                self._result.notes.append(
                    f"The sweep found the fault with {SweptInputs.of(plan)}, after {tried - 1} that matched."
                )
                return attempt
        if self._request.sweep and not self.failure:
            self._result.notes.append(
                f"The sweep tried {tried} sets of inputs." if tried > 1 else _as_sentence(NOTHING_TO_VARY)
            )
        return usual

    def _attempt(self, plan: StepPlan) -> _Attempt:
        runner = self._runner
        extractor = SubgraphExtractor(self.graph, plan.calls, runner.deadline) if plan.is_single else None
        whole = extractor.whole(is_model=True) if extractor else settle_steps(self.graph, plan, runner.deadline)
        runner.announce("running the model")
        self.failure = runner.test(whole)
        self._result.computed_in = runner.precision
        return _Attempt(plan, whole, extractor)

    def _extract_steps(self, whole: ReferenceCase) -> SubgraphExtractor:
        """Return the values of the steps that the search needs. In a quantised model, those are all of them."""
        if self.failure:
            self._result.notes.append(
                f"The model first fails at step {self.failure.call} of {len(whole.calls)}, counted from 0."
            )
            if prompt := prompt_of(self._request):
                self._result.wrong_token = find_wrong_token(prompt, self.failure)
            token = self._result.wrong_token
            self.failure = cut_short(self.failure, token.position if token else None)
            calls = self.failure.case.calls
        else:
            is_quantised = any(Trait.QUANTISES in node.op.traits for node in whole.layers)
            calls = whole.calls if is_quantised else whole.calls[:1]
        return SubgraphExtractor(self.graph, [call.inputs for call in calls], self._runner.deadline)

    def _check_other_side(self, whole: ReferenceCase) -> Dissent | None:
        """Check what the user compared the device with, straight after the device's own run."""
        if self.baseline:
            return check_baseline(self._runner, self.baseline, whole, self.failure is None)
        specs = self._signature.outputs
        named = {specs[self._signature.output_index(name)].name: array for name, array in self._request.expected}
        expected = {n: named[port.name] for n, port in enumerate(self.graph.outputs) if port.name in named}
        return check_expected(self._runner, whole, expected, self.failure)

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
