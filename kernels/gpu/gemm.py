"""The matrix product template.

A work-group computes one tile. Each step fetches the next blocks of both operands into registers, multiplies the
current ones from local memory while those loads are in flight, and only then applies the prologue to what arrived.
The sums leave through local memory too, so that the epilogue reads and writes whole lines whatever the core.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from twinfer.kernels.gpu.dialect import LAST, stored_name
from twinfer.kernels.gpu.microkernels import BLOCKS, LocalBlock, Microkernel
from twinfer.kernels.gpu.operands import SUM, Gemm, Operand
from twinfer.kernels.gpu.schedule import GpuFunction, finish_function
from twinfer.kernels.gpu.writer import BARRIER, Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, ONE, TRUE, ZERO, Expr, symbol
from twinfer.kernels.ir.kernel import Buffer, Store
from twinfer.kernels.ir.rewrite import load, mask_accesses, substituter

SPLITS = symbol(LAST, 1)
PARTIAL_SUMS = Buffer(LAST, F32)
_MOST_STAGED_BYTES = 36 << 10
_STAGE_PADDING = 4


def partial_sum_offset(product: Gemm, split: Expr) -> Expr:
    index = [split, product.batch, product.row, product.column]
    return indices.flatten(index, [SPLITS, *product.extents[:3]])


def local_bytes(core: Microkernel) -> int:
    blocks = 2 * core.step_size * core.scalar.numpy.itemsize
    return max(blocks, _staged_rows(core) * _staged_row_bytes(core))


def write_gemm(product: Gemm, core: Microkernel, may_split: bool, unrolls: bool) -> GpuFunction:
    template = _Template(product, core, may_split)
    template.accumulate()
    template.drain(unrolls)
    stored = {PARTIAL_SUMS.id, *(store.buffer.id for store in product.epilogue.stores)}
    stem = f"product_{core.tile.rows}x{core.tile.columns}"
    return finish_function(stem, template.writer, core.items, [*product.buffers, PARTIAL_SUMS], stored)


def _staged_row_bytes(core: Microkernel) -> int:
    return core.tile.slices * (core.tile.columns + _STAGE_PADDING) * 4


def _staged_rows(core: Microkernel) -> int:
    rows = core.tile.rows
    while rows * _staged_row_bytes(core) > _MOST_STAGED_BYTES:
        rows //= 2
    return rows


def _parts(extent: Expr, size: int) -> Expr:
    return (extent + (size - 1)) // size


class _Template:
    def __init__(self, product: Gemm, core: Microkernel, may_split: bool) -> None:
        self.product, self.core, self.tile = product, core, core.tile
        self.writer = writer = Writer()
        self.splits = SPLITS if may_split else ONE
        element = stored_name(core.scalar)
        writer.line(f"__local float4 shared[{local_bytes(core) // 16}];")
        writer.line(f"__local {element} *const {BLOCKS} = (__local {element} *)shared;")
        writer.line("__local float *const staged = (__local float *)shared;")
        self.blocks, self.staged = writer.local(core.scalar, BLOCKS), writer.local(F32, "staged")
        self.item = writer.counter("item", "get_local_id(0)", core.items)
        self.split = writer.new_counter(SPLITS) if may_split else ZERO
        self.tile_row = writer.new_counter(_parts(product.row.extent, self.tile.rows))
        self.tile_column = writer.new_counter(_parts(product.column.extent, self.tile.columns))
        grid = [*([self.split] if may_split else []), product.batch, self.tile_row, self.tile_column]
        writer.spread(writer.counter("group", "get_group_id(0)", indices.product(c.extent for c in grid)), grid)

    def accumulate(self) -> None:
        writer, core, product = self.writer, self.core, self.product
        steps = _parts(product.depth, self.tile.depth)
        first = writer.counter("first", steps * self.split // self.splits, None)
        end = writer.counter("end", steps * (self.split + 1) // self.splits, None)
        trip, step = writer.new_counter(None), writer.new_counter(steps)
        is_live = trip < end  # the last trip only multiplies, and the first only fetches
        base = trip % 2 * core.step_size
        fills = [
            *self._fills(product.left, core.left, self.tile_row, self.tile.rows, step, is_live),
            *self._fills(product.right, core.right, self.tile_column, self.tile.columns, step, is_live),
        ]
        writer.precompute(store.value for store in fills)
        core.clear(writer)
        with writer.loop(trip, writer(first), end=end + 1):
            writer.bind(step, writer(trip))
            writer.fetch(store.value for store in fills)
            with writer.block(f"if ({writer(first < trip)})"):
                core.multiply(writer, self.item, core.step_size - base)
            with writer.block(f"if ({writer(is_live)})"):
                writer.store([store._replace(offset=store.offset + base) for store in fills])
            writer.line(BARRIER)

    def _fills(
        self, operand: Operand, block: LocalBlock, corner: Expr, extent: int, step: Expr, is_live: Expr
    ) -> list[Store]:
        """This work item's part in copying one step of an operand to local memory."""
        depth, along_depth = self.tile.depth, operand.along_depth
        count = extent * depth // self.core.items
        width = self._width(self.product.depth if along_depth else operand.across.extent, count)
        across_width, depth_width = (1, width) if along_depth else (width, 1)
        stores = []
        for turn in range(count // width):
            line, vector = self._seat(turn, (depth if along_depth else extent) // width)
            across, k = (line, vector) if along_depth else (vector, line)
            held = self._held(corner * (extent // across_width) + across, operand.across.extent // across_width)
            wanted = step * (depth // depth_width) + k
            is_inside = wanted < self.product.depth // depth_width
            for part in range(width):
                x, y = (0, part) if along_depth else (part, 0)
                value = self.core.stored(operand.at(held * across_width + x, wanted * depth_width + y))
                value = mask_accesses(value, is_live & is_inside)
                if value.op != "load":  # a prologue may make something of the zeros past the end
                    value = fn.where(is_inside, value, 0)
                stores.append(Store(self.blocks, block.place(across * across_width + x, k * depth_width + y), value))
        return stores

    def _width(self, extent: Expr, count: int) -> int:
        """How many neighbouring elements a work item takes at once, of the `count` that fall to it."""
        width = min(self.core.width, count)
        while not indices.is_multiple(extent, width):
            width //= 2
        return width

    def _seat(self, turn: Expr | int, per_line: int) -> tuple[Expr, Expr]:
        """The line, and the place in it, of this work item on its n-th turn."""
        position = self.item + turn * self.core.items
        return position // per_line, position % per_line

    def _held(self, position: Expr, extent: Expr) -> Expr:
        """Past the edge, repeat the last row or column: its results are dropped, and loads need no mask."""
        if (position < extent) is TRUE:
            return position
        return self.writer.counter("held", fn.minimum(position, extent - 1), extent)

    def drain(self, unrolls: bool) -> None:
        writer, rows = self.writer, _staged_rows(self.core)
        if rows == self.tile.rows:
            self._drain_rows(ZERO, rows, unrolls)
            return
        band = writer.new_counter(self.tile.rows // rows)
        writer.line("#pragma unroll 1")
        with writer.loop(band):
            self._drain_rows(band, rows, unrolls)
            writer.line(BARRIER)

    def _drain_rows(self, band: Expr, rows: int, unrolls: bool) -> None:
        writer, product = self.writer, self.product
        row, column = self.core.corner(self.item)
        stores = []
        for down, results in groupby(sorted(self.core.results()), lambda result: result.down):
            start = self._staged_offset(self.core.slice(self.item), (row + down) % rows, column)
            is_due = band.eq((row + down) // rows)
            stores += [Store(self.staged, start + r.across, writer.opaque(F32, r.name), is_due) for r in results]
        writer.store(stores)
        writer.line(BARRIER)
        if self.splits is ONE:
            self._write_out(band, rows, product.epilogue.stores, unrolls)
            return
        with writer.block(f"if ({writer(self.splits)} > 1)"):
            self._write_out(band, rows, [Store(PARTIAL_SUMS, partial_sum_offset(product, self.split), SUM)], unrolls)
        with writer.block("else"):
            self._write_out(band, rows, product.epilogue.stores, unrolls)

    def _staged_offset(self, part: Expr | int, row: Expr, column: Expr) -> Expr:
        return (row + part * _staged_rows(self.core)) * (self.tile.columns + _STAGE_PADDING) + column

    def _write_out(self, band: Expr, rows: int, stores: Sequence[Store], unrolls: bool) -> None:
        writer, product, columns = self.writer, self.product, self.tile.columns
        stride = indices.linear(stores[0].offset, product.column)
        is_transposed = stride is not None and stride[0] is not ONE
        count = rows * columns // self.core.items
        most = 16 // stores[0].buffer.type.numpy.itemsize
        width = 1 if is_transposed else self._width(product.column.extent, min(count, most))
        turn = writer.new_counter(count // width)
        writer.line(f"#pragma unroll {4 if unrolls else 1}")
        with writer.loop(turn):
            row, vector = self._seat(turn, rows)[::-1] if is_transposed else self._seat(turn, columns // width)
            wanted = (
                self.tile_row * self.tile.rows + band * rows + row,
                self.tile_column * (columns // width) + vector,
            )
            extents = (product.row.extent, product.column.extent // width)
            is_inside = (wanted[0] < extents[0]) & (wanted[1] < extents[1])
            held_row, held_vector = map(self._held, wanted, extents)
            lanes: list[Callable[[Expr], Expr]] = []
            for part in range(width):
                offsets = [self._staged_offset(n, row, vector * width + part) for n in range(self.tile.slices)]
                total, *others = (load(self.staged, offset) for offset in offsets)
                point = {product.row: held_row, product.column: held_vector * width + part}
                lanes.append(substituter({SUM: sum(others, total), **point}))
            writer.store(
                [Store(s.buffer, at(s.offset), at(s.value), at(s.mask) & is_inside) for s in stores for at in lanes]
            )
