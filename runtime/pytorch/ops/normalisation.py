"""Layer, group and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, widen
from twinfer.runtime.pytorch.registry import translates


def _find_statistics(x: Tensor, axes: Sequence[int], eps: float, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Return the mean and the reciprocal of the deviation, which PyTorch's norms give beside their result."""
    x = x.to(widen(x.dtype))
    return x.mean(axes, keepdim), (x.var(axes, correction=0, keepdim=keepdim) + eps).rsqrt()


@translates("layer_norm")
def layer_norm(
    b: Builder,
    out: Tensor,
    x: Tensor,
    shape: Sequence[Any],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    value = b.layer("MVN", x, list(range(x.ndim - len(shape), x.ndim)), eps=eps)
    for layer, operand in (("Multiply", weight), ("Add", bias)):
        value = value if operand is None else b.layer(layer, value, b.read(operand, x.dtype))
    return value


@translates("native_layer_norm")
def layer_norm_with_statistics(
    b: Builder, out: Sequence[Tensor], x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float
) -> Any:
    axes = range(x.ndim - len(shape), x.ndim)
    return layer_norm(b, out[0], x, shape, weight, bias, eps), *_find_statistics(x, list(axes), eps, True)


def _fill_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scale = x.new_ones(x.shape[1]) if weight is None else weight.to(x.dtype)
    return scale, x.new_zeros(x.shape[1]) if bias is None else bias.to(x.dtype)


@translates("native_group_norm")
def group_norm(
    b: Builder,
    out: Any,
    x: Tensor,
    weight: Any,
    bias: Any,
    batch: Any,
    channels: Any,
    area: Any,
    groups: int,
    eps: float,
) -> Any:
    result = b.layer("GroupNormalization", x, *_fill_affine(x, weight, bias), num_groups=groups, epsilon=eps)
    return result, *_find_statistics(x.reshape(batch, groups, channels // groups * area), [2], eps, False)


@translates("native_batch_norm")
def batch_norm(
    b: Builder, out: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    return NotImplemented if training else stored_batch_norm(b, out, x, weight, bias, mean, variance, *rest)


@translates("_native_batch_norm_legit_no_training")
def stored_batch_norm(
    b: Builder, out: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
) -> Any:
    stored = [None if each is None else b.read_constant(each) for each in (weight, bias, mean, variance)]
    is_stored = all(array is not None for array in stored)
    if is_stored and (folded := _fold_into_convolution(b, x, stored, eps)):
        return folded, None, None
    wide = x.to(widen(x.dtype))
    operands = *_fill_affine(wide, weight, bias), mean.to(wide.dtype), variance.to(wide.dtype)
    return b.layer("BatchNormInference", wide, *operands, epsilon=eps), None, None


def _fold_into_convolution(b: Builder, x: Tensor, stored: Sequence[Any], eps: float) -> Value | None:
    """Scale the filters of the convolution that gives `x`, if there is one, as OpenVINO's converter does."""
    gamma, beta, mean, variance = stored
    node, bias = b.read(x).node, np.zeros(())
    if node.op.type_name == "Add" and (added := b.read_constant(node.inputs[1])) is not None:
        if added.shape != (1, len(mean), *[1] * (x.ndim - 2)):
            return None
        node, bias = node.inputs[0].node, added.reshape(-1)
    if node.op.type_name not in ("Convolution", "GroupConvolution") or x.dtype is not torch.float32:
        return None
    filters = b.read_constant(node.inputs[1])
    channels = () if filters is None else filters.shape[: filters.ndim - x.ndim + 1]
    if filters is None or np.prod(channels) != len(mean):
        return None
    scale = gamma / np.sqrt(variance.astype(np.float64) + eps)
    scaled = b.layers.constant(filters * scale.reshape(*channels, *[1] * (x.ndim - 1)), DType.f32)
    shift = b.layers.constant(((bias - mean) * scale + beta).reshape(1, -1, *[1] * (x.ndim - 2)), DType.f32)
    return b.layer("Add", Value(b.layers.add_for(node, node.inputs[0], scaled)), shift)
