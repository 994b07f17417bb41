"""Fused attention in f32, for many queries. As in the GEMM template, a work item has a tile of each product.

    a work-group for each batch and tile of rows:
        copy the queries and the first keys to local memory
        for each span of 64 keys that some row attends to:
            multiply queries by keys, while the span's values are copied
            find each row's top score, and put the weights in local memory
            multiply the weights by the values, while the next span's keys are copied
        divide by each row's total weight, and store

Eight lanes share a row. Each has every eighth key of a span, and of the result every eighth run of four columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

from twinfer.kernels.attention import EMPTY, Attention, Partial, larger, weigh
from twinfer.kernels.gpu.blocks import BLOCKS, BlockCopier, LocalBlock, PaddedBlock
from twinfer.kernels.gpu.dialect import BARRIER, Dialect
from twinfer.kernels.gpu.function import GpuFunction, finish_function
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.operands import Operand
from twinfer.kernels.gpu.tiles import WIDEST_HEAD
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, ZERO, Expr
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.rewrite import substituter

_HEIGHTS = (16, 32, 64)
_SPAN = 64
_ITEMS, _LANES, _RUN = 128, 8, 4
_ROWS_APART, _RUNS_APART = _ITEMS // _LANES, _LANES * _RUN
_MOST_RESIDENT = 3


def write_fma_attention(
    kernel: Kernel, attention: Attention, hardware: Hardware, dialect: Dialect
) -> dict[int, GpuFunction]:
    """Return a function for each height of tile that fits the hardware. It is launched for each batch and tile."""
    if hardware.has_few_registers or max(attention.depth.extent.value, attention.column.extent.value) > WIDEST_HEAD:
        return {}
    templates = [_Template(Writer(hardware, dialect), attention, height) for height in _HEIGHTS]
    return {each.height: each.write(kernel) for each in templates if each.local_bytes <= hardware.local_bytes}


class _Template:
    def __init__(self, writer: Writer, attention: Attention, height: int) -> None:
        self.writer, self.attention, self.height = writer, attention, height
        depth, width = (n + -n % _RUNS_APART for n in (attention.depth.extent.value, attention.column.extent.value))
        self.queries = PaddedBlock(0, height, depth, True, _RUN)
        self.keys = PaddedBlock(self.queries.size, _SPAN, depth, True, _RUN)
        self.values = PaddedBlock(self.keys.start + self.keys.size, width, _SPAN, False, _RUN)
        self.weights = PaddedBlock(self.values.start + self.values.size, height, _SPAN + _RUN, True, _RUN)
        """Its further padding lets the lanes of four rows store to different banks."""
        self.shares = PaddedBlock(self.weights.start + self.weights.size, height, _LANES, True, _RUN)
        self.local_bytes = 4 * (self.shares.start + self.shares.size)
        self.unroll = 4 if writer.hardware.has_ptx else None
        self.columns = [start + n for start in range(0, width, _RUNS_APART) for n in range(_RUN)]

    def write(self, kernel: Kernel) -> GpuFunction:
        writer, attention = self.writer, self.attention
        writer.declare_shared(self.local_bytes)
        item = writer.counter("item", "get_local_id(0)", _ITEMS)
        self.lane = writer.counter("lane", item % _LANES, _LANES)
        self.own_rows = [item // _LANES + n for n in range(0, self.height, _ROWS_APART)]
        tile = writer.new_counter((attention.row.extent + self.height - 1) // self.height)
        writer.spread(writer.counter("group", "get_group_id(0)", None), [attention.batch, tile])
        self.wanted = [tile * self.height + row for row in self.own_rows]
        self.rows = [substituter({attention.row: writer.clamp(row, attention.row.extent)}) for row in self.wanted]
        first, stop = self._bound_keys(tile, attention.first, "min"), self._bound_keys(tile, attention.stop, "max")

        copier = BlockCopier(writer, item, F32, lambda e: e)
        key = Operand(attention.key, attention.position, [attention.depth])
        value = Operand(
            fn.where(attention.position < stop, attention.value, 0.0), attention.column, [attention.position]
        )

        def copy(operand: Operand, block: LocalBlock, corner: Expr, step: Expr = ZERO) -> None:
            copier.start(copier.list_copies(operand, block, corner, step))

        copy(key, self.keys, first // _SPAN)
        copy(Operand(attention.query, attention.row, [attention.depth]), self.queries, tile)
        self.tops = [writer.declare("float", writer(EMPTY.top), "top") for _ in self.rows]
        self.totals = [writer.declare("float", "0", "total") for _ in self.rows]
        self.sums = [[writer.declare("float", "0", "sum") for _ in self.columns] for _ in self.rows]
        span = writer.new_counter((attention.position.extent + _SPAN - 1) // _SPAN)
        with writer.loop(span, writer(first // _SPAN), end=(stop + _SPAN - 1) // _SPAN, unroll=1):
            writer.ptx("cp.async.wait_all;")
            writer.line(BARRIER)
            copy(value, self.values, ZERO, span)
            writer.ptx("cp.async.commit_group;")
            scores = self._write_scores(span)
            tops = self._reduce_rows(larger, [reduce(larger, row, EMPTY.top) for row in scores])
            with writer.block(f"if ({writer((span + 1) * _SPAN < stop)})"):
                copy(key, self.keys, span + 1)
            writer.ptx("cp.async.commit_group;")
            self._write_weights(scores, tops)
            writer.ptx("cp.async.wait_group 1;")
            writer.line(BARRIER)
            self._add_values(fn.minimum(stop - span * _SPAN, _SPAN))
        writer.ptx("cp.async.wait_all;")  # with no span, the keys are still on their way
        self._write_results()
        stored = {store.buffer.id for store in kernel.stores}
        resident = min(writer.hardware.local_bytes // self.local_bytes, _MOST_RESIDENT)
        function = finish_function(f"fma_attention_{self.height}", writer, _ITEMS, kernel.buffers, stored, resident)
        return replace(function, may_overlap=False)

    def _bound_keys(self, tile: Expr, bound: Expr, kind: str) -> Expr:
        """Return the least or the greatest of a bound on the keys, over the tile's rows."""
        writer, row = self.writer, self.attention.row
        name = writer.declare("idx", writer(self.rows[0](bound)), "bound")
        if row in bound.free:
            with writer.loop(other := writer.new_counter(self.height)):
                held = writer.clamp(tile * self.height + other, row.extent)
                writer.accumulate(kind, name, substituter({row: held})(bound))
        return writer.counter("keys", name, None)

    def _read_run(self, place: Expr) -> list[str]:
        vector = self.writer.declare("const float4", f"*(__local float4 *)({BLOCKS} + {self.writer(place)})", "run")
        return [f"{vector}.{part}" for part in "xyzw"]

    def _read(self, text: str) -> Expr:
        return self.writer.opaque(F32, text)

    def _write_scores(self, span: Expr) -> list[list[Expr]]:
        writer, attention = self.writer, self.attention
        own_keys = [self.lane + n for n in range(0, _SPAN, _LANES)]
        positions = [span * _SPAN + key for key in own_keys]
        at_keys = [substituter({attention.position: writer.clamp(n, attention.position.extent)}) for n in positions]
        biases = [[at_key(at_row(attention.bias)) for at_key in at_keys] for at_row in self.rows]
        writer.fetch(bias for row in biases for bias in row)
        products = [[writer.declare("float", "0", "product") for _ in own_keys] for _ in self.rows]
        with writer.loop(k := writer.new_counter(attention.depth.extent), step=_RUN, unroll=self.unroll):
            queries = [self._read_run(self.queries.place(row, k)) for row in self.own_rows]
            keys = [self._read_run(self.keys.place(key, k)) for key in own_keys]
            for part, i, j in product(range(_RUN), range(len(queries)), range(len(keys))):
                writer.line(f"{products[i][j]} = fma({queries[i][part]}, {keys[j][part]}, {products[i][j]});")
        return [
            [
                at_row(replace(attention, position=position, bias=bias).mask_score(self._read(name)))
                for position, bias, name in zip(positions, own_biases, names, strict=True)
            ]
            for at_row, own_biases, names in zip(self.rows, biases, products, strict=True)
        ]

    def _reduce_rows(self, combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> list[Expr]:
        """Combine each row's value over its lanes, in a fixed order. The whole work-group meets at a barrier."""
        writer = self.writer
        for row, value in zip(self.own_rows, values, strict=True):
            writer.line(f"{BLOCKS}[{writer(self.shares.place(row, self.lane))}] = {writer(value)};")
        writer.line(BARRIER)
        runs = ([self._read_run(self.shares.place(row, n)) for n in range(0, _LANES, _RUN)] for row in self.own_rows)
        return [reduce(combine, (self._read(text) for run in own for text in run)) for own in runs]

    def _write_weights(self, scores: Sequence[Sequence[Expr]], span_tops: Sequence[Expr]) -> None:
        """Put the span's weights in local memory, and scale what has been added up so far to the new top scores."""
        writer = self.writer
        for n, row in enumerate(self.own_rows):
            before = self._read(self.tops[n])
            top = larger(before, span_tops[n])
            factor = self._weigh(before, top)
            writer.line(" ".join(f"{name} *= {factor};" for name in (self.totals[n], *self.sums[n])))
            for turn, score in enumerate(scores[n]):
                place, weight = writer(self.weights.place(row, self.lane + turn * _LANES)), self._weigh(score, top)
                writer.line(f"{BLOCKS}[{place}] = {weight}; {self.totals[n]} += {weight};")
            writer.line(f"{self.tops[n]} = {writer(top)};")

    def _weigh(self, score: Expr, top: Expr) -> str:
        writer = self.writer
        if not writer.hardware.has_ptx:
            return writer(weigh(score, top))
        # The instruction is good to 2 ulp. Rounding its operand matters only to weights far below the top's.
        power = writer((score - fn.where(top.eq(EMPTY.top), 0.0, top)) * math.log2(math.e))
        weight = writer.declare("float", power, "weight")
        writer.line(f'asm("ex2.approx.ftz.f32 %0, %0;" : "+f"({weight}));')
        return weight

    def _add_values(self, count: Expr) -> None:
        writer = self.writer
        with writer.loop(k := writer.new_counter(_SPAN), step=_RUN, end=count, unroll=self.unroll):
            weights = [self._read_run(self.weights.place(row, k)) for row in self.own_rows]
            for part in range(_RUN):
                places = (self.values.place(self.lane * _RUN + start, k + part) for start in self.columns[::_RUN])
                values = [text for place in places for text in self._read_run(place)]
                for own, sums in zip(weights, self.sums, strict=True):
                    for value, name in zip(values, sums, strict=True):
                        writer.line(f"{name} = fma({own[part]}, {value}, {name});")

    def _write_results(self) -> None:
        writer, attention = self.writer, self.attention
        totals = self._reduce_rows(Expr.__add__, list(map(self._read, self.totals)))
        for n, at_row in enumerate(self.rows):
            top, stores = self._read(self.tops[n]), []
            for start, name in zip(self.columns, self.sums[n], strict=True):
                column = self.lane * _RUN + start
                is_inside = (self.wanted[n] < attention.row.extent) & (column < attention.column.extent)
                at_column = substituter({attention.column: writer.clamp(column, attention.column.extent)})
                for store in attention.finish(Partial(top, totals[n], self._read(name))).stores:
                    offset, value, mask = (at_column(at_row(e)) for e in store[1:])
                    stores.append(Store(store.buffer, offset, value, mask & is_inside))
            writer.store(stores)
