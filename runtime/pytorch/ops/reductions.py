"""Reductions, and scans along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, along, as_number, find_axes, find_axis, widen
from twinfer.runtime.pytorch.registry import LINEAR, decomposes, translates
from twinfer.runtime.pytorch.sizes import get_fixed

_LONGEST_SCAN = 2**31

LINEAR.update(dict.fromkeys(("sum", "mean", "cumsum"), (0,)))


def _reduce(layer: str, b: Builder, out: Tensor, x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Value:
    value, axes = b.read(x, out.dtype), find_axes(dims, x)
    if out.dtype is torch.bool:
        layer = "ReduceLogicalAnd" if layer in ("ReduceProd", "ReduceMin") else "ReduceLogicalOr"
    return b.layer(layer, value, axes, keep_dims=keepdim) if axes else value


for _layer, _names in {
    "ReduceSum": ["sum"],
    "ReduceMean": ["mean"],
    "ReduceProd": ["prod"],
    "ReduceMax": ["amax", "max.default"],
    "ReduceMin": ["amin", "min.default"],
}.items():
    translates(*_names)(partial(_reduce, _layer))


def _test(layer: str, b: Builder, out: Tensor, x: Tensor, dims: Any = None, keepdim: bool = False) -> Any:
    """Unlike the other reductions, these cover no dimension if they are given an empty list."""
    axes = [] if dims == [] else find_axes(dims, x)
    return b.layer(layer, x.bool(), axes, keep_dims=keepdim) if axes else x.bool()


translates("any", kind="any")(partial(_test, "ReduceLogicalOr"))
translates("all", kind="any")(partial(_test, "ReduceLogicalAnd"))


@decomposes("var.correction", kind="any")
def variance(x: Tensor, dims: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    axes, x = find_axes(dims, x), x.to(widen(x.dtype))
    centred = x - x.mean(axes, keepdim=True)
    squares = (centred * centred.conj()).real.sum(axes, keepdim=keepdim)
    return squares / torch.sym_max(
        math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction), 0
    )


@decomposes("linalg_vector_norm", kind="any")
def vector_norm(x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    sizes = x.to(widen(dtype or x.dtype)).abs()
    if math.isinf(order):
        return (sizes.amax if order > 0 else sizes.amin)(find_axes(dims, x), keepdim)
    total = (sizes**order if order else sizes != 0).sum(find_axes(dims, x), keepdim)
    return total ** (1 / order) if order else total


@decomposes("prims.var", kind="any")
def primitive_variance(x: Tensor, dims: Any, correction: Any = 1, **_: Any) -> Tensor:
    return variance(x, dims, correction)


@decomposes("prims.sum", kind="any")
def primitive_sum(x: Tensor, dims: Sequence[int], **_: Any) -> Tensor:
    return x.sum(dims) if dims else x


def _normalise(layer: str, b: Builder, out: Tensor, x: Tensor, dim: int, _: bool) -> Value:
    if x.ndim:
        return b.layer(layer, b.read(x, out.dtype), axis=find_axis(dim, x))
    return b.reshape(b.layer(layer, b.reshape(x, [1]), axis=0), ())


translates("_softmax")(partial(_normalise, "Softmax"))
translates("_log_softmax")(partial(_normalise, "LogSoftmax"))


@translates("cumsum")
def cumulative_sum(b: Builder, out: Tensor, x: Tensor, dim: int, **_: Any) -> Value:
    value = b.read(x, out.dtype)
    return (
        b.layer("CumSum", b.read(value, torch.int64 if out.dtype is torch.bool else None), find_axis(dim, x))
        if x.ndim
        else value
    )


def scan(combine: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
    """Accumulate along an axis by doubling: each round combines every element with the one that is twice as far back.

    `combine` takes the earlier elements of all tensors, and then the later ones.
    """
    first = tensors[0]
    if not first.ndim:
        return tensors
    axis, length = find_axis(dim, first), first.shape[dim]
    longest = get_fixed(length)
    if longest is None:
        longest = min(length.node.shape_env.bound_sympy(length.node.expr).upper, _LONGEST_SCAN)
    positions = torch.arange(length)
    for doubling in range(max(int(longest) - 1, 0).bit_length()):
        back = positions - 2**doubling
        combined = combine(*(x.index_select(axis, back.clamp(min=0)) for x in tensors), *tensors)
        exists = along(back >= 0, axis, first.ndim)
        tensors = [torch.where(exists, new, old) for new, old in zip(combined, tensors, strict=True)]
    return tensors


@translates("cumprod", kind="any")
def cumulative_product(b: Builder, out: Tensor, x: Tensor, dim: int, **_: Any) -> Tensor:
    return scan(lambda early, late: [early * late], [x.to(out.dtype).to(widen(out.dtype))], dim)[0]


@translates("prod", kind="complex")
def complex_product(
    b: Builder, out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False, **_: Any
) -> Tensor:
    rows = x.flatten() if dim is None or not x.ndim else x.movedim(dim, -1)
    rows = torch.constant_pad_nd(rows.to(out.dtype), [1, 0], 1)
    return rows.cumprod(-1)[..., -1].view(out.shape)


@decomposes("logcumsumexp", "_logcumsumexp")
def cumulative_log_sum(x: Tensor, dim: int) -> Tensor:
    return scan(lambda early, late: [torch.logaddexp(early, late)], [x.to(widen(x.dtype))], dim)[0]


def _accumulate_extreme(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Sequence[Tensor]:
    def combine(early: Tensor, early_place: Tensor, late: Tensor, late_place: Tensor) -> list[Tensor]:
        wins = beats(late, early) | late.isnan()
        return [torch.where(wins, late, early), torch.where(wins, late_place, early_place)]

    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    places = along(torch.arange(x.shape[dim]), find_axis(dim, x), x.ndim).expand(x.shape)
    return scan(combine, [x.to(as_number(x.dtype)), places], dim)


decomposes("cummax.default")(partial(_accumulate_extreme, torch.ge))
decomposes("cummin.default")(partial(_accumulate_extreme, torch.le))
