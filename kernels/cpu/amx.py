"""The GEMM template for AMX, whose one instruction multiplies a tile of 16 rows by 16 words with one of 16 columns.

    for each unit of work (batch, block of rows, panel of 32 columns):     threads claim these
        stage the block's rows in scratch, unless the thread's last unit did
        for each 32 rows of the block:
            four tiles of sums = 0
            for each 16 words of K:                                        the micro-kernel
                load two tiles of rows and two of the panel, and multiply each pair
            store the sums in scratch, and apply the epilogue to them

A staged row is all of K in one run, padded with zeros, so a convolution's windows are gathered only there. Weights are
packed once, and any other right operand by a stage of its own. A sum is one thread's, in the order of K.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from twinfer.kernels.backend import Relayout
from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import access, reductions
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.epilogue import build_epilogue, prefetch_epilogue
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.microkernels import Microkernel
from twinfer.kernels.cpu.module import SCRATCH, THREADS, WORKSPACE, Module, StageLoops, Writers
from twinfer.kernels.cpu.nests import write_nest, write_stores
from twinfer.kernels.cpu.words import join_word
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import BOOL, FALSE, I32, ONE, ZERO, Expr, Like, const, fresh_var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.rewrite import accesses, load, mask_accesses, substituter

_SIDE = 16
"""A tile has this many rows, of this many words."""
_HEIGHT = 2 * _SIDE
_FIRST_LEFT_TILE, _FIRST_RIGHT_TILE = 4, 6
"""The tile registers before these hold sums."""
_SUMS = _SIDE
_STAGED = _SUMS + _HEIGHT * _HEIGHT
"""Scratch holds the tiles' configuration, and from these words on the sums and the staged rows."""
_WORDS = replace(SCRATCH, type=I32)
_FEWEST_COLUMNS, _SHALLOWEST = 8, 8
_CACHED_WORDS = 1 << 17
"""This many words of one operand stay in the level 2 cache while the other passes."""
_BLOCK_HEIGHTS = (64, 128, 256, 512)
_LONGEST_UNROLLED = 4
_PRODUCTS_FOR_A_LOAD = 16

_UNIT = fresh_var("unit")
_FIRST_ROW = fresh_var("first_row")
_LAST_ROW = fresh_var("last_row")
_TILE = fresh_var("tile")
_TILE_END = fn.minimum(_TILE + _HEIGHT, _LAST_ROW)


def plan_tiles(product: Contraction, microkernel: Microkernel) -> Writers | None:
    """Return the stages of a product of narrow elements, unless it would fill too little of a tile."""
    if product.column.extent.high < _FEWEST_COLUMNS or product.depth_size.high < _SHALLOWEST:
        return None
    if product.can_pack:
        gemm = _TileGemm(product, microkernel, Buffer(len(product.kernel.buffers), I32, constant=True))
        source = accesses(product.right)[0].value.id
        relayout = Relayout(source, canonicalise(gemm.pack_right()).kernel, gemm.packed_words.value * 4)
        return Writers([partial(gemm.write, relayouts=(relayout,))])
    gemm = _TileGemm(product, microkernel, replace(WORKSPACE, type=I32))
    return Writers([partial(write_nest, kernel=gemm.pack_right()), gemm.write], gemm.packed_words)


