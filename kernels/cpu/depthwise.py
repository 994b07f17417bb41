"""The template for depthwise convolutions: lanes along the channels, and a tile of outputs in registers.

    for each unit of work (batch, a tile's rows, block of channels):       threads claim these
        for each tile along the row:
            for each vector of channels:
                for each pixel that the tile reads:                        it is loaded once
                    for each output whose window holds it:  accumulator += pixel * weight
                apply the epilogue to each accumulator, and store it

The last tile of an axis, and the last vector of channels, move back to end where the axis ends. So nothing is ragged,
and a few outputs are stored twice. Each output is summed in the order of its taps, wherever it lies in a tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from twinfer.kernels.contraction import sides
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import Module, StageLoops
from twinfer.kernels.cpu.nests import write_stores
from twinfer.kernels.cpu.weights import WeightPacker, can_pack
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import (
    F32,
    FALSE,
    LOOP,
    MEMORY,
    ONE,
    TRUE,
    ZERO,
    Expr,
    bound_by,
    const,
    fresh_carry,
    fresh_var,
)
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, substituter, walk

_MOST_TAPS = 81
_FEWEST_CHANNELS = 4
_USUAL_LENGTH = 7
"""A row of unknown length is cut into tiles this long, which divides every row that comes of 224 pixels."""
_LENGTHS = range(8, 0, -1)
_PRODUCTS_IN_A_UNIT = 1 << 16

_SUM = fresh_carry("sum", F32)


@dataclass(frozen=True)
class Depthwise:
    """The kernel's last axis is the channel, and the one before it runs along a row."""

    kernel: Kernel
    dot: Expr
    pixel: Expr
    weight: Expr


def match_depthwise(kernel: Kernel) -> Depthwise | None:
    loops = [e for e in walk(kernel.roots, lambda e: e.holds & LOOP) if bound_by(e)]
    if len(loops) != 1 or loops[0].op is not Opcode.DOT or kernel.serial or len(kernel.axes) < 2:
        return None
    (dot,) = loops
    pixel, weight = sides(dot)
    channel, taps = kernel.axes[-1], dot.args[2:]
    if dot.type is not F32 or channel not in pixel.free or weight.free != {channel, *taps}:
        return None
    if not all(counter.extent.is_const for counter in weight.free) or channel.extent.value < _FEWEST_CHANNELS:
        return None
    loads = accesses(*kernel.roots)
    if math.prod(tap.extent.value for tap in taps) > _MOST_TAPS or any(
        e.value == kernel.stores[0].buffer for e in loads
    ):
        return None
    offsets = [*(e.args[0] for e in loads), *(store.offset for store in kernel.stores)]
    if any(offset.holds & MEMORY or indices.linear(offset, channel) is None for offset in offsets):
        return None
    is_contiguous = all((indices.linear(e.args[0], channel) or [None])[0] is ONE for e in accesses(pixel))
    return Depthwise(kernel, dot, _drop_padding_choice(pixel), weight) if is_contiguous else None


