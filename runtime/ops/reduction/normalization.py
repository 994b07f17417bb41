"""Ops that rescale a tensor by its own statistics, or by stored ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.elementwise.arithmetic import real_power
from twinfer.runtime.ops.elementwise.base import require_spreads
from twinfer.runtime.ops.reduction.reduce import NO_AXES, Axes, mean, normalise_axes, squares
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, uniform
from twinfer.runtime.shapes import Dim, Shape, axis_of, least, require, same_shape

Shaped = TypeVar("Shaped", Operand, Tensor, np.ndarray)

_NOT_READ = "it reads this op only once a plugin that uses it is loaded"


def _standardise(x: np.ndarray, axes: Axes, inside: float, outside: float = 0.0) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / (np.sqrt(x.var(axes, keepdims=True) + inside) + outside)


def _subtract_mean(k: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return k.elementwise(lambda v, middle: v - middle, x, mean(k, x, axes))


def _divide(k: Builder, x: Tensor, statistic: Tensor, divisor: Callable[[Expr], Expr]) -> Tensor:
    """Compute x / divisor(statistic), with one division for each statistic."""
    return k.elementwise(lambda v, factor: v * factor, x, k.elementwise(lambda s: 1 / divisor(s), statistic))


def by_root_mean_square(k: Builder, x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    return _divide(k, x, mean(k, squares(k, x), axes), lambda power: fn.sqrt(power + eps))


@op()
class _OverAxes(Op):
    """The second input of these ops lists the axes."""

    promoted_inputs = (0,)

    def dtypes(self, x: DType, axes: DType) -> DType:
        require_integers(axes=axes)
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand, axes: Operand) -> Shape:
        require(axes.rank <= 1, f"the axes must be a scalar or a list, not of rank {axes.rank}")
        normalise_axes(axes.ints(), x.rank)
        return x.shape


@op()
class _MeanVariance(Op):
    eps: float = 0.0
    normalize_variance: bool = True

    @classmethod
    def list_file_defaults(cls, version: int, input_count: int) -> dict[str, Any]:
        return {"normalize_variance": False}

    def formula(self, x: np.ndarray, axes: Axes, is_inside: bool = True) -> np.ndarray:
        if not self.normalize_variance:
            return x - x.mean(axes, keepdims=True)
        return _standardise(x, axes, self.eps) if is_inside else _standardise(x, axes, 0.0, self.eps)

    def normalise(self, k: Builder, x: Tensor, axes: Axes, is_inside: bool = True) -> Tensor:
        centred = _subtract_mean(k, x, axes)
        if not self.normalize_variance:
            return centred
        if is_inside:
            return by_root_mean_square(k, centred, axes, self.eps)
        return _divide(k, centred, mean(k, squares(k, centred), axes), lambda variance: fn.sqrt(variance) + self.eps)


@op(6)
class MVN(_MeanVariance, _OverAxes):
    eps_mode: Literal["inside_sqrt", "outside_sqrt"] = "inside_sqrt"

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        return self.formula(x, normalise_axes(axes, x.ndim), self.eps_mode == "inside_sqrt")

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        return self.normalise(k, x, normalise_axes(axes.ints(), x.rank), self.eps_mode == "inside_sqrt")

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

    promoted_inputs = (0,)

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand) -> Shape:
        self._find_axes(x.rank)
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self.formula(x, self._find_axes(x.ndim))

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return self.normalise(k, x, self._find_axes(x.rank))

    def _find_axes(self, rank: int) -> Axes:
        return normalise_axes(self.reduction_axes or range(1 if self.across_channels else 2, rank), rank)

    samples = (
        Sample(normal(2, 3, 4, 5), eps=0.1),
        Sample(normal(2, 3, 19), eps=1e-9, across_channels=True),
        Sample(normal(2, 3, 4, 5), eps=1e-9, reduction_axes=(2, 3), normalize_variance=False),
    )


@op(1)
class RMS(Op):
    """RMS is in no opset, but OpenVINO's fusions write it into the models that they save."""

    epsilon: float = 0.0
    output_type: DType | None = None
    axis: int = -1

    def dtypes(self, x: DType, gamma: DType | None = None) -> DType:
        common_type(gamma or x, among=FLOATS)
        own = common_type(x, among=FLOATS)
        return self.output_type or own

    def shapes(self, x: Operand, gamma: Operand | None = None) -> Shape:
        axis_of(self.axis, x.rank)
        if gamma is not None:
            require_spreads(gamma.shape, x.shape, "gamma's shape")
        return x.shape

    def reference(self, x: np.ndarray, gamma: np.ndarray | float = 1.0) -> np.ndarray:
        return x / np.sqrt(np.mean(x**2, self.axis, keepdims=True) + self.epsilon) * gamma

    def lower(self, k: Builder, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        scaled = by_root_mean_square(k, x, [axis_of(self.axis, x.rank)], self.epsilon)
        return scaled if gamma is None else k.elementwise(lambda v, gain: v * gain.to(v.type), scaled, gamma)

    samples = (
        Sample(normal(2, 3, 37), normal(37).const(), epsilon=1e-5, differs=_NOT_READ),
        Sample(normal(2, 1031, scale=300), epsilon=0.1, differs=_NOT_READ),
        Sample(normal(2, 5, 3), normal(5, 1), epsilon=1e-6, axis=1, output_type=DType.f16, differs=_NOT_READ),
    )


@op(1)
class NormalizeL2(_OverAxes):
    eps: float = 0.0
    eps_mode: Literal["add", "max"] = "add"

    cast_inputs = ((1, DType.i64),)

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        if not axes.size:
            return x != 0
        total = np.sum(x**2, normalise_axes(axes, x.ndim), keepdims=True)
        return x / np.sqrt(total + self.eps if self.eps_mode == "add" else np.maximum(total, self.eps))

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        if axes.is_empty:
            return k.convert(x, DType.boolean)
        total = k.reduce_axes("sum", squares(k, x), normalise_axes(axes.ints(), x.rank))
        return _divide(k, x, total, lambda power: fn.sqrt(fn.binary(Opcode(self.eps_mode), power, self.eps)))

    samples = (
        Sample(normal(2, 5, 3, 4), fixed([1]), eps=0.1, eps_mode="add"),
        Sample(normal(2, 3, 19), fixed([-1, 1]), eps=1e-8, eps_mode="max"),
        Sample(normal(19, 2), fixed([1]), eps=1.5, eps_mode="max"),
        Sample(given([-2, 0, 3]), NO_AXES, eps=0.1, eps_mode="add", differs="with no axes it keeps the sign"),
    )


@op(1)
class GRN(Op):
    bias: float = 1.0

    promoted_inputs = (0,)

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand) -> Shape:
        _count_channels(x)
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.sum(x**2, 1, keepdims=True) + self.bias)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return _divide(k, x, k.reduce_axes("sum", squares(k, x), [1]), lambda power: fn.sqrt(power + self.bias))

    samples = (Sample(normal(2, 5, 3, 7), bias=0.1), Sample(normal(3, 19), bias=1e-6))


