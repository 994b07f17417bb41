"""The GEMM template, for matrix products and convolutions.

A work-group computes one tile of the result, or with split-K one share of that tile's depth:

    for split, batch, tile row, tile column:            one work-group each
        accumulators = 0                                in registers
        for each K block of this split, and once more:
            fetch this block of both operands           global memory to registers
            multiply the block before it                the micro-kernel, from local memory, while those loads fly
            apply the prologue to what was fetched      registers to the other half of local memory
            barrier
        for each band of the tile's rows:               one band, unless local memory is too small
            stage the accumulators                      registers to local memory
            barrier
            for each vector of this work item:
                add up the slices, then apply the epilogue and store it, or with split-K store the partial sum

The sums leave through local memory so that the epilogue reads and writes whole lines, whatever the micro-kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from twinfer.kernels.gpu.dialect import BARRIER, LAST
from twinfer.kernels.gpu.function import GpuFunction, finish_function
from twinfer.kernels.gpu.microkernels import BLOCKS, LocalBlock, Microkernel
from twinfer.kernels.gpu.operands import SUM, Gemm, Operand
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, ONE, TRUE, ZERO, Expr, symbol
from twinfer.kernels.ir.kernel import Buffer, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, mask_accesses, substituter

SPLITS = symbol(LAST, 1)
PARTIAL_SUMS = Buffer(LAST, F32)
_MOST_STAGED_BYTES = 36 << 10
_STAGE_PADDING = 4


def partial_sum_offset(gemm: Gemm, split: Expr) -> Expr:
    index = [split, gemm.batch, gemm.row, gemm.column]
    return indices.flatten(index, [SPLITS, *gemm.extents[:3]])


def local_bytes(microkernel: Microkernel) -> int:
    blocks = 2 * microkernel.step_size * microkernel.scalar.numpy.itemsize
    return max(blocks, _staged_rows(microkernel) * _staged_row_bytes(microkernel))


def write_gemm(writer: Writer, gemm: Gemm, microkernel: Microkernel, may_split: bool) -> GpuFunction:
    template = _Template(writer, gemm, microkernel, may_split)
    template.accumulate()
    template.write_results()
    stored = {PARTIAL_SUMS.id, *(store.buffer.id for store in gemm.epilogue.stores)}
    stem = f"product_{microkernel.tile.rows}x{microkernel.tile.columns}"
    return finish_function(stem, writer, microkernel.items, [*gemm.buffers, PARTIAL_SUMS], stored)


def _staged_row_bytes(microkernel: Microkernel) -> int:
    return microkernel.tile.slices * (microkernel.tile.columns + _STAGE_PADDING) * 4


def _staged_rows(microkernel: Microkernel) -> int:
    rows = microkernel.tile.rows
    while rows * _staged_row_bytes(microkernel) > _MOST_STAGED_BYTES:
        rows //= 2
    return rows


def _count_tiles(extent: Expr, size: int) -> Expr:
    return (extent + (size - 1)) // size


class _Template:
    def __init__(self, writer: Writer, gemm: Gemm, microkernel: Microkernel, may_split: bool) -> None:
        self.writer = writer
        self.gemm = gemm
        self.microkernel = microkernel
        self.tile = microkernel.tile
        self.splits = SPLITS if may_split else ONE
        element = writer.dialect.stored_name(microkernel.scalar)
        writer.line(f"__local float4 shared[{local_bytes(microkernel) // 16}];")
        writer.line(f"__local {element} *const {BLOCKS} = (__local {element} *)shared;")
        writer.line("__local float *const staged = (__local float *)shared;")
        self.blocks = writer.local(microkernel.scalar, BLOCKS)
        self.staged = writer.local(F32, "staged")
        self.item = writer.counter("item", "get_local_id(0)", microkernel.items)
        self.split = writer.new_counter(SPLITS) if may_split else ZERO
        self.tile_row = writer.new_counter(_count_tiles(gemm.row.extent, self.tile.rows))
        self.tile_column = writer.new_counter(_count_tiles(gemm.column.extent, self.tile.columns))
        grid = [*([self.split] if may_split else []), gemm.batch, self.tile_row, self.tile_column]
        writer.spread(writer.counter("group", "get_group_id(0)", indices.product(c.extent for c in grid)), grid)

    def accumulate(self) -> None:
        writer, microkernel, gemm = self.writer, self.microkernel, self.gemm
        steps = _count_tiles(gemm.depth, self.tile.depth)
        first = writer.counter("first", steps * self.split // self.splits, None)
        end = writer.counter("end", steps * (self.split + 1) // self.splits, None)
        iteration = writer.new_counter(None)
        step = writer.new_counter(steps)
        is_live = iteration < end  # the last iteration only multiplies, and the first only fetches
        base = iteration % 2 * microkernel.step_size
        fills = [
            *self._copy_block(gemm.left, microkernel.left, self.tile_row, self.tile.rows, step, is_live),
            *self._copy_block(gemm.right, microkernel.right, self.tile_column, self.tile.columns, step, is_live),
        ]
        writer.precompute(store.value for store in fills)
        microkernel.clear(writer)
        with writer.loop(iteration, writer(first), end=end + 1):
            writer.bind(step, writer(iteration))
            writer.fetch(store.value for store in fills)
            with writer.block(f"if ({writer(first < iteration)})"):
                microkernel.multiply(writer, self.item, microkernel.step_size - base)
            with writer.block(f"if ({writer(is_live)})"):
                writer.store([store._replace(offset=store.offset + base) for store in fills])
            writer.line(BARRIER)

    def _copy_block(
        self, operand: Operand, block: LocalBlock, corner: Expr, extent: int, step: Expr, is_live: Expr
    ) -> list[Store]:
        """Return this work item's part in copying one K block of an operand to local memory."""
        depth, along_depth = self.tile.depth, operand.along_depth
        count = extent * depth // self.microkernel.items
        width = self._choose_width(self.gemm.depth if along_depth else operand.across.extent, count)
        across_width, depth_width = (1, width) if along_depth else (width, 1)
        stores = []
        for piece in range(count // width):
            line, vector = self._locate(piece, (depth if along_depth else extent) // width)
            across, k = (line, vector) if along_depth else (vector, line)
            held = self._clamp(corner * (extent // across_width) + across, operand.across.extent // across_width)
            wanted = step * (depth // depth_width) + k
            is_inside = wanted < self.gemm.depth // depth_width
            for part in range(width):
                x, y = (0, part) if along_depth else (part, 0)
                value = self.microkernel.encode(operand.at(held * across_width + x, wanted * depth_width + y))
                value = mask_accesses(value, is_live & is_inside)
                if value.op is not Opcode.LOAD:  # a prologue may make something of the zeros past the end
                    value = fn.where(is_inside, value, 0)
                stores.append(Store(self.blocks, block.place(across * across_width + x, k * depth_width + y), value))
        return stores

    def _choose_width(self, extent: Expr, count: int) -> int:
        """Return how many neighbouring elements a work item takes at once, of the `count` that fall to it."""
        width = min(self.microkernel.width, count)
        while not indices.is_multiple(extent, width):
            width //= 2
        return width

    def _locate(self, n: Expr | int, per_line: int) -> tuple[Expr, Expr]:
        """Return the line, and the place in it, of the n-th vector that this work item takes."""
        position = self.item + n * self.microkernel.items
        return position // per_line, position % per_line

    def _clamp(self, position: Expr, extent: Expr) -> Expr:
        """Repeat the last row or column past the edge, where results are dropped, so that loads need no mask."""
        if (position < extent) is TRUE:
            return position
        return self.writer.counter("held", fn.minimum(position, extent - 1), extent)

    def write_results(self) -> None:
        writer = self.writer
        rows = _staged_rows(self.microkernel)
        if rows == self.tile.rows:
            self._write_band(ZERO, rows)
            return
        band = writer.new_counter(self.tile.rows // rows)
        writer.line("#pragma unroll 1")
        with writer.loop(band):
            self._write_band(band, rows)
            writer.line(BARRIER)

    def _write_band(self, band: Expr, rows: int) -> None:
        writer, gemm = self.writer, self.gemm
        row, column = self.microkernel.corner(self.item)
        stores = []
        for down, results in groupby(sorted(self.microkernel.accumulators()), lambda result: result.down):
            start = self._staged_offset(self.microkernel.slice(self.item), (row + down) % rows, column)
            is_due = band.eq((row + down) // rows)
            stores += [Store(self.staged, start + r.across, writer.opaque(F32, r.name), is_due) for r in results]
        writer.store(stores)
        writer.line(BARRIER)
        if self.splits is ONE:
            self._write_out(band, rows, gemm.epilogue.stores)
            return
        with writer.block(f"if ({writer(self.splits)} > 1)"):
            self._write_out(band, rows, [Store(PARTIAL_SUMS, partial_sum_offset(gemm, self.split), SUM)])
        with writer.block("else"):
            self._write_out(band, rows, gemm.epilogue.stores)

    def _staged_offset(self, part: Expr | int, row: Expr, column: Expr) -> Expr:
        return (row + part * _staged_rows(self.microkernel)) * (self.tile.columns + _STAGE_PADDING) + column

    def _write_out(self, band: Expr, rows: int, stores: Sequence[Store]) -> None:
        writer, gemm, columns = self.writer, self.gemm, self.tile.columns
        stride = indices.linear(stores[0].offset, gemm.column)
        is_transposed = stride is not None and stride[0] is not ONE
        count = rows * columns // self.microkernel.items
        most = 16 // stores[0].buffer.type.numpy.itemsize
        width = 1 if is_transposed else self._choose_width(gemm.column.extent, min(count, most))
        piece = writer.new_counter(count // width)
        writer.line(f"#pragma unroll {1 if writer.hardware.emulated else 4}")
        with writer.loop(piece):
            row, vector = self._locate(piece, rows)[::-1] if is_transposed else self._locate(piece, columns // width)
            wanted = (
                self.tile_row * self.tile.rows + band * rows + row,
                self.tile_column * (columns // width) + vector,
            )
            extents = (gemm.row.extent, gemm.column.extent // width)
            is_inside = (wanted[0] < extents[0]) & (wanted[1] < extents[1])
            held_row, held_vector = map(self._clamp, wanted, extents)
            lanes: list[Callable[[Expr], Expr]] = []
            for part in range(width):
                offsets = [self._staged_offset(n, row, vector * width + part) for n in range(self.tile.slices)]
                total, *others = (load(self.staged, offset) for offset in offsets)
                point = {gemm.row: held_row, gemm.column: held_vector * width + part}
                lanes.append(substituter({SUM: sum(others, total), **point}))
            writer.store(
                [Store(s.buffer, at(s.offset), at(s.value), at(s.mask) & is_inside) for s in stores for at in lanes]
            )
