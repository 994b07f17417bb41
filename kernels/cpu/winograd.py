"""A 3×3 convolution of stride 1 in 16 multiplications for each 2×2 tile of outputs, where the direct way takes 36.

This is Winograd's F(2×2, 3×3). Larger tiles would save more, but they lose accuracy and let a NaN reach outputs
whose window does not hold it. Here the transforms only add and halve. Since they subtract, an infinity would still
become NaN, so a tile whose sums are not finite is computed again the direct way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from twinfer.kernels import functions as fn
from twinfer.kernels import indices
from twinfer.kernels.contraction import Contraction, sides
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import WORKSPACE, Module, Schedule
from twinfer.kernels.cpu.nests import write_points, write_stores
from twinfer.kernels.cpu.sliding import Sliding
from twinfer.kernels.expr import F32, Expr, const, node, var
from twinfer.kernels.kernel import Kernel, Store
from twinfer.kernels.loops import Nest, without_dots
from twinfer.kernels.rewrite import Rewriter, accesses, load, masked, substituter

_FEWEST_CHANNELS = 64
_SHORTEST_SIDE = 4
"""Below these the transforms cost more than they save."""
_POINTS = 16
_SKEW = 16
"""Keeps rows whose length is a power of two from meeting in one set of the cache."""


class Winograd(NamedTuple):
    """Three steps, which hand their results on in the workspace."""

    before: Kernel
    product: Contraction
    weights: list[Expr]
    """The product's right operand, at each value of its batch counter."""
    write_after: Callable[[Module], Schedule]
    workspace: Expr
    """In elements."""


def winograd(kernel: Kernel, direct: Contraction, found: Sliding) -> Winograd | None:
    """None unless it is such a convolution, with enough channels, and weights that are one constant."""
    if found.stride != 1 or any(tap.extent is not const(3) for tap in found.taps):
        return None
    if not direct.can_pack or len(accesses(direct.right)) != 1 or direct.batch in direct.dot.free:
        return None
    if direct.column not in kernel.axes or min(axis.extent.high for axis in found.axes) < _SHORTEST_SIDE:
        return None
    channel, column = found.channel, direct.column
    if min(channel.extent.low, column.extent.low) < _FEWEST_CHANNELS:
        return None
    tiles = [var(-30 - n, (axis.extent + 1) // 2) for n, axis in enumerate(found.axes)]
    rows = [*(axis for axis in kernel.axes if axis not in (*found.axes, column)), *tiles]
    count = indices.product(axis.extent for axis in rows)
    tile, row, point = indices.flatten(rows, [axis.extent for axis in rows]), var(-32, count), var(-33, const(_POINTS))

    def spread_at(tile: Expr, point: Expr | int) -> Expr:
        return (tile * _POINTS + point) * (channel.extent + _SKEW) + channel

    def summed_at(tile: Expr, point: Expr | int) -> Expr:
        return count * _POINTS * (channel.extent + _SKEW) + (tile * _POINTS + point) * (column.extent + _SKEW) + column

    spread = _both_ways(_spread_pixels, _patch(found, tiles))
    before = Kernel((*rows, channel), tuple(Store(WORKSPACE, spread_at(tile, n), e) for n, e in enumerate(spread)))

    weight, left = sides(found.dot)[1], load(WORKSPACE, spread_at(row, point))
    window = [substituter(dict(zip(found.taps, map(const, at), strict=True)))(weight) for at in _square(3)]
    dot = node("dot", F32, (left, weight, channel))
    middle = Kernel((point, row, column), (Store(WORKSPACE, summed_at(row, point), dot),))
    product = Contraction(middle, dot, point, row, column, (channel,), left, weight)

    sums = _both_ways(_gather_sums, [load(WORKSPACE, summed_at(tile, n)) for n in range(_POINTS)])
    stores = [store for at, e in zip(_square(2), sums, strict=True) for store in _stores(kernel, found, tiles, at, e)]
    workspace = count * _POINTS * (channel.extent + column.extent + 2 * _SKEW)
    after = Nest(Kernel((*rows, column), tuple(stores)), (), (*rows, column), ())
    is_spoilt = ~(abs(sum(sums[1:], sums[0])) < math.inf)

    def write_tile(frame: Frame, quick: Kernel) -> None:
        write_stores(frame, quick)
        with frame.code.only_if(frame.code.in_any_lane(frame.value(is_spoilt))), ExitStack() as loops:
            for axis, counter in zip(found.axes, tiles, strict=True):
                frame = loops.enter_context(frame.loop(axis, counter * 2, fn.minimum(counter * 2 + 2, axis.extent)))
            write_stores(frame, without_dots(kernel))

    write_after = partial(write_points, nest=after, write_point=write_tile)
    return Winograd(before, product, _both_ways(_spread_weights, window), write_after, workspace)


def _patch(found: Sliding, tiles: Sequence[Expr]) -> list[Expr]:
    """The 4×4 inputs of a tile."""
    patch = []
    for at in _square(4):
        places, inside = _placed(found.places, tiles, at, 3)
        patch.append(masked(substituter(places)(found.pixel), inside))
    return patch


def _stores(kernel: Kernel, found: Sliding, tiles: Sequence[Expr], at: Sequence[int], total: Expr) -> list[Store]:
    places, inside = _placed(found.axes, tiles, at, 1)
    stand_in = node("carry", F32, (), -34)
    placed = kernel.mapped(Rewriter({found.dot: stand_in, **places}))
    finished = placed.mapped(lambda e: substituter({stand_in: total})(masked(e, inside)))
    return [store._replace(mask=store.mask & inside) for store in finished.stores]


def _placed(
    counters: Sequence[Expr], tiles: Sequence[Expr], at: Sequence[int], last: int
) -> tuple[dict[Expr, Expr], Expr]:
    """The counters at a position in a tile, and whether they are in range: only the last position may not be."""
    places = {counter: tile * 2 + n for counter, tile, n in zip(counters, tiles, at, strict=True)}
    return places, fn.every(places[c] < c.extent for c, n in zip(counters, at, strict=True) if n == last)


def _square(side: int) -> list[tuple[int, ...]]:
    return list(itertools.product(range(side), repeat=2))


def _both_ways(transform: Callable[..., list[Expr]], square: Sequence[Expr]) -> list[Expr]:
    """Down the columns of a row-major square, and then along the rows."""
    side = round(len(square) ** 0.5)
    columns = [transform(*square[n::side]) for n in range(side)]
    return [e for row in zip(*columns, strict=True) for e in transform(*row)]


def _spread_pixels(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _spread_weights(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _gather_sums(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]
