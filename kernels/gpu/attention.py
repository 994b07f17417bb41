"""The fused attention template.

a work-group for each batch, tile of rows and split:
    copy the tile's queries to local memory
    for each span of keys that some row attends to:
        each work item scores one key against every row, and the group finds each row's top score
        each work item adds up one column of the weighted values, over its part of the span
    add the parts up, and store the result, or a partial one
    the last split to finish merges the partial results; without PTX, a second kernel does
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from twinfer.kernels import cache
from twinfer.kernels.attention import EMPTY, PAGE_TOKENS, Attention, Partial, PartialLayout, larger, weigh
from twinfer.kernels.gpu import tensor_attention, tensor_cores
from twinfer.kernels.gpu.arrivals import COUNTERS, return_unless_last
from twinfer.kernels.gpu.dialect import BARRIER, LAST, MOST_ARRIVALS, Dialect
from twinfer.kernels.gpu.fma_attention import write_fma_attention
from twinfer.kernels.gpu.function import GpuFunction, finish_function
from twinfer.kernels.gpu.general import GROUP, GeneralSchedule
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.schedule import Choice, Grid, LaunchPlan, Schedule
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import F32, Expr, const, symbol
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.rewrite import substituter

_SPLITS = symbol(LAST, 1)
_PARTIALS = Buffer(LAST, F32)
_SHORT_TILE, _TALL_TILE = 8, 16
_MANY_ROWS = 32
_FAN = GROUP // _TALL_TILE
"""This many work items share the reduction of one row."""
_STRIDE = GROUP + _FAN
"""The rows of weights are padded, so that those work items reach different banks."""
_LINE = 64
"""A line of the card's cache holds this many 16-bit floats."""
_LONGEST_UNSPLIT = 2 * GROUP
_GROUPS_FOR_A_UNIT = 4


def list_attention_precisions(hardware: Hardware) -> tuple[str, ...]:
    """Return the precisions at which fusing pays with many queries. In f32 that takes CUDA's larger local memory."""
    if not hardware.has_ptx:
        return ()
    return (*tensor_cores.FORMATS, "f32") if hardware.language == "cuda" else tensor_cores.FORMATS


