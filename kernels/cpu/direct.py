"""The template for convolutions with few weights, depthwise or dense: a tile of a row's outputs stays in registers.

    for each unit of work (batch, row, block of tiles, block of panels):   threads claim these
        for each tile along the row, for each panel of output channels:    lanes run along the channels
            for each row of the window, for each input channel:            a depthwise window is unrolled
                for each pixel that the tile reads there:                  it is loaded once
                    for each output whose window holds it:  accumulators += pixel * weights
            apply the epilogue to each accumulator, and store it

Beside the GEMM it saves what a short sum cannot pay for: an address and a test of padding for each row, and a trip
through scratch memory. The last tile and the last vector move back to end where their axes end. So nothing is ragged,
and a few outputs are stored twice.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.direct_matching import DirectConvolution
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import Module, StageLoops
from twinfer.kernels.cpu.nests import write_stores
from twinfer.kernels.cpu.padding import Assumptions
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.cpu.weights import WeightPacker, can_pack
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, Expr, const, fresh_carry, fresh_var
from twinfer.kernels.ir.rewrite import Rewriter, accesses, substituter

_USUAL_ROW = 28
"""This stands in for the length of a row that is not known, as most come of an image of 224 pixels."""
_LONGEST_TILE, _LONGEST_DEPTHWISE_TILE = 14, 8
_PRODUCTS_IN_A_UNIT = 1 << 17

_FIRST_CHANNEL = fresh_var("first_channel")


def write_direct(module: Module, found: DirectConvolution) -> StageLoops:
    *outer, along, channel = found.kernel.axes
    panels = _Panels(found, module.target)
    whole, single = _Tile(panels, panels.length), _Tile(panels, 1)
    tile = fresh_var("tile", (along.extent + whole.length - 1) // whole.length)
    depth = math.prod(counter.extent.value for counter in found.depth)
    # A unit takes about this many tiles of one panel, and all of a usual row before further panels.
    wanted = max(1, _PRODUCTS_IN_A_UNIT // (depth * whole.length * panels.width * panels.vectors))
    across = min(panels.number.extent.value, max(4, wanted // (_USUAL_ROW // _LONGEST_TILE)))
    down = max(1, wanted // across)
    counts = [*(axis.extent for axis in outer), (tile.extent - 1) // down + 1, (panels.number.extent - 1) // across + 1]
    unit = fresh_var("unit", indices.product(counts))
    *place, tile_block, panel_block = indices.unflatten(unit, counts)
    some_panels = panel_block * across, fn.minimum((panel_block + 1) * across, panels.number.extent)

    with module.code.loop(module.begin, module.end) as loop:
        # A depthwise convolution lies between two products. Going backwards, it starts on what the first has left in
        # the cache, and ends on what the second will read first.
        row = Emitter(module).bind({unit: module.mirror(loop.counter) if found.is_depthwise else loop.counter})
        row = row.bind(dict(zip(outer, place, strict=True)))
        with row.loop(tile, tile_block * down, fn.minimum((tile_block + 1) * down, tile.extent)) as step:
            start = fn.maximum(fn.minimum(tile * whole.length, along.extent - whole.length), 0)
            step = step.bind({whole.start: start})
            step.when(whole.fits, lambda frame: whole.write(frame, some_panels))
            stop = fn.where(whole.fits, start, fn.minimum(start + whole.length, along.extent))
            if stop is not start:
                with step.loop(single.start, start, stop) as output:
                    single.write(output, some_panels)
    work = indices.product(axis.extent for axis in (*outer, along, channel)) * depth // (2 if found.is_depthwise else 8)
    return StageLoops(unit.extent, work, relayouts=panels.packer.relayouts)


class _Panels:
    """The output channels are cut into panels of `vectors` registers, for tiles of `length` outputs."""

    def __init__(self, found: DirectConvolution, target: Target) -> None:
        self.found, channels = found, found.channel.extent.value
        self.width = min(target.lanes, 1 << channels.bit_length() - 1)
        self.vectors, self.length = _choose_tile(found, -(-channels // self.width), target.registers)
        self.number = fresh_var("panel", const(-(-channels // (self.width * self.vectors))))
        self.vector, self.lane = fresh_var("vector", const(self.vectors)), fresh_var("lane", const(self.width))
        self.first_channel = fn.minimum((self.number * self.vectors + self.vector) * self.width, channels - self.width)
        self.packer = WeightPacker(found.kernel)
        weight = substituter({found.channel: self.first_channel + self.lane})(found.weight)
        parts = [weight] if can_pack(weight) else accesses(weight)
        order = [*itertools.chain(*found.loops), self.vector]
        packed = {
            e: self.packer.pack(e, self.lane, [c for c in order if c in e.free]) for e in parts if self.lane in e.free
        }
        self.weight = Rewriter(packed)(weight)
        placed = {found.channel: _FIRST_CHANNEL + self.lane}
        self.pixel = substituter(placed)(found.pixel)
        self.total = fresh_carry("sum", found.microkernel.operands.total)
        self.epilogue = found.kernel.map_roots(Rewriter({found.dot: self.total.to(F32), **placed}))


class _Tile:
    """A tile is some neighbouring outputs of a row.

    One that `fits` lies inside the row, and has the centre of each window inside the input. Its inner pixels then need
    no test of their own for padding. A tile of one output assumes nothing.
    """

    def __init__(self, panels: _Panels, length: int) -> None:
        self._panels, self.length = panels, length
        found = panels.found
        self.start = fresh_var(f"tile_start{length}", found.along.extent - (length - 1))
        self._pixels = [substituter({found.along: self.start + n})(panels.pixel) for n in range(length)]
        centre = substituter({tap: tap.extent // 2 for tap in found.loops[1]})
        self._assumed = Assumptions(map(centre, self._pixels if length > 1 else ()), self.start)
        self.fits = (found.along.extent >= length) & self._assumed.condition

    def write(self, frame: Frame, span: tuple[Expr, Expr]) -> None:
        panels, code = self._panels, frame.code
        with frame.loop(panels.number, *span) as panel:
            lanes = panel.spread(panels.lane, panels.width, code.index(0))
            zeros = [code.spread(code.literal(0, panels.total.type), panels.width)] * (self.length * panels.vectors)
            totals = iter(self._accumulate(lanes, panels.found.loops[0], zeros))
            vectors = self._list_vectors(lanes)
            for n, vector in itertools.product(range(self.length), vectors):
                write_stores(
                    vector.bind({panels.found.along: self.start + n, panels.total: next(totals)}), panels.epilogue
                )

    def _list_vectors(self, frame: Frame) -> list[Frame]:
        panels = self._panels
        return [
            frame.bind({panels.vector: n}).bind({_FIRST_CHANNEL: panels.first_channel}) for n in range(panels.vectors)
        ]

    def _accumulate(self, frame: Frame, counters: Sequence[Expr], carried: Sequence[LlvmValue]) -> list[LlvmValue]:
        if counters:
            first, *rest = counters
            return frame.sweep(first, (0, first.extent), 1, lambda f, sums: self._accumulate(f, rest, sums), carried)
        totals, vectors = list(carried), self._list_vectors(frame)
        multiply_add = self._panels.found.microkernel.multiply_add
        assert multiply_add is not None
        for pixel, uses in self._uses:
            for (n, weight), (number, vector) in itertools.product(uses, enumerate(vectors)):
                at = n * len(vectors) + number
                totals[at] = multiply_add(frame.code, vector.value(pixel), vector.value(weight), totals[at])
        return totals

    @cached_property
    def _uses(self) -> list[tuple[Expr, list[tuple[int, Expr]]]]:
        """Return each pixel of the unrolled taps, with the outputs that it adds to and its weight for each."""
        unrolled = self._panels.found.loops[1]
        listed = []
        for prefix in _list_points(unrolled[:-1]):
            uses: dict[Expr, list[tuple[int, Expr]]] = {}
            taps = [substituter({**prefix, **tap}) for tap in _list_points(unrolled[-1:])]
            for (n, pixel), at in itertools.product(enumerate(self._pixels), taps):
                uses.setdefault(at(pixel), []).append((n, at(self._panels.weight)))
            listed += [(self._assumed.simplify(pixel), found) for pixel, found in uses.items()]
        return listed


def _choose_tile(found: DirectConvolution, vectors: int, registers: int) -> tuple[int, int]:
    """Return the vectors in a panel and the outputs in a tile that take the fewest instructions, wasted ones too."""
    unrolled, extent = found.loops[1], found.along.extent
    taps = unrolled[-1].extent.value if unrolled else 1
    row = extent.value if extent.is_const else _USUAL_ROW if unrolled else _USUAL_ROW**2

    def cost(shape: tuple[int, int]) -> float:
        wide, long = shape
        products, loads = wide * long * taps, wide * taps + long + taps - 1
        return -(-vectors // wide) * -(-row // long) * (products + loads / 2 + 2)

    if found.is_depthwise:
        return min(((1, long) for long in range(1, min(row, _LONGEST_DEPTHWISE_TILE) + 1)), key=cost)
    shapes = itertools.product(range(1, vectors + 1), range(1, min(row, _LONGEST_TILE) + 1))
    each = found.microkernel.registers
    fitting = ((wide, long) for wide, long in shapes if wide * long + (wide * taps + 2) * each <= registers)
    return min(fitting, key=cost, default=(1, 1))


def _list_points(counters: Sequence[Expr]) -> list[Mapping[Expr, Expr]]:
    points = itertools.product(*(map(const, range(counter.extent.value)) for counter in counters))
    return [dict(zip(counters, point, strict=True)) for point in points]
