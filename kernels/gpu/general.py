"""The schedule that runs any kernel: a work item for each point, or a subgroup of them for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from twinfer.kernels.gpu.dialect import BARRIER, Dialect
from twinfer.kernels.gpu.function import finish_function
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.schedule import Grid, LaunchPlan, Schedule
from twinfer.kernels.gpu.tiles import WARP
from twinfer.kernels.gpu.vectors import choose_width
from twinfer.kernels.gpu.writer import WHOLLY, Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import F32, LOOP, ONE, TRUE, Expr, Scalar, bound_by, fresh_var
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.loops import Nest, find_hoistable, is_contiguous, loop_nest
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, load, substituter, walk

GROUP = 128
"""This is the one work-group size used here, since PoCL compiles again for each."""
_SMALL_SUBGROUP = WARP
_LONG_ROW = 512
_FEW_ROWS = 2048
_FAN = 8
"""This many partial results are left after the first of a subgroup's two combining rounds."""
_MOST_UNROLLED = 8
_LARGEST_VECTORISED = 160
"""An expression of more parts than this is not written out for each element of a vector."""


class GeneralSchedule(Schedule):
    def __init__(self, kernel: Kernel, hardware: Hardware, dialect: Dialect, subgroups: bool = True) -> None:
        nest = loop_nest(kernel)
        is_long = any(_count_terms(e).high >= _SMALL_SUBGROUP for e in nest.reductions)
        self._subgroup = _choose_subgroup(nest, hardware) if is_long and subgroups else 1
        outer, inner = (nest.rows, nest.inner) if is_long else (nest.kernel.axes, ())
        stores = nest.kernel.stores
        if not is_long and not kernel.serial and not any(e.holds & LOOP for e in nest.kernel.roots):
            outer, stores = _vectorise_stores(stores, outer, hardware)
        self._count = _count_points(outer)
        writer = Writer(hardware, dialect)
        if self._subgroup == 1:
            _write_points(writer, replace(nest.kernel, stores=stores), outer, inner)
        else:
            _write_subgroups(writer, nest, self._subgroup)
        stored = {store.buffer.id for store in kernel.stores}
        self.functions = [finish_function("rows" if is_long else "map", writer, GROUP, kernel.buffers, stored)]

    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan:
        return LaunchPlan((Grid(self.functions[0], -(-evaluate(self._count, sizes) * self._subgroup // GROUP)),))


def _count_points(counters: Sequence[Expr]) -> Expr:
    return indices.product(counter.extent for counter in counters)


def _count_terms(reduce: Expr) -> Expr:
    return _count_points(reduce.args[1:])


def _choose_subgroup(nest: Nest, hardware: Hardware) -> int:
    """Return how many work items share a row: 1 if rows are many and lie side by side, as their terms do not."""
    if _count_points(nest.rows).high > _FEW_ROWS and all(map(_is_strided, nest.reductions)):
        return 1
    # One warp needs no barrier, so it keeps a row for as long as it can hold its share in a few vectors.
    lengths = [_count_points(_vectorise_terms(e, hardware)[0]) for e in nest.reductions]
    if hardware.has_ptx and all(length.high <= 4 * WARP for length in lengths):
        return WARP
    lengths = [_count_terms(e) for e in nest.reductions]
    is_long = _count_points(nest.rows).high < _SMALL_SUBGROUP or any(length.low >= _LONG_ROW for length in lengths)
    return GROUP if is_long else _SMALL_SUBGROUP


def _is_strided(reduce: Expr) -> bool:
    strides = [indices.linear(e.args[0], counter) for e in accesses(reduce) for counter in reduce.args[1:]]
    return all(stride is None or stride[0] is not ONE for stride in strides)


def _split_last(
    roots: Sequence[Expr], counters: Sequence[Expr], most: int, hardware: Hardware
) -> tuple[Sequence[Expr], Sequence[Callable[[Expr], Expr]]]:
    """Return counters whose last counts vectors, where that pays, and a rewriter for each element of a vector."""
    if not counters or hardware.emulated:
        return counters, [substituter({})]
    last = counters[-1]
    parts = list(walk(roots, lambda e: last in e.free))
    if len(parts) > _LARGEST_VECTORISED or any(map(bound_by, parts)):
        return counters, [substituter({})]
    width = choose_width(last.extent, most)
    vector = fresh_var("vector", last.extent // width)
    return (*counters[:-1], vector), [substituter({last: vector * width + part}) for part in range(width)]


def _count_lanes(scalar: Scalar) -> int:
    return min(16 // scalar.numpy.itemsize, 8)


def _vectorise_terms(reduce: Expr, hardware: Hardware) -> tuple[Sequence[Expr], list[Expr]]:
    body, *counters = reduce.args
    loads = [e for e in accesses(body) if counters[-1] in e.free]
    most = _count_lanes(loads[0].type) if loads and is_contiguous(body, counters[-1]) else 1
    vectors, lanes = _split_last([body], counters, most, hardware)
    return vectors, [at(body) for at in lanes]


def _vectorise_stores(
    stores: Sequence[Store], axes: Sequence[Expr], hardware: Hardware
) -> tuple[tuple[Expr, ...], tuple[Store, ...]]:
    stride = indices.linear(stores[0].offset, axes[-1]) if axes else None
    most = _count_lanes(stores[0].buffer.type) if stride and stride[0] is ONE else 1
    vectors, lanes = _split_last([e for store in stores for e in store[1:]], axes, most, hardware)
    return tuple(vectors), tuple(Store(s.buffer, *map(at, s[1:])) for s in stores for at in lanes)


@contextmanager
def _share(writer: Writer, counters: Sequence[Expr], lane: Expr) -> Iterator[None]:
    """Open a loop over this lane's share of the points. A short one is unrolled, so that its loads fly together."""
    count, subgroup = _count_points(counters), lane.extent.value
    if count.high > _MOST_UNROLLED * subgroup or not count.is_const or writer.hardware.emulated:
        point = writer.new_counter(count)
        is_long = count.low > 4 * _MOST_UNROLLED * subgroup and not writer.hardware.emulated
        with writer.loop(point, writer(lane), subgroup, unroll=2 * _MOST_UNROLLED if is_long else None):
            writer.spread(point, counters)
            yield
        return
    turn = writer.new_counter(-(-count.value // subgroup))
    with writer.loop(turn, unroll=WHOLLY), writer.block(f"if ({writer(lane + turn * subgroup < count)})"):
        writer.spread(writer.counter("point", lane + turn * subgroup, count), counters)
        yield


def _write_points(writer: Writer, kernel: Kernel, outer: Sequence[Expr], inner: Sequence[Expr]) -> None:
    point = writer.counter("point", "get_global_id(0)", _count_points(outer))
    writer.line(f"if ({writer(point)} >= {writer(point.extent)}) return;")
    writer.spread(point, outer)
    with writer.loops([*inner, *kernel.serial], kernel.roots):
        if kernel.proceeds is not TRUE:
            writer.line(f"if (!{writer(kernel.proceeds)}) break;")
        writer.store(kernel.stores)


def _write_subgroups(writer: Writer, nest: Nest, subgroup: int) -> None:
    count = _count_points(nest.rows)
    lane = writer.counter("lane", f"get_local_id(0) % {subgroup}", subgroup)
    wanted = writer.counter("wanted", f"get_global_id(0) / {subgroup}", None)
    # A subgroup past the end repeats the last row, because every work item must reach every barrier.
    writer.spread(writer.counter("row", fn.minimum(wanted, count - 1), count), nest.rows)
    for loop in find_hoistable(nest.kernel.roots, nest.rows):
        if loop.op is Opcode.REDUCE:
            writer.define(loop, _combine_shares(writer, loop, _reduce_share(writer, loop, lane), lane))
        else:
            writer(loop)
    inner, stores = _vectorise_stores(nest.kernel.stores, nest.inner, writer.hardware)
    with writer.block(f"if ({writer(wanted < count)})"), _share(writer, inner, lane):
        writer.store(stores)


def _reduce_share(writer: Writer, reduce: Expr, lane: Expr) -> str:
    """Reduce this lane's share of the terms, and return the name of its accumulator."""
    counters, terms = _vectorise_terms(reduce, writer.hardware)
    total = writer.declare(
        writer.dialect.type_name(reduce.type), writer(fn.identity(reduce.value, reduce.type)), "total"
    )
    with _share(writer, counters, lane):
        writer.fetch(terms)
        for term in terms:
            writer.accumulate(reduce.value, total, term)
    return total


def _combine_by_shuffles(writer: Writer, kind: str, total: str, subgroup: int) -> str:
    for distance in (16, 8, 4, 2, 1):
        other = writer.declare("const float", f"shuffle_xor({total}, {distance})")
        writer.accumulate(kind, total, writer.opaque(F32, other))
    if subgroup > WARP:
        writer.line(f"LOCAL_ARRAY float {total}_parts[{subgroup // WARP}];")
        writer.line(f"if (get_local_id(0) % {WARP} == 0) {total}_parts[get_local_id(0) / {WARP}] = {total};")
        writer.line(f"{BARRIER}\n{total} = {total}_parts[0];")
        for warp in range(1, subgroup // WARP):
            writer.accumulate(kind, total, writer.opaque(F32, f"{total}_parts[{warp}]"))
    return total


def _combine_shares(writer: Writer, reduce: Expr, total: str, lane: Expr) -> str:
    """Give every lane the whole subgroup's result. The order is fixed, so equal inputs give equal bits."""
    kind = reduce.value
    subgroup = lane.extent.value
    name = f"{total}_parts"
    if writer.hardware.has_ptx and reduce.type is F32:
        return _combine_by_shuffles(writer, kind, total, subgroup)
    writer.line(f"LOCAL_ARRAY {writer.dialect.stored_name(reduce.type)} {name}[{GROUP}];")
    parts = writer.local(reduce.type, name)
    item = writer.counter("item", "get_local_id(0)", GROUP)
    writer.line(f"{name}[{writer(item)}] = {total};\n{BARRIER}")
    with writer.block(f"if ({writer(lane < _FAN)})"):
        other = writer.new_counter(subgroup)
        with writer.loop(other, str(_FAN), _FAN):
            writer.accumulate(kind, total, load(parts, item + other))
        writer.line(f"{name}[{writer(item)}] = {total};")
    writer.line(BARRIER)
    writer.line(f"{total} = {writer(load(parts, item - lane))};")
    other = writer.new_counter(_FAN)
    with writer.loop(other, "1"):
        writer.accumulate(kind, total, load(parts, item - lane + other))
    return total
