"""Says in a sentence what is wrong with a failure's numbers, where they show it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.diff.bounds import Noise
from twinfer.runtime.diff.compare import agree, mismatches
from twinfer.runtime.diff.noise import level_of
from twinfer.runtime.diff.pattern import locate_errors, recover_permutation
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Graph, Node, Port
from twinfer.runtime.op import Op
from twinfer.runtime.ops.registry import versions_of
from twinfer.runtime.triage.case import ReferenceCall, ReferenceCase
from twinfer.runtime.triage.trials import Failure, TrialRunner

SENTENCES = {
    "shape": "The output has the wrong shape or type",
    "stale": "The output is stale: it holds an earlier call's values",
    "varies": "The output changes from run to run, as unwritten memory or a race would make it",
    "narrowed": "64-bit integers are narrowed to 32 bits",
    "through_f32": "Values pass through f32, which cannot hold them",
    "zeros": "The output is all zeros",
    "nan_lost": "A NaN is lost: the device gives a number in its place",
    "nan_made": "The device makes a NaN where there should be none",
    "overflow": "The device overflows to infinity where the result is finite",
    "infinity_lost": "An infinity is lost: the device gives a finite number in its place",
    "saturated": "The output is saturated: it stops at a limit that the right values pass",
    "sign": "Values have the wrong sign",
    "layout": "The output holds the right values in the wrong places",
    "off_by_one": "Integers are off by one, as if rounded another way",
    "unwritten": "Part of the output is left at zero, as if never written",
    "values": "The values are wrong",
    "crashed": "The device kills its process",
    "timeout": "The device hangs",
    "unsupported": "The device refuses it",
    "failed": "The device fails with an error",
}


class Explanation(NamedTuple):
    cause: str
    """The cause is a key of SENTENCES."""
    sentence: str
    where: str | None = None


def find_cause(failure: Failure) -> str:
    """Return the key of SENTENCES that the failure's numbers prove."""
    if not failure.is_wrong:
        return failure.status
    if failure.mismatches[0].comparison.disagreement:
        return "shape"
    with np.errstate(all="ignore"):
        return next(name for name, holds in _Evidence.of(failure).patterns() if holds())


def explain(failure: Failure) -> Explanation:
    cause = find_cause(failure)
    if not failure.is_wrong:
        detail = failure.signal or (failure.error.strip().splitlines() or [""])[-1][:300]
        return Explanation(cause, f"{SENTENCES[cause]} ({detail}).")
    first = failure.mismatches[0]
    comparison, worst = first.comparison, first.comparison.worst[:1]
    if not worst:
        return Explanation(cause, f"{SENTENCES[cause]}: {comparison.disagreement}.")
    where = (recover_permutation if cause == "layout" else locate_errors)(*failure.sides(first), first.bound)
    details = [
        f"{comparison.mismatched} of {comparison.total} wrong",
        f"{list(worst[0].index)} is {worst[0].actual}, expected {worst[0].expected}",
    ]
    if comparison.relative_error and comparison.healthy_error:
        details.append(f"{comparison.relative_error:.1%} off, where honest rounding is {comparison.healthy_error:.1%}")
    claim = f"{SENTENCES[cause]}: {where}" if where else SENTENCES[cause]
    return Explanation(cause, f"{claim} ({'; '.join(details)}).", where)