class AttentionSchedule(Schedule):
    """Short tiles hold the heads that share keys, for decoding. While the device has a compute unit for each row, a
    tile is one row, which is done soonest.

    Many rows go to the template for tensor cores or to that for f32. Where neither serves, they get a tall tile.
    """

    def __init__(self, kernel: Kernel, attention: Attention, hardware: Hardware, dialect: Dialect) -> None:
        self._attention = attention
        self._wanted_groups = min(hardware.compute_units * _GROUPS_FOR_A_UNIT, MOST_ARRIVALS)
        self._partials = PartialLayout(attention, _SPLITS)
        self._compute_units = hardware.compute_units
        self._short = attention.find_tile_rows(_SHORT_TILE)
        heights = sorted({self._short, self._short if hardware.emulated else 1})
        self._for_many: dict[int, GpuFunction] = {}
        if on_tensor_cores := tensor_attention.write_tensor_attention(kernel, attention, hardware, dialect):
            self._for_many = {tensor_attention.ROWS: on_tensor_cores}
        elif attention.row.extent.high >= _MANY_ROWS and not hardware.emulated:
            self._for_many = write_fma_attention(kernel, attention, hardware, dialect)
            tall_bytes = 4 * _TALL_TILE * (attention.depth.extent.value + _STRIDE + 2 * _FAN)
            heights += [_TALL_TILE] if not self._for_many and tall_bytes <= hardware.local_bytes else []
        self._variants = {
            height: _AttentionWriter(Writer(hardware, dialect), self._partials, height).write(kernel)
            for height in heights
        }
        self._is_tuned = bool(self._for_many) and not on_tensor_cores
        self.functions = [*self._variants.values(), *self._for_many.values()]
        self._key = cache.key(*(function.name for function in self.functions))
        self._merge = None
        if not hardware.has_ptx:
            self._merge = GeneralSchedule(self._partials.merge_splits(_PARTIALS), hardware, dialect, subgroups=False)
            self.functions += self._merge.functions

    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan | Choice:
        counters = self._attention.batch, self._attention.row, self._attention.position
        batches, rows, keys = extents = [evaluate(counter.extent, sizes) for counter in counters]
        whole = [LaunchPlan((Grid(function, batches * -(-rows // n)),)) for n, function in self._for_many.items()]
        if self._is_tuned and rows > _SHORT_TILE:
            rounded = [1 << max(n - 1, 0).bit_length() for n in extents]
            may_idle = rounded[0] * rounded[1] <= self._wanted_groups * _SHORT_TILE
            split = [self._plan_splits(sizes, batches, rows, keys)] if may_idle else []
            return Choice(f"{self._key} {rounded}", (*whole, *split))
        return whole[0] if whole and rows >= _MANY_ROWS else self._plan_splits(sizes, batches, rows, keys)

    def _plan_splits(self, sizes: dict[Expr, Any], batches: int, rows: int, keys: int) -> LaunchPlan:
        height = max(self._variants) if rows >= _MANY_ROWS else self._short
        if batches * rows * -(-keys // _LONGEST_UNSPLIT) <= self._compute_units and rows < _MANY_ROWS:
            height = min(self._variants)
        tiles = batches * -(-rows // height)
        splits = 1 if keys <= _LONGEST_UNSPLIT else min(-(-keys // GROUP), -(-self._wanted_groups // tiles))
        grid = Grid(self._variants[height], tiles * splits)
        if splits == 1:
            return LaunchPlan((grid,))
        scratch_bytes = 4 * evaluate(self._partials.size, {**sizes, _SPLITS: splits})
        merging = self._merge.plan(sizes).grids if self._merge else ()
        return LaunchPlan((grid, *merging), splits, scratch_bytes)


class _AttentionWriter:
    def __init__(self, writer: Writer, partials: PartialLayout, height: int) -> None:
        self.writer = writer
        self.partials = partials
        self.attention = attention = partials.attention
        self.height = height
        self.depth, self.width = attention.depth.extent.value, attention.column.extent.value
        self.strip = min(max(1 << (self.width - 1).bit_length(), PAGE_TOKENS), GROUP)
        """This many work items take neighbouring columns, and each such set takes this many keys of a span."""
        self.strips = range(0, self.width, self.strip)
        self.unroll = "#pragma unroll 1" if writer.hardware.emulated else "#pragma unroll"

        for name, size in {"queries": self.depth, "weights": _STRIDE, "shares": _FAN, "statistics": 2}.items():
            writer.line(f"LOCAL_ARRAY float {name}[{height * size}] __attribute__((aligned(16)));")
        self.item = writer.counter("item", "get_local_id(0)", GROUP)
        self.tile = writer.new_counter((attention.row.extent + height - 1) // height)
        self.split = writer.new_counter(_SPLITS)
        writer.spread(writer.counter("unit", "get_group_id(0)", None), [attention.batch, self.tile, self.split])
        self.rows = [substituter({attention.row: self._hold_row(n)}) for n in range(height)]

    def write(self, kernel: Kernel) -> GpuFunction:
        writer, attention = self.writer, self.attention
        self._copy_queries()
        tops = [writer.declare("float", writer(EMPTY.top), "top") for _ in self.rows]
        totals = [writer.declare("float", "0", "total") for _ in self.rows]
        sums = [[writer.declare("float", "0", "sum") for _ in self.strips] for _ in self.rows]
        first = reduce(fn.minimum, [at(attention.first) for at in self.rows])
        stop = writer.counter("stop", reduce(fn.maximum, [at(attention.stop) for at in self.rows]), None)
        span = writer.new_counter(None)
        spans = f"idx span = {writer(first // GROUP + self.split)}; span * {GROUP} < {writer(stop)}"
        with writer.block(f"for ({spans}; span += {writer(_SPLITS)})"):
            writer.bind(span, "span")
            self._write_weights(self._write_scores(span), tops, totals, sums)
            self._add_values(span, stop, sums)
        self._write_results(tops, self._reduce_rows(Expr.__add__, totals), sums)
        if writer.hardware.has_ptx:
            self._merge_splits()
        stored = {store.buffer.id for store in kernel.stores} | {LAST, COUNTERS.id}
        return finish_function("attention", writer, GROUP, [*kernel.buffers, COUNTERS, _PARTIALS], stored)

    def _hold_row(self, n: Expr | int) -> Expr:
        """Repeat the last row past the edge, where results are dropped, so that loads need no mask."""
        extent = self.attention.row.extent
        return self.writer.counter("row", fn.minimum(self.tile * self.height + n, extent - 1), extent)

    def _hold_key(self, position: Expr) -> Expr:
        extent = self.attention.position.extent
        return self.writer.counter("key", fn.minimum(position, extent - 1), extent)

    def _copy_queries(self) -> None:
        writer, attention = self.writer, self.attention
        place = writer.new_counter(self.height * self.depth)
        with writer.loop(place, writer(self.item), GROUP):
            point = {attention.row: self._hold_row(place // self.depth), attention.depth: place % self.depth}
            writer.line(f"queries[{writer(place)}] = {writer(substituter(point)(attention.query))};")
        writer.line(BARRIER)

    def _write_scores(self, span: Expr) -> list[str]:
        writer, attention = self.writer, self.attention
        wanted = span * GROUP + self.item
        at_key = substituter({attention.position: self._hold_key(wanted)})
        key = at_key(attention.key)
        products = [writer.declare("float", "0", "product") for _ in self.rows]
        for left in range(0, self.width, _LINE):
            writer.prefetch(substituter({attention.column: const(left)})(at_key(attention.value)))
        for first in range(_LINE, self.depth, _LINE):  # the keys of a page share their lines, four depths to each
            writer.prefetch(substituter({attention.depth: (self.item % PAGE_TOKENS * 4 + first) % self.depth})(key))
        writer.precompute([key])
        writer.line(self.unroll if writer.hardware.emulated else f"{self.unroll} {_LINE}")
        with writer.loop(attention.depth):
            depth, element = writer(attention.depth), writer(key)
            for n, product in enumerate(products):
                writer.line(f"{product} = fma(queries[{n * self.depth} + {depth}], {element}, {product});")
        scores = (at_key(attention.mask_score(writer.opaque(F32, product))) for product in products)
        is_inside = wanted < attention.position.extent
        return [writer(fn.where(is_inside, at(score), EMPTY.top)) for at, score in zip(self.rows, scores, strict=True)]

    def _write_weights(
        self, scores: Sequence[str], tops: Sequence[str], totals: Sequence[str], sums: Sequence[Sequence[str]]
    ) -> None:
        """Put the span's weights in local memory, and scale what has been added up so far to the new top scores."""
        writer = self.writer
        for n, span_top in enumerate(self._reduce_rows(larger, scores)):
            before, score, highest = (writer.opaque(F32, name) for name in (tops[n], scores[n], span_top))
            after = larger(before, highest)
            factor, weight = writer(weigh(before, after)), writer(weigh(score, after))
            writer.line(f"weights[{n * _STRIDE} + {writer(self.item)}] = {weight};")
            writer.line(f"{totals[n]} = fma({totals[n]}, {factor}, {weight});")
            writer.line("".join(f"{total} *= {factor}; " for total in sums[n]) + f"{tops[n]} = {writer(after)};")
        writer.line(BARRIER)

    def _add_values(self, span: Expr, stop: Expr, sums: Sequence[Sequence[str]]) -> None:
        writer, attention = self.writer, self.attention
        pages = self.strip // PAGE_TOKENS
        step, token = writer.new_counter(pages), writer.new_counter(PAGE_TOKENS)
        page_count = (attention.position.extent + PAGE_TOKENS - 1) // PAGE_TOKENS
        columns = [
            writer.counter("column", fn.minimum(self.item % self.strip + left, self.width - 1), self.width)
            for left in self.strips
        ]
        writer.line(self.unroll if self.height < _TALL_TILE else "#pragma unroll 1")
        with writer.loop(step):
            own_page = self.item // self.strip * pages + step
            wanted = span * (GROUP // PAGE_TOKENS) + own_page
            page = writer.counter("page", fn.minimum(wanted, page_count - 1), page_count)
            position = page * PAGE_TOKENS + token
            if not indices.is_multiple(attention.position.extent, PAGE_TOKENS):
                position = fn.minimum(position, attention.position.extent - 1)
            values = [
                substituter({attention.position: position, attention.column: c})(attention.value) for c in columns
            ]
            writer.precompute(values)
            writer.line(self.unroll)
            with writer.loop(token):
                elements = [writer(fn.where(wanted * PAGE_TOKENS + token < stop, value, 0.0)) for value in values]
                place = writer(own_page * PAGE_TOKENS + token)
                for n, row in enumerate(sums):
                    for total, element in zip(row, elements, strict=True):
                        writer.line(f"{total} = fma(weights[{n * _STRIDE} + {place}], {element}, {total});")
        writer.line(BARRIER)

    def _reduce_rows(self, combine: Callable[[Expr, Expr], Expr], values: Sequence[str]) -> list[str]:
        """Combine each row's value over the whole group, in a fixed order. Every work item gets the results."""
        writer, item = self.writer, self.writer(self.item)

        def fold(places: Sequence[str]) -> str:
            return writer(reduce(combine, [writer.opaque(F32, writer.declare("const float", x)) for x in places]))

        for n, value in enumerate(values):
            writer.line(f"weights[{n * _STRIDE} + {item}] = {value};")
        writer.line(BARRIER)
        with writer.block(f"if ({item} < {self.height * _FAN})"):
            start = writer(self.item // _FAN * _STRIDE + self.item % _FAN)
            writer.line(f"shares[{item}] = {fold([f'weights[{start} + {n}]' for n in range(0, GROUP, _FAN)])};")
        writer.line(BARRIER)
        return [fold([f"shares[{row * _FAN + n}]" for n in range(_FAN)]) for row in range(self.height)]

    def _write_results(self, tops: Sequence[str], totals: Sequence[str], sums: Sequence[Sequence[str]]) -> None:
        writer, attention, item = self.writer, self.attention, self.writer(self.item)
        with writer.block(f"if ({item} == 0)"):
            for n, (top, total) in enumerate(zip(tops, totals, strict=True)):
                writer.line(f"statistics[{2 * n}] = {top}; statistics[{2 * n + 1}] = {total};")
        for strip, left in enumerate(self.strips):
            writer.line(BARRIER)
            for n, own in enumerate(sums):
                writer.line(f"weights[{n * _STRIDE} + {item}] = {own[strip]};")
            writer.line(BARRIER)
            place = writer.new_counter(self.height * self.strip)
            with writer.loop(place, item, GROUP):
                own_row, own_column = place // self.strip, place % self.strip
                row, column = self.tile * self.height + own_row, own_column + left
                with writer.block(f"if ({writer((row < attention.row.extent) & (column < self.width))})"):
                    writer.bind(attention.row, writer(row))
                    writer.bind(attention.column, writer(column))
                    start, statistics = writer(own_row * _STRIDE + own_column), writer(own_row * 2)
                    weighted = " + ".join(f"weights[{start} + {n}]" for n in range(0, GROUP, self.strip))
                    texts = f"statistics[{statistics}]", f"statistics[{statistics} + 1]", weighted
                    self._store(Partial(*(writer.opaque(F32, writer.declare("const float", x)) for x in texts)))

    def _merge_splits(self) -> None:
        writer, attention = self.writer, self.attention
        with writer.block(f"if ({writer(_SPLITS)} > 1)"):
            return_unless_last(writer, attention.batch * self.tile.extent + self.tile, _SPLITS, "shares")
            place = writer.new_counter(self.height * self.width)
            with writer.loop(place, writer(self.item), GROUP):
                row = self.tile * self.height + place // self.width
                with writer.block(f"if ({writer(row < attention.row.extent)})"):
                    writer.bind(attention.row, writer(row))
                    writer.bind(attention.column, writer(place % self.width))
                    writer.store(self.partials.merge_splits(_PARTIALS).stores)

    def _store(self, result: Partial) -> None:
        writer, offsets = self.writer, self.partials.locate(self.split)
        with writer.block(f"if ({writer(_SPLITS)} == 1)"):
            writer.store(self.attention.finish(result).stores)
        with writer.block("else"):
            is_first = self.attention.column.eq(0)
            stores = [Store(_PARTIALS, offset, value, is_first) for offset, value in zip(offsets, result, strict=True)]
            writer.store([*stores[:2], Store(_PARTIALS, offsets.weighted, result.weighted)])
