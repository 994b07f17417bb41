"""The end of the GEMM template, which takes the sums from the accumulators to the result.

    for each band of the tile's rows:               one band, unless local memory is too small
        stage the accumulators                      registers to local memory
        add up the slices
        with split-K, leave these sums in scratch memory; the tile's last work-group goes on, and adds them all up
        apply the epilogue, and store

The sums leave through local memory so that the epilogue reads and writes whole lines, whatever the micro-kernel.
Split-K's parts are added in a fixed order, whichever work-group comes last.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from twinfer.kernels.gpu.arrivals import COUNTERS, return_unless_last
from twinfer.kernels.gpu.dialect import BARRIER, LAST, buffer_name
from twinfer.kernels.gpu.microkernels import Microkernel
from twinfer.kernels.gpu.operands import SUM
from twinfer.kernels.gpu.placement import SPLITS, Placement
from twinfer.kernels.gpu.vectors import choose_width
from twinfer.kernels.gpu.writer import WHOLLY
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, ONE, ZERO, Expr, const
from twinfer.kernels.ir.kernel import Buffer, Store
from twinfer.kernels.ir.rewrite import load, substituter

PARTIAL_SUMS = Buffer(LAST, F32)
SPLIT_BUFFERS = (COUNTERS, PARTIAL_SUMS)
_MOST_STAGED_BYTES = 40 << 10
"""The sums may take this much local memory, or as much as the operands did."""
_PADDING = 8
_BATCH = 4
"""A work item computes this many vectors before it stores any, so that their loads fly together."""


def count_local_bytes(microkernel: Microkernel) -> int:
    return max(microkernel.block_bytes, count_band_rows(microkernel) * _count_row_bytes(microkernel))


def count_band_rows(microkernel: Microkernel) -> int:
    rows = microkernel.tile.rows
    while rows * _count_row_bytes(microkernel) > max(_MOST_STAGED_BYTES, microkernel.block_bytes):
        rows //= 2
    return rows


def write_results(placement: Placement, microkernel: Microkernel) -> None:
    """Write the template's end. Only a tile of one band may be split."""
    _Epilogue(placement, microkernel).write()


def _count_row_bytes(microkernel: Microkernel) -> int:
    return microkernel.tile.slices * (microkernel.tile.columns + _PADDING) * 4


