"""Swaps a case's weights and names for synthetic ones, for people who cannot share their model."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.boundary import Constant, constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.graph import ControlFlowOp, Graph, Node, Port, Value
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.shrink import SETTING_SIZE, fails_alike
from twinfer.runtime.triage.trials import Failure, TrialRunner

_ATTEMPTS = 4


def anonymise(runner: TrialRunner, failure: Failure) -> Failure | None:
    """Return the same failure on synthetic values, or None if it does not show without the model's own."""
    case = failure.case
    if any(isinstance(node.op, ControlFlowOp) or Trait.STATEFUL in node.op.traits for node in case.layers):
        return None  # their attributes hold names or weights of their own
    for seed in range(_ATTEMPTS):
        with contextlib.suppress(InputError, ModelError):
            if fails_alike(found := runner.test(_synthesise(case, np.random.default_rng(seed))), failure):
                return found
    return None


def _synthesise(case: ReferenceCase, rng: np.random.Generator) -> ReferenceCase:
    numbers, settled = itertools.count(), set()

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        name = f"{node.op.type_name}_{next(numbers)}"
        if node.name in case.settled:
            settled.add(name)
        if isinstance(node.op, Constant):
            return [constant(name, draw_like(node.op.reference(), node.dtypes[0], rng), node.dtypes[0])]
        return replace(node, name=name, inputs=inputs).outputs

    graph = case.graph.rewritten(rule)
    calls = [
        [draw_like(array, port.value.dtype, rng) for array, port in zip(call.inputs, graph.inputs, strict=True)]
        for call in case.calls
    ]
    inputs = tuple(Port(f"x{n}", port.value) for n, port in enumerate(graph.inputs))
    outputs = tuple(Port(f"y{n}", port.value) for n, port in enumerate(graph.outputs))
    return ReferenceCase.of(Graph(inputs, outputs), *calls, settled=frozenset(settled))


def draw_like(array: np.ndarray, dtype: DType, rng: np.random.Generator) -> np.ndarray:
    """Draw values over the same range. A tensor of a few values is kept: it is likely a shape, an axis or a scale."""
    if dtype is DType.string:
        return np.array([b"w%d" % n for n in range(array.size)], object).reshape(array.shape)
    if array.size <= SETTING_SIZE:
        return array
    if not dtype.is_float:
        return np.asarray(rng.integers(int(array.min()), int(array.max()), array.shape, array.dtype, endpoint=True))
    values = array.astype(np.float64)
    finite = np.isfinite(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0, 0)
    return dtype.cast(np.where(finite, rng.uniform(low / 2, high / 2, array.shape) * 2, values))
