"""Complex numbers, element by element, in terms of their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.aliases import Pair
from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.registry import FAKES, LINEAR, decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same

Parts = tuple[Tensor, Tensor]

# A traced tensor holds its values as they read, so it needs no bit that says to conjugate or negate them.
FAKES.update(dict.fromkeys(("_conj.default", "_neg_view.default"), torch.ops.aten.alias))
LINEAR.update({"neg": (0,), "_neg_view": (0,), "where.self": (1, 2), "col2im": (0,), "im2col": (0,)})


@translates("complex")
def join(b: Builder, out: Tensor, real: Tensor, imag: Tensor) -> Pair:
    return Pair(b.read(real.expand(out.shape)), b.read(imag.expand(out.shape)))


@decomposes("polar")
def join_polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(size * angle.cos(), size * angle.sin())


@translates("view_as_complex")
def view_as_complex(b: Builder, out: Tensor, x: Tensor) -> Pair:
    return b.unpack(b.read(x), out.ndim)


@translates("view_as_real", kind="complex")
def view_as_real(b: Builder, out: Tensor, z: Tensor) -> Value:
    return b.pack(z)


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _add(combine: Callable[..., Tensor], b: Builder, out: Tensor, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    y = y if is_same(alpha, 1) else b.lift(y, out.dtype) * alpha
    return torch.complex(*map(combine, b.split(x, out.dtype), b.split(y, out.dtype)))


translates("add", kind="complex")(partial(_add, torch.add))
translates("sub", kind="complex")(partial(_add, torch.sub))


@translates("mul", kind="complex")
def multiply(b: Builder, out: Tensor, x: Any, y: Any) -> Tensor:
    x, y = (x, y) if _is_complex(x) else (y, x)
    (p, q), (r, s) = b.split(x, out.dtype), b.split(y, out.dtype)
    return torch.complex(p * r - q * s, p * s + q * r) if _is_complex(y) else torch.complex(p * r, q * r)


@translates("div", kind="complex")
def divide(b: Builder, out: Tensor, x: Any, y: Any, **_: Any) -> Tensor:
    (p, q), (r, s) = b.split(x, out.dtype), b.split(y, out.dtype)
    if not _is_complex(y):
        return torch.complex(p / r, q / r)
    # The divisor is scaled to about 1, so that its square cannot overflow.
    scale = torch.maximum(r.abs(), s.abs())
    r, s = torch.where(scale == 0, 1, r / scale), torch.where(scale == 0, 0, s / scale)
    size = (r * r + s * s) * scale
    return torch.complex((p * r + q * s) / size, (q * r - p * s) / size)


@translates("pow", kind="complex")
def power(b: Builder, out: Tensor, base: Any, exponent: Any) -> Tensor:
    base = b.lift(base, out.dtype)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return math.prod([base] * int(exponent - 1), start=base)
    exponent = b.lift(exponent, out.dtype)
    result = torch.where((base == 0) & (exponent.real > 0), 0, (base.log() * exponent).exp())
    return torch.where(exponent == 0, 1, result)


@translates("eq", kind="complex")
def equal(b: Builder, out: Tensor, x: Any, y: Any) -> Tensor:
    dtype = torch.result_type(x, y)
    return torch.logical_and(*map(torch.eq, b.split(x, dtype), b.split(y, dtype)))


def _connect(connective: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return connective(*(x.bool() for x in operands))


for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    decomposes(_name, kind="complex")(partial(_connect, getattr(torch, _name)))


def _root(x: Tensor, y: Tensor) -> Parts:
    large = (x.abs() / 2 + torch.hypot(x, y) / 2).sqrt()
    small = torch.where(large == 0, 0, y.abs() / (2 * large))
    return torch.where(x >= 0, large, small), torch.where(x >= 0, small, large).copysign(y)


def _exponential(x: Tensor, y: Tensor) -> Parts:
    return x.exp() * y.cos(), torch.where(y == 0, y, x.exp() * y.sin())


def _log1p(x: Tensor, y: Tensor) -> Parts:
    near = (x * (2 + x) + y * y).log1p() / 2
    return torch.where(torch.hypot(x, y) < 0.5, near, torch.hypot(1 + x, y).log()), torch.atan2(y, 1 + x)


def _tanh(x: Tensor, y: Tensor) -> Parts:
    t, s = x.tanh(), y.tan()
    size = 1 + (t * s) ** 2
    return t * (1 + s * s) / size, s / x.cosh() ** 2 / size


# The inverse functions follow Kahan's "Branch cuts for complex elementary functions", which respects signed zeros.
def _asin(x: Tensor, y: Tensor) -> Parts:
    (p, q), (r, s) = _root(1 - x, -y), _root(1 + x, y)
    return torch.atan2(x, p * r - q * s), (p * s - q * r).asinh()


def _acos(x: Tensor, y: Tensor) -> Parts:
    (p, q), (r, s) = _root(1 - x, -y), _root(1 + x, y)
    return 2 * torch.atan2(p, r), (r * q - s * p).asinh()


def _acosh(x: Tensor, y: Tensor) -> Parts:
    (p, q), (r, s) = _root(x - 1, y), _root(x + 1, y)
    return (p * r + q * s).asinh(), 2 * torch.atan2(q, r)


def _atanh(x: Tensor, y: Tensor) -> Parts:
    size = (4 * x.abs() / ((1 - x.abs()) ** 2 + y * y)).log1p() / 4
    return size.copysign(x), torch.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2


def _turn(function: Callable[[Tensor, Tensor], Parts], x: Tensor, y: Tensor) -> Parts:
    """Return f(iz) / i, which takes a circular function to its hyperbolic twin and back."""
    real, imag = function(-y, x)
    return imag, -real


def _apply(function: Callable[[Tensor, Tensor], Any], b: Builder, out: Tensor, z: Tensor) -> Tensor:
    result = function(*b.split(z))
    return torch.complex(*result) if isinstance(result, tuple) else result


_OF_PARTS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "real": lambda x, y: x,
    "imag": lambda x, y: y,
    **dict.fromkeys(("_conj", "conj_physical", "_conj_physical"), lambda x, y: (x, -y)),
    "abs": torch.hypot,
    "angle": lambda x, y: torch.atan2(y, x),
    "isnan": lambda x, y: x.isnan() | y.isnan(),
    "isinf": lambda x, y: x.isinf() | y.isinf(),
    "sqrt": _root,
    "exp": _exponential,
    "expm1": lambda x, y: (x.expm1() * y.cos() - 2 * (y / 2).sin() ** 2, _exponential(x, y)[1]),
    "log": lambda x, y: (torch.hypot(x, y).log(), torch.atan2(y, x)),
    "log1p": _log1p,
    "sin": lambda x, y: (x.sin() * y.cosh(), x.cos() * y.sinh()),
    "cos": lambda x, y: (x.cos() * y.cosh(), -x.sin() * y.sinh()),
    "sinh": lambda x, y: (x.sinh() * y.cos(), x.cosh() * y.sin()),
    "cosh": lambda x, y: (x.cosh() * y.cos(), x.sinh() * y.sin()),
    "tanh": _tanh,
    "tan": partial(_turn, _tanh),
    "atanh": _atanh,
    "atan": partial(_turn, _atanh),
    "asin": _asin,
    "asinh": partial(_turn, _asin),
    "acos": _acos,
    "acosh": _acosh,
}
for _name, _function in _OF_PARTS.items():
    translates(_name, kind="complex")(partial(_apply, _function))

decomposes("ne", kind="complex")(lambda x, y: ~(x == y))
decomposes("reciprocal", kind="complex")(lambda z: z.new_ones(()) / z)
decomposes("rsqrt", kind="complex")(lambda z: z.sqrt().reciprocal())
decomposes("sigmoid", kind="complex")(lambda z: (1 + (-z).exp()).reciprocal())
