"""Elementary functions and activations of real numbers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, widen
from twinfer.runtime.pytorch.registry import decomposes, translates


def _apply(layer: str, b: Builder, out: Tensor, x: Tensor) -> Value:
    return b.layer(layer, b.read(x, out.dtype))


for _layer in (
    *("Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh"),
    *("Asinh", "Acosh", "Atanh", "Erf", "ErfInv", "Sigmoid", "Relu", "Mish"),
):
    translates(_layer.lower())(partial(_apply, _layer))
for _name, _layer in {"silu": "Swish", "hardswish": "HSwish", "hardsigmoid": "HSigmoid"}.items():
    translates(_name)(partial(_apply, _layer))


@translates("rsqrt")
def reciprocal_root(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    return x.to(widen(out.dtype)).sqrt().reciprocal()


@translates("log2", kind="any")
def log2(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    return x.to(widen(out.dtype)).log() / math.log(2)


@translates("log10", kind="any")
def log10(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    return x.to(widen(out.dtype)).log() / math.log(10)


@translates("exp2", kind="any")
def exp2(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    return torch.pow(2, x.to(widen(out.dtype)))


@translates("log1p")
def log1p(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    """Near zero, 1 + x would lose the digits of x. This form has no terms that a simplifier could cancel."""
    x = x.to(widen(out.dtype))
    near = torch.where(x.abs() < 1e-18, x, 2 * (x / (2 + x)).atanh())
    return torch.where(x.abs() < 0.5, near, (1 + x).log())


@translates("expm1")
def expm1(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    x = x.to(widen(out.dtype))
    half = (x / 2).tanh()
    near = torch.where(x.abs() < 1e-18, x, 2 * half / (1 - half))
    return torch.where(x.abs() < 0.5, near, x.exp() - 1)


@translates("atan2")
def atan2(b: Builder, out: Tensor, y: Tensor, x: Tensor) -> Tensor:
    y, x = y.to(widen(out.dtype)), x.to(widen(out.dtype))
    slope = torch.where(y.isinf() & x.isinf(), 1, torch.where((y == 0) & (x == 0), 0, (y / x).abs()))
    return torch.where(x.signbit(), math.pi - slope.atan(), slope.atan()).copysign(y)


@translates("hypot")
def hypot(b: Builder, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x, y = x.to(widen(out.dtype)).abs(), y.to(widen(out.dtype)).abs()
    large, small = torch.maximum(x, y), torch.minimum(x, y)
    ratio = torch.where(large == 0, 0, small / large)
    return torch.where(x.isinf() | y.isinf(), math.inf, large * (1 + ratio * ratio).sqrt())


@translates("angle")
def angle(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    x = x.to(out.dtype)
    return torch.where(x.isnan(), x, (x < 0).to(out.dtype) * math.pi)


@translates("gelu")
def gelu(b: Builder, out: Tensor, x: Tensor, approximate: str = "none") -> Value:
    return b.layer("Gelu", x, approximation_mode="tanh" if approximate == "tanh" else "erf")


@translates("elu")
def elu(b: Builder, out: Tensor, x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return b.layer("Elu", x, alpha=float(alpha)) if scale == input_scale == 1 else NotImplemented


@translates("leaky_relu")
def leaky_relu(b: Builder, out: Tensor, x: Tensor, slope: Any = 0.01) -> Value:
    return b.layer("PRelu", x, b.read(slope, x.dtype)) if x.ndim else NotImplemented


@decomposes("hardtanh")
def hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    return x.clamp(low, high) if x.is_floating_point() else x.clamp(int(low), int(high))
