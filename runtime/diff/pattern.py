"""Finds what can be proved of how a tensor is wrong: where the errors lie, by what factor, or in what other order.

Each claim is checked by undoing it: the tensor must then match.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from twinfer.runtime.diff.bounds import Bound
from twinfer.runtime.diff.compare import agree, mismatches
from twinfer.runtime.diff.deviation import Deviation, rms
from twinfer.runtime.dtypes import DType

_STANDS_OUT = 3
"""An error must be this many times what is left once it is undone, or undoing it has only trimmed noise."""
_MOST_LISTED = 3
_FEWEST_FITTED = 4
_HIGHEST_TRANSPOSED_RANK = 5
_SAMPLED = 256


def locate_errors(actual: np.ndarray, expected: np.ndarray, bound: Bound) -> str | None:
    """Return a phrase such as "only the last row, times 1.01", for mismatched tensors of one shape and type."""
    with np.errstate(all="ignore"):
        wrong = mismatches(actual, expected, bound)
        error = _measure_errors(actual, expected, wrong)
        region, phrases = np.ones(expected.shape, bool), []
        for axis in range(expected.ndim):
            for chosen in _choose_slices(wrong & region, np.where(region, error, 0), axis):
                inside = region & np.expand_dims(chosen, _other_axes(wrong, axis))
                phrase = _name_slices(np.flatnonzero(chosen), axis, expected.shape)
                stands_out = rms(error[inside]) > _STANDS_OUT * rms(error[region & ~inside])
                if phrase and stands_out and agree(np.where(inside, expected, actual), expected, bound):
                    region = inside
                    phrases.append(phrase)
                    break
        fit = _fit(actual, expected, region, bound)
    place = f"only {' and '.join(phrases)}" if phrases else "everywhere" if fit else None
    return f"{place}, {fit}" if fit else place


def _other_axes(array: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(array.ndim) if other != axis)


def _measure_errors(actual: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Return each element's error, scaled to at most 1. An error without a size counts as 1."""
    if not DType.of(expected).is_float:
        return wrong.astype(np.float64)
    deviation = Deviation(actual, expected)
    error = np.abs(deviation.error) / (np.abs(deviation.error).max(initial=0) or 1)
    error[deviation.unlike] = 1
    return np.where(deviation.ordinary.reshape(wrong.shape) | wrong, error.reshape(wrong.shape), 0)