@dataclass
class _Evidence:
    failure: Failure
    actual: np.ndarray
    expected: np.ndarray
    wrong: np.ndarray

    @staticmethod
    def of(failure: Failure) -> _Evidence:
        actual, expected = failure.sides(first := failure.mismatches[0])
        return _Evidence(failure, actual, expected, mismatches(actual, expected, first.bound))

    def patterns(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """Yield each cause with its test, the more telling first."""
        dtype = DType.of(self.expected)
        yield "stale", self._is_stale
        yield "varies", lambda: self.failure.varies
        if dtype is not DType.string:
            got, want = (side[self.wrong].astype(np.float64) for side in (self.actual, self.expected))
            yield "narrowed", lambda: self._follows(_wrap) or self._follows(_clamp)
            yield "through_f32", lambda: self._follows(_through_f32) or self._is_single()
            yield "zeros", lambda: not self.actual.any()
            yield "nan_lost", lambda: np.isnan(want).all()
            yield "nan_made", lambda: np.isnan(got).any()
            yield "overflow", lambda: (np.isinf(got) & np.isfinite(want)).any()
            yield "infinity_lost", lambda: np.isinf(want).all()
            yield "sign", lambda: np.allclose(got, -want, rtol=1e-2, atol=0)
            yield "layout", self._is_permuted
            yield "unwritten", lambda: not got.any()
            yield "saturated", lambda: self._is_saturated(got, want)
            yield "off_by_one", lambda: dtype.is_integer and self.failure.mismatches[0].comparison.max_abs_error == 1
        yield "values", lambda: True

    def _agrees(self, actual: np.ndarray, other: np.ndarray) -> bool:
        return agree(actual, other, self.failure.mismatches[0].bound)

    def _is_stale(self) -> bool:
        first = self.failure.mismatches[0]
        earlier = (outputs[first.output].reshape(-1) for outputs in self.failure.outputs[: first.call])
        flat, wrong = self.actual.reshape(-1), self.wrong.reshape(-1)
        # A cache rightly begins with what it held before, so the part that is the same must be wrong.
        return any(wrong[: old.size].any() and np.array_equal(old[: flat.size], flat[: old.size]) for old in earlier)

    def _follows(self, damage: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Return whether the reference gives the device's answer once its result or operands are damaged so."""
        case, first = self.failure.case, self.failure.mismatches[0]
        answers = [self.expected]
        leaves = ReferenceCase(case.graph, [case.calls[first.call]]).leaves()
        if changed := {node: damaged for node, a in leaves.items() if (damaged := damage(a)) is not a}:
            with contextlib.suppress(TwinferError):
                answers.append(case.with_leaves(leaves | changed).calls[0].expected[first.output])
        if any(self._agrees(self.actual, candidate) for a in answers for candidate in (a, damage(a))):
            return True
        return damage is _wrap and self._is_low_half(answers, bool(changed))

    def _is_low_half(self, answers: list[np.ndarray], had_wide_operands: bool) -> bool:
        """Return whether the output is a 32-bit result, which a device may compute and widen in its own way."""
        if self.actual.dtype not in (np.int64, np.uint64):
            return False
        low = self.actual.astype(np.uint32)
        if any(np.array_equal(low, answer.astype(np.uint32)) for answer in answers):
            return True
        return had_wide_operands and bool(self.actual.any()) and not is_wide(self.actual.astype(np.int64) >> 1)

    def _integer_tensors(self) -> list[np.ndarray]:
        arrays = [self.expected, *self.failure.case.calls[-1].inputs]
        return [array for array in arrays if DType.of(array).is_integer]

    def _is_single(self) -> bool:
        """Return whether the error is of the size that computing in f32 would make."""
        if DType.of(self.expected).is_integer:
            largest = max(float(np.abs(a.astype(np.float64)).max(initial=0)) for a in self._integer_tensors())
            error = self.failure.mismatches[0].comparison.max_abs_error or 0
            return 2**24 < largest < 2**32 and error <= largest / 2**22
        if self.expected.dtype != np.float64:
            return False
        finite = np.isfinite(self.expected)
        return agree(self.actual[finite], self.expected[finite], Noise(level_of(DType.f32))) and (
            _through_f32(self.actual) is self.actual or bool(finite.all())
        )

    def _is_permuted(self) -> bool:
        return recover_permutation(self.actual, self.expected, self.failure.mismatches[0].bound) is not None

    def _is_saturated(self, got: np.ndarray, want: np.ndarray) -> bool:
        dtype, everything = DType.of(self.expected), self.actual.astype(np.float64)
        if dtype.is_integer and dtype.bits > 4 and np.isin(got, [*dtype.limits, -(2**31), 2**31 - 1]).all():
            return True
        stopped = ((got == everything.max()) & (want > got)) | ((got == everything.min()) & (want < got))
        return bool(stopped.all()) and np.unique(got).size < np.unique(want).size


def is_wide(array: np.ndarray) -> bool:
    """Return whether the array holds integers that i32 cannot."""
    return array.dtype in (np.int64, np.uint64) and bool(((array >= 2**31) | (array < -(2**31))).any())


def _wrap(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int32).astype(array.dtype) if is_wide(array) else array


def _clamp(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(array, -(2**31), 2**31 - 1)) if is_wide(array) else array


def _through_f32(array: np.ndarray) -> np.ndarray:
    """Round through f32. Infinities stop at its limits, as a saturating conversion leaves them."""
    dtype, limit = DType.of(array), float(np.finfo(np.float32).max)
    if not dtype.is_number or dtype.bits < 32 or dtype is DType.f32:
        return array
    rounded = dtype.cast(np.clip(array.astype(np.float64), -limit, limit).astype(np.float32))
    return array if np.array_equal(rounded, array, equal_nan=True) else rounded


def control_fails(runner: TrialRunner, failure: Failure) -> bool:
    """Return whether a lone Reshape corrupts its wide integers too, so that the type is at fault and not the op."""
    call = failure.case.calls[-1]
    wide = next((array for array in (*call.inputs, *call.expected) if is_wide(array)), None)
    if wide is None or not failure.is_wrong:
        return False
    x = parameter("x", DType.of(wide), (1, wide.size))
    reshape: Callable[..., Op] = versions_of("Reshape")[1]
    node = Node("control", reshape(special_zero=False), (x, constant("shape", [-1])))
    graph = Graph((Port("x", x),), (Port("y", node.outputs[0]),))
    return runner.test(ReferenceCase(graph, [ReferenceCall([wide.reshape(1, -1)], [wide.reshape(-1)])])) is not None
