"""Tells rounding from a fault, by asking how far the reference itself moves when each step is a little off.

That covers what no fixed tolerance can: cancellation, long chains, and a value that lands on the other side
of a threshold or a quantiser's step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from twinfer.runtime.devices.base import State
from twinfer.runtime.devices.reference import ReferenceMachine
from twinfer.runtime.diff import noise
from twinfer.runtime.diff.bounds import MeasuredNoise
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.diff.deviation import rms
from twinfer.runtime.diff.simulation import Rounding, round_to
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Graph, Node
from twinfer.runtime.interpreter import HostTensor
from twinfer.runtime.op import Held
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.trials import Failure, Mismatch

_RARE = 0.05
"""Values that cross a threshold are at most this share of a tensor."""
_NUDGE = 0.1
"""An operand is moved by this share of its type's noise level: about a hundred f32 ULPs, or one of f16."""


def is_rounding(failure: Failure) -> bool:
    """Tell whether a healthy device could have given these outputs."""
    return failure.is_wrong and find_unexplained(failure) is None


def find_unexplained(failure: Failure) -> Mismatch | None:
    """Return the first mismatch that rounding does not account for."""
    case, precision = failure.case, failure.precision
    nudged = _NudgedRuns(case, precision)
    for mismatch in failure.mismatches:
        if mismatch.comparison.disagreement:
            return mismatch
        actual, expected = _undo_overflow(failure, mismatch), case.calls[mismatch.call].expected[mismatch.output]
        # This is not the mismatch's own bound, as a caller's tolerance may be tighter than any device can meet.
        bound = case.bound(mismatch.call, mismatch.output, actual, precision, generous=True)
        if (wrong := mismatches(actual, expected, bound)).any():
            others = [run[mismatch.output] for run in nudged.list_outputs(mismatch.call)]
            others = [other for other in others if other.shape == expected.shape]
            if not _is_within_reach(actual, expected, wrong, others, is_measured=isinstance(bound, MeasuredNoise)):
                return mismatch
    return None


def _undo_overflow(failure: Failure, mismatch: Mismatch) -> np.ndarray:
    """Return the device's output with the right values wherever honest rounding gives a NaN or an infinity too."""
    actual, expected = failure.sides(mismatch)
    if not failure.precision or not DType.of(actual).is_float or np.isfinite(actual).all():
        return actual
    run = failure.case.calibrations[mismatch.call].simulate(
        Rounding(failure.precision, everywhere=True, overflows=True)
    )
    if run is None or run[mismatch.output].shape != expected.shape:
        return actual
    honest = round_to(run[mismatch.output], DType[failure.precision], overflows=True)
    return np.where(~np.isfinite(actual) & ~np.isfinite(honest) & np.isfinite(expected), expected, actual)


def _is_within_reach(
    actual: np.ndarray, expected: np.ndarray, wrong: np.ndarray, others: Sequence[np.ndarray], is_measured: bool
) -> bool:
    """Tell whether the nudged runs move the wrong elements as far. A measured bound has judged their overall size."""
    if not others or DType.of(expected) is DType.string:
        return False
    with np.errstate(all="ignore"):
        error = _distance(actual, expected)
        moves = np.stack([_distance(other, expected) for other in others])
    reach = moves.max(axis=0)
    if (reach[wrong] > 0).all() and (error[wrong] <= 2 * reach[wrong]).all():
        return True
    if is_measured and np.count_nonzero(wrong) > _RARE * wrong.size:
        return False
    # Or other elements flipped than in these runs, but no more of them, and no further.
    moves = np.where(np.isfinite(moves), moves, 0)
    overall = max(map(rms, moves))
    return bool(0 < error.max() <= 2 * moves.max() and rms(error) <= overall)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    x, y = a.astype(np.float64), b.astype(np.float64)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


class _NudgedRuns:
    """The runs come in opposite pairs, so that a value beside a threshold crosses it in one run or the other."""

    def __init__(self, case: ReferenceCase, precision: str | None) -> None:
        self._case, self._level = case, noise.precision_level(precision)
        self._runs: list[Iterator[list[np.ndarray]]] = []
        self._call = -1
        self._outputs: list[list[np.ndarray]] = []

    def list_outputs(self, call: int) -> list[list[np.ndarray]]:
        """Return a call's outputs in each run that gets that far. No later call is asked for before an earlier one."""
        if call != self._call:
            case = self._case
            if not (case.shares_state and self._runs):
                calls = [each.inputs for each in (case.calls if case.shares_state else [case.calls[call]])]
                self._runs = [_nudge(case.graph, calls, seed, way, self._level) for seed in (0, 1) for way in (1, -1)]
            skipped = call - self._call - 1 if case.shares_state else 0
            self._outputs = [outputs for run in self._runs for outputs in islice(run, skipped, skipped + 1)]
            self._call = call
        return self._outputs


def _nudge(
    graph: Graph, calls: Sequence[Sequence[np.ndarray]], seed: int, direction: int, level: float
) -> Iterator[list[np.ndarray]]:
    """Yield the outputs of calls that share one state, in which every operand that may be rounded is a little off."""
    rng, state, live = np.random.default_rng(seed), State(), noise.varying(graph)

    def adjust(node: Node, position: int, held: Held) -> Held:
        value, traits = node.inputs[position], node.op.traits
        rounds = node.op.widens and Trait.EXACT not in traits and (position == 0 or Trait.ALL_DATA in traits)
        is_data = value.node in live or (node in live and Trait.ADDS in traits)
        if not value.dtype.is_float or not is_data or not (rounds or (level and value.dtype.bits > 16)):
            return held
        array = held.array().astype(np.float64)
        size = max(level, min(noise.level_of(value.dtype), noise.level_of(DType.bf16))) * _NUDGE
        shares = rng.uniform(-0.5, 0.5, array.shape)
        nudged = array * (1 + direction * size * (shares + np.copysign(0.5, shares)))
        return HostTensor(value.dtype.cast(nudged), value.dtype)

    with contextlib.suppress(TwinferError):
        for inputs in calls:
            machine = ReferenceMachine(state)
            with np.errstate(all="ignore"):
                results = machine.call(graph, *machine.inputs_of(graph, inputs), adjust=adjust)
            yield [held.array() for held in results]
