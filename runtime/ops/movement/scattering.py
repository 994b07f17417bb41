"""Ops that write into a copy of a tensor, at the places that the matching gather would read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import BOOL, Expr, const
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import NUMBERS, PLAIN, DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.elements import natural_dtype
from twinfer.runtime.lowering.tensors import SMALL, Index, Tensor, Write
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.movement.base import EVERY_TYPE, LARGEST, RANK_8, SMALLEST, axis_in, edge
from twinfer.runtime.ops.movement.gathering import (
    Address,
    Gather,
    GatherElements,
    GatherND,
    by_elements,
    by_slices,
    by_tuples,
)
from twinfer.runtime.ops.samples import Sample, fixed, given, integers, normal, wide
from twinfer.runtime.shapes import Shape, require, same_shape
from twinfer.runtime.traits import Trait

_MOST_UNROLLED = 8
_OUTSIDE = "indices out of range"
_FEW = (DType.f32, DType.i32, DType.f16, DType.u64)
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "sub": np.subtract,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


class _Writes(NamedTuple):
    """This says where each update of a scatter goes."""

    shape: Shape
    address: Address
    serial: Sequence[int]
    """Two updates may meet at one element only along these axes."""

    def apply(self, k: Builder, base: Tensor, value: Callable[[Index], Expr], reduction: str = "none") -> Tensor:
        def merge(old: Expr, j: Index) -> Expr:
            if reduction == "none":
                return value(j)
            return fn.combine("xor" if reduction == "sub" and old.type is BOOL else reduction, old, value(j))

        sizes = [dim for dim in (*base.shape, *self.shape) if isinstance(dim, int)]
        is_static = len(sizes) == base.rank + len(self.shape)
        if is_static and base.size <= SMALL and np.prod(sizes[base.rank :], dtype=object) <= _MOST_UNROLLED:
            return self._apply_unrolled(k, base, merge)
        parallel = [a for a in range(len(self.shape)) if a not in self.serial]

        def write(current: Tensor, p: Index, s: Index) -> Write:
            j = placed(self.shape, [*parallel, *self.serial], [*p, *s])
            target, exists = self.address(j)
            return Write(target, merge(current.at(*target, where=exists), j), exists)

        return k.update(base, [self.shape[a] for a in parallel], [self.shape[a] for a in self.serial], write)

    def _apply_unrolled(self, k: Builder, base: Tensor, merge: Callable[[Expr, Index], Expr]) -> Tensor:
        """Apply a few updates as a map, which the host can follow. Models change one size of a shape this way."""

        def element(i: Index) -> Expr:
            result = base.at(*i)
            for numbers in np.ndindex(*map(int, self.shape)):
                target, _ = self.address(j := tuple(map(const, numbers)))
                result = fn.where(fn.every(map(Expr.eq, target, i)), merge(result, j), result)
            return result

        return k.map(base.shape, element, base.dtype)


@op()
class _Scatter(Op):
    types = EVERY_TYPE
    choices = (
        Choice(
            "A negative index counts from the end, and an update whose index is out of range is dropped.",
            When.NEGATIVE_OR_BAD_INDEX,
        ),
        "Updates apply in row-major order, so the last one for an element stays.",
    )

    def dtypes(self, x: DType, indices: DType, updates: DType, axis: DType | None = None) -> DType:
        require_integers(indices=indices, axis=axis)
        reduction = getattr(self, "reduction", "none")
        is_defined = reduction == "none" or x.is_number or (x is DType.boolean and reduction != "mean")
        require(is_defined, f"the reduction {reduction} is not defined on {x}")
        return common_type(x, updates)


def _find_targets(
    x: np.ndarray, updates: np.ndarray, gather: Callable[[np.ndarray], Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row-major positions that are written to, and the updates for them."""
    numbers = np.reshape(gather(np.arange(1, x.size + 1).reshape(x.shape)), -1) if updates.size else np.zeros(0, int)
    return numbers[numbers > 0] - 1, updates.reshape(-1)[numbers > 0]


