"""The schedule that runs any kernel: a work item for each point, or a subgroup of them for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from twinfer.kernels.gpu.dialect import BARRIER, Dialect
from twinfer.kernels.gpu.function import finish_function
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.schedule import Grid, LaunchPlan, Schedule
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import ONE, Expr
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.loops import Nest, find_hoistable, loop_nest
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, load

GROUP = 128
"""This is the one work-group size used here, since PoCL compiles again for each."""
_SMALL_SUBGROUP = 32
_LONG_ROW = 512
_FEW_ROWS = 2048
_FAN = 8
"""This many partial results are left after the first of a subgroup's two combining rounds."""


class GeneralSchedule(Schedule):
    def __init__(self, kernel: Kernel, hardware: Hardware, dialect: Dialect, subgroups: bool = True) -> None:
        nest = loop_nest(kernel)
        is_long = any(_count_terms(e).high >= _SMALL_SUBGROUP for e in nest.reductions)
        self._subgroup = _choose_subgroup(nest) if is_long and subgroups else 1
        outer, inner = (nest.rows, nest.inner) if is_long else (nest.kernel.axes, ())
        self._count = _count_points(outer)
        writer = Writer(hardware, dialect)
        if self._subgroup == 1:
            _write_points(writer, nest.kernel, outer, inner)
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


def _choose_subgroup(nest: Nest) -> int:
    """Return how many work items share a row: 1 if rows are many and lie side by side, as their terms do not."""
    if _count_points(nest.rows).high > _FEW_ROWS and all(map(_is_strided, nest.reductions)):
        return 1
    lengths = [_count_terms(e) for e in nest.reductions]
    is_long = _count_points(nest.rows).high < _SMALL_SUBGROUP or any(length.low >= _LONG_ROW for length in lengths)
    return GROUP if is_long else _SMALL_SUBGROUP


def _is_strided(reduce: Expr) -> bool:
    strides = [indices.linear(e.args[0], counter) for e in accesses(reduce) for counter in reduce.args[1:]]
    return all(stride is None or stride[0] is not ONE for stride in strides)


def _write_points(writer: Writer, kernel: Kernel, outer: Sequence[Expr], inner: Sequence[Expr]) -> None:
    point = writer.counter("point", "get_global_id(0)", _count_points(outer))
    writer.line(f"if ({writer(point)} >= {writer(point.extent)}) return;")
    writer.spread(point, outer)
    with writer.loops([*inner, *kernel.serial], kernel.roots):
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
    point = writer.new_counter(_count_points(nest.inner))
    with writer.block(f"if ({writer(wanted < count)})"), writer.loop(point, writer(lane), subgroup):
        writer.spread(point, nest.inner)
        writer.store(nest.kernel.stores)


def _reduce_share(writer: Writer, reduce: Expr, lane: Expr) -> str:
    """Reduce this lane's share of the terms, and return the name of its accumulator."""
    body, *counters = reduce.args
    total = writer.declare(
        writer.dialect.type_name(reduce.type), writer(fn.identity(reduce.value, reduce.type)), "total"
    )
    term = writer.new_counter(_count_points(counters))
    with writer.loop(term, writer(lane), lane.extent.value):
        writer.spread(term, counters)
        writer.accumulate(reduce.value, total, body)
    return total


def _combine_shares(writer: Writer, reduce: Expr, total: str, lane: Expr) -> str:
    """Give every lane the whole subgroup's result. The order is fixed, so equal inputs give equal bits."""
    kind = reduce.value
    subgroup = lane.extent.value
    name = f"{total}_parts"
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
