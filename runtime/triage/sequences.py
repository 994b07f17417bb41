"""What triage does with a sequence of steps: settles it, cuts it short at the fault, and finds the variable."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from twinfer.runtime.devices.base import State
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff.answers import judge_token
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.prompt import Prompt
from twinfer.runtime.diff.report import PartedVariable, TokenAgreement
from twinfer.runtime.diff.steps import StepPlan
from twinfer.runtime.diff.variables import expose_variables
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Graph
from twinfer.runtime.triage.case import ReferenceCall, ReferenceCase
from twinfer.runtime.triage.rounding import find_unexplained
from twinfer.runtime.triage.subgraphs import SubgraphExtractor
from twinfer.runtime.triage.trials import Failure, TrialRunner


def settle_steps(graph: Graph, plan: StepPlan, deadline: float) -> ReferenceCase:
    """Return the model with all of a plan's steps, which the reference settles."""
    reference, state, calls = ReferenceDevice().compile(graph), State(), list[ReferenceCall]()
    inputs: list[np.ndarray] | None = plan.calls[0]
    while inputs is not None:
        try:
            calls.append(ReferenceCall(inputs, reference.run(inputs, state, deadline).outputs))
        except InputError as error:
            plan.stop_at(len(calls), error)
            break
        inputs = plan.extend(calls[-1].expected)
    return ReferenceCase(graph, calls, is_model=True)


def find_wrong_token(prompt: Prompt, failure: Failure) -> TokenAgreement | None:
    """Return the first token that the device gets wrong by more than a near tie."""
    logits = [port.name for port in failure.case.graph.outputs].index(prompt.logits)
    answer = prompt.read_answer([call.expected[logits] for call in failure.case.calls])
    tokens = (
        judge_token(prompt, answer[: mismatch.call], *failure.sides(mismatch), mismatch.bound)
        for mismatch in failure.mismatches
        if mismatch.output == logits
    )
    return next((token for token in tokens if token.outcome == "wrong"), None)


def cut_short(failure: Failure, last: int | None = None) -> Failure:
    """Drop the steps after the last, which by default is the first that fails by more than rounding."""
    if last is None:
        is_in_doubt = failure.is_wrong and len(failure.case.calls) > 1
        last = (find_unexplained(failure) or failure.mismatches[-1]).call if is_in_doubt else failure.call
    if last == len(failure.case.calls) - 1:
        return failure
    return replace(
        failure,
        case=replace(failure.case, calls=failure.case.calls[: last + 1]),
        mismatches=tuple(mismatch for mismatch in failure.mismatches if mismatch.call <= last),
        outputs=failure.outputs[: last + 1],
    )


def find_variable(runner: TrialRunner, extractor: SubgraphExtractor) -> PartedVariable | None:
    """Run the steps with the variables as outputs. If that mends the fault, ask the device for them."""
    exposed = expose_variables(extractor.graph)
    failure = runner.test(case := extractor.replay(exposed.graph))
    if failure and any(mismatch.output not in exposed.variables for mismatch in failure.mismatches):
        parted = (mismatch for mismatch in failure.mismatches if mismatch.output in exposed.variables)
        return next((PartedVariable(exposed.variables[each.output], each.call) for each in parted), None)

    def agrees(step: int, position: int, array: np.ndarray) -> bool:
        bound = runner.tolerance or case.bound(step, position, array, runner.precision)
        return agree(array, case.calls[step].expected[position], bound)

    found = exposed.find_parted(runner.query_variables(extractor.whole()), agrees)
    return PartedVariable(*found) if found else None
