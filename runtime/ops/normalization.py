"""Ops that rescale a tensor by its own statistics, or by stored ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from twinfer.kernels import functions as fn
from twinfer.kernels.expr import Expr
from twinfer.runtime.compiler.builder import Builder
from twinfer.runtime.compiler.tensors import Tensor
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.ops.base import Op, Operand, common_type, require_integers
from twinfer.runtime.ops.reduction import Axes, axis_set, mean, squares
from twinfer.runtime.ops.registry import op
from twinfer.runtime.ops.samples import Sample, fixed, normal, uniform
from twinfer.runtime.shapes import Shape, require


def _standardised(x: np.ndarray, axes: Axes, inside: float, outside: float = 0.0) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / (np.sqrt(x.var(axes, keepdims=True) + inside) + outside)


def _centred(k: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return k.elementwise(lambda v, middle: v - middle, x, mean(k, x, axes))


def _divided(k: Builder, x: Tensor, statistic: Tensor, divisor: Callable[[Expr], Expr]) -> Tensor:
    """x / divisor(statistic), with one division for each statistic."""
    return k.elementwise(lambda v, factor: v * factor, x, k.elementwise(lambda s: 1 / divisor(s), statistic))


def _by_root_mean_square(k: Builder, x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    return _divided(k, x, mean(k, squares(k, x), axes), lambda power: fn.sqrt(power + eps))


@op()
class _OverAxes(Op):
    """Its second input lists the axes."""

    def dtypes(self, x: DType, axes: DType | None = None) -> DType:
        require_integers(axes=axes)
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand, axes: Operand) -> Shape:
        require(axes.rank <= 1, f"the axes must be a scalar or a list, not of rank {axes.rank}")
        axis_set(axes.ints(), x.rank)
        return x.shape


@op()
class _MeanVariance(_OverAxes):
    eps: float
    normalize_variance: bool = True

    def formula(self, x: np.ndarray, axes: Axes, is_inside: bool = True) -> np.ndarray:
        if not self.normalize_variance:
            return x - x.mean(axes, keepdims=True)
        return _standardised(x, axes, self.eps) if is_inside else _standardised(x, axes, 0.0, self.eps)

    def normalised(self, k: Builder, x: Tensor, axes: Axes, is_inside: bool = True) -> Tensor:
        centred = _centred(k, x, axes)
        if not self.normalize_variance:
            return centred
        if is_inside:
            return _by_root_mean_square(k, centred, axes, self.eps)
        return _divided(k, centred, mean(k, squares(k, centred), axes), lambda variance: fn.sqrt(variance) + self.eps)


@op(6)
class MVN(_MeanVariance):
    eps_mode: Literal["inside_sqrt", "outside_sqrt"] = "inside_sqrt"

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        return self.formula(x, axis_set(axes, x.ndim), self.eps_mode == "inside_sqrt")

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        return self.normalised(k, x, axis_set(axes.ints(), x.rank), self.eps_mode == "inside_sqrt")

    samples = (
        Sample(normal(2, 3, 37), fixed([-1]), eps=1e-5),
        Sample(normal(2, 3, 4, 5), fixed([3, 0, 2], DType.i32), eps=0.1, eps_mode="outside_sqrt"),
        Sample(normal(2, 3, 19), fixed([1]), eps=1e-5, normalize_variance=False),
        Sample(uniform(-900, 900, 2, 1031), fixed([1]), eps=1e-9),  # the squares overflow f16
        Sample(normal(2, 0), fixed([1]), eps=1e-5, types=[DType.f32]),
    )


@op(2, name="MVN")
class MVN2(_MeanVariance):
    across_channels: bool = False
    reduction_axes: tuple[int, ...] = ()

    def shapes(self, x: Operand) -> Shape:
        self._axes(x.rank)
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self.formula(x, self._axes(x.ndim))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return self.normalised(k, x, self._axes(x.rank))

    def _axes(self, rank: int) -> Axes:
        return axis_set(self.reduction_axes or range(1 if self.across_channels else 2, rank), rank)

    samples = (
        Sample(normal(2, 3, 4, 5), eps=0.1),
        Sample(normal(2, 3, 19), eps=1e-9, across_channels=True),
        Sample(normal(2, 3, 4, 5), eps=1e-9, reduction_axes=(2, 3), normalize_variance=False),
    )
