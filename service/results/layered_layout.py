"""A layered (Sugiyama) layout of a small acyclic graph: rank the vertices, order each row, then space the rows out."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

Point = tuple[float, float]

_SWEEPS = 5


class Layout(NamedTuple):
    centres: list[Point]
    """This holds the centre of each vertex's box."""
    routes: list[list[Point]]
    """Each edge runs from its source's centre, through a bend in each row that it passes, to its target's centre."""


def lay_out(count: int, edges: Sequence[tuple[int, int]], width: float, height: float, gap: float) -> Layout:
    """Place boxes so that none overlap and every edge points down. Each edge goes from a lower to a higher number."""
    ranks = _rank(count, edges)
    paths = []
    for source, target in edges:  # a long edge gets a vertex without width in each row that it passes
        passed = range(ranks[source] + 1, ranks[target])
        paths.append([source, *range(len(ranks), len(ranks) + len(passed)), target])
        ranks.extend(passed)
    above: dict[int, list[int]] = defaultdict(list)
    below: dict[int, list[int]] = defaultdict(list)
    for upper, lower in (pair for path in paths for pair in pairwise(path)):
        above[lower].append(upper)
        below[upper].append(lower)
    rows = [[vertex for vertex, rank in enumerate(ranks) if rank == row] for row in sorted(set(ranks))]
    xs = [0.0] * len(ranks)
    for sweep in range(_SWEEPS):
        ordered, neighbours = (rows[::-1], below) if sweep % 2 else (rows, above)
        for row in ordered:
            barycentres = {vertex: fmean(xs[other] for other in neighbours[vertex] or [vertex]) for vertex in row}
            row.sort(key=barycentres.__getitem__)
            room = [gap + (width if vertex < count else 0) for vertex in row]
            for vertex, x in zip(row, _separate([barycentres[vertex] for vertex in row], room), strict=True):
                xs[vertex] = x
    points = [(x, rank * (height + 1.5 * gap)) for x, rank in zip(xs, ranks, strict=True)]
    return Layout(points[:count], [[points[vertex] for vertex in path] for path in paths])


def _rank(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    """Return each vertex's row: below all that feed it, and otherwise just above its first user."""
    ranks = [0] * count
    for source, target in sorted(edges):
        ranks[target] = max(ranks[target], ranks[source] + 1)
    for vertex in reversed(range(count)):
        ranks[vertex] = min((ranks[target] - 1 for source, target in edges if source == vertex), default=ranks[vertex])
    return ranks


def _separate(wanted: Sequence[float], room: Sequence[float]) -> list[float]:
    """Return the positions nearest to those wanted that keep their order and give each its room."""
    packed = np.cumsum(room) - np.divide(room, 2)
    return [float(x) for x in isotonic_regression(np.subtract(wanted, packed)).x + packed]
