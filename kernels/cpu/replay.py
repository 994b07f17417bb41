"""The loop that replays a list of steps, with no Python between them. Numba compiles it.

Every thread walks the same list. It claims units from its own range of a step, which keeps its caches and
its prefetching useful, then steals from the others' ranges, and moves on once a counter says that all are done.
So nobody waits for a thread that has not started, and a thread may join or leave between any two claims.
A helper goes from one run to the next in here too, without the GIL. `run_layout` describes the memory that they share.
"""

from __future__ import annotations

import time
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from twinfer.kernels.cpu.jit import ENTRY
from twinfer.kernels.cpu.memory import CACHE_LINE
from twinfer.kernels.cpu.module import NOTE, SIZE
from twinfer.kernels.cpu.run_layout import (
    COUNT,
    DONE,
    HELD,
    LEFT,
    LINGER_NANOSECONDS,
    NOW,
    ORDER,
    PAUSE_NANOSECONDS,
    RANGES,
    SCRATCH,
    SEAT_SHIFT,
    SEATS,
    STEP_FIELDS,
    STEPS,
    STOPPED,
    TABLE,
    TIMED,
)

_SPINS = 2000
_MONOTONIC = int(time.CLOCK_MONOTONIC)
_ADDRESS_BITS = (1 << SEAT_SHIFT) - 1
_WORD = ir.IntType(64)


@intrinsic
def _call(typing: Any, function: Any, args: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [builder.extract_value(values[1], n) for n in range(len(args))]
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [_WORD] * len(words)).as_pointer()), words
        )
        return context.get_dummy_value()

    return types.none(function, args), write


@intrinsic
def _fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], _WORD.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), write


@intrinsic
def _read(typing: Any, address: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), write


@intrinsic
def _write(typing: Any, address: Any, value: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], _WORD.as_pointer())
        earlier = builder.atomic_rmw("xchg", pointer, values[1], "seq_cst")
        builder.fence("seq_cst")
        return earlier

    return types.int64(types.int64, types.int64), write


@register_jitable
def _read_clock(clock: int, mailbox: int) -> int:
    _call(clock, (_MONOTONIC, mailbox + 8 * NOW))
    return _read(mailbox + 8 * NOW) * 1_000_000_000 + _read(mailbox + 8 * NOW + 8)


def _serve(mailbox: int, scratch: int, capacity: int, sched_yield: int, clock: int) -> int:
    """Carry out the orders in a mailbox: a caller's one, or a helper's until none has come for a while."""
    idle_until = 0
    while True:
        order = _read(mailbox + 8 * ORDER)
        if idle_until and order == _read(mailbox + 8 * HELD):
            if _read_clock(clock, mailbox) > idle_until:
                return DONE
            _call(sched_yield, (order,))
            continue
        idle_until = 0
        _write(mailbox + 8 * HELD, order)
        if order != _read(mailbox + 8 * ORDER):
            continue
        if not order:
            return LEFT
        size = _read((order & _ADDRESS_BITS) + 8 * SCRATCH)
        if size > capacity:
            return size
        _write(scratch + 8 * SIZE, size)
        result = _replay(order, mailbox, scratch, sched_yield, clock)
        if not order >> SEAT_SHIFT:
            return result
        if result == DONE:
            idle_until = _read_clock(clock, mailbox) + LINGER_NANOSECONDS


@register_jitable
def _replay(order: int, mailbox: int, scratch: int, sched_yield: int, clock: int) -> int:
    """Work on a run until it is done, until the order changes, or until the caller is due to pause."""
    control, seat = order & _ADDRESS_BITS, order >> SEAT_SHIFT
    steps, table = _read(control + 8 * STEPS), _read(control + 8 * TABLE)
    ranges, timed = _read(control + 8 * RANGES), _read(control + 8 * TIMED)
    pause_at = _read_clock(clock, mailbox) + PAUSE_NANOSECONDS if seat == 0 else 0
    counters = control + CACHE_LINE
    for number in range(_read(control + 8 * COUNT)):
        step = steps + 8 * STEP_FIELDS * number
        function, units, slots, arguments = _read(step), _read(step + 8), _read(step + 16), _read(step + 24)
        done = counters + ranges * CACHE_LINE
        if seat == 0 and number and _read_clock(clock, mailbox) > pause_at and _read(done) < units:
            return LEFT
        _write(scratch + 8 * NOTE, 0)
        seats = _read(control + 8 * SEATS)
        home = seat * ranges // seats
        for owner in range(home, home + ranges):
            if _read(done) >= units:
                break
            part = owner % ranges
            first, stop = units * part // ranges, units * (part + 1) // ranges
            claimed = counters + part * CACHE_LINE
            finished = 0
            while _read(mailbox + 8 * ORDER) == order:
                left = stop - first - _read(claimed)
                if left <= 0:
                    break
                # Claims shrink as a range runs out, so that the threads finish together.
                share = left if seats == 1 else max(1, left * ranges // (3 * max(seats, ranges)))
                begin = first + _fetch_add(claimed, share)
                end = min(begin + share, stop)
                if begin < end:
                    if not _read(control + 8 * STOPPED):
                        _call(function, (table, slots, arguments, begin, end, scratch))
                    finished += end - begin
            if finished and _fetch_add(done, finished) + finished == units and timed:
                _call(clock, (_MONOTONIC, done + 8))
                _fetch_add(done, 1)
        spins = 0
        while _read(done) < units + timed:
            if _read(mailbox + 8 * ORDER) != order:
                return LEFT
            spins += 1
            if spins > _SPINS:
                _call(sched_yield, (spins,))
        counters = done + CACHE_LINE
    return DONE


def write_source() -> str:
    """Return the loop as LLVM IR that needs nothing of Numba's, nor of Python's, to run.

    By Numba's convention, two pointers come before the parameters: for the result and for an exception.
    """
    signature = (types.int64,) * 5
    compiled = numba.njit([signature], error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(_serve)
    return str(compiled.inspect_llvm(signature)).replace(compiled.overloads[signature].fndesc.mangled_name, ENTRY)
