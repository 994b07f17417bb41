"""Compares two tensors. It knows nothing of models or devices."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from twinfer.runtime.diff.bounds import Bound, MeasuredNoise, Tolerance
from twinfer.runtime.diff.deviation import Deviation, rms
from twinfer.runtime.dtypes import DType

_WORST_SHOWN = 5


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    expected: bool | int | float | str
    actual: bool | int | float | str


@dataclass(frozen=True)
class Comparison:
    """A figure is None where it does not apply: to booleans, strings, no elements, or a differing NaN or infinity."""

    output: str
    match: bool
    mismatched: int
    total: int
    max_abs_error: float | None = None
    """For integers this figure is exact."""
    max_rel_error: float | None = None
    max_ulp_error: int | None = None
    relative_l2: float | None = None
    nan_mismatched: int = 0
    """At this many places just one side is NaN."""
    worst: tuple[Element, ...] = ()
    """These mismatched elements are the furthest off."""
    disagreement: str | None = None
    """This is set if the shapes or the types differ, so that no element could be compared."""
    tolerance: str = "exact"
    relative_error: float | None = None
    """This is the relative L2 error once each row's common offset is taken out."""
    healthy_error: float | None = None
    """Honest rounding at the device's precision gave this `relative_error`, if that was measured."""
    cosine: float | None = None
    top1_agreement: float | None = None
    """For scores, this share of the rows has the same best entry on both sides."""
    top5_agreement: float | None = None
    """For scores, this share of each row's five best entries is among the five on the other side."""
    kl_divergence: float | None = None
    """For scores, this is the mean over rows of KL(expected || actual), in nats."""
    where: str | None = None
    """This says where the errors lie, and by what factor, if that could be shown."""


def compare(name: str, actual: np.ndarray, expected: np.ndarray, bound: Bound) -> Comparison:
    """Compare two tensors. Only floats use the bound. NaN equals NaN, and the two zeros are equal."""
    if disagreement := _find_disagreement(actual, expected):
        total = max(expected.size, actual.size)
        return Comparison(name, False, total, total, disagreement=disagreement)
    got, want = actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        if DType.of(expected).is_float:
            wrong, error, figures = _compare_floats(actual, expected, bound)
        else:
            wrong, error, figures = _compare_exactly(got, want)
    places = np.flatnonzero(wrong)
    worst = places[np.argsort(-error[places].astype(np.float64), kind="stable")[:_WORST_SHOWN]]
    elements = tuple(
        Element(tuple(map(int, np.unravel_index(n, expected.shape))), plain_value(want[n]), plain_value(got[n]))
        for n in worst
    )
    return replace(figures, output=name, match=not places.size, mismatched=places.size, total=want.size, worst=elements)


def mismatches(actual: np.ndarray, expected: np.ndarray, bound: Bound) -> np.ndarray:
    """Mark where two tensors of one shape and type differ."""
    if not DType.of(expected).is_float:
        return np.asarray(actual != expected)
    with np.errstate(all="ignore"):
        return bound.find_wrong(Deviation(actual, expected)).reshape(expected.shape)


def agree(actual: np.ndarray, expected: np.ndarray, bound: Bound | None = None) -> bool:
    """Tell whether two tensors match, which without a bound is to be equal."""
    if _find_disagreement(actual, expected):
        return False
    return np.array_equal(actual, expected) or not mismatches(actual, expected, bound or Tolerance()).any()


_BLANK = Comparison("", True, 0, 0)


def _find_disagreement(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.dtype != expected.dtype:
        return f"type {actual.dtype}, expected {expected.dtype}"
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    return None


def _compare_floats(
    actual: np.ndarray, expected: np.ndarray, bound: Bound
) -> tuple[np.ndarray, np.ndarray, Comparison]:
    """Return the wrong places, each place's error for ranking, and the figures."""
    deviation = Deviation(actual, expected)
    wrong, finite, error = bound.find_wrong(deviation), deviation.finite, np.abs(deviation.error)
    figures = replace(
        _BLANK,
        nan_mismatched=int((np.isnan(deviation.actual) != np.isnan(deviation.expected)).sum()),
        tolerance=str(bound),
        healthy_error=bound.healthy_error if isinstance(bound, MeasuredNoise) else None,
    )
    if finite.any() and not (wrong & ~finite).any():
        got, want = (_number_floats(side.reshape(finite.shape)[finite]) for side in (actual, expected))
        figures = _add_errors(figures, error[finite], deviation.size[finite], int(integer_distance(got, want).max()))
        figures = replace(figures, relative_error=float(np.nan_to_num(deviation.relative_error)))
    return wrong.reshape(-1), np.where(finite, error, np.inf).reshape(-1), figures


def _compare_exactly(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray, Comparison]:
    wrong = np.asarray(got != want)
    if not DType.of(want).is_integer or not want.size:
        return wrong, wrong, _BLANK
    error = integer_distance(got, want)
    largest = int(error.max())
    figures = _add_errors(_BLANK, error.astype(np.float64), np.abs(want.astype(np.float64)), largest)
    return wrong, error, replace(figures, max_abs_error=largest)


def _add_errors(figures: Comparison, error: np.ndarray, size: np.ndarray, steps: int) -> Comparison:
    relative, overall = np.nan_to_num(error[size > 0] / size[size > 0]), rms(error)
    largest = float(relative.max(initial=0))
    return replace(
        figures,
        max_abs_error=float(error.max()),
        max_rel_error=largest if largest or not overall else None,  # only zeros are wrong, and they have no scale
        max_ulp_error=steps,
        relative_l2=overall and float(np.nan_to_num(overall / (rms(size) or overall))),
    )


def integer_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the distance between integers of any width, as uint64, in which the subtraction loses nothing."""
    return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)


def _number_floats(values: np.ndarray) -> np.ndarray:
    """Number floats so that neighbours differ by one."""
    dtype = DType.of(values)
    bits = values.view(f"u{values.itemsize}").astype(np.uint64)
    if dtype is DType.f8e8m0:  # it has no sign
        return bits.astype(np.int64)
    magnitude = (bits & np.uint64((1 << dtype.bits - 1) - 1)).astype(np.int64)
    return np.where(bits >> np.uint64(dtype.bits - 1), -magnitude, magnitude)


def plain_value(value: np.generic | bytes) -> bool | int | float | str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.item() if value.dtype.kind in "biu" else float(value.astype(np.float64))