def _scatter(x: np.ndarray, targets: np.ndarray, values: np.ndarray, reduction: str = "none") -> np.ndarray:
    result = x.flatten()
    if reduction == "none":
        result[targets] = values
    else:
        (np.logical_xor if reduction == "sub" and x.dtype == bool else _UFUNCS[reduction]).at(result, targets, values)
    return result.reshape(x.shape)


@op(3)
class ScatterUpdate(_Scatter):
    traits = Trait.COPY | Trait.INDEXES | Trait.AXIS_IS_LAST_INPUT
    widens = False

    def shapes(self, x: Operand, indices: Operand, updates: Operand, axis: Operand) -> Shape:
        same_shape(updates.shape, Gather().shapes(x, indices, axis), "the shapes of the updates and of their places")
        return x.shape

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: np.ndarray) -> np.ndarray:
        return _scatter(x, *_find_targets(x, updates, lambda numbers: Gather().reference(numbers, indices, axis)))

    def lower(self, k: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: Tensor) -> Tensor:
        a = axis_in(axis, x)
        writes = _Writes(updates.shape, by_slices(x, indices, a), range(a, a + indices.rank))
        return writes.apply(k, x, lambda j: updates.at(*j))

    samples = (
        Sample(wide(3, 7, 4), given([[5, 0], [2, 6]], DType.i64), wide(3, 2, 2, 4), fixed(1)),
        edge(normal(4), fixed([2, 0]), normal(2), fixed([0])),
        edge(
            normal(*RANK_8),
            fixed(1, DType.u8),
            normal(*RANK_8[:-1]),
            given(-1, DType.i32),
            differs="it refuses a scalar index",
        ),
        edge(normal(3, 5), integers(0, 3, 9), normal(9, 5), fixed(0)),
        edge(normal(3, 5), given([3, -1, LARGEST, SMALLEST], DType.i64), normal(4, 5), fixed(0), differs=_OUTSIDE),
        edge(normal(3, 5), fixed([LARGEST]), normal(1, 5), fixed(0), differs=_OUTSIDE),
        edge(normal(3, 5), integers(0, 3, 0), normal(0, 5), fixed(0)),
    )


