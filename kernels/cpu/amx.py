"""The GEMM template for AMX.

    for each unit of work (batch, block of rows, panel of 32 columns):     threads claim these
        stage the block's rows in scratch, unless tiles can read them in place or the thread's last unit staged them
        for each 32 rows of the block:
            multiply them by the panel, over all of K                      the micro-kernel
            apply the epilogue to the sums

A convolution's windows are gathered only when its rows are staged. Weights are packed once, but compressed ones
stay so, and each unit expands its panel in scratch. Any other right operand is packed by a stage of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from twinfer.kernels.backend import Relayout
from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.epilogue import build_epilogue, prefetch_epilogue
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.microkernels import Microkernel, Operands
from twinfer.kernels.cpu.module import SCRATCH, THREADS, WORKSPACE, Module, StageLoops, Writers
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.packing import Panel, count_parts, note_staged, pack_stored
from twinfer.kernels.cpu.tiles import FREE_SCRATCH, HEIGHT, SIDE, WORDS, Matrix, TileProduct, use_tiles
from twinfer.kernels.cpu.words import is_compressed, join_word
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import I32, ONE, ZERO, Expr, const, fresh_var
from twinfer.kernels.ir.kernel import Buffer, canonicalise
from twinfer.kernels.ir.rewrite import accesses, load

_FEWEST_COLUMNS, _SHALLOWEST = 8, 8
_CACHED_WORDS = 1 << 17
"""This many words of one operand stay in the level 2 cache while the other passes."""
_BLOCK_HEIGHTS = (64, 128, 256, 512)
_PREFETCHED_TOGETHER = 4
_PRODUCTS_FOR_A_LOAD = 16

_UNIT = fresh_var("unit")
_FIRST_ROW = fresh_var("first_row")
_LAST_ROW = fresh_var("last_row")
_TILE = fresh_var("tile")
_TILE_END = fn.minimum(_TILE + HEIGHT, _LAST_ROW)


def plan_tiles(product: Contraction, microkernel: Microkernel) -> Writers | None:
    """Return the stages of a product of narrow elements, unless it would fill too little of a tile."""
    if product.column.extent.high < _FEWEST_COLUMNS or product.depth_size.high < _SHALLOWEST:
        return None
    tiles = TileProduct(product, microkernel)
    return _plan_compressed(tiles) if is_compressed(product) else _plan_packed(tiles)


def _plan_compressed(tiles: TileProduct) -> Writers | None:
    product = tiles.product
    has_pairs = tiles.microkernel.operands is Operands.BF16 and indices.is_multiple(product.depth[-1].extent, 2)
    if not has_pairs or not indices.is_multiple(product.depth_size, 2 * SIDE):
        return None
    stored = pack_stored(product, tiles.panel, fresh_var("panel_column", const(tiles.width)), SIDE, unrolled=2)
    return Writers([partial(_TileGemm(tiles, None, stored.stream()).write, relayouts=stored.relayouts)])


def _plan_packed(tiles: TileProduct) -> Writers:
    product = tiles.product
    batches = [product.batch] if product.batch in product.right.free else []
    words = indices.product(batch.extent for batch in batches) * tiles.packed_words
    weights = Buffer(len(product.kernel.buffers), I32, constant=True)
    buffer = weights if product.can_pack else replace(WORKSPACE, type=I32)
    packed = tiles.locate_panel(buffer, sum(batches, ZERO) * tiles.packed_words)
    packing, gemm = tiles.pack_right(packed), _TileGemm(tiles, packed)
    packing = replace(packing, axes=(*batches, *packing.axes))
    if not product.can_pack:
        return Writers([partial(write_nest, kernel=packing), gemm.write], words)
    relayout = Relayout(accesses(product.right)[0].value.id, canonicalise(packing).kernel, words.value * 4)
    return Writers([partial(gemm.write, relayouts=(relayout,))])


class _TileGemm:
    def __init__(self, tiles: TileProduct, packed: Matrix | None, compressed: Panel | None = None) -> None:
        """A unit's panel is either `packed`, or expanded from `compressed`."""
        self.tiles = tiles
        self.product = tiles.product
        self._compressed = compressed
        self._in_place = tiles.locate_left()
        sums = replace(SCRATCH, type=tiles.microkernel.operands.total)
        self._sums = Matrix(sums, FREE_SCRATCH, const(tiles.width)).shift(SIDE)
        free = self._sums.locate(HEIGHT)
        self._panel = packed or Matrix(WORDS, free, const(tiles.width))
        self._staged = Matrix(WORDS, free if packed else free + tiles.panel_words, tiles.row_words)

    def write(self, module: Module, relayouts: tuple[Relayout, ...] = ()) -> StageLoops:
        product, code, panels = self.product, module.code, self.tiles.panel.extent
        rows, block = product.row.extent, self._choose_block()
        counts = [product.batch.extent, count_parts(rows, block), panels]
        batch, block_number, panel = indices.unflatten(_UNIT, counts)
        span = {_FIRST_ROW: block_number * block, _LAST_ROW: fn.minimum((block_number + 1) * block, rows)}
        top = Emitter(module)
        with use_tiles(top, rows), code.loop(module.begin, module.end) as loop:
            unit = top.bind({_UNIT: loop.counter}).bind({product.batch: batch, self.tiles.panel: panel, **span})
            if self._in_place is None:
                unit, is_new = note_staged(unit, _UNIT // panels)
                unit.when(is_new, self._stage_rows)
            if self._compressed:
                self._expand_panel(unit, self._compressed)
            with unit.loop(_TILE, _FIRST_ROW, _LAST_ROW, HEIGHT) as tile:
                self._prefetch_epilogue(tile)
                self._multiply(tile)
                self._write_epilogue(tile)
        products = indices.product([product.batch.extent, product.column.extent, product.depth_size, rows + SIDE])
        work = products // _PRODUCTS_FOR_A_LOAD
        return StageLoops(indices.product(counts), work, self._staged.locate(0 if self._in_place else block), relayouts)

    def _choose_block(self) -> Expr:
        """Return the rows in a block. A thread fetches least when its share of the output is about square.

        If that share is whole rows and all the panels stay in the cache, one tile of rows is best: it stays nearer.
        Compressed panels are expanded again for each block, so blocks are then as tall as keeps the threads busy.
        """
        product, tiles = self.product, self.tiles
        rows, columns = product.row.extent, product.column.extent
        share = product.batch.extent * rows * columns // THREADS
        if self._compressed:
            share *= count_parts(columns, tiles.width)
        height = const(HEIGHT)
        for taller in _BLOCK_HEIGHTS:
            fits = (tiles.row_words * fn.minimum(rows, taller) <= _CACHED_WORDS) & (share * 2 >= taller * taller)
            height = fn.where(fits, taller, height)
        keeps_panels = (tiles.packed_words <= _CACHED_WORDS) & (share >= columns * columns // 2)
        blocks = count_parts(rows, height if self._compressed else fn.where(keeps_panels, HEIGHT, height))
        return fn.maximum(count_parts(rows, blocks * HEIGHT), 1) * HEIGHT

    def _stage_rows(self, frame: Frame) -> None:
        with frame.loop(self.product.row, _FIRST_ROW, _LAST_ROW) as row:
            self.tiles.stage_row(row, self._staged.locate(self.product.row - _FIRST_ROW))

    def _expand_panel(self, frame: Frame, stored: Panel) -> None:
        depth = stored.product.depth
        offset = self._panel.locate(indices.flatten(depth, [counter.extent for counter in depth]) // 2, stored.lane)

        def expand(step: Frame, right: Expr, evens: Sequence[LlvmValue]) -> Sequence[LlvmValue]:
            """Hand an even step's weights on to the odd one, which stores both."""
            if not evens:
                return [vector.value(right) for vector in stored.vectors(step)]
            for vector, value in zip(stored.vectors(step), evens, strict=True):
                vector, even = vector.name_value(value, right.type)
                access.store(vector, WORDS, offset, vector.value(join_word([even, right])))
            return ()

        with frame.loop(stored.k_block) as k_block:
            stored.prefetch_scales(k_block)
            stored.over_k_block(k_block, expand, (), (ZERO, ONE))

    def _multiply(self, frame: Frame) -> None:
        left = self._in_place.shift(_TILE) if self._in_place else self._staged.shift(_TILE - _FIRST_ROW)
        is_far = not self._compressed and self.tiles.packed_words.high > _CACHED_WORDS // 4
        prefetch = self._prefetch_next_panel if is_far else None
        self.tiles.multiply(frame, (_TILE, _TILE_END), (left, self._panel), self._sums, after_step=prefetch)

    def _prefetch_next_panel(self, frame: Frame) -> None:
        """Prefetch a step's share of the next panel, which all the block's tiles fetch between them."""
        step, width, group = self.tiles.step, const(self.tiles.width), _PREFETCHED_TOGETHER
        line = fresh_var("line")
        lines = count_parts(width, count_parts(_LAST_ROW - _FIRST_ROW, HEIGHT) * group) * group
        first = ((_TILE - _FIRST_ROW) // HEIGHT * step.extent + step) * lines
        next_panel = self._panel.start + self.tiles.panel_words
        with frame.loop(line, first, fn.minimum(first + lines, step.extent * width), group) as inner:
            access.prefetch(inner, self._panel.buffer, next_panel + line * SIDE, group * SIDE)

    def _prefetch_epilogue(self, frame: Frame) -> None:
        with frame.loop(self.product.row, _TILE, _TILE_END) as row:
            prefetch_epilogue(row, self.product, self.tiles.panel * self.tiles.width, self.tiles.width)

    def _write_epilogue(self, frame: Frame) -> None:
        product, tiles = self.product, self.tiles
        offset = self._sums.locate(product.row - _TILE, product.column - tiles.panel * tiles.width)
        tiles.finish_panel(frame, (_TILE, _TILE_END), build_epilogue(product, load(self._sums.buffer, offset)))
