"""Special functions, which IR has no layers for. Each is computed in f64 from a series, a recurrence or an integral."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.control import loop
from twinfer.runtime.pytorch.registry import decomposes, translates

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""These are the Bernoulli numbers of index 2, 4, 6 and so on."""
_LARGE = 10
"""From here on, the series in Bernoulli numbers are exact to about 15 digits."""


def _define(name: str, function: Callable[..., Tensor]) -> None:
    translates(name)(lambda b, out, x: function(x.double()))


def _sum_powers(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _scaled_erfc(x: Tensor) -> Tensor:
    """From 2 on, where 1 - erf(x) cancels, this takes Laplace's continued fraction."""
    far = fraction = x.clamp(min=2)
    for n in range(32, 0, -1):
        fraction = far + n / 2 / fraction
    return torch.where(x < 2, (x * x).exp() * (1 - x.erf()), 1 / (math.sqrt(math.pi) * fraction))


def _normal_quantile(p: Tensor) -> Tensor:
    """Far in the tail 2p - 1 loses p, so there this solves p = density(x) / (x + 1 / (x + 2 / (x + ...)))."""
    squared = -2 * (p * math.sqrt(2 * math.pi)).log()
    x = squared.sqrt()
    for _ in range(6):
        x = (squared - 2 * (x + 1 / (x + 2 / (x + 3 / (x + 4 / (x + 5 / x))))).log()).sqrt()
    return torch.where((p > 0) & (p < 1e-9), -x, math.sqrt(2) * (2 * p - 1).erfinv())


def _list_steps(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, x + 1 and so on along a new axis, which of them are still small, and the first that is not."""
    steps = x[..., None] + torch.arange(_LARGE)
    is_small = steps < _LARGE
    return steps, is_small, x + is_small.sum(-1)


def _log_gamma(x: Tensor) -> Tensor:
    """Take Stirling's series, after reflecting a negative argument and raising a small one."""
    steps, is_small, z = _list_steps(torch.where(x < 0, 1 - x, x))
    series = _sum_powers([c / (2 * k * (2 * k - 1)) for k, c in enumerate(_BERNOULLI, 1)], 1 / (z * z)) / z
    right = (
        (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - torch.where(is_small, steps, 1).prod(-1).log()
    )
    left = (math.pi / (math.pi * (x - x.round())).sin().abs()).log() - right
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, left, right)).where(x != 0, math.inf)


def _digamma(x: Tensor) -> Tensor:
    steps, is_small, z = _list_steps(torch.where(x < 0, 1 - x, x))
    series = _sum_powers([c / (2 * k) for k, c in enumerate(_BERNOULLI, 1)], 1 / (z * z)) / (z * z)
    right = z.log() - 0.5 / z - series - torch.where(is_small, 1 / steps, 0).sum(-1)
    left = torch.where(x == x.floor(), math.nan, right - math.pi / (math.pi * (x - x.round())).tan())
    return torch.where(x == 0, -1 / x, torch.where(x < 0, left, right))


def _sum_zeta(s: Tensor, q: Tensor) -> Tensor:
    """Return Hurwitz's zeta function of a positive q, by the Euler-Maclaurin formula."""
    z = q + _LARGE
    total = ((q[..., None] + torch.arange(_LARGE)) ** -s[..., None]).sum(-1) + z ** (1 - s) / (s - 1) + z**-s / 2
    term = s * z ** (-s - 1)
    for k, c in enumerate(_BERNOULLI, 1):
        total, term = total + c / math.factorial(2 * k) * term, term * (s + 2 * k - 1) * (s + 2 * k) / (z * z)
    return total


@translates("special_zeta")
def zeta(b: Builder, out: Tensor, s: Any, q: Any) -> Tensor:
    s, q = (b.lift(x, out.dtype).double() for x in (s, q))
    # The terms of a negative q that lie below zero are, but for their sign, a difference of two more such sums.
    rest = q - q.floor()
    starts = torch.stack([torch.where(q > 0, q, rest), 1 - rest, 1 - q], -1)
    above, first, last = _sum_zeta(s[..., None], starts).unbind(-1)
    negative = torch.where(s == s.floor(), above + (1 - 2 * (s % 2)) * (first - last), math.nan)
    result = torch.where(q > 0, above, torch.where(q == q.floor(), math.inf, negative))
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, result))


@decomposes("polygamma")
def polygamma(n: int, x: Tensor) -> Tensor:
    return torch.special.zeta(n + 1, x.double()) * (-1.0) ** (n + 1) * math.factorial(n) if n else x.digamma()


