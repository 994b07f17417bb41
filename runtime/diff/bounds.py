"""The bounds that floats are held to: the caller's own, a fixed level of noise, or noise measured on the model."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from twinfer.runtime.diff.deviation import Deviation, rms
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError

RUINED = 0.2
"""An output with a greater relative error than this is of no use, however honestly it was rounded."""
MASK = 1e30
"""A value this large stands for an infinity, as in an attention mask."""

_WILD = 10
"""A single element may be off by this many times the noise around it."""
_WILD_ROW = 5
_NARROWEST_JUDGED_ROW = 64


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
        """Return None, for the default, if neither is given. With one given, the other is zero."""
        return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)

    def __str__(self) -> str:
        return f"rtol {self.rtol:g}, atol {self.atol:g}"

    def find_wrong(self, deviation: Deviation) -> np.ndarray:
        return deviation.unlike | (np.abs(deviation.error) > self.atol + self.rtol * deviation.size)


@dataclass(frozen=True)
class Noise:
    """A fixed level of rounding error, which follows the tensor's scale."""

    level: float
    """This relative L2 error is allowed."""
    floor: float = 0.0
    """An absolute error up to this is never counted."""

    def __str__(self) -> str:
        return f"relative L2 {self.level:g}"

    def find_wrong(self, deviation: Deviation) -> np.ndarray:
        error, size, typical = np.abs(deviation.error), deviation.size, deviation.typical
        error[error <= self.floor] = 0
        allowed = self.level * np.hypot(size / math.sqrt(2), typical / math.sqrt(2))
        wrong = error > np.minimum(_WILD * allowed, np.maximum(allowed, size / 2 + typical / 2))
        if deviation.measure(np.where(wrong, 0, error)) > self.level * typical:
            wrong |= error > allowed
        return wrong | deviation.unlike


@dataclass(frozen=True, eq=False)
class MeasuredNoise:
    """What honest rounding does to one output on one set of inputs. Sizes are absolute, and in the mean square."""

    narrow: DType
    signal: float
    """The output has this size without each row's offset."""
    healthy: float
    """Honest rounding made an error of this size, without each row's offset."""
    allowed: float
    """An error up to this is allowed, without each row's offset."""
    allowed_with_offsets: float
    rows: np.ndarray
    """Honest rounding made an error of this size in each row."""
    elements: np.ndarray
    """Honest rounding may make an error of this size at each element."""
    floor: float = 0.0
    """An error up to this at one element is never counted."""

    def __str__(self) -> str:
        return f"relative error {self.allowed / (self.signal or self.allowed or 1):.2g}, measured for {self.narrow}"

    @property
    def healthy_error(self) -> float | None:
        return self.healthy / self.signal if self.signal else None

    def find_wrong(self, deviation: Deviation) -> np.ndarray:
        return self.find_excess(deviation) | self._find_wrong_extremes(deviation)

    def find_excess(self, deviation: Deviation) -> np.ndarray:
        """Mark the ordinary elements that are too far off: one by one, then by rows, then as a whole."""
        error = np.where(deviation.ordinary & (np.abs(deviation.error) > self.floor), deviation.error, 0)
        wrong = np.abs(error) > _WILD * self.elements
        error[wrong] = 0
        centred = deviation.centre(error)
        if centred.shape[1] >= _NARROWEST_JUDGED_ROW:
            limits = _WILD_ROW * self.rows
            wild_rows = (np.sqrt(np.mean(np.square(centred), 1, keepdims=True)) > limits).reshape(-1)
            wrong[wild_rows] |= np.abs(centred[wild_rows]) > limits[wild_rows]
            centred[wild_rows] = error[wild_rows] = 0
        if deviation.measure(centred) > self.allowed:
            wrong |= np.abs(centred) > self.allowed
        if deviation.measure(error) > self.allowed_with_offsets:
            wrong |= np.abs(error) > self.allowed_with_offsets
        return wrong

    def _find_wrong_extremes(self, deviation: Deviation) -> np.ndarray:
        """Mark wrong NaNs, infinities and huge values. A mask may become the narrow type's limit, or infinite."""
        wrong = deviation.unlike | (~deviation.ordinary & (np.abs(deviation.error) > RUINED * deviation.size))
        limit = float(ml_dtypes.finfo(self.narrow.numpy).max)
        still_masks = np.sign(deviation.expected) * deviation.actual >= min(limit / 2, MASK)
        return wrong & ~((np.abs(deviation.expected) >= MASK) & still_masks)


Bound = Tolerance | Noise | MeasuredNoise


def typical_size(array: np.ndarray) -> float:
    """Return the scale that `Noise` goes by."""
    return Deviation(array, array).typical if DType.of(array).is_float else 0.0


def is_ruined(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Tell whether floats of the right shape are too far off to be of any use."""
    return measure_damage(actual, expected) > RUINED


def measure_damage(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative error of floats, which is infinite if a number is lost to NaN or infinity. Else return 0."""
    if actual.shape != expected.shape or not (DType.of(expected).is_float and DType.of(actual).is_float):
        return 0.0
    deviation = Deviation(actual, expected)
    if (deviation.unlike & (np.abs(deviation.expected) < MASK)).any():
        return math.inf
    plain = deviation.measure(deviation.error)
    return max(deviation.relative_error, plain and plain / (deviation.typical or rms(deviation.error)))
