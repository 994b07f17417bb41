"""The GEMM template, for matrix products and convolutions: accumulators in registers, lanes along the columns.

    for each unit of work (batch, panel of columns, block of rows):        threads claim these
        for each K block:                                                  it stays in the level 2 cache
            stage the panel's K block in scratch, unless it is packed and ready or was staged by the last unit
            for each tile of rows in the block:
                accumulators[height][width] = 0, or what the last K block left in scratch
                for k in the K block:                                      the micro-kernel
                    accumulators += broadcast(left[row, k]) * right[k, columns]
                store the accumulators in scratch
                after the last K block: apply the epilogue to the tile, and store it

There is no split-K: one thread sums each output in the order of k, so its bits do not depend on the thread count.
Compressed weights are staged by the first tile, between its multiplications, or with very few rows not at all.
Operands of bf16 or bytes come as words, each of which holds several steps of k. AMX has a template of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.epilogue import build_epilogue, prefetch_epilogue, write_epilogue
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import SCRATCH, THREADS, Module, StageLoops
from twinfer.kernels.cpu.packing import Panel, count_parts, note_staged
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, fresh_var
from twinfer.kernels.ir.kernel import Buffer
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, walk

_TALLEST_TILE = 8
"""Each row needs a register for its address."""
_TILES_IN_A_BLOCK = 40
_FEW_ROWS, _STREAMING_HEIGHT = 8, 4
"""With no more rows than this, weights are streamed: tiles of this height decompress them in registers."""
_UNITS_FOR_A_THREAD = 24
_RESTAGING_UNITS_FOR_A_THREAD = 4
"""Units are fewer where each has to stage its K blocks again."""
_EPILOGUE_VECTORS = 2
"""An activation is a long chain of dependent instructions, so several run side by side."""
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
    shortfall = _shortfall(panel, height)
    block, blocks = _row_blocks(panel, height, rows + shortfall)
    rows_outermost = _has_rows_outermost(panel, height)
    slow_blocks, fast_blocks = fn.where(rows_outermost, blocks, 1), fn.where(rows_outermost, 1, blocks)
    counts = [product.batch.extent, slow_blocks, panel.count, fast_blocks]
    batch, slow_block, number, fast_block = indices.unflatten(_UNIT, counts)
    place = {product.batch: batch, panel.number: number}
    first_row = (slow_block + fast_block) * block - shortfall
    with module.code.loop(module.begin, module.end) as loop:
        frame = Emitter(module).bind({_UNIT: loop.counter})
        frame = frame.bind(
            {**place, FIRST_ROW: fn.maximum(first_row, 0), LAST_ROW: fn.minimum(first_row + block, rows)}
        )
        few = _has_few_rows(panel)
        frame.when(few, lambda inner: _RowBlock(panel.stream(), min(height, _STREAMING_HEIGHT)).write(inner))
        frame.when(~few, _RowBlock(panel, height, staged=not panel.is_ready).write)
    scratch = panel.staging_size + _TILES_IN_A_BLOCK * height * panel.width
    return StageLoops(product.batch.extent * panel.count * blocks, estimate_work(panel), scratch, panel.relayouts)


def write_rows(frame: Frame, panel: Panel) -> None:
    """Multiply the rows from FIRST_ROW up to LAST_ROW by every panel of ready weights, within a larger kernel.

    The rows lie in the thread's own cache. The accumulators take the start of its scratch, a panel's width a row.
    """
    with frame.loop(panel.product.batch) as batch, batch.loop(panel.number) as unit:
        _RowBlock(panel, tile_height(panel, frame.module.target), is_local=True).write(unit)


def estimate_work(panel: Panel) -> Expr:
    product = panel.product
    for_a_row = indices.product(c.extent for c in (product.batch, product.column, *product.depth))
    return for_a_row * (product.row.extent + 4) // _PRODUCTS_FOR_A_LOAD


def tile_height(panel: Panel, target: Target) -> int:
    """Return how many rows of accumulators fit in the registers beside the operands."""
    vectors = panel.width // panel.lanes
    operands = (vectors + 2) * panel.microkernel.registers + panel.microkernel.spare
    return min(_TALLEST_TILE, (target.registers - operands) // vectors)


def _has_few_rows(panel: Panel) -> Expr:
    """Return the condition for streaming the weights. It is not worth compiling for an image's pixels."""
    rows, depth = panel.product.row.extent, panel.product.depth
    is_image = len(depth) > 1 or sum(e.op is Opcode.SYMBOL for e in walk([rows])) > 2
    can_stream = panel.is_compressed or (panel.is_ready and not is_image)
    return rows <= _FEW_ROWS if can_stream and panel.product.depth_size.is_const else FALSE


