"""How one float tensor differs from another, seen as rows along the last axis."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

_SENTINEL = 1e6
_NARROWEST_CENTRED = 8
"""Shorter rows are coordinates or pairs more often than scores, and their mean is no offset."""
_FLAT = 1e-4
"""Rows that vary by less than this share of their size hold nothing but their offset."""


def rms(values: np.ndarray) -> float:
    """Return the root mean square of finite values, without overflow."""
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * math.sqrt(np.mean(np.square(values / largest)))


def find_ordinary(size: np.ndarray) -> np.ndarray:
    """Mark all but values such as an attention mask's -3e38, whose scale would hide every error beside them."""
    if not (size > _SENTINEL).any():
        return np.ones(size.shape, bool)
    return size / _SENTINEL <= max(1.0, np.quantile(size[size > 0], 0.1, method="lower"))


class Deviation:
    """Every array here is f64, with one row for each place on the leading axes."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray) -> None:
        shape = (-1, expected.shape[-1]) if expected.ndim and expected.size else (1, expected.size)
        with np.errstate(all="ignore"):
            self.actual = actual.astype(np.float64).reshape(shape)
            self.expected = expected.astype(np.float64).reshape(shape)
            self.finite = np.isfinite(self.actual) & np.isfinite(self.expected)
            self.error = np.nan_to_num(np.where(self.finite, self.actual - self.expected, 0))
        self.size = np.where(self.finite, np.abs(self.expected), 0)

    @cached_property
    def unlike(self) -> np.ndarray:
        """Mark the places where a NaN or an infinity differs."""
        return ~self.finite & (self.actual != self.expected) & ~(np.isnan(self.actual) & np.isnan(self.expected))

    @cached_property
    def ordinary(self) -> np.ndarray:
        return self.finite & find_ordinary(self.size)

    def measure(self, values: np.ndarray) -> float:
        """Return the RMS of values of this shape, over the ordinary places."""
        return rms(values[self.ordinary])

    def centre(self, values: np.ndarray) -> np.ndarray:
        """Take out each row's mean if the rows have offsets. Places that are not ordinary become zero."""
        return self._less_means(values) if self.has_offsets else np.where(self.ordinary, values, 0)

    @cached_property
    def has_offsets(self) -> bool:
        """Tell whether a row's mean and the variation around it are to be judged apart."""
        if self.size.shape[1] < _NARROWEST_CENTRED:
            return False
        return self.measure(self._less_means(self.expected)) > _FLAT * self.typical

    @cached_property
    def typical(self) -> float:
        """Return the RMS of the expected values."""
        return self.measure(self.size)

    @cached_property
    def signal(self) -> float:
        """Return the RMS of the expected values, without each row's offset."""
        return self.measure(self.centre(self.expected))

    @cached_property
    def relative_error(self) -> float:
        """Return the error's RMS over the signal's, both without each row's offset. Against all zeros, it is 1."""
        error = self.measure(self.centre(self.error))
        return error and error / (self.signal or error)

    def _less_means(self, values: np.ndarray) -> np.ndarray:
        kept = np.where(self.ordinary, values, 0)
        with np.errstate(all="ignore"):
            means = (kept / np.maximum(self.ordinary.sum(1, keepdims=True), 1)).sum(1, keepdims=True)
            return np.nan_to_num(np.where(self.ordinary, kept - means, 0))
