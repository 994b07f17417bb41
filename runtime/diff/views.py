"""Pictures of one output's errors that stay small however large the output is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.runtime.diff.compare import integer_distance
from twinfer.runtime.errors import InputError

MOST_CELLS = 128
"""A heat map has at most this many cells a side, so that a lone wrong cell is still a few pixels wide."""
WORST = "*"
_BINS = 40
_PART = re.compile(r"([0-9]{1,18})|([0-9]{0,18}):([0-9]{0,18})|\*")


@dataclass(frozen=True)
class Side:
    axis: int
    start: int
    stop: int
    step: int
    """One cell spans this many elements."""


@dataclass(frozen=True)
class HeatMap:
    slice: str
    rows: Side | None
    columns: Side | None
    error: list[list[float | None]]
    """Each cell holds its largest absolute error, or None where a NaN or an infinity differs."""
    mismatched: list[list[int]]


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    """The bins' edges are log10 of the absolute error."""
    tolerated: list[int]
    mismatched: list[int]
    equal: int
    """This many elements have no error, and are in no bin."""
    not_finite: int
    """At this many elements a NaN or an infinity differs; they are in no bin."""


def slice_through(shape: Sequence[int], index: Sequence[int | str]) -> str:
    """Return the slice that plots the last two axes that are longer than 1, and takes the others from the index."""
    plotted = [axis for axis, size in enumerate(shape) if size > 1][-2:]
    return ",".join(":" if n in plotted else str(index[n]) if size > 1 else "0" for n, size in enumerate(shape))


@dataclass(frozen=True)
class Pair:
    """Arrays of one shape, in NumPy's own types. They may be mapped files: only what is asked for is read."""

    actual: np.ndarray
    expected: np.ndarray
    wrong: np.ndarray

    def heat_map(self, text: str) -> HeatMap:
        """Map a slice, which has for each axis an index, a range to plot (two at most), or `*` for the worst."""
        window, sides = parse_slice(text, self.wrong.shape)
        error, wrong = self._errors(window), np.asarray(self.wrong[window])
        others = tuple(set(range(wrong.ndim)) - {side.axis for side in sides})
        flat = (*[1] * (2 - len(sides)), *(side.stop - side.start for side in sides))
        error, counts = error.max(others).reshape(flat), wrong.sum(others).reshape(flat)
        for axis, side in enumerate(sides, 2 - len(sides)):
            starts = np.arange(0, flat[axis], side.step)
            error, counts = np.maximum.reduceat(error, starts, axis), np.add.reduceat(counts, starts, axis)
        cells = [[None if cell == np.inf else float(f"{cell:.4g}") for cell in row] for row in error.tolist()]
        rows, columns = [None, None, *sides][-2:]
        return HeatMap(text, rows, columns, cells, counts.tolist())

    def histogram(self) -> Histogram:
        error = self._errors(()).reshape(-1)
        equal, not_finite = error == 0, np.isinf(error)
        binned = ~(equal | not_finite)
        logs, wrong = np.log10(error[binned]), self.wrong.reshape(-1)[binned]
        span = (np.floor(logs.min()), np.floor(logs.max()) + 1) if logs.size else (0, 1)
        counts, edges = np.histogram(logs, _BINS, span)
        mismatched, _ = np.histogram(logs[wrong], _BINS, span)
        tolerated = counts - mismatched
        return Histogram(
            edges.tolist(), tolerated.tolist(), mismatched.tolist(), int(equal.sum()), int(not_finite.sum())
        )

    def _errors(self, window: tuple[slice, ...]) -> np.ndarray:
        """Return absolute errors: infinite where a NaN or an infinity differs, and 1 for unequal bools or strings."""
        actual, expected, wrong = (np.asarray(array[window]) for array in (self.actual, self.expected, self.wrong))
        with np.errstate(all="ignore"):
            if actual.dtype.kind in "iu":
                return np.asarray(integer_distance(actual, expected), np.float64)
            if actual.dtype.kind != "f":
                return np.asarray(wrong, np.float64)
            error = np.asarray(np.abs(np.subtract(actual, expected, dtype=np.float64)))
        odd = ~np.isfinite(error)
        error[odd] = np.where(wrong[odd], np.inf, 0)
        return error


def parse_slice(text: str, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], list[Side]]:
    """Return the elements that a slice covers, and the axes that it plots."""
    parts = text.replace(" ", "").split(",") if text.strip() else []
    if len(parts) != len(shape):
        raise InputError(f"the slice has {len(parts)} parts, but the output's shape is {list(shape)}")
    window, sides = [], []
    for axis, (part, size) in enumerate(zip(parts, shape, strict=True)):
        if not (match := _PART.fullmatch(part)):
            raise InputError(f"{part[:40]!r} in the slice is not an index, a range such as 0:64, or *")
        start = int(match[1] or match[2] or 0)
        stop = min(start + 1 if match[1] else int(match[3] or size), size)
        if start >= stop:
            raise InputError(f"{part!r} selects nothing of axis {axis}, whose size is {size}")
        window.append(slice(start, stop))
        if ":" in part:
            sides.append(Side(axis, start, stop, -(-(stop - start) // MOST_CELLS)))
    if len(sides) > 2:
        raise InputError(f"a heat map has two axes, but the slice has {len(sides)} ranges")
    return tuple(window), sides