def write_depthwise(module: Module, found: Depthwise) -> StageLoops:
    *outer, along, channel = found.kernel.axes
    taps, channels = found.dot.args[2:], channel.extent.value
    packer = WeightPacker(found.kernel)
    parts = [found.weight] if can_pack(found.weight) else filter(can_pack, accesses(found.weight))
    weight = Rewriter({e: packer.pack(e, channel) for e in parts if channel in e.free})(found.weight)
    width = min(module.target.lanes, 1 << channels.bit_length() - 1)
    length = _choose_length(along.extent)

    products = indices.product(counter.extent for counter in (*taps, along))
    vectors = -(-channels // width)
    row_products = width * (products.value if products.is_const else _PRODUCTS_IN_A_UNIT // 256)
    blocks = -(-vectors // max(4, _PRODUCTS_IN_A_UNIT // row_products))
    block_length = -(-vectors // blocks)
    counts = [*(axis.extent for axis in outer), const(-(-vectors // block_length))]
    unit, vector = fresh_var("unit", indices.product(counts)), fresh_var("vector")
    *place, block = indices.unflatten(unit, counts)
    stores = found.kernel.map_roots(Rewriter({found.dot: _SUM}))

    def write_tile(frame: Frame, tile: _Tile) -> None:
        with frame.loop(vector, block * block_length, fn.minimum((block + 1) * block_length, vectors)) as step:
            first = vector * width if channels % width == 0 else fn.minimum(vector * width, channels - width)
            lanes = step.spread(channel, width, step.value(first))
            for n, total in enumerate(tile.accumulate(lanes, weight)):
                write_stores(lanes.bind({along: tile.start + n, _SUM: total}), stores)

    whole, single = _Tile(found, length), _Tile(found, 1)
    number = fresh_var("tile", (along.extent + length - 1) // length)
    with module.code.loop(module.begin, module.end) as loop:
        row = Emitter(module).bind({unit: loop.counter}).bind(dict(zip(outer, place, strict=True)))
        with row.loop(number) as step:
            start = fn.maximum(fn.minimum(number * length, along.extent - length), 0)
            step = step.bind({whole.start: start})
            step.when(whole.fits, partial(write_tile, tile=whole))
            stop = fn.where(whole.fits, start, fn.minimum(start + length, along.extent))
            with step.loop(single.start, start, stop) as output:
                write_tile(output, single)
    work = indices.product(axis.extent for axis in (*outer, channel)) * products // 2
    return StageLoops(unit.extent, work, relayouts=packer.relayouts)


class _Tile:
    """A tile is some neighbouring outputs of a row.

    One that `fits` lies inside the row, and has the centre of each window inside the input. Its inner pixels then need
    no test of their own for padding. A tile of one output assumes nothing.
    """

    def __init__(self, found: Depthwise, length: int) -> None:
        self.length, self.along = length, found.kernel.axes[-2]
        self.start = fresh_var(f"tile_start{length}", self.along.extent - (length - 1))
        self._taps = found.dot.args[2:]
        self._pixels = [substituter({self.along: self.start + n})(found.pixel) for n in range(length)]
        centre = substituter({tap: tap.extent // 2 for tap in self._taps})
        tests = (e for pixel in self._pixels for e in walk([centre(pixel)]) if e.op is Opcode.LT)
        self._assumed = _find_strictest(
            e for e in tests if e.free == {self.start} and not e.holds & MEMORY and length > 1
        )
        assumptions = (indices.from_terms(dict(terms)) + gap < 0 for terms, gap in self._assumed.items())
        self.fits = fn.every([self.along.extent >= length, *assumptions])

    def accumulate(self, frame: Frame, weight: Expr) -> list[LlvmValue]:
        assert frame.lanes is not None
        code = frame.code
        totals = [code.spread(code.literal(0, F32), frame.lanes.width)] * self.length
        simplify = Rewriter(rule=self._assume, enter=lambda e: self.start in e.free)
        *slow, fast = self._taps
        for prefix in _list_points(slow):
            row = [substituter(prefix)(e) for e in self._pixels]
            weights = [frame.value(substituter({**prefix, **tap})(weight)) for tap in _list_points([fast])]
            taps = [substituter(tap) for tap in _list_points([fast])]
            for n, pixel in enumerate(row):
                for at, factor in zip(taps, weights, strict=True):
                    totals[n] = code.intrinsic("fmuladd", frame.value(simplify(at(pixel))), factor, totals[n])
        return totals

    def _assume(self, e: Expr) -> Expr:
        if e.op is Opcode.LT and e.args[0].type is self.start.type:
            terms, gap = _split_gap(e)
            if gap <= self._assumed.get(terms, -math.inf):
                return TRUE
        return e


_Terms = frozenset[tuple[tuple[Expr, ...], int]]


def _split_gap(test: Expr) -> tuple[_Terms, int]:
    """Return the terms and the literal whose sum is negative just when a comparison of indices holds."""
    terms = polynomials.terms(test.args[0] - test.args[1])
    gap = terms.pop((), 0)
    return frozenset(terms.items()), gap


def _find_strictest(tests: Iterator[Expr]) -> dict[_Terms, int]:
    strictest: dict[_Terms, int] = {}
    for terms, gap in (_split_gap(test) for test in tests if test.args[0].type is ZERO.type):
        strictest[terms] = max(gap, strictest.get(terms, gap))
    return strictest


def _list_points(counters: Sequence[Expr]) -> list[Mapping[Expr, Expr]]:
    points = itertools.product(*(map(const, range(counter.extent.value)) for counter in counters))
    return [dict(zip(counters, point, strict=True)) for point in points]


def _choose_length(row: Expr) -> int:
    """Return the length of tile that wastes least. Its set-up and its weights cost about as much as two outputs."""
    if not row.is_const:
        return _USUAL_LENGTH
    return min((n for n in _LENGTHS if n <= row.value), key=lambda n: -(-row.value // n) * (n + 2))


def _drop_padding_choice(pixel: Expr) -> Expr:
    """Return the pixel with no select around it, if its masked loads give the padding's zero by themselves."""
    if pixel.op is not Opcode.SELECT:
        return pixel
    inside, value, padding = pixel.args
    return value if Rewriter({inside: FALSE})(value) is padding else pixel