def _incomplete_gamma(is_upper: bool, b: Builder, out: Tensor, a: Tensor, x: Tensor) -> Tensor:
    """Below a + 1 take the lower function's series, and above it the upper one's continued fraction."""
    a, x = torch.broadcast_tensors(a.double(), x.double())
    is_low, one = x < a + 1, torch.ones_like(x)

    def step(n: Tensor, term: Tensor, total: Tensor, c: Tensor, d: Tensor, fraction: Tensor) -> list[Tensor]:
        term, above, below = term * x / (a + n), n * (a - n), x + 2 * n + 1 - a
        c, d = below + above / c, 1 / (below + above * d)
        return [n + 1, term, total + term, c, d, fraction * c * d]

    def goes_on(n: Tensor, term: Tensor, total: Tensor, c: Tensor, d: Tensor, _: Tensor) -> Tensor:
        change = torch.where(is_low, term / total, c * d - 1).abs()
        return ((change > 1e-14) & (a > 0) & (x > 0)).any() & (n < 100_000)

    start = 1 / (x + 1 - a)
    _, _, total, _, _, fraction = loop(b, goes_on, step, [x.new_ones(()), one, one, one * math.inf, start, start])
    near = (a * x.log() - x - a.lgamma()).exp() * torch.where(is_low, total / a, fraction)
    result = torch.where(is_low != is_upper, near, 1 - near)
    is_none, is_all = (x == 0) | a.isinf(), (a == 0) | x.isinf()
    result = torch.where(is_none, float(is_upper), torch.where(is_all, float(not is_upper), result))
    return torch.where((a >= 0) & (x >= 0) & ~(is_none & is_all & (a == x)), result, math.nan)


def _list_angles() -> Tensor:
    """The midpoint rule is exact to the last digit for the smooth, periodic integrands of Bessel's functions."""
    return (torch.arange(32).double() + 0.5) * (math.pi / 32)


def _integrate_hankel(order: float, x: Tensor, twist: Callable[[Tensor], Tensor]) -> Tensor:
    """Return Hankel's integral of exp(-u) u^(order - 1/2) twist(u / 2x), over Γ(order + 1/2) sqrt(x)."""
    u = (torch.arange(560).double() * 0.25 - 136).exp()
    weights = (-u).exp() * u ** (order + 0.5) * (0.25 / math.gamma(order + 0.5))
    return (weights * twist(u / (2 * x[..., None]))).sum(-1) / x.sqrt()


def _scaled_bessel_k(order: float, x: Tensor) -> Tensor:
    value = math.sqrt(math.pi / 2) * _integrate_hankel(order, x, lambda t: (1 + t) ** (order - 0.5))
    return torch.where(x == 0, math.inf, value)


def _scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    size, angles = x.abs(), _list_angles()
    near = ((size[..., None] * (angles.cos() - 1)).exp() * angles.sin() ** (2 * order)).mean(-1) * size**order
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 10)]
    far = _sum_powers([math.prod(factors[:k]) for k in range(10)], 1 / size) / (2 * math.pi * size).sqrt()
    return torch.where(size < 50, near, far) * x.sign() ** order


def _oscillate(order: float, x: Tensor, phase: float) -> Tensor:
    """Return J cos(phase) - Y sin(phase), of Bessel's functions of the first and the second kind."""
    angle = (x - order * math.pi / 2 - math.pi / 4 + phase)[..., None]

    def twist(t: Tensor) -> Tensor:
        return (1 + t * t) ** (order / 2 - 0.25) * (angle + (order - 0.5) * t.atan()).cos()

    return math.sqrt(2 / math.pi) * _integrate_hankel(order, x, twist)


def _bessel_j(order: int, x: Tensor) -> Tensor:
    angles = _list_angles()
    near = ((x[..., None] * angles.cos()).cos() * angles.sin() ** (2 * order)).mean(-1) * x**order
    return torch.where(x.abs() < 20, near, _oscillate(order, x.abs(), 0) * x.sign() ** order)


def _bessel_y(order: int, x: Tensor) -> Tensor:
    return torch.where(x == 0, -math.inf, _oscillate(order, x, -math.pi / 2))


def _airy(x: Tensor) -> Tensor:
    z = 2 / 3 * x.abs() ** 1.5
    far = torch.where(x > 0, _scaled_bessel_k(1 / 3, z) * (-z).exp() / math.pi, _oscillate(1 / 3, z, math.pi / 6))
    near = 1 / (3 ** (2 / 3) * math.gamma(2 / 3)) - x / (3 ** (1 / 3) * math.gamma(1 / 3))
    return torch.where(x.abs() < 1e-5, near, far * (x.abs() / 3).sqrt())


def _grow_bessel_i(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel_i(order, x) * x.abs().exp()


def _shrink_bessel_k(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel_k(order, x) * (-x).exp()


_define("erfc", lambda x: torch.where(x < 2, 1 - x.erf(), (-x * x).exp() * _scaled_erfc(x)))
_define("special_erfcx", _scaled_erfc)
_define("special_ndtri", _normal_quantile)
_define("lgamma", _log_gamma)
_define("digamma", _digamma)
_define("i0", partial(_grow_bessel_i, 0))
_define("special_i1", partial(_grow_bessel_i, 1))
_define("special_airy_ai", _airy)
_define("special_spherical_bessel_j0", lambda x: torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x)))
for _order in (0, 1):
    _define(f"special_i{_order}e", partial(_scaled_bessel_i, _order))
    _define(f"special_modified_bessel_i{_order}", partial(_grow_bessel_i, _order))
    _define(f"special_modified_bessel_k{_order}", partial(_shrink_bessel_k, _order))
    _define(f"special_scaled_modified_bessel_k{_order}", partial(_scaled_bessel_k, _order))
    _define(f"special_bessel_j{_order}", partial(_bessel_j, _order))
    _define(f"special_bessel_y{_order}", partial(_bessel_y, _order))
translates("igamma")(partial(_incomplete_gamma, False))
translates("igammac")(partial(_incomplete_gamma, True))
