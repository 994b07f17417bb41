"""The loops inside an expression, and which counters are worth running across the lanes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.code import LlvmValue, deepest
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import LOOP, ONE, ZERO, Expr, bound_by, fresh_var
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, walk

_LONGEST_RUN = 4096
"""A longer float sum is made of partial sums, so that its rounding error stays small."""
_LARGEST_UNROLLED_WINDOW = 25
_FAR_APART, _AHEAD = 4096, 128
"""These are in bytes."""


def lane_width(counter: Expr, roots: Iterable[Expr], most: int) -> int:
    """Return how many of the counter's values these expressions can take at once: lanes cannot loop apart."""
    extents = [e.args[0] for e in walk(roots, lambda e: e.holds & LOOP) if e.op is Opcode.FOLD]
    if any(name is counter or name.op is Opcode.CARRY for extent in extents for name in extent.free):
        return 1
    return 1 << math.ceil(math.log2(max(1, min(counter.extent.high, most))))


def strides(e: Expr, counter: Expr, width: int) -> list[Expr | None]:
    """Return the strides of the loads that move with the counter."""
    found = (access.lane_stride(load.args[0], counter, width) for load in accesses(e) if counter in load.args[0].free)
    return [stride for stride in found if stride is not ZERO]


def contiguous_counter(e: Expr, most: int) -> tuple[Expr, int] | None:
    """Return the counter of a reduce along which most of its loads run, and the width to take it at."""
    for counter in reversed(e.args[1:]):
        width = lane_width(counter, e.args[:1], most)
        found = strides(e.args[0], counter, width)
        if width >= 4 and 2 * found.count(ONE) >= len(found):
            return counter, width
    return None


def write_reduce(frame: Frame, e: Expr) -> LlvmValue:
    code, needs = frame.code, frame.needs(e)
    width = max((value.width for value in needs), default=1)
    counters = list(e.args[1:])
    with code.within(deepest([code.top, *(value.scope for value in needs)])):
        if width > 1:
            return _unroll(frame, e) if _is_window(e) else _accumulate(frame, e, counters, width, 1)
        counter, width = contiguous_counter(e, frame.module.target.lanes) or (counters[-1], 1)
        total = _accumulate(frame, e, [*(c for c in counters if c is not counter), counter], width, width)
        while total.width > 2:
            half = total.width // 2
            low, high = (code.shuffled(total, total, range(start, start + half)) for start in (0, half))
            total = _combine(frame, e, low, high)
        return total if total.width == 1 else _combine(frame, e, code.lane(total, 0), code.lane(total, 1))


def write_fold(frame: Frame, e: Expr) -> list[LlvmValue]:
    code, needs = frame.code, frame.needs(e)
    count = e.value
    carries, firsts, nexts = (e.args[2 + n * count : 2 + (n + 1) * count] for n in range(3))
    width = max((value.width for value in needs), default=1)
    with code.within(deepest([code.top, *(value.scope for value in needs)])):
        carried = [code.spread(frame.value(first), width) for first in firsts]
        with code.loop(code.index(0), frame.value(e.args[0]), 1, carried) as loop:
            inner = frame.bind({e.args[1]: loop.counter, **dict(zip(carries, loop.carried, strict=True))})
            _prefetch_beside(inner, e)
            loop.carried = [inner.value(following) for following in nexts]
    return loop.carried


def _prefetch_beside(frame: Frame, fold: Expr) -> None:
    """Prefetch what later lanes will read at this step, if steps lie too far apart for the processor to foresee."""
    if (lanes := frame.lanes) is None:
        return
    step, nexts = fold.args[1], fold.args[2 + 2 * fold.value :]
    for e in walk(nexts, lambda e: not bound_by(e)):
        if e.op is not Opcode.LOAD or access.lane_stride(e.args[0], lanes.counter, lanes.width) is not ONE:
            continue
        first, offset, size = frame.bind({lanes.counter: lanes.first}), e.args[0], e.type.numpy.itemsize
        along = indices.linear(offset, step)
        if along and along[0].high * size >= _FAR_APART and all(value.width == 1 for value in first.needs(offset)):
            access.prefetch(first, e.value, offset + _AHEAD // size)


def _is_window(e: Expr) -> bool:
    """Tell whether a reduce is a small window. Unrolled, its padding tests leave the loop over channels."""
    extents = [counter.extent for counter in e.args[1:]]
    is_small = all(n.is_const for n in extents) and 0 < math.prod(n.value for n in extents) <= _LARGEST_UNROLLED_WINDOW
    return len(extents) > 1 and is_small and not e.args[0].holds & LOOP


def _unroll(frame: Frame, e: Expr) -> LlvmValue:
    body, *counters = e.args
    total = frame.value(fn.identity(e.value, e.type))
    for point in itertools.product(*(range(counter.extent.value) for counter in counters)):
        total = _combine(frame, e, total, frame.bind(dict(zip(counters, point, strict=True))).value(body))
    return total


def _accumulate(frame: Frame, e: Expr, counters: Sequence[Expr], width: int, step: int) -> LlvmValue:
    """Return an accumulator of this width after looping over the counters, of which the last takes `step` lanes."""
    counter, *rest = counters
    empty = frame.code.spread(frame.value(fn.identity(e.value, e.type)), width)

    def add_one(inner: Frame, totals: list[LlvmValue]) -> list[LlvmValue]:
        term = _accumulate(inner, e, rest, width, step) if rest else inner.value(e.args[0])
        if not rest and step > 1 and inner.lanes is not None and inner.lanes.active is not None:
            term = inner.code.select(inner.lanes.active, term, empty)
        return [_combine(inner, e, totals[0], term)]

    if rest or e.value != "sum" or not e.type.is_float or counter.extent.high <= _LONGEST_RUN:
        return frame.sweep(counter, (0, counter.extent), 1 if rest else step, add_one, [empty])[0]
    run = fresh_var("run", (counter.extent + _LONGEST_RUN - 1) // _LONGEST_RUN)
    span = run * _LONGEST_RUN, fn.minimum((run + 1) * _LONGEST_RUN, counter.extent)

    def add_run(inner: Frame, totals: list[LlvmValue]) -> list[LlvmValue]:
        return [_combine(inner, e, totals[0], inner.sweep(counter, span, step, add_one, [empty])[0])]

    return frame.sweep(run, (0, run.extent), 1, add_run, [empty])[0]


def _combine(frame: Frame, e: Expr, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    frame, first = frame.name_value(a, e.type)
    frame, second = frame.name_value(b, e.type)
    return frame.value(fn.combine(e.value, first, second))
