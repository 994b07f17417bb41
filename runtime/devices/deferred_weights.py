"""Lets the reference widen, expand and multiply a large weight a few rows at a time, and so never hold it whole.

Every value still comes from its op's own reference. A block of rows stays in the cache, where a whole weight in f64
would be written to fresh memory on every call.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from twinfer.kernels.container import count_usable_cores
from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.interpreter import HostTensor, check_size, run_reference
from twinfer.runtime.op import Held, Op, Operand
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.ops.movement.gathering import Gather
from twinfer.runtime.ops.movement.reshaping import Reshape

LARGE = 1 << 18
"""A weight of more elements than this is deferred, and is read in blocks of about this many."""

_MOST_THREADS = 8
_BLOCKS_PER_THREAD = 2
_MOST_BLOCK_ROWS = 256
_DEEPEST = 12
"""Each reader computes a deferred weight's layers again, so no more than this many are deferred."""

_find_thread_pools = cache(ThreadpoolController)
_limiting_blas = threading.Lock()
"""BLAS has one count of threads for the whole process, so two products must not save and restore it at once."""


class DeferredWeight(Operand):
    """A deferred weight is a tensor that is computed only when it is read. Its rows run along the first axis."""

    shape: tuple[int, ...]

    def __init__(
        self, shape: Sequence[int], dtype: DType, read_rows: Callable[[slice], np.ndarray], depth: int = 0
    ) -> None:
        self.shape, self.dtype, self.read_rows, self.depth = tuple(shape), dtype, read_rows, depth

    def split(self, fewest_rows: int = 0) -> list[slice]:
        count = self.shape[0]
        step = max(LARGE // math.prod(self.shape[1:]), fewest_rows, 1)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def array(self) -> np.ndarray:
        check_size(self.shape, self.dtype)
        whole = np.empty(self.shape, self.dtype.numpy)
        for rows in self.split():
            whole[rows] = self.read_rows(rows)
        return whole


def apply_by_rows(op: Op, inputs: Sequence[Held]) -> Held | None:
    """Return a layer's result without reading a large weight whole, or None if the layer has no such way."""
    if isinstance(op, Constant):
        return _defer_constant(op)
    if not any(isinstance(held, DeferredWeight) for held in inputs):
        return None
    first, given = inputs[0], tuple(held.dtype for held in inputs)
    if op.choose_operand_types(given) != given:
        return None
    if isinstance(op, MatMul) and op.transpose_b and isinstance(weight := inputs[1], DeferredWeight):
        return _multiply(op, first, weight) if weight.rank == 2 and weight.dtype.is_float else None
    if not isinstance(first, DeferredWeight):
        return None
    if isinstance(op, Gather) and not op.batch_dims:
        return _gather(op, first, *inputs[1:])
    if first.depth == _DEEPEST:
        return None
    if isinstance(op, Reshape):
        return _defer_reshape(op, first, inputs[1])
    if isinstance(op, Convert | Elementwise) and getattr(op, "auto_broadcast", "numpy") == "numpy":
        return _defer_elementwise(op, first, inputs[1:])
    return None


def read_whole(held: Held) -> Held:
    return HostTensor(held.array(), held.dtype) if isinstance(held, DeferredWeight) else held


class _Stored(DeferredWeight):
    """A stored weight is a constant's own bytes, which cost nothing to read whole unless they are packed."""

    def array(self) -> np.ndarray:
        return self.read_rows(slice(0, self.shape[0]))


def _defer_constant(op: Constant) -> DeferredWeight | None:
    if len(op.shape) < 2 or math.prod(op.shape) <= LARGE or not op.element_type.is_number:
        return None
    row_bytes, spare_bits = divmod(math.prod(op.shape[1:]) * op.element_type.bits, 8)

    def read_rows(rows: slice) -> np.ndarray:
        part = replace(op, shape=(rows.stop - rows.start, *op.shape[1:]), data=op.data[rows.start * row_bytes :])
        return run_reference(part, ())[0].array()

    return None if spare_bits else _Stored(op.shape, op.element_type, read_rows)


def _defer_elementwise(op: Op, weight: DeferredWeight, others: Sequence[Held]) -> DeferredWeight | None:
    """Defer a layer that converts, shifts or scales a weight. An operand that is as large may be an activation."""
    shape = weight.shape
    if any(math.prod(held.shape) >= math.prod(shape) for held in others) or tuple(op.shapes(weight, *others)) != shape:
        return None

    def has_rows(held: Held) -> bool:
        return len(held.shape) == len(shape) and held.shape[0] == shape[0]

    def take(held: Held, rows: slice) -> Held:
        if not has_rows(held):
            return held
        return HostTensor(held.read_rows(rows) if isinstance(held, DeferredWeight) else held.array()[rows], held.dtype)

    inputs = [held if has_rows(held) else read_whole(held) for held in (weight, *others)]
    (dtype,) = op.checked_dtypes([held.dtype for held in inputs])
    return DeferredWeight(
        shape, dtype, lambda rows: run_reference(op, [take(x, rows) for x in inputs])[0].array(), weight.depth + 1
    )


def _defer_reshape(op: Reshape, weight: DeferredWeight, target: Held) -> DeferredWeight | None:
    shape = tuple(map(int, op.shapes(weight, HostTensor(target.array(), target.dtype))))
    if shape[0] != weight.shape[0]:
        return None
    return DeferredWeight(
        shape, weight.dtype, lambda rows: weight.read_rows(rows).reshape(-1, *shape[1:]), weight.depth + 1
    )


def _gather(op: Gather, table: DeferredWeight, indices: Held, axis: Held) -> Held | None:
    """Gather from a table in which only the rows that are asked for are filled in. The others take no memory."""
    op.shapes(table, *(HostTensor(held.array(), held.dtype) for held in (indices, axis)))
    if axis.array().item() % table.rank or math.prod(indices.shape) > table.shape[0] // 8:
        return None
    sparse = np.zeros(table.shape, table.dtype.numpy)
    for row in {int(index) % len(sparse) for index in indices.array().flat}:
        sparse[row : row + 1] = table.read_rows(slice(row, row + 1))
    return run_reference(op, [HostTensor(sparse, table.dtype), indices, axis])[0]


def _multiply(op: MatMul, x: Held, weight: DeferredWeight) -> Held:
    """Share the blocks among threads. BLAS's own would spin at each block's end, which on busy cores takes longest."""
    shape = tuple(map(int, op.shapes(left := HostTensor(x.array(), x.dtype), weight)))
    check_size(shape, weight.dtype)
    wide, count = left.array().astype(np.float64), math.prod(shape[:-1])
    result = np.empty(shape, weight.dtype.numpy)

    def multiply_block(rows: slice) -> None:
        with np.errstate(all="ignore"):
            result[..., rows] = weight.dtype.cast(op.reference(wide, weight.read_rows(rows).astype(np.float64)))

    blocks = weight.split(min(count, _MOST_BLOCK_ROWS))
    threads = min(count_usable_cores(), _MOST_THREADS, len(blocks) // _BLOCKS_PER_THREAD)
    with (
        _limiting_blas,
        _find_thread_pools().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(threads or 1) as pool,
    ):
        list((pool.map if threads > 1 else map)(multiply_block, blocks))
    return HostTensor(result, weight.dtype)
