"""Operators that make a tensor from numbers, or copy one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, widen
from twinfer.runtime.pytorch.registry import translates
from twinfer.runtime.pytorch.sizes import is_same


@translates(
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor", "prims.empty_strided"),
    kind="any",
)
def zeros(b: Builder, out: Tensor, *_: Any, **__: Any) -> None:
    return None


@translates("ones", "ones_like", "new_ones", kind="any")
def ones(b: Builder, out: Tensor, *_: Any, **__: Any) -> Tensor:
    return full(b, out, 1)


@translates("full", "full_like", "new_full", "fill", "scalar_tensor", kind="any")
def full(b: Builder, out: Tensor, *args: Any, **_: Any) -> Tensor:
    return b.lift(args[-1], out.dtype).expand(out.shape)


@translates("arange")
def arange(b: Builder, out: Tensor, *limits: Any, **_: Any) -> Value:
    """Count as many steps as PyTorch does, since Range would round the end in its own way."""
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    dtype = torch.float64 if out.is_floating_point() else torch.int64
    value = b.layer("Range", 0, out.shape[0], 1, output_type=b.read(0).dtype)
    for layer, number, neutral in (("Multiply", step, 1), ("Add", start, 0)):
        if not is_same(number, neutral):
            value = b.layer(layer, b.read(value, dtype), b.read(number, dtype))
    return value


@translates("linspace", kind="any")
def linspace(b: Builder, out: Tensor, start: Any, end: Any, count: Any, **_: Any) -> Tensor:
    """Count from the nearer end, as PyTorch does. For integers, it drops the ends' fractions first."""
    dtype = widen(out.dtype) if out.is_floating_point() or out.is_complex() else torch.float64
    start, end = (b.lift(x, out.dtype).to(dtype) for x in (start, end))
    steps, last = torch.arange(count), b.lift(count - 1, torch.int64)
    step = (end - start) / last.clamp(min=1)
    return torch.where((steps < count // 2) | (last == 0), start + step * steps, end - step * (last - steps))


@translates(
    *("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "prims.convert_element_type", "prims.view_of"),
    "_to_copy",
    kind="any",
)
def keep(b: Builder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return (x != 0) if x.is_complex() and out.dtype is torch.bool else x


@translates("copy", kind="any")
def copy(b: Builder, out: Tensor, target: Tensor, x: Any, *_: Any) -> Tensor:
    x = b.lift(x, out.dtype)
    return (x.reshape(x.shape[x.ndim - out.ndim :]) if x.ndim > out.ndim else x).expand(out.shape)


@translates("_local_scalar_dense")
def item(b: Builder, out: Any, x: Tensor) -> Value:
    return b.reshape(x, ())
