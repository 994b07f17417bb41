"""The loop that replays a list of steps, with no Python between them. Numba compiles it.

Every thread walks the same list. It claims units from its own range of a step, which keeps its caches and
its prefetching useful, then steals from the others' ranges, and moves on once a counter says that all are done.
So nobody waits for a thread that has not started, and a thread may join or leave between any two claims.
"""

from __future__ import annotations

import time
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from twinfer.kernels.cpu.jit import ENTRY
from twinfer.kernels.cpu.memory import CACHE_LINE
from twinfer.kernels.cpu.module import NOTE
from twinfer.kernels.cpu.run_layout import CHECKED_AT, HEADER_LINES, PAUSE_NANOSECONDS, SEATS, STEP_FIELDS, STOPPED

_SPINS = 2000
_MONOTONIC = int(time.CLOCK_MONOTONIC)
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


def _replay(
    steps: Any,
    count: int,
    control: int,
    table: int,
    seat: int,
    ranges: int,
    scratch: int,
    sched_yield: int,
    clock: int,
    timed: int,
) -> int:
    """Work on a run from one seat, and return 0 once it is done. `run_layout` describes the memory at `control`.

    Return 1 sooner if a helper has lost its seat, or if the caller, in seat 0, is due to pause.
    """
    now = control + 8 * CHECKED_AT
    pause_at = 0
    counters = control + HEADER_LINES * CACHE_LINE
    for at in range(0, count * STEP_FIELDS, STEP_FIELDS):
        function, units, slots, arguments = steps[at], steps[at + 1], steps[at + 2], steps[at + 3]
        done = counters + ranges * CACHE_LINE
        if seat == 0:
            _call(clock, (_MONOTONIC, now))
            nanoseconds = _read(now) * 1_000_000_000 + _read(now + 8)
            if at == 0:
                pause_at = nanoseconds + PAUSE_NANOSECONDS
            elif nanoseconds > pause_at and _read(done) < units:
                return 1
        _fetch_add(scratch + 8 * NOTE, -_read(scratch + 8 * NOTE))
        home = seat * ranges // _read(control + 8 * SEATS)
        owner = home
        while owner < home + ranges and _read(done) < units:
            seats = _read(control + 8 * SEATS)
            if seat >= seats:
                return 1
            part = owner % ranges
            first, stop = units * part // ranges, units * (part + 1) // ranges
            claimed = counters + part * CACHE_LINE
            left = stop - first - _read(claimed)
            if left <= 0:
                owner += 1
                continue
            # Claims shrink as a range runs out, so that the threads finish together.
            share = left if seats == 1 else max(1, left * ranges // (3 * max(seats, ranges)))
            begin = first + _fetch_add(claimed, share)
            end = min(begin + share, stop)
            if begin < end:
                if not _read(control + 8 * STOPPED):
                    _call(function, (table, slots, arguments, begin, end, scratch))
                if _fetch_add(done, end - begin) + end - begin == units and timed:
                    _call(clock, (_MONOTONIC, done + 8))
                    _fetch_add(done, 1)
        spins = 0
        while _read(done) < units + timed:
            if seat >= _read(control + 8 * SEATS):
                return 1
            spins += 1
            if spins > _SPINS:
                _call(sched_yield, (spins,))
        counters = done + CACHE_LINE
    return 0


def write_source() -> str:
    """Return the loop as LLVM IR that needs nothing of Numba's, nor of Python's, to run.

    By Numba's convention, two pointers come before the parameters: for the result and for an exception.
    """
    signature = (types.CPointer(types.int64), *[types.int64] * 9)
    compiled = numba.njit([signature], error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(_replay)
    return str(compiled.inspect_llvm(signature)).replace(compiled.overloads[signature].fndesc.mangled_name, ENTRY)