def _shortfall(panel: Panel, height: int) -> int:
    """Return how many rows the tile that decompresses a panel gives up, to have registers for scales and zeros."""
    return height // 3 if panel.is_compressed else 0


def _has_rows_outermost(panel: Panel, height: int) -> Expr:
    """Return the condition that a block of rows meets every panel before the next block starts.

    That suits rows that would not stay in the cache. Otherwise a panel meets every row, and is fetched only once.
    """
    if not panel.is_ready:
        return FALSE
    rows, run = panel.product.row.extent, panel.product.depth[-1].extent
    rows_overflow_cache = (rows > _TILES_IN_A_BLOCK * height) & (rows * run > _CACHED_VALUES)
    return rows_overflow_cache | panel.is_small


def _row_blocks(panel: Panel, height: int, rows: Expr) -> tuple[Expr, Expr]:
    """Return the rows in a block and the count of blocks: as few as keep every thread busy to the end."""
    tiles = count_parts(rows, height)
    all_panels = panel.product.batch.extent * panel.count
    restages = not panel.is_ready and panel.k_block.extent is not ONE
    wanted = (THREADS - 1) * (_RESTAGING_UNITS_FOR_A_THREAD if restages else _UNITS_FOR_A_THREAD) + 1
    blocks = fn.maximum(count_parts(tiles, _TILES_IN_A_BLOCK), count_parts(wanted, all_panels))
    block = fn.maximum(count_parts(tiles, blocks), 2) * height
    return block, count_parts(rows, block)


