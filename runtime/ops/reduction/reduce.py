"""The Reduce ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import WRAPS, Choice, When
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder, Reduction, placed
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS
from twinfer.runtime.ops.elementwise.unary import nearest_root, nearest_roots
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, uniform, wide
from twinfer.runtime.shapes import Dim, Shape, axis_of, require, volume
from twinfer.runtime.traits import Trait

Axes = tuple[int, ...]

NO_AXES = fixed(np.zeros(0, np.int64))
_ABSOLUTE = "With no axes it gives absolute values, as OpenVINO does, and not its input."


def normalise_axes(axes: Sequence[Dim] | np.ndarray, rank: int) -> Axes:
    """Return the axes counted from the start, in rising order and each once."""
    return tuple(sorted({axis_of(axis, rank) for axis in (axes.flat if isinstance(axes, np.ndarray) else axes)}))


def mean(k: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the mean of floats along some axes, which are kept with a size of 1."""
    count = volume(x.shape[axis] for axis in axes)
    return k.elementwise(lambda total: total / count, k.reduce_axes("sum", x, axes))


def squares(k: Builder, x: Tensor) -> Tensor:
    return k.elementwise(lambda v: v * v, x)


def _make_samples(*types: DType) -> tuple[Sample, ...]:
    """Return samples that cover every shape of problem in the first type, and the arithmetic in all types."""
    first = types[:1]
    return (
        Sample(normal(3, 4, 2), fixed([-1, 0])),
        Sample(normal(2, 5, 19), fixed(1, DType.i32), keep_dims=True, types=first),
        Sample(normal(2, 3, 5), given([2, 1, 0], DType.i64), types=first, differs="it needs constant axes"),
        Sample(normal(0, 5), fixed([1]), types=first),
        Sample(normal(3, 0), fixed([1]), types=types, differs="reducing nothing is undefined"),
        Sample(normal(2, 3), NO_AXES, types=first),
    )


@op()
class _Reduce(Op):
    keep_dims: bool = False

    accepts: ClassVar[Sequence[DType]] = ANY_NUMBER
    kind: ClassVar[Reduction] = "sum"
    types: ClassVar[Sequence[DType]] = NUMBERS
    is_norm: ClassVar[bool] = False
    """Over no axes a norm still drops the sign, while the other reductions change nothing."""

    def dtypes(self, x: DType, axes: DType) -> DType:
        require_integers(axes=axes)
        return common_type(x, among=self.accepts)

    def shapes(self, x: Operand, axes: Operand) -> Shape:
        require(axes.rank <= 1, f"the axes must be a scalar or a list, not of rank {axes.rank}")
        return self._reduce_shape(x.shape, normalise_axes(axes.ints(), x.rank))

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        chosen = normalise_axes(axes, x.ndim)
        if not chosen:
            return np.abs(x) if self.is_norm else x
        return np.reshape(self.formula(x, chosen), self._reduce_shape(x.shape, chosen))

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        chosen = normalise_axes(axes.ints(), x.rank)
        if not chosen:
            return k.elementwise(abs, x) if self.is_norm else x
        kept = self.lower_reduction(k, x, chosen)
        return kept if self.keep_dims else k.reshape(kept, self._reduce_shape(x.shape, chosen))

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        raise NotImplementedError

    def lower_reduction(self, k: Builder, x: Tensor, axes: Axes) -> Tensor:
        return k.reduce_axes(self.kind, x, axes)

    def _reduce_shape(self, shape: Shape, axes: Axes) -> tuple[Any, ...]:
        if self.keep_dims:
            return placed(shape, axes, [1] * len(axes))
        return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)

    samples: ClassVar[Sequence[Sample]] = (
        *_make_samples(DType.f32, DType.i32),
        Sample(uniform(0.5, 1.5, 3, 1031), fixed([1]), types=[DType.f32]),
        Sample(wide(9, 3), fixed([1]), differs=AT_THE_LIMITS),
    )


@op(1)
class ReduceSum(_Reduce):
    traits = Trait.SUMS
    choices = WRAPS

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return x.sum(axes)


@op(1)
class ReduceProd(_Reduce):
    traits = Trait.GROWS
    kind = "prod"
    choices = ReduceSum.choices

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return x.prod(axes)


@op(1)
class ReduceMax(_Reduce):
    traits = Trait.EXACT
    kind = "max"
    choices = (
        Choice("NaN wins.", When.NAN),
        Choice("The maximum of nothing is -inf, or the least integer.", When.EMPTY),
    )

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return x.max(axes, initial=-np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)


@op(1)
class ReduceMin(_Reduce):
    traits = Trait.EXACT
    kind = "min"
    choices = (
        Choice("NaN wins.", When.NAN),
        Choice("The minimum of nothing is inf, or the greatest integer.", When.EMPTY),
    )

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return x.min(axes, initial=np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).max)


@op(1)
class ReduceMean(_Reduce):
    traits = Trait.SUMS
    choices = (
        Choice("Integers are summed in 64 bits, and the fraction is dropped.", When.INTEGERS),
        Choice("The mean of nothing is NaN, or the integer 0.", When.EMPTY),
    )

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        total, count = x.sum(axes), int(volume(x.shape[axis] for axis in axes))
        return total / count if x.dtype.kind == "f" else (total - np.fmod(total, count)) // count

    def lower_reduction(self, k: Builder, x: Tensor, axes: Axes) -> Tensor:
        return mean(k, x if x.dtype.is_float else k.convert(x, DType.i64 if x.scalar.is_signed else DType.u64), axes)


@op(4)
class ReduceL1(_Reduce):
    is_norm = True
    choices = (ReduceSum.choices, _ABSOLUTE)

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return np.abs(x).sum(axes)

    def lower_reduction(self, k: Builder, x: Tensor, axes: Axes) -> Tensor:
        return k.reduce_axes("sum", k.elementwise(abs, x), axes)


@op(4)
class ReduceL2(_Reduce):
    is_norm = True
    choices = (
        Choice("The squares of integers are summed in 64 bits, and the root is rounded to nearest.", When.INTEGERS),
        _ABSOLUTE,
    )

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        if x.dtype.kind == "f":
            return np.sqrt(np.square(x).sum(axes))
        return nearest_roots(np.square(x.astype(np.uint64)).sum(axes))

    def lower_reduction(self, k: Builder, x: Tensor, axes: Axes) -> Tensor:
        def root(total: Expr) -> Expr:
            return fn.sqrt(total) if x.dtype.is_float else nearest_root(k, total)

        wide_enough = x if x.dtype.is_float else k.convert(x, DType.u64)
        return k.elementwise(root, k.reduce_axes("sum", squares(k, wide_enough), axes))


@op()
class _ReduceLogical(_Reduce):
    traits = Trait.EXACT
    accepts = types = (DType.boolean,)
    samples = (*_make_samples(DType.boolean), Sample(normal(67, 2), fixed([1])))


@op(1)
class ReduceLogicalAnd(_ReduceLogical):
    kind = "min"

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return np.asarray(x.all(axes))


@op(1)
class ReduceLogicalOr(_ReduceLogical):
    kind = "max"

    def formula(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        return np.asarray(x.any(axes))
