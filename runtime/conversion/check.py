"""Checks one conversion: runs the IR on the reference, and compares that with the framework."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from twinfer.runtime.conversion import tasks
from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.conversion.tasks import Arrays
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff.bounds import Bound, Tolerance, measure_damage
from twinfer.runtime.diff.compare import Comparison, agree
from twinfer.runtime.diff.deviation import Deviation
from twinfer.runtime.diff.judge import Judge
from twinfer.runtime.diff.report import DeviceResult, status_of
from twinfer.runtime.diff.simulation import Rounding
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError, TwinferError
from twinfer.runtime.graph import Graph
from twinfer.runtime.machine import State
from twinfer.runtime.workers import ModelSource

WRONG = "wrong"
INVALID = "invalid"

_NUDGED_RUNS = 4
_ROUNDING_MARGIN = 4
_FEW_VALUES = 64
_RERUNS_OF_FEW = 12
"""A few random values may well come out the same twice."""


class RandomModelError(TwinferError):
    """The framework gives other outputs on each run, so there is nothing to compare with."""


@dataclass
class ConversionFailure:
    source: SourceFile
    inputs: Arrays
    expected: Arrays
    status: str
    """It is WRONG, INVALID for an IR that refuses the inputs, or else the status of a converter that gave no IR."""
    error: TwinferError | None = None
    converted: ModelSource | None = None
    actual: Arrays = field(default_factory=list)
    mismatches: dict[int, tuple[Comparison, Bound]] = field(default_factory=dict)
    """These go by the output's position."""
    calls: int = 1
    """The outputs are those of the last of so many calls."""

    def is_mended_in(self, outputs: Sequence[np.ndarray]) -> bool:
        """Tell whether other outputs agree with the framework's wherever the reference's do not."""
        return self._agree(outputs, self.expected)

    def is_repeated_in(self, outputs: Sequence[np.ndarray]) -> bool:
        """Tell whether other outputs are wrong in the way that the reference's are."""
        return bool(self.actual) and self._agree(outputs, self.actual) and not self.is_mended_in(outputs)

    def _agree(self, first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
        bounds = {n: bound for n, (_, bound) in self.mismatches.items()}
        return all(
            agree(first[n], second[n], bounds.get(n, Tolerance(1e-3, 1e-3))) for n in bounds or range(len(first))
        )

    def measure_damage(self, outputs: Sequence[np.ndarray]) -> float:
        """Return how far off the worst of the outputs at fault is. For integers, that is the share that differs."""
        return max(_measure_damage(outputs[n], self.expected[n]) for n in self.mismatches)

    def is_within_rounding(self) -> bool:
        """Tell whether the framework itself is about as far off, once its values are moved by a few ULP."""
        if self.status != WRONG or any(comparison.disagreement for comparison, _ in self.mismatches.values()):
            return False
        damage = self.measure_damage(self.actual)
        for seed in range(_NUDGED_RUNS):
            with contextlib.suppress(TwinferError):
                nudged = self.source.worker.call(tasks.run_nudged, self.source.path, self.inputs, seed)
                if self.measure_damage(nudged) * _ROUNDING_MARGIN >= damage:
                    return True
        return False


def check_conversion(
    source: SourceFile,
    converter: Converter,
    inputs: Arrays,
    tolerance: Tolerance | None = None,
    deadline: float | None = None,
    outputs: Sequence[str] = (),
    calls: int = 1,
) -> ConversionFailure | None:
    """Return how the conversion fails at these outputs, or at any. The framework's own errors are raised.

    If there are several calls, they share their inputs and one state, and the last is compared.
    """

    def run_source() -> Arrays:
        return source.worker.call(tasks.run_source, source.path, inputs, calls)

    expected = run_source()
    converted = source.convert(converter)
    if isinstance(converted, TwinferError):
        return ConversionFailure(source, inputs, expected, status_of(converted), converted)
    graph = converted.read()
    try:
        actual = _run_reference(graph, inputs, calls, deadline)
    except LimitError:
        raise
    except InputError as error:
        return ConversionFailure(source, inputs, expected, INVALID, error, converted)
    names = [port.name for port in graph.outputs]

    def name_outputs(arrays: Arrays, kept: Sequence[str] = ()) -> DeviceResult:
        return DeviceResult(
            "", "ok", outputs={y: x for y, x in zip(names, arrays, strict=True) if y in (kept or names)}
        )

    def simulate(rounding: Rounding | None) -> DeviceResult:
        return name_outputs(_run_reference(rounding.apply(graph), inputs, calls, deadline) if rounding else actual)

    def find_mismatches(sources: Arrays) -> dict[int, tuple[Comparison, Bound]]:
        judged = Judge(graph, sources, tolerance, simulate).judge(name_outputs(actual), name_outputs(expected, outputs))
        return {names.index(c.output): (c, judged.bounds[c.output]) for c in judged.comparisons if not c.match}

    # The diff asks the IR whether a tiny output is only residue. Here the IR is in doubt, so the framework is asked.
    if not (strict := find_mismatches([])):
        return None
    plain = find_mismatches(inputs)
    if not (mismatches := plain or {n: found for n, found in strict.items() if expected[n].any()}):
        return None
    failure = ConversionFailure(source, inputs, expected, WRONG, None, converted, actual, mismatches, calls)
    if not plain and failure.is_within_rounding():
        return None
    reruns = 1 if min(expected[n].size for n in mismatches) > _FEW_VALUES else _RERUNS_OF_FEW
    if not all(failure.is_mended_in(run_source()) for _ in range(reruns)):
        raise RandomModelError(f"{source.framework.name} gives other outputs on each run, as random operators do")
    return failure


def _run_reference(graph: Graph, inputs: Arrays, calls: int, deadline: float | None) -> Arrays:
    reference, state = ReferenceDevice().compile(graph), State()
    return [reference.run(inputs, state, deadline).outputs for _ in range(calls)][-1]


def _measure_damage(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape:
        return math.inf
    if not DType.of(want).is_float:
        return float(np.mean(got != want))
    return math.inf if Deviation(got, want).unlike.any() else measure_damage(got, want)