class _RowBlock(NamedTuple):
    """A row block writes the loops of one unit of work."""

    panel: Panel
    height: int
    staged: bool = False
    """This says whether each K block of the right operand is first computed into scratch memory."""
    is_local: bool = False
    """This says whether the rows lie in the thread's own cache, as in `write_rows`."""

    def write(self, frame: Frame) -> None:
        with frame.loop(self.panel.k_block) as k_block:
            if self.panel.is_streamed:
                self.panel.prefetch_scales(k_block)
            k_block, is_due = self._stage_if_new(k_block) if self.staged else (k_block, FALSE)
            shortfall = fn.where(is_due, _shortfall(self.panel, self.height), 0)
            with k_block.loop(_SLOT, FIRST_ROW, LAST_ROW + shortfall, self.height) as slot:
                start = _SLOT if shortfall is ZERO else fn.maximum(_SLOT - shortfall, FIRST_ROW)
                tile = slot.bind({_TILE: start, _TILE_END: fn.minimum(_SLOT + self.height - shortfall, LAST_ROW)})
                self._write_tile(tile, is_due & _SLOT.eq(FIRST_ROW))

    def _write_tile(self, tile: Frame, stages: Expr) -> None:
        is_last = self.panel.k_block.eq(self.panel.k_block.extent - 1)
        start = fn.where(stages, _TILE_END, _TILE)
        tile.when(FALSE if self.is_local else is_last, self._write_prefetches)
        if stages is not FALSE:
            with tile.loop(_PART, _TILE, start, self._staging_height) as part:
                self._write_microkernel(part, self._staging_height, stages=True)
        for height in self._heights():
            end = start + (_TILE_END - start) // height * height
            with tile.loop(_PART, start, end, height) as part:
                self._write_microkernel(part, height)
            start = end
        tile.when(is_last, self._write_epilogue)

    def _stage_if_new(self, frame: Frame) -> tuple[Frame, Expr]:
        """Stage a K block, unless the thread's last unit was other rows against the same one.

        Also return whether staging is left to the first tile, whose multiplications hide most of a decompression.
        """
        counters = self.panel.product.batch, self.panel.number, self.panel.k_block
        frame, is_new = note_staged(frame, indices.flatten(counters, [counter.extent for counter in counters]))
        has_tile = self._staging_height <= LAST_ROW - FIRST_ROW if self.panel.is_compressed else FALSE
        frame.when(is_new & ~has_tile, self.panel.stage)
        return frame, is_new & has_tile

    @property
    def _staging_height(self) -> int:
        return self.height - _shortfall(self.panel, self.height)

    def _heights(self) -> list[int]:
        """Return the height of a whole tile, and of smaller ones for the rows left over."""
        rows, height = self.panel.product.row.extent, self.height
        if rows.is_const and not self.panel.is_compressed:
            whole_tiles, left_over = divmod(rows.value, height)
            return ([height] if whole_tiles else []) + ([left_over] if left_over else [])
        return [height, 2, 1] if height > 2 else [1]

    @property
    def _accumulators(self) -> Buffer:
        return replace(SCRATCH, type=self.panel.microkernel.operands.total)

    def _accumulator_offset(self, row: Expr, lane: Expr) -> Expr:
        """Return where an accumulator waits for the next K block, or for the epilogue."""
        origin = _TILE if self.panel.k_block.extent is ONE else FIRST_ROW

        start = self.panel.staging_size if self.staged else ZERO
        return start + (row - origin) * self.panel.width + lane

    def _write_microkernel(self, frame: Frame, height: int, stages: bool = False) -> None:
        """Write the micro-kernel for a tile this high. With `stages`, it also stages the right operand."""
        is_staged = self.staged and not stages
        panel = self.panel.merge_depth() if is_staged else self.panel
        product = panel.product
        code = frame.code
        cells = list(itertools.product(range(height), range(panel.width // panel.lanes)))
        staged_at = panel.staged_offset(panel.lane)
        staged = load(replace(SCRATCH, type=panel.right.type), staged_at, TRUE, _PART)
        multiply_add = panel.microkernel.multiply_add
        assert multiply_add is not None

        def add_products(step: Frame, right: Expr, accumulators: Sequence[LlvmValue]) -> list[LlvmValue]:
            rights = []
            for vector in panel.vectors(step):
                rights.append(vector.value(staged if is_staged else right))
                if stages:
                    access.store(vector, SCRATCH, staged_at, rights[-1])
            lefts = (step.bind({product.row: _PART + row}).value(product.left) for row in range(height))
            pairs = ((left, vector) for left in lefts for vector in rights)
            return [multiply_add(code, *pair, total) for pair, total in zip(pairs, accumulators, strict=True)]

        vectors = panel.vectors(frame)
        offsets = [self._accumulator_offset(_PART + row, panel.lane) for row in range(height)]
        earlier = [load(self._accumulators, offset, panel.k_block > ZERO, _PART) for offset in offsets]
        accumulators = [code.spread(vectors[n].value(earlier[row]), panel.lanes) for row, n in cells]
        accumulators = list(panel.over_k_block(frame, add_products, accumulators, self._number_tile(height)))
        for (row, n), accumulator in zip(cells, accumulators, strict=True):
            access.store(vectors[n], self._accumulators, offsets[row], accumulator)

    def _number_tile(self, height: int) -> tuple[Expr, Expr]:
        """Return a tile's number among those that meet this K block before the next is needed, and their count."""
        panel = self.panel
        if panel.is_streamed and height < self.height:
            return ZERO, ONE
        only_block = _has_rows_outermost(panel, self.height) | (panel.k_block.extent is not ONE or self.is_local)
        first, stop = fn.where(only_block, FIRST_ROW, 0), fn.where(only_block, LAST_ROW, panel.product.row.extent)
        return (_TILE - first + self.height - 1) // self.height, count_parts(stop - first, self.height)

    def _write_prefetches(self, frame: Frame) -> None:
        """Prefetch what the epilogue touches, and the start of the next tile's left operand."""
        product, left = self.panel.product, self.panel.product.left
        row, inner = product.row, product.depth[-1]
        with frame.loop(row, _TILE, _TILE + self.height) as tile_row:
            prefetch_epilogue(tile_row, product, self.panel.columns[0], self.panel.width)
            if left.op is Opcode.LOAD and len(product.depth) == 1:
                ahead = tile_row.bind({row: row + self.height, inner: 0})
                access.prefetch(ahead, left.value, left.args[0], int(min(_PREFETCHED_DEPTH, inner.extent.high)))

    def _write_epilogue(self, frame: Frame) -> None:
        panel, product = self.panel, self.panel.product
        offset = self._accumulator_offset(product.row, product.column - panel.columns[0])
        kernel = build_epilogue(product, load(self._accumulators, offset))
        write_epilogue(
            frame,
            product,
            kernel,
            (_TILE, _TILE_END),
            panel.columns,
            math.gcd(panel.width, _EPILOGUE_VECTORS * panel.lanes),
        )
