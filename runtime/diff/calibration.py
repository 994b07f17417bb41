"""Measures what honest rounding does to a model's outputs on given inputs, and makes bounds of that.

Each sample costs a run of the reference, so samples are drawn only until the verdict is clear: none for a device that
is as good as f32, one for a device that is plainly healthy or plainly wrong, and more for a close call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from twinfer.runtime.diff import noise
from twinfer.runtime.diff.bounds import RUINED, Bound, MeasuredNoise, Noise, measure_damage
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.deviation import Deviation
from twinfer.runtime.diff.simulation import Rounding, round_to
from twinfer.runtime.dtypes import DType

Simulate = Callable[[Rounding], Sequence[np.ndarray] | None]
"""It gives the outputs under a way of rounding, or None if the reference cannot."""

_MARGIN = 1.55
"""A device may have this many times the healthy error, over a large output."""
_GENEROUS_MARGIN = 2.5
_CHANCE = 8
"""The margin grows by this over the root of the number of elements, since a few errors may all be large by chance."""
_SPREADS = 5
_OFFSET_MARGIN = 5
"""A whole row shares one offset, so offsets are few and vary widely."""
_LEAST_ULPS = 1.5
_SMALL_OUTPUT = 256
_MOST_SAMPLES = 8
_SHAKE = Rounding("bf16", seed=1, everywhere=True, ignores_marks=True)
"""It leaves nothing of a residue, but keeps the range of a value that is tiny by rights."""


class _Sample(NamedTuple):
    """The error of one simulated run at one output."""

    error: np.ndarray
    centred: float
    plain: float
    rows: np.ndarray


class Calibration:
    """The healthy errors of one graph on one set of inputs. Samples are kept, and serve every device."""

    def __init__(self, simulate: Simulate, exact: Callable[[], Sequence[np.ndarray] | None]) -> None:
        """`exact` gives the reference's own outputs, in the order of `simulate`'s."""
        self._simulate, self._exact = simulate, exact
        self._runs: dict[Rounding, Sequence[np.ndarray] | None] = {}

    def simulate(self, rounding: Rounding) -> Sequence[np.ndarray] | None:
        if rounding not in self._runs:
            self._runs[rounding] = self._simulate(rounding)
        return self._runs[rounding]

    def bound(
        self,
        output: int,
        actual: np.ndarray,
        expected: np.ndarray,
        fixed: Noise,
        precision: str | None,
        *,
        sides: int = 1,
        capped: bool = True,
        generous: bool = False,
    ) -> Bound:
        """Return the bound for an output that was computed through f16 or bf16, and for any other the fixed one.

        `sides` counts those of the two tensors that were rounded. A bound that is `capped` never admits a ruined
        output. A `generous` one admits any place of rounding, and is for deciding that a layer is at fault.
        """
        is_comparable = actual.shape == expected.shape and actual.dtype == expected.dtype
        if not is_comparable or not DType.of(expected).is_float or not expected.size:
            return fixed
        strict = replace(fixed, floor=noise.floor_of(DType.of(expected)))
        if fixed != strict and not agree(actual, expected, strict) and self._is_steady(output):
            fixed = strict
        if not (narrow := noise.narrow_type(fixed.level)):
            return fixed
        deviation, as_f32 = Deviation(actual, expected), replace(fixed, level=noise.level_of(DType.f32))
        if deviation.relative_error <= as_f32.level and agree(actual, expected, as_f32):
            return as_f32
        # Outputs that the narrow type holds exactly come from a device that stores everything in it.
        is_stored = np.array_equal(round_to(actual, narrow), actual, equal_nan=True)
        everywhere = generous or is_stored or DType.of(expected) is not DType.f32
        rounding = Rounding(noise.narrow_precision(precision), everywhere=everywhere)
        samples: list[_Sample] = []
        found = None
        for seed in range(_MOST_SAMPLES):
            if (sample := self._draw(replace(rounding, seed=seed), output, narrow, deviation, sides)) is None:
                break
            samples.append(sample)
            found = _summarise(samples, deviation, narrow, fixed.floor, _GENEROUS_MARGIN if generous else _MARGIN)
            with np.errstate(all="ignore"):
                if not found.find_excess(deviation).any() or len(samples) >= _count_samples(found, deviation):
                    break
        if found is None or not capped:
            return found or fixed
        # Where the model itself is narrow, the reference is no nearer the truth than the device is.
        limit = max(RUINED * found.signal, 0 if rounding.precision else fixed.level * deviation.typical)
        return replace(
            found,
            allowed=min(found.allowed, limit),
            allowed_with_offsets=min(found.allowed_with_offsets, RUINED * deviation.typical),
        )

    def _is_steady(self, output: int) -> bool:
        """Tell whether coarse rounding moves an output, but only a little. Then it is no residue, however small."""
        exact, shaken = self._exact(), self.simulate(_SHAKE)
        return exact is not None and shaken is not None and 0 < measure_damage(shaken[output], exact[output]) < RUINED

    def _draw(self, rounding: Rounding, output: int, narrow: DType, like: Deviation, sides: int) -> _Sample | None:
        exact, run = self._exact(), self.simulate(rounding)
        if exact is None or run is None or run[output].shape != exact[output].shape:
            return None
        if exact[output].size != like.size.size:
            return None
        rounded = round_to(run[output], narrow) if rounding.everywhere else run[output]
        error = np.where(like.ordinary, Deviation(rounded, exact[output]).error.reshape(like.size.shape), 0)
        error *= math.sqrt(sides)
        centred = like.centre(error)
        with np.errstate(all="ignore"):
            rows = np.mean(np.square(centred), 1, keepdims=True)
        return _Sample(error, like.measure(centred), like.measure(error), rows)


def _summarise(
    samples: Sequence[_Sample], deviation: Deviation, narrow: DType, floor: float, margin: float
) -> MeasuredNoise:
    levels = [sample.centred for sample in samples]
    healthy = math.hypot(*levels) / math.sqrt(len(samples))
    plain = math.hypot(*(sample.plain for sample in samples)) / math.sqrt(len(samples))
    ulp = float(ml_dtypes.finfo(narrow.numpy).eps)
    chance = _CHANCE / math.sqrt(max(int(deviation.ordinary.sum()), 1))
    spread = float(np.std(levels, ddof=1)) if len(samples) > 1 else 0.0
    allowed = max((margin + chance) * healthy, healthy + _SPREADS * spread, _LEAST_ULPS * ulp * deviation.signal)
    with np.errstate(all="ignore"):
        squares = sum(np.square(sample.error) for sample in samples) / len(samples)
        # An element's error follows its own size, its row's and its column's, as with a channel of outliers.
        proportional = max(plain / (deviation.typical or math.inf), ulp / 2) * deviation.size
        around = np.maximum(np.mean(squares, 0, keepdims=True), np.mean(squares, 1, keepdims=True))
        elements = np.maximum(np.sqrt(np.maximum(squares, around)), np.maximum(proportional, max(plain, allowed / 2)))
        row_signals = np.sqrt(np.mean(np.square(deviation.centre(deviation.expected)), 1, keepdims=True))
        rows = np.sqrt(sum(sample.rows for sample in samples) / len(samples))
        rows = np.maximum(rows, allowed / 2 * np.maximum(row_signals / (deviation.signal or math.inf), 1))
    with_offsets = max(allowed, _OFFSET_MARGIN * plain, _LEAST_ULPS * ulp * deviation.typical)
    return MeasuredNoise(narrow, deviation.signal, healthy, allowed, with_offsets, rows, elements, floor)


def _count_samples(bound: MeasuredNoise, deviation: Deviation) -> int:
    """Return how many samples it takes to be sure that an error this far over the bound is not chance."""
    excess = deviation.measure(deviation.centre(deviation.error)) / (bound.allowed or math.inf)
    if deviation.size.size < _SMALL_OUTPUT:
        return 2 if excess > 10 else _MOST_SAMPLES
    return 1 if excess > 4 else 2 if excess > 2 else 4