@op(3, 12)
class ScatterElementsUpdate(_Scatter):
    reduction: Literal["none", "sum", "prod", "min", "max", "mean"] = "none"
    use_init_val: bool = True

    cast_inputs = ((1, DType.i64),)
    traits = Trait.INDEXES | Trait.AXIS_IS_LAST_INPUT

    def shapes(self, x: Operand, indices: Operand, updates: Operand, axis: Operand) -> Shape:
        places = GatherElements(axis=axis_in(axis, x)).shapes(x, indices)
        same_shape(updates.shape, places, "the shapes of the updates and the indices")
        return x.shape

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: np.ndarray) -> np.ndarray:
        targets, values = _find_targets(
            x, updates, lambda numbers: GatherElements(axis=axis.item()).reference(numbers, indices)
        )
        if self.reduction == "mean" and x.dtype.kind != "f":
            x = x.astype(f"{x.dtype.kind}8")
        if not self.use_init_val and self.reduction != "none":  # each element's first update takes its place
            _, first = np.unique(targets, return_index=True)
            x = _scatter(x, targets[first], values[first])
            targets, values = np.delete(targets, first), np.delete(values, first)
        result = _scatter(x, targets, values, self.reduction)
        if self.reduction != "mean":
            return result
        counts = (1 + np.bincount(targets, minlength=x.size)).reshape(x.shape).astype(x.dtype)
        return result / counts if x.dtype.kind == "f" else result // counts

    def lower(self, k: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: Tensor) -> Tensor:
        a = axis_in(axis, x)
        writes = _Writes(updates.shape, by_elements(x, indices, a), [a])
        if self.reduction == "none":
            return writes.apply(k, x, lambda j: updates.at(*j))
        is_mean = self.reduction == "mean"
        kind = "sum" if is_mean else self.reduction
        wider = natural_dtype(x.scalar)
        if is_mean and x.dtype.is_integer:
            wider = DType.i64 if x.scalar.is_signed else DType.u64
        base = k.convert(x, wider)
        if not self.use_init_val:
            base = writes.apply(k, base, lambda _: fn.identity(kind, base.scalar))
        total = writes.apply(k, base, lambda j: updates.at(*j).to(base.scalar), kind)
        return self._divide_by_counts(k, total, writes) if is_mean else total

    def _divide_by_counts(self, k: Builder, total: Tensor, writes: _Writes) -> Tensor:
        start = k.map(total.shape, lambda _: int(self.use_init_val), DType.i64)
        counts = writes.apply(k, start, lambda _: const(1, start.scalar), "sum")
        divide = Opcode.DIV if total.dtype.is_float else Opcode.FLOORDIV
        return k.elementwise(lambda t, n: fn.binary(divide, t, fn.maximum(n, 1).to(t.type)), total, counts)

    samples = (
        Sample(wide(3, 4), given([[2, 0, 1], [1, 2, 0]], DType.i64), wide(2, 3), fixed(0)),
        *(
            Sample(
                normal(3, 6, 4),
                integers(-6, 6, 2, 9, 4),
                normal(2, 9, 4),
                fixed(1),
                reduction=reduction,
                use_init_val=use,
                types=_FEW if not use else NUMBERS if reduction == "mean" else PLAIN,
                versions=[12],
            )
            for reduction in ("sum", "prod", "min", "max", "mean")
            for use in (True, False)
        ),
        edge(normal(4), fixed([1, 1, -1]), normal(3), fixed(0), reduction="mean", versions=[12]),
        edge(normal(*RANK_8), integers(0, 3, *RANK_8, dtype=DType.i32), normal(*RANK_8), given([-1], DType.i64)),
        edge(normal(4), given([4, -5, LARGEST, SMALLEST, 1] * 2, DType.i64), normal(10), fixed(0), differs=_OUTSIDE),
        edge(normal(3, 2), integers(0, 3, 0, 2), normal(0, 2), fixed(0)),
    )


@op(4, 15)
class ScatterNDUpdate(_Scatter):
    reduction: Literal["none", "sum", "sub", "prod", "min", "max"] = "none"

    traits = Trait.INDEXES | Trait.INDEXES_BY_TUPLES

    def shapes(self, x: Operand, indices: Operand, updates: Operand) -> Shape:
        if places := GatherND().shapes(x, indices):
            same_shape(updates.shape, places, "the shapes of the updates and of their places")
        else:
            require(updates.size == 1, f"one index takes one update, not shape {list(updates.shape)}")
        return x.shape

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return _scatter(
            x, *_find_targets(x, updates, lambda numbers: GatherND().reference(numbers, indices)), self.reduction
        )

    def lower(self, k: Builder, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        values = updates if GatherND().shapes(x, indices) else k.reshape(updates, ())
        base = x if self.reduction == "none" else k.convert(x, natural_dtype(x.scalar))
        writes = _Writes(values.shape, by_tuples(x, indices), range(indices.rank - 1))
        return writes.apply(k, base, lambda j: values.at(*j), self.reduction)

    samples = (
        Sample(wide(4, 3, 5), given([[[0, 1], [3, -1]], [[-3, 0], [2, 2]]], DType.i64), wide(2, 2, 5)),
        *(
            Sample(normal(3, 2, 5), integers(-2, 2, 9, 2), normal(9, 5), reduction=name, types=PLAIN, versions=[15])
            for name in ("sum", "sub", "prod", "min", "max")
        ),
        edge(normal(5, 4), integers(0, 4, 30, 2, dtype=DType.i32), normal(30)),
        edge(normal(*RANK_8), fixed([1, 0, 2, 0, 1, 1, 0, 2]), normal(1), differs="it refuses a list of one update"),
        edge(normal(3, 4), given([[3], [-4], [LARGEST], [SMALLEST], [1]], DType.i64), normal(5, 4), differs=_OUTSIDE),
        edge(normal(3, 4), integers(0, 3, 0, 1), normal(0, 4)),
    )
