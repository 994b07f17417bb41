"""The schedule of a matrix product or a convolution: a tile of sums in registers, lanes along the columns.

A unit of work is a block of rows against one panel of columns. The depth is taken in slabs, so that the
part of the panel in use stays in the level 2 cache while each tile of rows passes over it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from twinfer.kernels.cpu import access, reductions, vnni
from twinfer.kernels.cpu.code import Value
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import SCRATCH, THREADS, Module, StageLoops
from twinfer.kernels.cpu.nests import write_stores
from twinfer.kernels.cpu.packing import Panel
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import BOOL, F32, FALSE, I32, ONE, TRUE, ZERO, Expr, fresh_var
from twinfer.kernels.ir.kernel import Buffer
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load

_TALLEST_TILE = 8
"""Each row needs a register for its address."""
_TILES_IN_A_BLOCK = 40
_FEW_ROWS = 2
"""With no more than this, weights are decompressed in registers, since a panel would hardly be reused."""
_UNITS_FOR_A_THREAD = 24
_PRODUCTS_FOR_A_LOAD = 8
_PREFETCHED_DEPTH = 64
_CACHED_VALUES = 1 << 19

_UNIT = fresh_var("unit")
FIRST_ROW = fresh_var("first_row")
LAST_ROW = fresh_var("last_row")
_SLOT = fresh_var("slot")
_TILE = fresh_var("tile")
_TILE_END = fresh_var("tile_end")
_PART = fresh_var("part")


def write_gemm(module: Module, panel: Panel) -> StageLoops:
    height = tile_height(panel, module.target)
    product, rows = panel.product, panel.product.row.extent
    lack = _lack(panel, height)
    block, blocks = _row_blocks(panel, height, rows + lack)
    across = _goes_across(panel, height)
    counts = [product.batch.extent, fn.where(across, blocks, 1), panel.count, fn.where(across, 1, blocks)]
    batch, slow_block, number, fast_block = indices.unflatten(_UNIT, counts)
    place, first_row = {product.batch: batch, panel.number: number}, (slow_block + fast_block) * block - lack
    with module.code.loop(module.begin, module.end) as loop:
        frame = Emitter(module).bind({_UNIT: loop.counter})
        frame = frame.bind(
            {**place, FIRST_ROW: fn.maximum(first_row, 0), LAST_ROW: fn.minimum(first_row + block, rows)}
        )
        few = rows <= _FEW_ROWS
        if not panel.is_compressed:
            _Block(panel, height, staged=not panel.is_ready).write(frame)
        else:
            for test, variant in ((few, _Block(panel, 1)), (~few, _Block(panel, height, True))):
                frame.when(test, variant.write)
    scratch = panel.staging_size + _TILES_IN_A_BLOCK * height * panel.width
    return StageLoops(product.batch.extent * panel.count * blocks, work(panel), scratch, panel.relayouts)


def write_rows(frame: Frame, panel: Panel) -> None:
    """The rows from FIRST_ROW up to LAST_ROW against every panel of ready weights, as part of a larger kernel.

    They lie in the thread's own cache. The sums take the start of its scratch memory, a panel's width for each row.
    """
    with frame.loop(panel.product.batch) as batch, batch.loop(panel.number) as unit:
        _Block(panel, tile_height(panel, frame.module.target), is_local=True).write(unit)


def work(panel: Panel) -> Expr:
    product = panel.product
    for_a_row = indices.product(c.extent for c in (product.batch, product.column, *product.depth))
    return for_a_row * (product.row.extent + 4) // _PRODUCTS_FOR_A_LOAD


def tile_height(panel: Panel, target: Target) -> int:
    """The rows whose sums fit in the registers beside the operands, which widened bytes need twice as many of."""
    vectors = panel.width // panel.lanes
    operands = (vectors + 2) * (2 if panel.right.type is I32 and not target.has_byte_products else 1)
    return min(_TALLEST_TILE, (target.registers - operands) // vectors)


def _lack(panel: Panel, height: int) -> int:
    """The first tile decompresses its panel. It is shorter by this, to leave registers for scales and zero points."""
    return height // 3 if panel.is_compressed else 0


def _goes_across(panel: Panel, height: int) -> Expr:
    """Whether a block of rows meets every panel before the next block starts, since it is the rows that
    would not stay in the cache. Otherwise a panel meets every row, and is fetched or staged only once."""
    if not panel.is_ready:
        return FALSE
    rows, run = panel.product.row.extent, panel.product.depth[-1].extent
    return (rows > _TILES_IN_A_BLOCK * height) & (rows * run > _CACHED_VALUES) | panel.is_small


def _row_blocks(panel: Panel, height: int, rows: Expr) -> tuple[Expr, Expr]:
    """The rows in a block and the count of blocks: as few as keep every thread busy to the end."""
    tiles, others = _ceiling(rows, ONE * height), panel.product.batch.extent * panel.count
    wanted = (THREADS - 1) * (_UNITS_FOR_A_THREAD if panel.is_ready or panel.slab.extent is ONE else 4) + 1
    blocks = fn.maximum(_ceiling(tiles, ONE * _TILES_IN_A_BLOCK), _ceiling(wanted, others))
    block = fn.maximum(_ceiling(tiles, blocks), 2) * height
    return block, _ceiling(rows, block)


def _ceiling(x: Expr, divisor: Expr) -> Expr:
    return (x - 1) // fn.maximum(divisor, 1) + 1


class _Block(NamedTuple):
    """Writes one unit of work."""

    panel: Panel
    height: int
    staged: bool = False
    """Whether each slab of the right operand is first worked out into scratch memory."""
    is_local: bool = False
    """See `write_rows`."""

    def write(self, frame: Frame) -> None:
        with frame.loop(self.panel.slab) as slab:
            slab, is_due = self._stage_if_new(slab) if self.staged else (slab, FALSE)
            lack = fn.where(is_due, _lack(self.panel, self.height), 0)
            with slab.loop(_SLOT, FIRST_ROW, LAST_ROW + lack, self.height) as slot:
                start = _SLOT if lack is ZERO else fn.maximum(_SLOT - lack, FIRST_ROW)
                tile = slot.bind({_TILE: start, _TILE_END: fn.minimum(_SLOT + self.height - lack, LAST_ROW)})
                self._write_tile(tile, is_due & _SLOT.eq(FIRST_ROW))

    def _write_tile(self, tile: Frame, stages: Expr) -> None:
        is_last, start = self.panel.slab.eq(self.panel.slab.extent - 1), fn.where(stages, _TILE_END, _TILE)
        tile.when(FALSE if self.is_local else is_last, self._write_prefetches)
        if stages is not FALSE:
            with tile.loop(_PART, _TILE, start, self._staging_height) as part:
                self._write_sums(part, self._staging_height, stages=True)
        for height in self._heights():
            end = start + (_TILE_END - start) // height * height
            with tile.loop(_PART, start, end, height) as part:
                self._write_sums(part, height)
            start = end
        tile.when(is_last, self._write_epilogue)

    def _stage_if_new(self, frame: Frame) -> tuple[Frame, Expr]:
        """The thread's last unit may have been other rows against the same slab.

        Also gives whether the staging is left to the first tile, whose multiplications hide most of a decompression.
        """
        counters = self.panel.product.batch, self.panel.number, self.panel.slab
        note = frame.value(indices.flatten(counters, [counter.extent for counter in counters]) + 1)
        frame, is_new = frame.named(frame.code.binary("icmp ne", frame.module.swap_note(note), note), BOOL)
        has_tile = self._staging_height <= LAST_ROW - FIRST_ROW if self.panel.is_compressed else FALSE
        frame.when(is_new & ~has_tile, self.panel.stage)
        return frame, is_new & has_tile

    @property
    def _staging_height(self) -> int:
        return self.height - _lack(self.panel, self.height)

    def _heights(self) -> list[int]:
        """A whole tile, and smaller ones for the rows left over."""
        rows, height = self.panel.product.row.extent, self.height
        if rows.is_const and not self.panel.is_compressed:
            return [h for h in (height * (rows.value >= height), rows.value % height) if h]
        return [height, 2, 1] if height > 2 else [1]

    @property
    def _sums(self) -> Buffer:
        return replace(SCRATCH, type=self.panel.right.type)

    def _sum_offset(self, row: Expr, lane: Expr) -> Expr:
        """Where a sum waits for the next slab, or for the epilogue."""
        origin = _TILE if self.panel.slab.extent is ONE else FIRST_ROW
        return self.panel.staging_size * self.staged + (row - origin) * self.panel.width + lane

    def _write_sums(self, frame: Frame, height: int, stages: bool = False) -> None:
        is_staged = self.staged and not stages
        panel = self.panel.in_one_loop() if is_staged else self.panel
        product, code = panel.product, frame.code
        cells = list(itertools.product(range(height), range(panel.width // panel.lanes)))
        staged_at = panel.staged_offset(panel.lane)
        right = load(SCRATCH, staged_at, TRUE, _PART) if is_staged else panel.right

        is_float = panel.right.type is F32
        multiply_add = (
            partial(code.intrinsic, "fmuladd") if is_float else partial(vnni.multiply_add, code, frame.module.target)
        )

        def add_products(step: Frame, sums: Sequence[Value]) -> list[Value]:
            rights = []
            for vector in panel.vectors(step):
                rights.append(vector.value(right))
                if stages:
                    access.store(vector, SCRATCH, staged_at, rights[-1])
            lefts = (step.bind({product.row: _PART + row}).value(product.left) for row in range(height))
            pairs = ((left, vector) for left in lefts for vector in rights)
            return [multiply_add(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

        vectors = panel.vectors(frame)
        offsets = [self._sum_offset(_PART + row, panel.lane) for row in range(height)]
        earlier = [load(self._sums, offset, panel.slab > ZERO, _PART) for offset in offsets]
        sums = [code.spread(vectors[n].value(earlier[row]), panel.lanes) for row, n in cells]
        # The rows that pass over this slab before the next is needed.
        only_block = _goes_across(panel, self.height) | (panel.slab.extent is not ONE or self.is_local)
        first, stop = fn.where(only_block, FIRST_ROW, 0), fn.where(only_block, LAST_ROW, product.row.extent)
        turn = (_TILE - first + self.height - 1) // self.height, _ceiling(stop - first, ONE * self.height)
        sums = list(panel.over_slab(frame, add_products, sums, turn))
        for (row, n), total in zip(cells, sums, strict=True):
            access.store(vectors[n], self._sums, offsets[row], total)

    def _write_prefetches(self, frame: Frame) -> None:
        """A tile's rows are short runs far apart, which the processor does not foresee. So fetch what the
        epilogue touches, and the start of the next tile's left operand, while the sums are worked out."""
        product, left = self.panel.product, self.panel.product.left
        row, inner, axes = product.row, product.depth[-1], {product.batch, product.row, product.column}
        places = [(store.buffer, store.offset) for store in product.kernel.stores]
        places += [(e.value, e.args[0]) for e in accesses(*product.kernel.roots)]
        with frame.loop(row, _TILE, _TILE + self.height) as tile_row:
            at_panel = tile_row.bind({product.column: self.panel.columns[0]})
            for buffer, offset in places:
                if row in offset.free and offset.free <= axes:
                    access.prefetch(at_panel, buffer, offset, self.panel.width)
            if left.op is Opcode.LOAD and len(product.depth) == 1:
                ahead = tile_row.bind({row: row + self.height, inner: 0})
                access.prefetch(ahead, left.value, left.args[0], int(min(_PREFETCHED_DEPTH, inner.extent.high)))

    def _write_epilogue(self, frame: Frame) -> None:
        panel, product = self.panel, self.panel.product
        total = load(self._sums, self._sum_offset(product.row, product.column - panel.columns[0])).to(F32)
        kernel = product.kernel.map_roots(Rewriter({product.dot: total}))
        width = reductions.lane_width(product.column, kernel.roots, panel.lanes)
        with frame.loop(product.row, _TILE, _TILE_END) as row:
            row.sweep(product.column, panel.columns, width, lambda inner, _: write_stores(inner, kernel))