@dataclass
class _TileGemm:
    product: Contraction
    microkernel: Microkernel
    packed: Buffer
    """This holds the right operand as [batch][panel][word of K][column]."""

    def __post_init__(self) -> None:
        product = self.product
        self._in_a_word = self.microkernel.operands.in_a_word
        self._width = _SIDE if product.column.extent.high <= _SIDE else 2 * _SIDE
        self._panel = fresh_var("panel", _ceiling(product.column.extent, self._width))
        self._step = fresh_var("k_step", _ceiling(product.depth_size, _SIDE * self._in_a_word))
        self._row_words = (self._step.extent // 2 * 2 + 1) * _SIDE
        """A staged row is an odd number of cache lines, so that a tile's rows fall in different sets."""
        self._panel_words = self._step.extent * _SIDE * self._width
        self._panels = [product.batch, self._panel] if product.batch in product.right.free else [self._panel]
        counts = [counter.extent for counter in self._panels]
        self._panel_start = indices.flatten(self._panels, counts) * self._panel_words
        self.packed_words = indices.product(counts) * self._panel_words

    def pack_right(self) -> Kernel:
        product, count = self.product, self._in_a_word
        word, lane = fresh_var("k_word", self._step.extent * _SIDE), fresh_var("panel_column", const(self._width))
        column = self._panel * self._width + lane
        fills_words = indices.is_multiple(product.depth_size, count)
        parts = []
        for n in range(count):
            index = indices.unflatten(word * count + n, [counter.extent for counter in product.depth])
            value = substituter({product.column: column, **dict(zip(product.depth, index, strict=True))})(product.right)
            inside = (word * count + (0 if fills_words else n) < product.depth_size) & (column < product.column.extent)
            parts.append(fn.where(inside, mask_accesses(value, inside), 0))
        store = Store(self.packed, self._panel_start + word * self._width + lane, join_word(parts))
        return Kernel((*self._panels, word, lane), (store,))

    def write(self, module: Module, relayouts: tuple[Relayout, ...] = ()) -> StageLoops:
        product, code = self.product, module.code
        rows, block = product.row.extent, self._choose_block()
        counts = [product.batch.extent, _ceiling(rows, block), self._panel.extent]
        batch, block_number, panel = indices.unflatten(_UNIT, counts)
        span = {_FIRST_ROW: block_number * block, _LAST_ROW: fn.minimum((block_number + 1) * block, rows)}
        top = Emitter(module)
        self._configure_tiles(top)
        with code.loop(module.begin, module.end) as loop:
            unit = top.bind({_UNIT: loop.counter}).bind({product.batch: batch, self._panel: panel, **span})
            note = unit.value(_UNIT // self._panel.extent + 1)
            unit, is_new = unit.name_value(code.binary("icmp ne", module.swap_note(note), note), BOOL)
            unit.when(is_new, self._stage_rows)
            with unit.loop(_TILE, _FIRST_ROW, _LAST_ROW, _HEIGHT) as tile:
                self._write_tile(tile)
        _call(top, "tilerelease")
        products = indices.product([product.batch.extent, product.column.extent, product.depth_size, rows + _SIDE])
        scratch = _STAGED + block * self._row_words
        return StageLoops(indices.product(counts), products // _PRODUCTS_FOR_A_LOAD, scratch, relayouts)

    def _choose_block(self) -> Expr:
        """Return the rows in a block. A thread fetches least when its share of the output is about square.

        If that share is whole rows and all the panels stay in the cache, one tile of rows is best: it stays nearer.
        """
        product = self.product
        rows, columns = product.row.extent, product.column.extent
        share = product.batch.extent * rows * columns // THREADS
        height = const(_HEIGHT)
        for taller in _BLOCK_HEIGHTS:
            fits = (self._row_words * taller <= _CACHED_WORDS) & (share * 2 >= taller * taller)
            height = fn.where(fits, taller, height)
        keeps_panels = (self._panel.extent * self._panel_words <= _CACHED_WORDS) & (share >= columns * columns // 2)
        blocks = _ceiling(rows, fn.where(keeps_panels, _HEIGHT, height))
        return fn.maximum(_ceiling(rows, blocks * _HEIGHT), 1) * _HEIGHT

    @property
    def _tile_rows(self) -> Expr:
        return fn.minimum(self.product.row.extent, _SIDE)

    def _configure_tiles(self, frame: Frame) -> None:
        """Give every tile rows of 64 bytes. Those of sums and of the left operand have no more rows than it has."""
        rows = self._tile_rows.to(I32)
        fields = {0: const(1, I32), 12: rows * 0x01010101, 13: rows * 0x0101 + _SIDE * 0x01010000}
        fields |= dict.fromkeys(range(4, 8), const(0x00400040, I32))
        words = frame.code.given("zeroinitializer", "i32", _SIDE)
        for position, field in fields.items():
            words = frame.code.inserted(words, frame.value(field), position)
        address = frame.module.address(SCRATCH)
        frame.code.effect(f"store {words}, {address}, align 1")
        _call(frame, "ldtilecfg", address)

    def _stage_rows(self, frame: Frame) -> None:
        product = self.product
        buffer, line = replace(SCRATCH, type=product.left.type), _SIDE * self._in_a_word
        start = (_STAGED + (product.row - _FIRST_ROW) * self._row_words) * self._in_a_word
        offset = start + indices.flatten(product.depth, [counter.extent for counter in product.depth])

        def copy(frame: Frame, counters: Sequence[Expr]) -> None:
            if not counters:
                return access.store(frame, buffer, offset, frame.value(product.left))
            counter, *rest = counters
            width = 1 if rest else reductions.lane_width(counter, [product.left], line)
            extent = counter.extent
            if len(rest) > 1 or not extent.is_const or extent.value > _LONGEST_UNROLLED * width:
                frame.sweep(counter, (0, extent), width, lambda inner, _: copy(inner, rest))
                return None
            for first in range(0, extent.value, width):
                stop = extent if first + width > extent.value else None
                copy(frame.spread(counter, width, frame.value(first), stop), rest)
            return None

        def clear_last_line(frame: Frame) -> None:
            lane = fresh_var("padding", const(line))
            offset = start + (self._step.extent - 1) * line + lane
            access.store(frame.spread(lane, line, frame.value(0)), buffer, offset, frame.value(const(0, buffer.type)))

        with frame.loop(product.row, _FIRST_ROW, _LAST_ROW) as row:
            row.when((product.depth_size % line).ne(0), clear_last_line)
            copy(row, product.depth)

    def _write_tile(self, frame: Frame) -> None:
        with frame.loop(self.product.row, _TILE, _TILE_END) as row:
            prefetch_epilogue(row, self.product, self._panel * self._width, self._width)
        is_tall = _TILE_END - _TILE > _SIDE if self.product.row.extent.high > _SIDE else FALSE
        frame.when(is_tall, partial(self._multiply, strips=2))
        frame.when(~is_tall, partial(self._multiply, strips=1))
        self._write_epilogue(frame)

    def _write_epilogue(self, frame: Frame) -> None:
        product, first_column = self.product, self._panel * self._width
        sums = replace(SCRATCH, type=self.microkernel.operands.total)
        offset = _SUMS + (product.row - _TILE) * self._width + product.column - first_column
        kernel = build_epilogue(product, load(sums, offset))

        def finish_columns(columns: Frame, _: object) -> None:
            with columns.loop(product.row, _TILE, _TILE_END) as row:
                write_stores(row, kernel)

        span = first_column, fn.minimum(first_column + self._width, product.column.extent)
        width = reductions.lane_width(product.column, kernel.roots, self._width)
        frame.sweep(product.column, span, width, finish_columns)

    def _multiply(self, frame: Frame, strips: int) -> None:
        """Write the micro-kernel for one or two strips of 16 rows, which leaves their sums in scratch."""
        cells = list(itertools.product(range(strips), range(self._width // _SIDE)))
        for strip, half in cells:
            _call(frame, "tilezero", 2 * strip + half)
        with frame.loop(self._step) as step:
            for strip, half in cells:
                left, right = _FIRST_LEFT_TILE + strip, _FIRST_RIGHT_TILE + half
                if not half:
                    offset = _STAGED + (_TILE - _FIRST_ROW + strip * _SIDE) * self._row_words + self._step * _SIDE
                    _move_tile(step, "tileloadd64", left, _WORDS, offset, self._row_words)
                if not strip:
                    offset = self._panel_start + self._step * _SIDE * self._width + half * _SIDE
                    _move_tile(step, "tileloadd64", right, self.packed, offset, ONE * self._width)
                _call(step, self.microkernel.instruction, 2 * strip + half, left, right)
            if self.packed_words.high > _CACHED_WORDS // 4:
                self._prefetch_next_panel(step)
        for strip, half in cells:
            offset = const(_SUMS + (strip * self._width + half) * _SIDE)
            _move_tile(frame, "tilestored64", 2 * strip + half, _WORDS, offset, ONE * self._width)

    def _prefetch_next_panel(self, frame: Frame) -> None:
        """Prefetch a step's share of the next panel, which all the block's tiles fetch between them."""
        group = 4
        line = fresh_var("line")
        lines = _ceiling(ONE * self._width, _ceiling(_LAST_ROW - _FIRST_ROW, _HEIGHT) * group) * group
        first = ((_TILE - _FIRST_ROW) // _HEIGHT * self._step.extent + self._step) * lines
        stop = fn.minimum(first + lines, self._step.extent * self._width)
        with frame.loop(line, first, stop, group) as lines_frame:
            access.prefetch(
                lines_frame, self.packed, self._panel_start + self._panel_words + line * _SIDE, group * _SIDE
            )


def _move_tile(frame: Frame, instruction: str, tile: int, buffer: Buffer, offset: Expr, stride: Expr) -> None:
    """Load or store a tile whose rows are `stride` words apart."""
    if frame.module.checked:
        for corner in (ZERO, stride * (_SIDE - 1) + _SIDE - 1):
            frame.value(load(buffer, offset + corner))
    address = frame.module.address(buffer)
    for term, _ in frame.terms(offset):
        address = frame.code.advanced(address, "i32", term)
    _call(frame, instruction, tile, address, frame.value(stride * 4))


def _call(frame: Frame, instruction: str, *operands: int | LlvmValue) -> None:
    """Write an AMX instruction. A number among its operands names a tile register."""
    code = frame.code
    values = (code.given(str(x), "i8") if isinstance(x, int) else x for x in operands)
    code.effect(code.call_text(f"llvm.x86.{instruction}", "void", *values))


def _ceiling(x: Expr, divisor: Like) -> Expr:
    return (x - 1) // fn.maximum(divisor, 1) + 1
