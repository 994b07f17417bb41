"""A 3×3 convolution of stride 1 in 16 multiplications for each 2×2 tile of outputs, where the direct way takes 36.

This is Winograd's F(2×2, 3×3). Larger tiles would save more, but they lose accuracy and let a NaN reach outputs
whose window does not hold it. Here the transforms only add and halve. Since they subtract, an infinity would still
become NaN, so a tile whose sums are not finite is computed again the direct way.

    input transform    for tile, channel:    V[tile, 16 points, channel] = Bᵀ (4×4 pixels) B
    16 GEMMs           for point:            M[tile, point, column] = sum over channel of V * U[point, channel, column]
    output transform   for tile, column:     2×2 outputs = epilogue(Aᵀ (M's 4×4 points) A)

U = G (3×3 weights) Gᵀ is packed once. With few channels, a thread takes a block of tiles through all three in its
scratch memory. Otherwise each is a stage of its own, and V and M pass through the workspace.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

from twinfer.kernels.contraction import Contraction, sides
from twinfer.kernels.cpu import gemm, packing
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import SCRATCH, THREADS, WORKSPACE, Module, StageLoops, Writers
from twinfer.kernels.cpu.nests import write_nest, write_points, write_stores
from twinfer.kernels.cpu.sliding import SlidingWindow
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, ZERO, Expr, const, fresh_carry, fresh_var, node
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.loops import Nest, expand_dots
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load, mask_accesses, substituter

_FEWEST_CHANNELS = 64
_SHORTEST_SIDE = 4
"""Below these sizes the transforms cost more than they save."""
_POINTS = 16
_SKEW = 16
"""This padding keeps rows whose length is a power of two from meeting in one set of the cache."""
_MOST_CACHED_WEIGHTS = 128 * 128
"""With more weights a point, passing the tiles through memory is cheaper than fetching the weights for each few."""
_MOST_LOCAL_TILES = 24
_UNITS_FOR_A_THREAD = 8


def plan_winograd(kernel: Kernel, direct: Contraction, found: SlidingWindow, target: Target) -> Writers | None:
    """Return the stages of such a convolution, if it has enough channels and its weights are one constant."""
    if found.stride != 1 or any(tap.extent is not const(3) for tap in found.taps):
        return None
    if not direct.can_pack or len(accesses(direct.right)) != 1 or direct.batch in direct.dot.free:
        return None
    if direct.column not in kernel.axes or min(axis.extent.high for axis in found.axes) < _SHORTEST_SIDE:
        return None
    channels, columns = found.channel.extent, direct.column.extent
    if min(channels.low, columns.low) < _FEWEST_CHANNELS:
        return None
    steps = _WinogradSteps(kernel, found, direct.column, target, (channels * columns).high <= _MOST_CACHED_WEIGHTS)
    if steps.are_local:
        return Writers([steps.write_together])
    after = Nest(steps.output_transform, (), steps.output_transform.axes, ())
    stages = [
        partial(write_nest, kernel=steps.input_transform),
        partial(gemm.write_gemm, panel=steps.panel),
        partial(write_points, nest=after, write_point=steps.write_outputs),
    ]
    return Writers(stages, steps.size)


@dataclass
class _WinogradSteps:
    """The steps are the input transform, a GEMM at each of the 16 points, and the output transform."""

    kernel: Kernel
    found: SlidingWindow
    column: Expr
    target: Target
    are_local: bool
    """If so, a thread takes a few tiles through all three steps in its own cache. Otherwise each is a stage."""

    def __post_init__(self) -> None:
        self._corners = [fresh_var(f"corner{n}", (axis.extent + 1) // 2) for n, axis in enumerate(self.found.axes)]
        self._axes = [*(a for a in self.kernel.axes if a not in (*self.found.axes, self.column)), *self._corners]
        self._extents = [axis.extent for axis in self._axes]
        self._row = fresh_var("winograd_tile", indices.product(self._extents))
        self._tile = self._row if self.are_local else indices.flatten(self._axes, self._extents)
        self._buffer = SCRATCH if self.are_local else WORKSPACE
        self._held = const(_MOST_LOCAL_TILES) if self.are_local else self._row.extent
        self._start = _MOST_LOCAL_TILES * packing.widest(self.target) if self.are_local else 0
        """V and M follow the GEMM's own accumulators."""
        self.size = (self.found.channel.extent + self.column.extent + 2 * _SKEW) * _POINTS * self._held + self._start

    @cached_property
    def input_transform(self) -> Kernel:
        points = _transform_2d(_transform_input, _patch(self.found, self._corners))
        stores = (Store(self._buffer, self._input_offset(self._tile, n), e) for n, e in enumerate(points))
        return Kernel((*self._axes, self.found.channel), tuple(stores))

    @cached_property
    def panel(self) -> packing.Panel:
        point = fresh_var("point", const(_POINTS))
        row, column, channel = self._row, self.column, self.found.channel
        _, weight = sides(self.found.dot)
        left = load(self._buffer, self._input_offset(row, point))
        window = [substituter(dict(zip(self.found.taps, map(const, at), strict=True)))(weight) for at in _square(3)]
        dot = node(Opcode.DOT, F32, (left, weight, channel))
        middle = Kernel((point, row, column), (Store(self._buffer, self._product_offset(row, point), dot),))
        product = Contraction(middle, dot, point, row, column, (channel,), left, weight)
        return packing.pack_computed(
            product, _transform_2d(_transform_weights, window), len(self.kernel.buffers), self.target
        )

    @cached_property
    def output_transform(self) -> Kernel:
        parts = zip(_square(2), self._sums, strict=True)
        stores = (store for at, e in parts for store in _stores(self.kernel, self.found, self._corners, at, e))
        return Kernel((*self._axes, self.column), tuple(stores))

    def write_outputs(self, frame: Frame, after: Kernel) -> None:
        write_stores(frame, after)
        is_spoilt = frame.value(~(abs(sum(self._sums[1:], self._sums[0])) < math.inf))
        with frame.code.only_if(frame.code.in_any_lane(is_spoilt)), ExitStack() as loops:
            for axis, corner in zip(self.found.axes, self._corners, strict=True):
                frame = loops.enter_context(frame.loop(axis, corner * 2, fn.minimum(corner * 2 + 2, axis.extent)))
            write_stores(frame, expand_dots(self.kernel))

    def write_together(self, module: Module) -> StageLoops:
        count = self._row.extent
        height = gemm.tile_height(self.panel, self.target)
        unit = fresh_var("unit")
        block = fn.clamp(count // (THREADS * _UNITS_FOR_A_THREAD * height), 1, _MOST_LOCAL_TILES // height) * height
        span = {gemm.FIRST_ROW: unit * block, gemm.LAST_ROW: fn.minimum((unit + 1) * block, count)}
        with module.code.loop(module.begin, module.end) as loop:
            frame = Emitter(module).bind({unit: loop.counter}).bind(span)
            self._write_each_tile(frame, self.input_transform, write_stores)
            gemm.write_rows(frame, self.panel)
            self._write_each_tile(frame, self.output_transform, self.write_outputs)
        return StageLoops((count + block - 1) // block, gemm.estimate_work(self.panel), self.size, self.panel.relayouts)

    def _write_each_tile(self, frame: Frame, kernel: Kernel, write: Callable[[Frame, Kernel], None]) -> None:
        with frame.loop(self._row, gemm.FIRST_ROW, gemm.LAST_ROW) as row:
            tile = row.bind(dict(zip(self._axes, indices.unflatten(self._row, self._extents), strict=True)))
            lane = kernel.axes[-1]
            tile.sweep(lane, (0, lane.extent), self.target.lanes, lambda inner, _: write(inner, kernel))

    @cached_property
    def _sums(self) -> list[Expr]:
        return _transform_2d(
            _transform_output, [load(self._buffer, self._product_offset(self._tile, n)) for n in range(_POINTS)]
        )

    def _input_offset(self, tile: Expr, point: Expr | int) -> Expr:
        return self._place(tile, point, self.found.channel)

    def _product_offset(self, tile: Expr, point: Expr | int) -> Expr:
        return (self.found.channel.extent + _SKEW) * _POINTS * self._held + self._place(tile, point, self.column)

    def _place(self, tile: Expr, point: Expr | int, counter: Expr) -> Expr:
        first = gemm.FIRST_ROW if self.are_local else ZERO
        return ((tile - first) * _POINTS + point) * (counter.extent + _SKEW) + counter + self._start


def _patch(found: SlidingWindow, corners: Sequence[Expr]) -> list[Expr]:
    """Return the 4×4 inputs of a tile."""
    patch = []
    for at in _square(4):
        places, inside = _locate(found.places, corners, at, 3)
        patch.append(mask_accesses(substituter(places)(found.pixel), inside))
    return patch


def _stores(
    kernel: Kernel, found: SlidingWindow, corners: Sequence[Expr], at: Sequence[int], total: Expr
) -> list[Store]:
    places, inside = _locate(found.axes, corners, at, 1)
    stand_in = fresh_carry("sum", F32)
    placed = kernel.map_roots(Rewriter({found.dot: stand_in, **places}))
    finished = placed.map_roots(lambda e: substituter({stand_in: total})(mask_accesses(e, inside)))
    return [store._replace(mask=store.mask & inside) for store in finished.stores]


def _locate(
    counters: Sequence[Expr], corners: Sequence[Expr], at: Sequence[int], last: int
) -> tuple[dict[Expr, Expr], Expr]:
    """Return the counters at a position in a tile, and whether they are in range, as all but the last must be."""
    places = {counter: corner * 2 + n for counter, corner, n in zip(counters, corners, at, strict=True)}
    return places, fn.every(places[c] < c.extent for c, n in zip(counters, at, strict=True) if n == last)


def _square(side: int) -> list[tuple[int, ...]]:
    return list(itertools.product(range(side), repeat=2))


def _transform_2d(transform: Callable[..., list[Expr]], square: Sequence[Expr]) -> list[Expr]:
    """Apply a transform down the columns of a row-major square, and then along its rows."""
    side = round(len(square) ** 0.5)
    columns = [transform(*square[n::side]) for n in range(side)]
    return [e for row in zip(*columns, strict=True) for e in transform(*row)]


def _transform_input(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _transform_weights(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _transform_output(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]
