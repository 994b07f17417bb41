"""Compares two tensors. It knows nothing of models or devices."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError

_WILD = 10
"""How many times the whole tensor's allowance a single element may be off by."""
_SENTINEL = 1e6
_WORST_SHOWN = 5


@dataclass(frozen=True)
class Tolerance:
    """A caller's own bound on each float: |actual - expected| <= atol + rtol * |expected|."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.rtol < math.inf and 0 <= self.atol < math.inf):
            raise InputError(f"a tolerance is finite and not negative; got rtol {self.rtol} and atol {self.atol}")

    @staticmethod
    def of(rtol: float | None, atol: float | None) -> Tolerance | None:
        """None, for the default, if neither is given. With one given, the other is zero."""
        return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)

    def __str__(self) -> str:
        return f"rtol {self.rtol:g}, atol {self.atol:g}"

    def exceeded(self, error: np.ndarray, size: np.ndarray) -> np.ndarray:
        return error > self.atol + self.rtol * size


@dataclass(frozen=True)
class Noise:
    """The rounding error of a healthy device, which follows the tensor's scale."""

    level: float
    """The relative L2 error allowed."""
    floor: float = 0.0
    """An absolute error that is never counted."""

    def __str__(self) -> str:
        return f"relative L2 {self.level:g}"

    def exceeded(self, error: np.ndarray, size: np.ndarray) -> np.ndarray:
        error = np.where(error > self.floor, error, 0)
        ordinary = _ordinary(size)
        typical = rms(size[ordinary])
        allowed = self.level * np.hypot(size / math.sqrt(2), typical / math.sqrt(2))
        wrong = error > np.minimum(_WILD * allowed, np.maximum(allowed, size / 2 + typical / 2))
        rest = ordinary & ~wrong
        if rms(np.where(rest, error, 0)[ordinary]) > self.level * typical:
            wrong |= error > allowed
        return wrong


def _ordinary(size: np.ndarray) -> np.ndarray:
    """Leaves out values such as an attention mask's -3e38, whose scale would hide every error beside them."""
    if not (size > _SENTINEL).any():
        return np.ones(size.shape, bool)
    return size / _SENTINEL <= max(1.0, np.quantile(size[size > 0], 0.1, method="lower"))


def typical_size(array: np.ndarray) -> float:
    """The scale that `Noise` goes by."""
    size = np.abs(array.astype(np.float64)).reshape(-1) if DType.of(array).is_float else np.empty(0)
    size = size[np.isfinite(size)]
    return rms(size[_ordinary(size)])


def rms(values: np.ndarray) -> float:
    """Of finite values, without overflow."""
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * math.sqrt(np.mean(np.square(values / largest)))


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    expected: bool | int | float | str
    actual: bool | int | float | str


@dataclass(frozen=True)
class Comparison:
    output: str
    match: bool
    mismatched: int
    total: int
    max_abs_error: float = 0
    """The errors are over the places where both sides are finite. For integers this one is exact."""
    max_rel_error: float = 0.0
    max_ulp_error: int = 0
    relative_l2: float = 0.0
    nan_mismatched: int = 0
    """Places where just one side is NaN."""
    worst: tuple[Element, ...] = ()
    """The mismatched elements that are furthest off."""
    disagreement: str | None = None
    """Set if the shapes or the types differ, so that no element could be compared."""
    tolerance: str = "exact"


def compare(name: str, actual: np.ndarray, expected: np.ndarray, bound: Tolerance | Noise) -> Comparison:
    """Only floats use the bound. NaN equals NaN, and the two zeros are equal."""
    if disagreement := _disagreement(actual, expected):
        total = max(expected.size, actual.size)
        return Comparison(name, False, total, total, disagreement=disagreement)
    got, want = actual.reshape(-1), expected.reshape(-1)
    dtype = DType.of(expected)
    with np.errstate(all="ignore"):
        if dtype.is_float:
            wrong, error, figures = _floats(got, want, bound)
        else:
            wrong, error, figures = _exact(got, want, dtype)
    places = np.flatnonzero(wrong)
    worst = places[np.argsort(-error[places].astype(np.float64), kind="stable")[:_WORST_SHOWN]]
    elements = tuple(
        Element(tuple(map(int, np.unravel_index(n, expected.shape))), plain_value(want[n]), plain_value(got[n]))
        for n in worst
    )
    return replace(figures, output=name, match=not places.size, mismatched=places.size, total=want.size, worst=elements)


def mismatches(actual: np.ndarray, expected: np.ndarray, bound: Tolerance | Noise) -> np.ndarray:
    """Where two tensors of one shape and type differ."""
    if not DType.of(expected).is_float:
        return np.asarray(actual != expected)
    with np.errstate(all="ignore"):
        return _floats(actual.reshape(-1), expected.reshape(-1), bound)[0].reshape(expected.shape)


_BLANK = Comparison("", True, 0, 0)


def _disagreement(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.dtype != expected.dtype:
        return f"type {actual.dtype}, expected {expected.dtype}"
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    return None


def _floats(got: np.ndarray, want: np.ndarray, bound: Tolerance | Noise) -> tuple[np.ndarray, np.ndarray, Comparison]:
    a, b = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    wrong = ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
    error, size = np.nan_to_num(np.abs(a[finite] - b[finite])), np.abs(b[finite])
    figures = replace(_BLANK, nan_mismatched=int((np.isnan(a) != np.isnan(b)).sum()), tolerance=str(bound))
    ranking = np.full(a.shape, np.inf)
    ranking[finite] = error
    if error.any():
        wrong[finite] = bound.exceeded(error, size)
        steps = integer_distance(_ordinal(got[finite]), _ordinal(want[finite]))
        figures = _with_errors(figures, error, size, int(steps.max()))
    return wrong, ranking, figures


def _exact(got: np.ndarray, want: np.ndarray, dtype: DType) -> tuple[np.ndarray, np.ndarray, Comparison]:
    wrong = np.asarray(got != want)
    if not dtype.is_integer or not wrong.any():
        return wrong, wrong, _BLANK
    error = integer_distance(got, want)
    largest = int(error.max())
    figures = _with_errors(_BLANK, error.astype(np.float64), np.abs(want.astype(np.float64)), largest)
    return wrong, error, replace(figures, max_abs_error=largest)


def _with_errors(figures: Comparison, error: np.ndarray, size: np.ndarray, steps: int) -> Comparison:
    relative = np.nan_to_num(error[size > 0] / size[size > 0])
    return replace(
        figures,
        max_abs_error=float(error.max()),
        max_rel_error=float(relative.max(initial=0)),
        max_ulp_error=steps,
        relative_l2=float(np.nan_to_num(rms(error) / (rms(size) or rms(error)))),
    )


def integer_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between integers of any width, as uint64, in which the subtraction cannot lose anything."""
    return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)


def _ordinal(values: np.ndarray) -> np.ndarray:
    """Numbers floats so that neighbours differ by one."""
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
