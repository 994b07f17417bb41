"""Puts first the fault that the user saw, when a model has several."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from twinfer.runtime.boundary import constant
from twinfer.runtime.devices.base import State
from twinfer.runtime.diff.bounds import RUINED, measure_damage
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.triage.case import simulate, simulate_steps
from twinfer.runtime.triage.locate import Suspects
from twinfer.runtime.triage.trials import Failure

Harm = tuple[float, float]
"""The first figure is the share of the model's wrong elements that a fault accounts for, and the second its damage."""

NO_HARM = (0.0, 0.0)
RUINOUS = (1.0, RUINED)
_ALL_HARM = (1.0, float("inf"))


def measure_harm(suspects: Suspects, whole: Failure, call: int) -> Harm:
    """Give the reference the device's wrong values at these layers alone, and see what reaches this call's outputs."""
    failure = suspects.failure
    if not whole.is_wrong or not failure.is_wrong:
        return _ALL_HARM if (failure.status, failure.signal) == (whole.status, whole.signal) else NO_HARM
    wrong_values = dict(zip(suspects.exposed, failure.outputs[call], strict=False))

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in whole.case.graph.sinks or not wrong_values.keys() & set(node.outputs):
            return None
        own = Node(node.name, node.op, inputs).outputs
        return [
            constant(node.name, wrong_values[old], old.dtype) if old in wrong_values else new
            for old, new in zip(node.outputs, own, strict=True)
        ]

    outputs, state = None, State()
    *earlier, inputs = whole.case.list_inputs(call)
    list(simulate_steps(whole.case.graph, earlier, state=state))
    with contextlib.suppress(TwinferError):
        outputs = simulate(whole.case.graph.rewritten(rule), inputs, state=state)
    if outputs is None:  # the wrong values break the layers after them
        return _ALL_HARM
    shares, damages = [], []
    for mismatch in (mismatch for mismatch in whole.mismatches if mismatch.call == call):
        (actual, expected), spliced = whole.sides(mismatch), outputs[mismatch.output]
        if mismatch.comparison.disagreement or spliced.shape != expected.shape:
            shares.append(float(spliced.shape == actual.shape != expected.shape))
        else:
            seen = mismatches(actual, expected, mismatch.bound)
            shares.append(float(mismatches(spliced, expected, mismatch.bound)[seen].mean()))
            damages.append(measure_damage(spliced, expected))
    return round(sum(shares) / len(shares), 1), max(damages, default=0.0)
