"""The fused attention template.

    for each batch, block of rows and split:                 a unit of work
        copy the block's queries to scratch
        for each span of keys that some row attends to:
            for each chunk of keys, and tile of rows:        scores = queries @ keys, with keys across the lanes
            for each row:                                    weights = exp(scores - their top)
            for each tile of rows and columns:               merge weights @ values into the row's partial result
    for each row: merge its splits, and divide               a second stage

Spans and lanes are aligned to the keys' own positions, and keys that a row does not attend to add exact zeros. So a
row's bits depend neither on the rows beside it nor on the splits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from twinfer.kernels.attention import (
    EMPTY,
    NO_SCORE,
    PAGE_TOKENS,
    Attention,
    Partial,
    PartialLayout,
    blend,
    larger,
    weigh,
)
from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.elementary import exp_in_range
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import SCRATCH, THREADS, WORKSPACE, Module, StageLoops, Writers
from twinfer.kernels.cpu.nests import write_points, write_stores
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, INDEX, ONE, TRUE, ZERO, Expr, const, fresh_var
from twinfer.kernels.ir.loops import is_contiguous, loop_nest
from twinfer.kernels.ir.rewrite import accesses, load, substituter

_SPAN = 256
_BLOCK_ROWS = 60
"""Every height of tile divides this."""
_MOST_TILE_ROWS = 6
_PAGES_AHEAD = 2
_UNITS_FOR_A_THREAD = 4
"""With fewer blocks than this, each span is a unit of its own."""


def plan_attention(attention: Attention) -> Writers:
    blocks = _count_parts(attention.row.extent, _BLOCK_ROWS)
    is_few = attention.batch.extent * blocks < THREADS * _UNITS_FOR_A_THREAD
    partials = PartialLayout(attention, fn.where(is_few, _count_parts(attention.position.extent, _SPAN), ONE))
    merge = partial(write_points, nest=loop_nest(partials.merge_splits(WORKSPACE)), write_point=write_stores)
    return Writers([lambda module: _AttentionWriter(module, partials).write(), merge], partials.size)


class _AttentionWriter:
    def __init__(self, module: Module, partials: PartialLayout) -> None:
        self.module = module
        self.code = module.code
        self.partials = partials
        self.attention = attention = partials.attention
        self.lanes = module.target.lanes
        self.vectors = 4 if module.target.registers > 16 else PAGE_TOKENS // self.lanes
        self.chunk = self.vectors * self.lanes

        self.split = fresh_var("split")
        self.top_row, self.row_count, self.own_row = map(fresh_var, ("top_row", "row_count", "own_row"))
        self.span, self.low, self.high = map(fresh_var, ("span", "low", "high"))
        """The keys from `low` up to `high` are those of the span that the block needs, and `low` starts a chunk."""
        self.page = fresh_var("page", _count_parts(attention.position.extent, PAGE_TOKENS))
        self.token = fresh_var("token", const(PAGE_TOKENS))
        self.position = self.page * PAGE_TOKENS + self.token

        self.padded_depth = _count_parts(attention.depth.extent, self.lanes) * self.lanes
        self.scores_at = self.padded_depth * _BLOCK_ROWS
        self.keys_at = self.scores_at + _BLOCK_ROWS * _SPAN
        self.factors_at = self.keys_at + self.padded_depth * self.chunk

    def write(self) -> StageLoops:
        attention, splits = self.attention, self.partials.splits
        counts = [attention.batch.extent, _count_parts(attention.row.extent, _BLOCK_ROWS), splits]
        unit = fresh_var("unit", indices.product(counts))
        batch, block, split = indices.unflatten(unit, counts)
        top = block * _BLOCK_ROWS
        rows = fn.minimum(attention.row.extent - top, _BLOCK_ROWS)
        with self.code.loop(self.module.begin, self.module.end) as loop:
            frame = Emitter(self.module).bind({unit: loop.counter})
            self._write_unit(
                frame.bind({attention.batch: batch, self.split: split, self.top_row: top, self.row_count: rows})
            )
        pairs = attention.batch.extent * attention.row.extent * attention.position.extent
        work = pairs * (attention.depth.extent + attention.column.extent)
        return StageLoops(unit.extent, work, self.factors_at + 2 * _BLOCK_ROWS)

    def _write_unit(self, frame: Frame) -> None:
        frame, first, stop = self._start_rows(frame)
        is_split = self.partials.splits > 1
        first = fn.where(is_split, fn.maximum(first, self.split * _SPAN), first)
        stop = fn.where(is_split, fn.minimum(stop, (self.split + 1) * _SPAN), stop)
        with frame.loop(self.span, first // _SPAN, fn.where(first < stop, _count_parts(stop, _SPAN), 0)) as outer:
            low = fn.maximum(first // self.chunk * self.chunk, self.span * _SPAN)
            inner = outer.bind({self.low: low, self.high: fn.minimum(stop, (self.span + 1) * _SPAN)})
            self._write_scores(inner)
            with inner.loop(self.own_row, 0, self.row_count) as row:
                self._write_weights(self._enter_row(row, self.own_row))
            self._write_weighted_values(inner)

    def _start_rows(self, frame: Frame) -> tuple[Frame, Expr, Expr]:
        """Copy the queries and empty the partial results. Return the range of keys that any of the rows attends to."""
        attention, code = self.attention, self.code
        offsets = self.partials.locate(self.split)

        def copy_query(inner: Frame, _: object) -> None:
            access.store(inner, SCRATCH, self._locate_query(self.own_row), inner.value(attention.query))

        def clear(inner: Frame, _: object) -> None:
            access.store(inner, WORKSPACE, offsets.weighted, inner.value(EMPTY.weighted))

        widest = [frame.value(attention.position.extent), code.index(0)]
        with code.loop(code.index(0), frame.value(self.row_count), 1, widest) as loop:
            row = self._enter_row(frame.bind({self.own_row: loop.counter}), self.own_row)
            row.sweep(attention.depth, (0, attention.depth.extent), self.lanes, copy_query)
            row.sweep(attention.column, (0, attention.column.extent), self.lanes, clear)
            access.store(row, WORKSPACE, offsets.top, row.value(EMPTY.top))
            access.store(row, WORKSPACE, offsets.total, row.value(EMPTY.total))
            loop.carried = [
                code.intrinsic("smin", loop.carried[0], row.value(attention.first)),
                code.intrinsic("smax", loop.carried[1], row.value(attention.stop)),
            ]
        first, stop = fresh_var("first_key"), fresh_var("last_key")
        return frame.bind({first: loop.carried[0], stop: loop.carried[1]}), first, stop

    def _write_scores(self, frame: Frame) -> None:
        attention, code = self.attention, self.code
        start, lane = fresh_var("chunk_start"), fresh_var("key_lane", const(self.chunk))
        key = substituter({attention.position: self.position})(attention.key)
        is_paged = indices.is_multiple(attention.position.extent, PAGE_TOKENS) and is_contiguous(key, self.token)

        def read_keys(inner: Frame, vector: int) -> LlvmValue:
            pages, token = divmod(vector * self.lanes, PAGE_TOKENS)
            if is_paged:
                page = fn.minimum(start // PAGE_TOKENS + pages, self.page.extent - 1)
                return inner.bind({self.page: page}).spread(self.token, self.lanes, code.index(token)).value(key)
            staged = load(SCRATCH, self.keys_at + attention.depth * self.chunk + lane, TRUE, start)
            return inner.spread(lane, self.lanes, code.index(vector * self.lanes)).value(staged)

        with frame.loop(start, self.low, self.high, self.chunk) as chunk:
            if not is_paged:
                self._stage_keys(chunk, start)
            for tile, rows, is_short in self._loop_over_tiles(chunk):
                zeros = self._make_zeros(len(rows) * self.vectors)
                with code.loop(code.index(0), tile.value(attention.depth.extent), 1, zeros) as loop:
                    inner = tile.bind({attention.depth: loop.counter})
                    queries = [inner.value(load(SCRATCH, self._locate_query(row))) for row in rows]
                    keys = [read_keys(inner, vector) for vector in range(self.vectors)]
                    for n in range(self.chunk // PAGE_TOKENS if is_paged and is_short else 0):
                        page = fn.minimum((start + self.chunk) // PAGE_TOKENS + n, self.page.extent - 1)
                        _prefetch(inner.bind({self.page: page, self.token: 0}), key, PAGE_TOKENS)
                    loop.carried = self._accumulate(queries, keys, loop.carried)
                for n, scores in enumerate(loop.carried):
                    row, vector = divmod(n, self.vectors)
                    across = tile.spread(lane, self.lanes, code.index(vector * self.lanes))
                    access.store(across, SCRATCH, self._locate_score(rows[row], start + lane), scores)

    def _stage_keys(self, frame: Frame, start: Expr) -> None:
        """Copy a chunk of keys to scratch, transposing squares of them in registers."""
        attention, lanes = self.attention, self.lanes
        depth, last = attention.depth, attention.position.extent - 1
        left, top, lane = fresh_var("left_key"), fresh_var("top_depth"), fresh_var("key_lane", const(self.chunk))
        with frame.loop(left, 0, self.chunk, lanes) as strip, strip.loop(top, 0, depth.extent, lanes) as square:
            stop = None if indices.is_multiple(depth.extent, lanes) else depth.extent
            along = square.spread(depth, lanes, square.value(top), stop)
            keys = [along.bind({attention.position: fn.minimum(start + left + n, last)}) for n in range(lanes)]
            for n in range(lanes):
                ahead = fn.minimum(start + left + n + _PAGES_AHEAD * PAGE_TOKENS, last)
                _prefetch(square.bind({attention.position: ahead, depth: top}), attention.key, lanes)
            across = square.spread(lane, lanes, square.value(left))
            for n, row in enumerate(self.code.transposed([key.value(attention.key) for key in keys])):
                access.store(across, SCRATCH, self.keys_at + (top + n) * self.chunk + lane, row)

    def _write_weights(self, frame: Frame) -> None:
        """Turn a row's scores into weights, merge their statistics, and keep the two factors that merge the values."""
        attention, code = self.attention, self.code
        position = attention.position
        offset = self._locate_score(self.own_row, position)
        keys = frame.value(self.low), frame.value(self.high), self.lanes
        edge = None if indices.is_multiple(position.extent, self.lanes) else position.extent
        with code.loop(*keys, [code.spread(frame.value(NO_SCORE), self.lanes)]) as loop:
            inner = frame.spread(position, self.lanes, loop.counter, edge)
            scores = inner.value(attention.add_bias(load(SCRATCH, offset)))
            scores = code.select(self._test_window(frame, loop.counter), scores, frame.value(NO_SCORE))
            access.store(frame.spread(position, self.lanes, loop.counter), SCRATCH, offset, scores)
            loop.carried = [combine_vectors(frame, larger, loop.carried[0], scores)]
        top = reduce_lanes(frame, larger, loop.carried[0])
        with code.loop(*keys, self._make_zeros(1)) as loop:
            inner = frame.spread(position, self.lanes, loop.counter)
            weights = combine_vectors(frame, partial(weigh, exp=exp_in_range), inner.value(load(SCRATCH, offset)), top)
            access.store(inner, SCRATCH, offset, weights)
            loop.carried = [code.binary("fadd", loop.carried[0], weights)]
        (totals,) = loop.carried
        frame, span_top = frame.name_value(top, F32)
        frame, span_total = frame.name_value(reduce_lanes(frame, Expr.__add__, totals), F32)

        offsets = self.partials.locate(self.split)
        before = Partial(*(load(WORKSPACE, at, TRUE, self.own_row) for at in offsets))._replace(weighted=EMPTY.weighted)
        after = before.merge(Partial(span_top, span_total, EMPTY.weighted))
        stores = [
            (WORKSPACE, offsets.top, after.top),
            (WORKSPACE, offsets.total, after.total),
            (SCRATCH, self.factors_at + 2 * self.own_row, weigh(before.top, after.top)),
            (SCRATCH, self.factors_at + 2 * self.own_row + 1, weigh(span_top, after.top)),
        ]
        for buffer, at, value in [(buffer, at, frame.value(e)) for buffer, at, e in stores]:
            access.store(frame, buffer, at, value)

    def _test_window(self, frame: Frame, start: LlvmValue) -> LlvmValue:
        """Return which of a vector's keys the row attends to. They are counted from the span, so 32 bits hold them."""
        code, origin = self.code, self.span * _SPAN
        bounds = (fn.clamp(bound - origin, 0, _SPAN) for bound in (self.attention.first, self.attention.stop))
        first, stop = (code.convert("trunc", frame.value(bound), "i32") for bound in bounds)
        base = code.convert("trunc", code.binary("sub", start, frame.value(origin)), "i32")
        keys = code.binary("add", base, code.sequence(range(self.lanes), "i32"))
        return code.binary("and", code.binary("icmp sge", keys, first), code.binary("icmp slt", keys, stop))

    def _write_weighted_values(self, frame: Frame) -> None:
        width = self.attention.column.extent.value
        whole = width // self.chunk * self.chunk
        left = fresh_var("left_column")
        if whole:
            with frame.loop(left, 0, whole, self.chunk) as strip:
                self._write_strip(strip, left, self.chunk)
        if whole < width:
            self._write_strip(frame, const(whole), width - whole)

    def _write_strip(self, frame: Frame, left: Expr, width: int) -> None:
        attention, code = self.attention, self.code
        value = substituter({attention.position: self.position})(attention.value)
        offset = self.partials.locate(self.split).weighted
        starts = range(0, width, self.lanes)

        def spread_columns(inner: Frame, start: int) -> Frame:
            stop = attention.column.extent if start + self.lanes > width else None
            return inner.spread(attention.column, self.lanes, inner.value(left + start), stop)

        pages = frame.value(self.low // PAGE_TOKENS), frame.value(_count_parts(self.high, PAGE_TOKENS))
        for tile, rows, is_short in self._loop_over_tiles(frame):
            with code.loop(*pages, 1, self._make_zeros(len(rows) * len(starts))) as outer:
                page = tile.bind({self.page: outer.counter})
                count = page.value(fn.minimum(self.high - self.page * PAGE_TOKENS, PAGE_TOKENS))
                with code.loop(code.index(0), count, 1, outer.carried) as loop:
                    inner = page.bind({self.token: loop.counter})
                    weights = [inner.value(load(SCRATCH, self._locate_score(row, self.position))) for row in rows]
                    values = [spread_columns(inner, start).value(value) for start in starts]
                    if is_short:
                        ahead = fn.minimum(self.page + _PAGES_AHEAD, self.page.extent - 1)
                        _prefetch(inner.bind({self.page: ahead, attention.column: left}), value, width)
                    loop.carried = self._accumulate(weights, values, loop.carried)
                outer.carried = loop.carried
            for n, sums in enumerate(outer.carried):
                row = rows[n // len(starts)]
                place = spread_columns(self._enter_row(tile, row), starts[n % len(starts)])
                place, theirs = place.name_value(sums, F32)
                mine, own = (load(SCRATCH, self.factors_at + 2 * row + side) for side in (0, 1))
                merged = blend(load(WORKSPACE, offset, TRUE, self.own_row), mine, theirs, own)
                access.store(place, WORKSPACE, offset, place.value(merged))

    def _loop_over_tiles(self, frame: Frame) -> Iterator[tuple[Frame, list[Expr], bool]]:
        """Open a loop over the block's full tiles, and then one over the rest.

        Yield each body, its rows, and whether its tiles are the short ones, which a decoding step has alone.
        """
        most = min(_MOST_TILE_ROWS, (self.module.target.registers - 2) // self.vectors - 1)
        step = self.attention.find_tile_rows(most)
        full = most // step * step
        boundary = ZERO if full == step or self.attention.row.extent.high < full else self.row_count // full * full
        for start, stop, height in ((ZERO, boundary, full), (boundary, self.row_count, step)):
            if stop is not ZERO:
                with frame.loop(self.own_row, start, stop, height) as tile:
                    yield tile, [self.own_row + n for n in range(height)], height == step

    def _accumulate(
        self, scalars: Sequence[LlvmValue], vectors: Sequence[LlvmValue], sums: Sequence[LlvmValue]
    ) -> list[LlvmValue]:
        pairs = [(scalar, vector) for scalar in scalars for vector in vectors]
        return [self.code.intrinsic("fmuladd", *pair, total) for pair, total in zip(pairs, sums, strict=True)]

    def _make_zeros(self, count: int) -> list[LlvmValue]:
        return [self.code.spread(self.code.literal(0, F32), self.lanes)] * count

    def _enter_row(self, frame: Frame, row: Expr) -> Frame:
        return frame.bind({self.attention.row: self.top_row + row})

    def _locate_query(self, row: Expr) -> Expr:
        return row * self.padded_depth + self.attention.depth

    def _locate_score(self, row: Expr, position: Expr) -> Expr:
        return self.scores_at + (row - self.span) * _SPAN + position


def _prefetch(frame: Frame, operand: Expr, count: int) -> None:
    """Ask for some elements from where an operand is read. A single core that waits for each line is a third slower."""
    found = accesses(operand)
    if found and not any(e.args[1].free for e in found):
        frame, offset = frame.name_value(frame.value(found[0].args[0]), INDEX)
        access.prefetch(frame, found[0].value, offset, count)


def _count_parts(size: Expr, part: int) -> Expr:
    return (size + part - 1) // part


def combine_vectors(frame: Frame, function: Callable[[Expr, Expr], Expr], a: LlvmValue, b: LlvmValue) -> LlvmValue:
    frame, first = frame.name_value(a, F32)
    frame, second = frame.name_value(b, F32)
    return frame.value(function(first, second))


def reduce_lanes(frame: Frame, function: Callable[[Expr, Expr], Expr], vector: LlvmValue) -> LlvmValue:
    code = frame.code
    while vector.width > 2:
        half = vector.width // 2
        vector = combine_vectors(
            frame, function, *(code.shuffled(vector, vector, range(n, n + half)) for n in (0, half))
        )
    return combine_vectors(frame, function, code.lane(vector, 0), code.lane(vector, 1))
