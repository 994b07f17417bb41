"""What the ops that only move elements have in common."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr, const
from twinfer.runtime.dtypes import NARROW, PLAIN, DType
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, op
from twinfer.runtime.ops.samples import Sample
from twinfer.runtime.shapes import Condition, Dim, Truth, axis_of, greatest, least, require
from twinfer.runtime.traits import Trait

EVERY_TYPE = (*PLAIN, *NARROW, DType.string)
RANK_8 = (2, 1, 3, 1, 2, 2, 1, 3)
"""Samples use this shape to cover a high rank."""
LARGEST, SMALLEST = 2**63 - 1, -(2**63)
LONGEST_BITS = 48
"""No axis of a tensor in memory is longer than this many bits can count."""
ENDLESS = 2**31 - 1
"""Exporters write this, or more, for "as far as the axis goes"."""

edge = partial(Sample, types=(DType.f32, DType.i32))
"""This makes a sample about geometry, to which more element types would add nothing."""


@op()
class Movement(Op):
    """The first input of these ops holds the elements, and any others are integers that say where they go."""

    traits = Trait.COPY
    types = EVERY_TYPE
    widens = False

    def dtypes(self, x: DType, *controls: DType) -> DType:
        require_controls(controls, first=1)
        return x


def require_controls(controls: Sequence[DType | None], first: int) -> None:
    for position, dtype in enumerate(controls, first):
        require(dtype is None or dtype.is_integer, f"input {position} must be of an integer type, not {dtype}")


def listed(operand: Operand, name: str) -> list[Dim]:
    """Return the values of a list operand. A scalar counts as a list of one."""
    require(operand.rank <= 1, f"{name} must be a list, not of shape {list(operand.shape)}")
    return operand.ints()


def one_per_axis(operand: Operand, x: Operand, name: str) -> list[Dim]:
    values = listed(operand, name)
    require(len(values) == x.rank, f"{name} has {len(values)} values for {x.rank} axes")
    return values


def axis_in(axis: Operand, x: Operand) -> int:
    return axis_of(axis.item(), x.rank)


def presume(condition: Truth) -> bool:
    """Decide a condition that nearly always holds. While a model is only being read, it is taken to hold."""
    return (isinstance(condition, Condition) and condition.scope.peek(condition.expr) is None) or bool(condition)


def clamp_distance(distance: Dim, limit: Dim) -> Dim:
    """Clamp a distance that acts alike anywhere beyond the limit, so that a kernel's offsets cannot overflow."""
    is_small = isinstance(distance, int) and abs(distance) < ENDLESS
    return distance if is_small else greatest(least(distance, limit), -limit)


def only(x: Tensor) -> Expr:
    """Return the element of a tensor that has only one."""
    return x.at(*[0] * x.rank)


def require_single(**operands: Operand | None) -> None:
    for name, x in operands.items():
        if x is not None:
            require(x.size == 1, f"{name} must be a single value, not of shape {list(x.shape)}")


def require_index_types(**attributes: DType) -> None:
    for name, dtype in attributes.items():
        require(dtype in (DType.i32, DType.i64), f"{name} must be i32 or i64, not {dtype}")


def position(index: Expr, extent: Dim) -> Expr:
    """Turn an index from data, which may count from the end, into one from the start. It may still be out of range."""
    index = index.to(INDEX)
    if index.is_const and abs(index.value) >= 1 << LONGEST_BITS:  # no kernel could hold the offset
        return const(-1)
    return fn.where(index < 0, index + extent, index)


def positions(indices: np.ndarray, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """Return indices as positions inside the axis, and which of them were in range, for use in a reference."""
    signed = as_signed(indices)
    valid = (signed >= -extent) & (signed < extent)
    return np.where(valid, signed % max(extent, 1), 0), valid


def as_signed(indices: np.ndarray) -> np.ndarray:
    """Convert indices to i64, without the largest u64 values turning negative."""
    return np.asarray(np.minimum(indices, LARGEST) if indices.dtype == np.uint64 else indices, np.int64)


def blank(like: np.ndarray) -> np.ndarray:
    """Return zero in an array's type, or the empty string."""
    return np.array(b"", object) if like.dtype == object else np.zeros((), like.dtype)
