"""The shapes and masks that a sweep tries: those at which tiling, vector tails and padding tend to go wrong."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.diff.generate import Trial, Variation, draw_inputs
from twinfer.runtime.diff.noise import varying
from twinfer.runtime.diff.request import DiffRequest
from twinfer.runtime.diff.roles import Padding
from twinfer.runtime.diff.sizes import Start
from twinfer.runtime.diff.steps import StepPlan
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.graph import Graph

NOTHING_TO_VARY = "the sweep found no other shape or mask to try: they are fixed, given, refused or too large"

_VARIATIONS = (
    Variation(Start(length=1, side=31, batch=1)),
    Variation(Start(length=7, side=33, batch=3)),
    Variation(Start(length=7, side=33, batch=3), "right"),
    Variation(Start(length=17, side=65, batch=2), "left"),
    Variation(Start(length=33, side=47, batch=5), "right"),
    Variation(Start(length=64, side=64, batch=8)),
    Variation(Start(length=3, side=32, batch=17)),
    Variation(Start(length=129, side=223, batch=1)),
    Variation(Start(length=257, side=256, batch=2), "right"),
    Variation(Start(length=2, side=32, batch=65)),
    Variation(Start(length=511, side=321, batch=1)),
    Variation(Start(length=1025, side=513, batch=1)),
    Variation(Start(length=4099, side=640, batch=1)),
)
_LARGEST_TENSOR = 1 << 24
"""Shapes that lead to a tensor of more elements are left out, as the reference would take minutes."""


@dataclass(frozen=True)
class SweptInputs:
    """One set of inputs that a sweep has tried."""

    shapes: dict[str, list[int]]
    padding: Padding | None = None
    """The masks were padded on this side."""

    @staticmethod
    def of(plan: StepPlan) -> SweptInputs:
        inputs = plan.name_inputs(0)
        shapes = {name: list(inputs[name].shape) for name in plan.generated}
        return SweptInputs(shapes, plan.padding)

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {shape}" for name, shape in self.shapes.items())
        return f"{shapes}, padded on the {self.padding}" if self.padding else shapes


def plan_sweep(graph: Graph, signature: Signature, request: DiffRequest, trial: Trial) -> Iterator[StepPlan]:
    """Yield the plan for the usual inputs, and for a sweep then each other one that the model accepts."""
    usual = StepPlan(graph, signature, request, trial)
    yield usual
    if not request.sweep:
        return
    first = usual.calls[0]
    given = {n: first[n] for n, spec in enumerate(signature.inputs) if spec.name not in usual.generated}
    shapes, seen = request.given(signature)[1], {(_list_shapes(first), usual.padding)}
    for variation in _VARIATIONS:
        plan = None
        with contextlib.suppress(InputError, LimitError):
            inputs, _, padding = draw_inputs(graph, given, shapes, request.seed, None, variation)
            if (key := (_list_shapes(inputs), padding)) not in seen and _is_affordable(graph, key[0]):
                seen.add(key)
                plan = StepPlan(graph, signature, request, trial, variation)
        if plan:
            yield plan


def _list_shapes(inputs: Sequence[np.ndarray]) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in inputs)


def _is_affordable(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> bool:
    inferred = infer(graph, shapes)
    found = (inferred.declared(value) or () for node in varying(graph) for value in node.outputs)
    return all(math.prod(dim for dim in shape if isinstance(dim, int)) <= _LARGEST_TENSOR for shape in found)