@op(1)
class LRN(_OverAxes):
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 0.0
    size: int

    choices = "As in OpenVINO, a window of an even size reaches (size - 1) // 2 elements to each side, not size // 2."

    def validate(self) -> None:
        require(self.size >= 1, f"size must be positive, not {self.size}")

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        total, chosen = x**2, normalise_axes(axes, x.ndim)
        for axis in chosen:
            window = np.ones(2 * min((self.size - 1) // 2, x.shape[axis]) + 1)
            total = scipy.ndimage.correlate1d(total, window, axis, mode="constant")
        return x / (self.bias + self.alpha / np.float64(self.size) ** len(chosen) * total) ** self.beta

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        total, gain = squares(k, x), self.alpha
        for axis in normalise_axes(axes.ints(), x.rank):
            total = self._sum_windows(k, total, axis)
            gain /= self.size
        exponent = fn.as_expr(self.beta, x.scalar)
        return k.elementwise(lambda v, power: v / real_power(self.bias + gain * power, exponent), x, total)

    def _sum_windows(self, k: Builder, x: Tensor, axis: int) -> Tensor:
        reach = least((self.size - 1) // 2, x.shape[axis])

        def neighbour(i: Index, r: Index) -> Expr:
            position = i[axis] + r[0] - reach
            return x.at(*placed(i, [axis], [position]), where=fn.inside(position, x.shape[axis]))

        return k.map(x.shape, lambda i: k.reduce("sum", [2 * reach + 1], lambda r: neighbour(i, r)))

    samples = (
        Sample(normal(2, 7, 3, 4), fixed([1]), alpha=0.9, beta=0.75, bias=1.0, size=5),
        Sample(normal(2, 2, 5, 6), fixed([2, 3]), alpha=2.0, beta=0.5, bias=0.0, size=3),
        Sample(normal(1, 6, 2, 2), fixed([1]), alpha=1.0, beta=1.0, bias=1.0, size=4),
        Sample(normal(2, 3), fixed([-1]), alpha=1e9, beta=1.0, bias=1.0, size=2**40 + 1, differs="it takes only 4-D"),
    )


@op(12)
class GroupNormalization(Op):
    num_groups: int
    epsilon: float = 0.0

    promoted_inputs = (0, 1, 2)

    def validate(self) -> None:
        require(self.num_groups >= 1, f"num_groups must be positive, not {self.num_groups}")

    def dtypes(self, *operands: DType) -> DType:
        return common_type(*operands, among=FLOATS)

    def shapes(self, x: Operand, scale: Operand, bias: Operand) -> Shape:
        channels = _count_channels(x, scale=scale, bias=bias)
        require(channels % self.num_groups == 0, f"{channels} channels do not split into {self.num_groups} groups")
        return x.shape

    def reference(self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        standard = _standardise(x.reshape(len(x), self.num_groups, -1), (2,), self.epsilon).reshape(x.shape)
        return np.moveaxis(np.moveaxis(standard, 1, -1) * scale + bias, -1, 1)

    def lower(self, k: Builder, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        grouped = k.reshape(x, (x.shape[0], self.num_groups, x.shape[1] // self.num_groups, *x.shape[2:]))
        axes = range(2, grouped.rank)
        standard = k.reshape(by_root_mean_square(k, _subtract_mean(k, grouped, axes), axes, self.epsilon), x.shape)
        return k.map(x.shape, lambda i: fn.fma(standard.at(*i), scale.at(i[1]), bias.at(i[1])))

    samples = (
        Sample(normal(2, 6, 3, 5), normal(6).const(), normal(6).const(), num_groups=3, epsilon=1e-5),
        Sample(normal(3, 8), normal(8), normal(8), num_groups=1, epsilon=0.1),
    )


@op(1, 5)
class BatchNormInference(Op):
    epsilon: float = 0.0

    choices = Choice(
        "Version 1 also takes its inputs as OpenVINO writes them: gamma and beta before the data.", When.VERSION_1
    )

    def dtypes(self, *operands: DType) -> DType:
        return common_type(*operands, among=FLOATS)

    def shapes(self, first: Operand, second: Operand, third: Operand, mean: Operand, variance: Operand) -> Shape:
        x, gamma, beta = self._order_inputs(first, second, third)
        _count_channels(x, gamma=gamma, beta=beta, mean=mean, variance=variance)
        return x.shape

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        (x, gamma, beta), (middle, variance) = self._order_inputs(*operands[:3]), operands[3:]
        return np.moveaxis((np.moveaxis(x, 1, -1) - middle) / np.sqrt(variance + self.epsilon) * gamma + beta, -1, 1)

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        (x, gamma, beta), (middle, variance) = self._order_inputs(*operands[:3]), operands[3:]
        gain = k.elementwise(lambda g, v: g / fn.sqrt(v + self.epsilon), gamma, variance)
        return k.map(x.shape, lambda i: fn.fma(x.at(*i) - middle.at(i[1]), gain.at(i[1]), beta.at(i[1])))

    def _order_inputs(self, first: Shaped, second: Shaped, third: Shaped) -> tuple[Shaped, Shaped, Shaped]:
        return (third, first, second) if self.version == 1 and len(first.shape) == 1 else (first, second, third)

    samples = (
        Sample(normal(2, 3, 4, 5), *[normal(3).const()] * 3, uniform(0, 2, 3).const(), epsilon=1e-5, versions=[5]),
        Sample(normal(19), normal(19), normal(2, 19), normal(19), uniform(0, 2, 19), epsilon=0.1, versions=[1]),
    )


def _count_channels(x: Operand, **per_channel: Operand) -> Dim:
    require(x.rank >= 2, f"the data must have a batch and a channel axis, but has the shape {list(x.shape)}")
    for name, values in per_channel.items():
        same_shape(values.shape, x.shape[1:2], f"the shape of {name} and the channel count")
    return x.shape[1]
