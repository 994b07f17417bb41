"""The loop that replays a list of launches, with no Python between them. Numba compiles it.

Every thread walks the same list. It claims units from its own range of a launch, which keeps its caches and
its prefetching useful, then from the others' ranges, and moves on once a counter says that all are done.
So nobody waits for a thread that has not started.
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
from twinfer.kernels.cpu.module import NOTE, STEP_FIELDS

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
    steps: Any, count: int, counters: int, table: int, me: int, threads: int, scratch: int, sched_yield: int, clock: int
) -> None:
    """Each step has a cache line of `counters` for each thread's range, and one for the units done.

    Given a clock, the time at which it finished follows that last count.
    """
    for at in range(0, count * STEP_FIELDS, STEP_FIELDS):
        function, units, slots, arguments = steps[at], steps[at + 1], steps[at + 2], steps[at + 3]
        done, owner = counters + threads * CACHE_LINE, me
        _fetch_add(scratch + 8 * NOTE, -_read(scratch + 8 * NOTE))
        while owner < me + threads and _read(done) < units:
            first, stop = units * (owner % threads) // threads, units * (owner % threads + 1) // threads
            claimed = counters + owner % threads * CACHE_LINE
            left = stop - first - _read(claimed)
            if left <= 0:
                owner += 1
                continue
            share = left if threads == 1 else max(1, left // 3)
            begin = first + _fetch_add(claimed, share)
            end = min(begin + share, stop)
            if begin < end:
                _call(function, (table, slots, arguments, begin, end, scratch))
                if _fetch_add(done, end - begin) + end - begin == units and clock:
                    _call(clock, (_MONOTONIC, done + 8))
                    _fetch_add(done, 1)
        spins = 0
        while _read(done) < units + (clock != 0):
            spins += 1
            if spins > _SPINS:
                _call(sched_yield, (spins,))
        counters = done + CACHE_LINE


def source() -> str:
    """As LLVM IR that needs nothing of Numba's, nor of Python's, to run.

    By Numba's convention, two pointers come before the parameters: for the result and for an exception.
    """
    signature = (types.CPointer(types.int64), *[types.int64] * 8)
    compiled = numba.njit([signature], error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(_replay)
    return str(compiled.inspect_llvm(signature)).replace(compiled.overloads[signature].fndesc.mangled_name, ENTRY)