class _Epilogue:
    def __init__(self, placement: Placement, microkernel: Microkernel) -> None:
        self.placement, self.microkernel, self.writer = placement, microkernel, placement.writer
        self.tile, self.item = microkernel.tile, placement.item
        self.rows = count_band_rows(microkernel)
        self.writer.line("__local float *const staged = (__local float *)shared;")
        self.staged = self.writer.local(F32, "staged")

    def write(self) -> None:
        if self.rows == self.tile.rows:
            self._write_band(ZERO)
            return
        band = self.writer.new_counter(self.tile.rows // self.rows)
        with self.writer.loop(band, unroll=1):
            self._write_band(band)
            self.writer.line(BARRIER)

    def _write_band(self, band: Expr) -> None:
        writer, microkernel = self.writer, self.microkernel
        row, column = microkernel.corner(self.item)
        stores = []
        for down, results in groupby(sorted(microkernel.accumulators()), lambda result: result.down):
            place = self._locate(microkernel.slice(self.item), (row + down) % self.rows, column)
            width = choose_width(place, 4)
            start = writer.counter("start", place // width, None) * width
            is_due = band.eq((row + down) // self.rows)
            stores += [Store(self.staged, start + r.across, writer.opaque(F32, r.name), is_due) for r in results]
        writer.store(stores)
        writer.line(BARRIER)
        if self.tile.slices > 1:
            self._add_slices()
        if not self.placement.may_split:
            self._write_out(band)
        elif writer.hardware.has_ptx:
            with writer.block(f"if ({writer(SPLITS)} > 1)"):
                self._store_split()
                padding = f"staged + {self.tile.columns}"
                return_unless_last(writer, self.placement.number, self.placement.splits, padding)
                self._add_splits()
                writer.line(BARRIER)
            self._write_out(band)
        else:
            with writer.block(f"if ({writer(SPLITS)} < 0)"):
                self._add_splits()
            writer.line(BARRIER)
            with writer.block(f"if ({writer(SPLITS)} > 1)"):
                self._store_split()
            with writer.block("else"):
                self._write_out(band)

    def _locate(self, part: Expr | int, row: Expr, column: Expr) -> Expr:
        return (row + part * self.rows) * (self.tile.columns + _PADDING) + column

    @contextmanager
    def _share(self, count: int) -> Iterator[tuple[str, Expr]]:
        """Open an unrolled loop over this work item's share of some positions, and give the turn and the position."""
        writer, items = self.writer, self.microkernel.items
        turn = writer.new_counter(-(-count // items))
        with writer.loop(turn, unroll=WHOLLY), writer.block(f"if ({writer(self.item + turn * items < count)})"):
            yield writer(turn), writer.counter("position", self.item + turn * items, count)

    def _add_slices(self) -> None:
        """Leave the sum of all the slices in the first."""
        writer, columns = self.writer, self.tile.columns
        with self._share(self.rows * columns) as (_, position):
            part = writer.new_counter(self.tile.slices)
            total = writer.declare("float", "0", "total")
            with writer.loop(part, unroll=16):
                writer.accumulate("sum", total, load(self.staged, self._locate(part, *_divide(position, columns))))
            writer.store([Store(self.staged, self._locate(0, *_divide(position, columns)), writer.opaque(F32, total))])
        writer.line(BARRIER)

    def _point_to_staged(self, vector: Expr) -> str:
        offset = self._locate(0, *_divide(vector * 4, self.tile.columns))
        return f"*(__local float4 *)(staged + {self.writer(offset)})"

    def _point_to_partial(self, split: Expr, vector: Expr) -> str:
        self.writer.buffer_ids.add(PARTIAL_SUMS.id)
        offset = (self.placement.number * self.placement.splits + split) * vector.extent + vector
        return f"((__global float4 *){buffer_name(PARTIAL_SUMS.id)})[{self.writer(offset)}]"

    def _store_split(self) -> None:
        with self._share(self.rows * self.tile.columns // 4) as (_, vector):
            self.writer.line(
                f"{self._point_to_partial(self.placement.split, vector)} = {self._point_to_staged(vector)};"
            )

    def _add_splits(self) -> None:
        """Stage the sums of all the splits."""
        writer, placement = self.writer, self.placement
        vectors = self.rows * self.tile.columns // 4
        turns = -(-vectors // self.microkernel.items)
        writer.line(f"float4 totals[{turns}];")
        with self._share(vectors) as (turn, _):
            writer.line(f"totals[{turn}] = make_float4(0, 0, 0, 0);")
        split = writer.new_counter(None)
        with (
            writer.loop(split, end=placement.splits, unroll=max(4 // turns, 1)),
            self._share(vectors) as (turn, position),
        ):
            part = writer.declare("const float4", self._point_to_partial(split, position))
            writer.line(" ".join(f"totals[{turn}].{lane} += {part}.{lane};" for lane in "xyzw"))
        with self._share(vectors) as (turn, position):
            writer.line(f"{self._point_to_staged(position)} = totals[{turn}];")

    def _write_out(self, band: Expr) -> None:
        writer, gemm, items = self.writer, self.placement.gemm, self.microkernel.items
        stores = gemm.epilogue.stores
        stride = indices.linear(stores[0].offset, gemm.column)
        is_transposed = stride is not None and stride[0] is not ONE
        count = -(-self.rows * self.tile.columns // items)
        most = min(count, 16 // stores[0].buffer.type.numpy.itemsize)
        width = 1 if is_transposed else choose_width(gemm.column.extent, most)
        batch = 1 if writer.hardware.emulated else min(count // width, _BATCH)
        outer, inner = writer.new_counter(count // width // batch), writer.new_counter(batch)
        position = self.item + (outer * batch + inner) * items
        row, vector = (
            _divide(position, self.rows)[::-1] if is_transposed else _divide(position, self.tile.columns // width)
        )

        is_owner = self.item < self.rows * self.tile.columns
        with writer.loop(outer, unroll=1), writer.block(f"if ({writer(is_owner)})"):
            for n, store in enumerate(stores):
                writer.line(f"{writer.dialect.type_name(store.value.type)} results{n}[{batch}][{width}];")
            names = [f"results{n}[{{}}][{part}]" for n in range(len(stores)) for part in range(width)]
            with writer.loop(inner, unroll=WHOLLY):
                lanes = self._list_stores(band, row, vector, width, computes=True)
                writer.fetch(store.value for store in lanes)
                for name, store in zip(names, lanes, strict=True):
                    writer.line(f"{name.format(writer(inner))} = {writer(store.value)};")
            with writer.loop(inner, unroll=WHOLLY):
                lanes = self._list_stores(band, row, vector, width, computes=False)
                results = (
                    writer.opaque(s.buffer.type, n.format(writer(inner))) for n, s in zip(names, lanes, strict=True)
                )
                writer.store([store._replace(value=result) for store, result in zip(lanes, results, strict=True)])

    def _list_stores(self, band: Expr, row: Expr, vector: Expr, width: int, computes: bool) -> list[Store]:
        """Return the stores of one vector of a band's row. Unless it `computes`, their values are left out."""
        placement, gemm = self.placement, self.placement.gemm
        wanted = (
            placement.tile_row * self.tile.rows + band * self.rows + row,
            placement.tile_column * (self.tile.columns // width) + vector,
        )
        extents = (gemm.row.extent, gemm.column.extent // width)
        is_inside = (wanted[0] < extents[0]) & (wanted[1] < extents[1])
        held_row, held_vector = map(self.writer.clamp, wanted, extents)
        lanes = []
        for part in range(width):
            total = load(self.staged, self._locate(0, row, vector * width + part))
            lanes.append(substituter({SUM: total, gemm.row: held_row, gemm.column: held_vector * width + part}))
        return [
            Store(s.buffer, at(s.offset), at(s.value) if computes else const(0, s.value.type), at(s.mask) & is_inside)
            for s in gemm.epilogue.stores
            for at in lanes
        ]


def _divide(position: Expr, width: int) -> tuple[Expr, Expr]:
    return position // width, position % width