def _choose_slices(wrong: np.ndarray, error: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    """Yield guesses at the slices that hold the errors. Under noise, sound slices have a few wrong elements too."""
    sizes = np.sqrt(np.square(error).sum(_other_axes(wrong, axis)))
    for chosen in (np.asarray(wrong.any(_other_axes(wrong, axis))), sizes > sizes.max(initial=0) / _STANDS_OUT):
        if 0 < chosen.sum() < chosen.size:
            yield chosen


def _name_slices(indices: np.ndarray, axis: int, shape: tuple[int, ...]) -> str | None:
    """Return words for these indices along an axis, or None if they are too scattered to tell anything."""
    noun = {len(shape) - 1: "column", len(shape) - 2: "row"}.get(axis, "slice") if len(shape) > 1 else "element"
    noun = "head or channel" if (len(shape), axis) == (4, 1) else noun
    nouns = noun.replace(" or", "s or") + "s"
    first, last, count = int(indices[0]), int(indices[-1]), len(indices)
    is_run = last - first + 1 == count
    if is_run and last == shape[axis] - 1 and noun in ("row", "column", "element"):
        words = f"the last {noun}" if count == 1 else f"the last {count} {nouns}"
    elif count == 1:
        words = f"{noun} {first}"
    elif is_run:
        words = f"{nouns} {first} to {last}"
    elif count <= _MOST_LISTED:
        words = f"{nouns} {', '.join(map(str, indices))}"
    else:
        return None
    return words if noun in ("row", "column", "element") else f"{words} (axis {axis})"


def _fit(actual: np.ndarray, expected: np.ndarray, region: np.ndarray, bound: Bound) -> str | None:
    """Return the one factor or the one offset that explains the region's errors, if there is one."""
    dtype = DType.of(expected)
    if not dtype.is_float:
        return None
    got, want = actual[region].astype(np.float64), expected[region].astype(np.float64)
    if not np.isfinite([got, want]).all() or np.unique(want).size < _FEWEST_FITTED:
        return None
    factor, offset = float(got @ want / (want @ want)), float(np.mean(got - want))
    digits = 2 + max(0, int(-np.log10(abs(factor - 1) or 1) + 0.5)) if np.isfinite(factor) else 3
    candidates = [(f"times {factor:.{digits}g}", want * factor), (f"plus {offset:.3g}", want + offset)]
    for words, fitted in candidates:
        undone = actual.copy()
        undone[region] = dtype.cast(want + (got - fitted))
        if rms(got - want) > _STANDS_OUT * rms(got - fitted) and agree(undone, expected, bound):
            return words
    return None


def recover_permutation(actual: np.ndarray, expected: np.ndarray, bound: Bound) -> str | None:
    """Return words for the reordering that turns the expected tensor into the actual one, if one is found."""
    with np.errstate(all="ignore"):
        got, want = (np.nan_to_num(side.astype(np.float64)) for side in (actual, expected))
        if not want.size or not (error := rms(got - want)) or rms(np.sort(got, None) - np.sort(want, None)) > error / 2:
            return None
        sampled = np.random.default_rng(0).choice(np.flatnonzero(got != want), _SAMPLED)
        sampled_error = rms(got.flat[sampled] - want.flat[sampled])
        for words, sources in _propose_orders(got, want, mismatches(actual, expected, bound)):
            if _STANDS_OUT * rms(got.flat[sources.flat[sampled]] - want.flat[sampled]) >= sampled_error:
                continue
            restored = actual.reshape(-1)[sources.reshape(-1)].reshape(expected.shape)
            if agree(restored, expected, bound):
                return words
    return None


def _propose_orders(got: np.ndarray, want: np.ndarray, wrong: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield permutations, each as the flat place in the actual tensor of every expected element."""
    places = np.arange(want.size).reshape(want.shape)
    long_axes = [axis for axis, size in enumerate(want.shape) if size > 1]
    for axis in long_axes:
        yield f"reversed along axis {axis}", np.flip(places, axis)
        shift = _find_shift(got, want, axis)
        yield f"rotated by {shift} along axis {axis}", np.roll(places, -shift, axis)
    shift = _find_shift(got.reshape(-1), want.reshape(-1), 0)
    yield f"moved by {shift} places in memory", np.roll(places, -shift)
    for moved in itertools.permutations(long_axes) if len(long_axes) <= _HIGHEST_TRANSPOSED_RANK else ():
        order = [dict(zip(long_axes, moved, strict=True)).get(axis, axis) for axis in range(want.ndim)]
        written = places.reshape([want.shape[axis] for axis in order]).transpose(np.argsort(order))
        yield f"written with its axes in the order {order}", written
        yield f"read as if its axes were in the order {order}", places.transpose(order)
    # Sorting pairs up any two tensors of like values, so it proves an order only where each value has one close match.
    moved_places = np.flatnonzero(wrong)
    got_order, want_order = (moved_places[np.argsort(side.flat[moved_places], kind="stable")] for side in (got, want))
    gaps = np.diff(np.unique(want.flat[moved_places]))
    if gaps.size + 1 >= _FEWEST_FITTED:
        residue = np.median(np.abs(got.flat[got_order] - want.flat[want_order]))
        if 10 * residue < np.median(gaps) and 2 * gaps.size >= min(moved_places.size, 100):
            sources = places.copy()
            sources.flat[want_order] = got_order
            yield f"{moved_places.size} elements have changed places", sources


def _find_shift(got: np.ndarray, want: np.ndarray, axis: int) -> int:
    """Return the rotation along an axis at which the two correlate best."""
    scale, size = float(np.abs(want).max()) or 1.0, want.shape[axis]
    spectrum = np.fft.rfft(got / scale, axis=axis) * np.fft.rfft(want / scale, axis=axis).conj()
    shift = int(np.fft.irfft(spectrum.sum(_other_axes(want, axis)), size).argmax())
    return shift - size if shift > size // 2 else shift
