"""Arithmetic, comparisons and logic, element by element. PyTorch's fake result has settled the promotion of types."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, as_number, widen
from twinfer.runtime.pytorch.control import loop
from twinfer.runtime.pytorch.registry import decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same


def _choose_type(out: Tensor, *operands: Any) -> torch.dtype:
    """Return the type to compute in. A number keeps more digits than the half floats that it meets."""
    has_number = not all(isinstance(x, Tensor) and x.dtype is out.dtype for x in operands)
    return widen(out.dtype) if has_number else as_number(out.dtype)


def _combine(layer: str, b: Builder, out: Tensor, *operands: Any, **attributes: Any) -> Value:
    dtype = _choose_type(out, *operands)
    return b.layer(layer, *(b.read(x, dtype) for x in operands), **attributes)


def _add(layer: str, b: Builder, out: Tensor, x: Any, y: Any, alpha: Any = 1) -> Value:
    if not is_same(alpha, 1):
        y = b.layer("Multiply", *(b.read(each, widen(out.dtype)) for each in (y, alpha)))
    return _combine(layer, b, out, x, y)


def _compare(layer: str, b: Builder, out: Tensor, x: Any, y: Any) -> Value:
    dtype = as_number(torch.result_type(x, y))
    return b.layer(layer, b.read(x, dtype), b.read(y, dtype))


def _connect(layer: str, b: Builder, out: Tensor, *operands: Any) -> Value:
    return b.layer(layer, *(b.read(x, torch.bool) for x in operands))


def _mask_bits(kind: str, b: Builder, out: Tensor, *operands: Any) -> Value:
    family = "Logical" if out.dtype is torch.bool else "Bitwise"
    return b.layer(family + kind, *(b.read(x, out.dtype) for x in operands))


def _round(layer: str, b: Builder, out: Tensor, x: Tensor) -> Value:
    return b.layer(layer, x) if x.is_floating_point() else b.read(x)


translates("add")(partial(_add, "Add"))
translates("sub")(partial(_add, "Subtract"))
for _layer, _names in {
    "Multiply": ["mul"],
    "Maximum": ["maximum"],
    "Minimum": ["minimum"],
    "FloorMod": ["remainder"],
    "Mod": ["fmod"],
    "Negative": ["neg", "_neg_view"],
    "Abs": ["abs"],
    "BitwiseLeftShift": ["bitwise_left_shift", "__lshift__"],
    "BitwiseRightShift": ["bitwise_right_shift", "__rshift__"],
}.items():
    translates(*_names)(partial(_combine, _layer))
for _name, _layer in {
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "Less",
    "le": "LessEqual",
    "gt": "Greater",
    "ge": "GreaterEqual",
}.items():
    translates(_name)(partial(_compare, _layer))
for _kind in ("And", "Or", "Xor", "Not"):
    translates(f"logical_{_kind.lower()}")(partial(_connect, f"Logical{_kind}"))
    translates(f"bitwise_{_kind.lower()}")(partial(_mask_bits, _kind))
for _name, _layer in {"floor": "Floor", "ceil": "Ceiling", "round.default": "Round"}.items():
    translates(_name)(partial(_round, _layer))


@translates("div")
def divide(b: Builder, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None or not out.is_floating_point():
        return _combine("Divide", b, out, x, y, m_pythondiv=rounding_mode != "trunc")
    x, y = b.lift(x, widen(out.dtype)), b.lift(y, widen(out.dtype))
    if rounding_mode == "trunc":
        return (x / y).to(out.dtype).trunc()
    # Taking the remainder off first keeps a quotient that rounds up to a whole number from counting as one.
    rest = x.fmod(y)
    whole = ((x - rest) / y).round() - ((rest != 0) & ((rest < 0) != (y < 0))).to(x.dtype)
    return torch.where(y == 0, x / y, whole)


@decomposes("floor_divide")
def floor_divide(x: Tensor, y: Any) -> Tensor:
    return torch.div(x, y, rounding_mode="floor")


@translates("reciprocal")
def reciprocal(b: Builder, out: Tensor, x: Tensor) -> Value:
    return _combine("Divide", b, out, 1, x)


@translates("pow")
def power(b: Builder, out: Tensor, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent == 1:
        return base
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return base.sqrt() if exponent > 0 else base.rsqrt()
    return _combine("Power", b, out, base, exponent)


@translates("sign")
def sign(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x if x.dtype is torch.bool else b.map("Sign", x)
    return torch.where(x.isnan(), 0, b.map("Sign", x))


@decomposes("trunc")
def truncate(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x


@decomposes("round.decimals")
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    wide, scale = x.to(widen(x.dtype)), 10.0 ** abs(decimals)
    return (wide / scale).round() * scale if decimals < 0 else (wide * scale).round() / scale


@translates("where.self")
def where(b: Builder, out: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Value:
    shape = out.shape
    # OpenVINO's Select does not let the condition widen the other two.
    if any(len(each.shape) == len(shape) and all(map(is_same, each.shape, shape)) for each in (x, y)):
        other = b.read(y, out.dtype)
    else:
        other = b.layer("Broadcast", b.read(y, out.dtype), shape)
    return b.layer("Select", b.read(condition, torch.bool), b.read(x, out.dtype), other)


@translates("clamp", "clamp_min")
def clamp(b: Builder, out: Tensor, x: Tensor, low: Any = None, high: Any = None) -> Value:
    dtype = as_number(out.dtype)
    value = b.read(x, dtype)
    if out.is_floating_point() and all(isinstance(n, int | float) for n in (low, high)) and low <= high:
        return b.layer("Clamp", value, min=float(low), max=float(high))
    for layer, limit in (("Maximum", low), ("Minimum", high)):
        value = value if limit is None else b.layer(layer, value, b.read(limit, dtype))
    return value


@translates("isnan")
def is_nan(b: Builder, out: Tensor, x: Tensor) -> Value | None:
    return b.layer("IsNaN", x) if x.is_floating_point() else None


@translates("isinf")
def is_infinite(b: Builder, out: Tensor, x: Tensor) -> Value | None:
    return b.layer("IsInf", x) if x.is_floating_point() else None


@decomposes("signbit")
def has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@translates("copysign")
def copy_sign(b: Builder, out: Tensor, x: Tensor, y: Any) -> Tensor:
    size = x.to(out.dtype).abs()
    return torch.where(b.lift(y, out.dtype).signbit(), -size, size)


@decomposes("fmax")
def maximum_of_numbers(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x >= y) | y.isnan(), x, y)


@decomposes("fmin")
def minimum_of_numbers(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x <= y) | y.isnan(), x, y)


@translates("gcd")
def greatest_common_divisor(b: Builder, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    def step(m: Tensor, n: Tensor) -> list[Tensor]:
        return [torch.where(n == 0, m, n), m.fmod(torch.where(n == 0, 1, n))]

    first = torch.broadcast_tensors(x.to(out.dtype).abs(), y.to(out.dtype).abs())
    return loop(b, lambda _, n: n.any(), step, first)[0]


def _find_exponent(size: Tensor) -> Tensor:
    """Return the e for which 2**e <= size < 2**(e + 1), in f64."""
    guess = size.log2().floor()
    return guess - (size < guess.exp2()).double() + (size >= (guess + 1).exp2()).double()


@decomposes("frexp")
def split_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.double()
    exponent = torch.where((wide == 0) | ~wide.isfinite(), 0, _find_exponent(wide.abs()) + 1)
    return wide / (exponent - 1).exp2() / 2, exponent


@translates("nextafter")
def next_after(b: Builder, out: Tensor, x: Tensor, target: Tensor) -> Tensor:
    limits = torch.finfo(out.dtype)
    x, target = x.to(out.dtype).double(), target.to(out.dtype).double()
    size, shrinks = x.abs(), (target > x) != (x > 0)
    unit = _find_exponent(size.clamp(limits.tiny, limits.max)).exp2()
    gap = torch.where(shrinks & (size == unit) & (size > limits.tiny), unit / 2, unit) * limits.eps
    moved = torch.where(size == math.inf, x.sign() * limits.max, torch.where(target > x, x + gap, x - gap))
    return torch.where(x.isnan() | target.isnan(), math.nan, torch.where(x == target, target, moved))
