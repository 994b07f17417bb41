"""Settles the inputs of each step in a sequence of calls that share one state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.diff.generate import Trial, Variation, draw_inputs
from twinfer.runtime.diff.request import MAX_STEPS, DiffRequest, Step, Tensors
from twinfer.runtime.diff.roles import InputRoles
from twinfer.runtime.diff.values import InputSampler
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.graph import Graph

DEFAULT_STEPS = 16


class StepPlan:
    """The calls of one diff or triage. They are settled one by one as the baseline runs, and then replayed."""

    def __init__(
        self, graph: Graph, signature: Signature, request: DiffRequest, trial: Trial, variation: Variation | None = None
    ) -> None:
        self._graph, self._signature, self._request = graph, signature, request
        self._roles = InputRoles(graph)
        self._done: list[Step] = []
        self._steps = request.steps
        if self._steps is None:
            self._steps = DEFAULT_STEPS if signature.stateful and not request.inputs and not request.expected else 1
        self.variation = variation
        self._shared, shapes = request.given(signature)
        if (own := self._ask()) is None:
            raise InputError("there are no steps to take")
        given = self._shared | signature.given(own)
        first, self._style, self.padding = draw_inputs(graph, given, shapes, request.seed, trial, variation)
        self.calls = [first]
        """These are the inputs of the steps so far, each in the model's order."""
        self.generated = tuple(spec.name for n, spec in enumerate(signature.inputs) if n not in given)
        """These inputs of the first step were made up."""
        self._refusal: str | None = None

    @property
    def is_single(self) -> bool:
        return self._steps == 1 or (isinstance(self._steps, Sequence) and len(self._steps) == 1)

    def name_inputs(self, step: int) -> dict[str, np.ndarray]:
        return {spec.name: array for spec, array in zip(self._signature.inputs, self.calls[step], strict=True)}

    def extend(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Take the baseline's outputs for the latest step. Return the next step's inputs, or None at the end."""
        named = {spec.name: array for spec, array in zip(self._signature.outputs, outputs, strict=True)}
        self._done.append(Step(self.name_inputs(-1), named))
        if (own := self._ask()) is None:
            return None
        if len(self.calls) >= MAX_STEPS:
            raise LimitError(f"a sequence has at most {MAX_STEPS} steps")
        try:
            inputs = self._complete(self._signature.given(own))
            for spec, array in zip(self._signature.inputs, inputs, strict=True):
                spec.check_shape(array.shape)
        except InputError as error:
            self.stop_at(len(self.calls), error)
            return None
        self.calls.append(inputs)
        return inputs

    def may_stop_at(self, step: int) -> bool:
        """Tell whether nobody has asked for this step."""
        return step > 0 and (self._request.steps is None or self.variation is not None)

    def stop_at(self, step: int, error: InputError) -> None:
        """End the sequence before a step that the model refuses, as when its cache is full, or raise the error."""
        if not self.may_stop_at(step):
            raise InputError(f"step {step}: {error}") if step else error
        del self.calls[step:]
        self._refusal = f"the sequence ends before step {step}, whose generated inputs the model refuses: {error}"

    def doubt(self) -> Iterator[str]:
        """Yield what the settled steps leave untested."""
        if self._refusal:
            yield self._refusal
        elif self._signature.stateful and len(self.calls) == 1:
            yield "the model has state, and one call does not show how it is carried on; ask for `steps`"

    def _ask(self) -> Tensors | None:
        """Return what the caller gives for the next step, or None if there is no further step."""
        steps, number = self._steps, len(self._done)
        if isinstance(steps, int):
            return () if number < steps else None
        if isinstance(steps, Sequence):
            return steps[number] if number < len(steps) else None
        assert steps
        return steps(self._done)

    def _complete(self, own: dict[int, np.ndarray]) -> list[np.ndarray]:
        previous, roles = self.calls[-1], self._roles
        advancing = roles.find_advancing(previous)
        given = {n: array for n, array in self._shared.items() if n not in advancing} | own
        rng = np.random.default_rng([self._request.seed, len(previous), len(self.calls)])
        drawn = [
            given[n] if n in given else self._sampler.draw(port, shape, self._style, rng)
            for n, (port, shape) in enumerate(
                zip(self._graph.inputs, roles.choose_shapes(previous, given), strict=True)
            )
        ]
        if self.variation:  # beams are reordered, as in a beam search
            for n in (n for n in roles.beams if n not in given):
                given[n] = drawn[n] = rng.integers(0, len(previous[n]), drawn[n].shape).astype(drawn[n].dtype)
        return roles.advance(previous, drawn, given)

    @cached_property
    def _sampler(self) -> InputSampler:
        return InputSampler(self._graph, infer(self._graph, [array.shape for array in self.calls[0]]))
