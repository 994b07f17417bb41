"""Judges devices' outputs on one set of inputs, under bounds that come from the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.diff import noise
from twinfer.runtime.diff.bounds import Bound, Tolerance
from twinfer.runtime.diff.calibration import Calibration
from twinfer.runtime.diff.compare import Comparison, agree, compare
from twinfer.runtime.diff.figures import add_figures, holds_scores
from twinfer.runtime.diff.report import DeviceResult, StepAgreement
from twinfer.runtime.diff.simulation import Rounding
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Graph

RunReference = Callable[[Rounding | None], DeviceResult]
"""It runs the reference on the inputs, exactly or under a way of rounding, and gives every output."""


class Judge:
    def __init__(
        self, graph: Graph, inputs: Sequence[np.ndarray], tolerance: Tolerance | None, run_reference: RunReference
    ) -> None:
        self._inputs, self._tolerance, self._run_reference = inputs, tolerance, run_reference
        self._ports = {port.name: port for port in graph.outputs}
        levels = noise.levels(graph)
        self.levels = {port.name: levels[port.value] for port in graph.outputs}
        self._calibration = Calibration(self._simulate, lambda: self._simulate(None))

    def judge(self, result: DeviceResult, baseline: DeviceResult) -> DeviceResult:
        """Return the result with a comparison for each of the baseline's outputs."""
        bounds = {name: self.bound(name, result, baseline) for name in baseline.outputs}
        comparisons = []
        for name, bound in bounds.items():
            sides = result.outputs[name], baseline.outputs[name]
            comparisons.append(
                add_figures(compare(name, *sides, bound), *sides, bound, holds_scores(self._ports[name]))
            )
        return replace(result, comparisons=tuple(comparisons), bounds=bounds)

    def agrees(self, result: DeviceResult, baseline: DeviceResult, names: Sequence[str]) -> bool:
        """Tell whether these outputs of the result match the baseline's."""
        return all(agree(result.outputs[n], baseline.outputs[n], self.bound(n, result, baseline)) for n in names)

    def measure(self, result: DeviceResult, baseline: DeviceResult) -> StepAgreement:
        """Return in brief how the result agrees with the baseline."""
        bounds = {name: self.bound(name, result, baseline) for name in baseline.outputs}
        found = [compare(name, result.outputs[name], baseline.outputs[name], bounds[name]) for name in bounds]
        worst = max(found, key=lambda c: (not c.match, c.relative_error or 0), default=Comparison("", True, 0, 0))
        return StepAgreement(result.step, worst.match, worst.relative_error, worst.healthy_error)

    def bound(self, name: str, result: DeviceResult, baseline: DeviceResult) -> Bound:
        """Return the bound that one output of the result is held to."""
        if self._tolerance:
            return self._tolerance
        coarsest = max(result.precision, baseline.precision, key=noise.precision_level)
        expected = baseline.outputs[name]
        fixed = noise.noise_for(expected, max(self.levels[name], noise.precision_level(coarsest)), self._inputs)
        sides = 2 if noise.narrow_precision(coarsest) and result.precision == baseline.precision else 1
        position = list(self._ports).index(name)
        return self._calibration.bound(position, result.outputs[name], expected, fixed, coarsest, sides=sides)

    def _simulate(self, rounding: Rounding | None) -> list[np.ndarray] | None:
        with contextlib.suppress(InputError):  # rounding may turn an index or a size into one that is refused
            return list(self._run_reference(rounding).outputs.values()) or None
        return None
