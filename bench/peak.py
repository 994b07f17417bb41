"""What this processor gives at best: f32 multiply-adds on registers alone, and bytes read from memory."""

from __future__ import annotations

import functools
import operator

import numpy as np
from timing import seconds

from twinfer.kernels.backend import Launch
from twinfer.kernels.cpu.backend import CpuBackend
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, const, node, var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load

_CHAINS, _ITERATIONS, _POINTS_FOR_A_THREAD = 12, 20_000, 2048
_STREAMS, _STREAM_FLOATS, _ROW = 8, (32 << 20) + 1024, 1024


def flops(threads: int) -> float:
    point, iteration = var(0, const(_POINTS_FOR_A_THREAD * threads)), var(1, const(_ITERATIONS))
    chains = [node(Opcode.CARRY, F32, (), 2 + n) for n in range(_CHAINS)]
    firsts, nexts = [(point + n).to(F32) for n in range(_CHAINS)], [fn.fma(x, 0.75, 1.0) for x in chains]
    fold = node(Opcode.FOLD, F32, (iteration.extent, iteration, *chains, *firsts, *nexts), _CHAINS)
    total = functools.reduce(operator.add, (node(Opcode.ITEM, F32, (fold,), n) for n in range(_CHAINS)))
    backend = CpuBackend(threads)
    routine = backend.schedule(Kernel((point,), (Store(Buffer(0, F32), point, total),)))
    batch, output = backend.prepare([Launch(routine, (0,), ())]), backend.allocate(4 * point.extent.value)
    fastest = min(seconds(lambda: batch.run([output], ())) for _ in range(100))
    return 2 * _CHAINS * _ITERATIONS * point.extent.value / fastest


def measure_bandwidth(threads: int) -> float:
    """Return the bytes a second at which the threads read 1 GiB, in several streams each, as one leaves a core idle."""
    row, column = var(0, const(_STREAM_FLOATS // _ROW)), var(1, const(_ROW))
    parts = (load(Buffer(1, F32), row * _ROW + column + n * _STREAM_FLOATS) for n in range(_STREAMS))
    total = node(Opcode.REDUCE, F32, (functools.reduce(operator.add, parts), column), "sum")
    backend, data = CpuBackend(threads), np.ones(_STREAMS * _STREAM_FLOATS, np.float32)
    routine = backend.schedule(Kernel((row,), (Store(Buffer(0, F32), row, total),)))
    batch, memories = backend.prepare([Launch(routine, (0, 1), ())]), [backend.allocate(4 * row.extent.value)]
    memories.append(backend.upload(data))
    return data.nbytes / min(seconds(lambda: batch.run(memories, ())) for _ in range(10))
