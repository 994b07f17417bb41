"""Tells rounding from a fault, by asking how far the reference itself moves when each step is a little off.

That covers what no fixed tolerance can: cancellation, long chains, and a value that lands on the other side
of a threshold or a quantiser's step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from twinfer.runtime.boundary import Parameter
from twinfer.runtime.devices.base import State
from twinfer.runtime.devices.reference import ReferenceMachine
from twinfer.runtime.diff import noise
from twinfer.runtime.diff.bounds import MeasuredNoise
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.diff.deviation import rms
from twinfer.runtime.diff.simulation import Rounding, round_to
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError, TwinferError
from twinfer.runtime.graph import Node, Value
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
    run_to = cache(lambda call: list(_nudged_runs(case, case.list_inputs(call), precision)))

    def nudged(call: int) -> list[list[np.ndarray]]:
        if case.shares_state:
            return [run[call] for run in run_to(failure.mismatches[-1].call)]
        return [run[0] for run in run_to(call)]

    for mismatch in failure.mismatches:
        if mismatch.comparison.disagreement:
            return mismatch
        actual, expected = _undo_overflow(failure, mismatch), case.calls[mismatch.call].expected[mismatch.output]
        # This is not the mismatch's own bound, as a caller's tolerance may be tighter than any device can meet.
        bound = case.bound(mismatch.call, mismatch.output, actual, precision, generous=True)
        if (wrong := mismatches(actual, expected, bound)).any():
            others = [run[mismatch.output] for run in nudged(mismatch.call)]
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


def _nudged_runs(
    case: ReferenceCase, calls: Sequence[Sequence[np.ndarray]], precision: str | None
) -> Iterator[list[list[np.ndarray]]]:
    """Yield runs in opposite pairs, so that a value beside a threshold crosses it in one run or the other."""
    for seed in range(2):
        for direction in (1, -1):
            with contextlib.suppress(TwinferError, OperandError), np.errstate(all="ignore"):
                rng, state, level = np.random.default_rng(seed), State(), noise.precision_level(precision)
                yield [_run(case, inputs, state, rng, direction, level) for inputs in calls]


def _run(
    case: ReferenceCase,
    inputs: Sequence[np.ndarray],
    state: State,
    rng: np.random.Generator,
    direction: int,
    level: float,
) -> list[np.ndarray]:
    graph, machine = case.graph, ReferenceMachine(state)
    live = noise.varying(graph)
    held = dict(zip((port.value for port in graph.inputs), machine.inputs_of(graph, inputs), strict=True))

    def operand(node: Node, position: int, value: Value) -> Held:
        traits = node.op.traits
        rounds = node.op.widens and Trait.EXACT not in traits and (position == 0 or Trait.ALL_DATA in traits)
        is_data = value.node in live or (node in live and Trait.ADDS in traits)
        if not value.dtype.is_float or not is_data or not (rounds or (level and value.dtype.bits > 16)):
            return held[value]
        array = held[value].array().astype(np.float64)
        size = max(level, min(noise.level_of(value.dtype), noise.level_of(DType.bf16))) * _NUDGE
        shares = rng.uniform(-0.5, 0.5, array.shape)
        return machine.hold(array * (1 + direction * size * (shares + np.copysign(0.5, shares))), value.dtype)

    for node in graph.nodes:
        if not isinstance(node.op, Parameter):
            results = machine.apply(node.op, *(operand(node, *pair) for pair in enumerate(node.inputs)))
            held.update(zip(node.outputs, results, strict=True))
    return [held[port.value].array() for port in graph.outputs]
