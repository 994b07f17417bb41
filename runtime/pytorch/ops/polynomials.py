"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.control import loop
from twinfer.runtime.pytorch.registry import translates

_First = Callable[[Tensor], Tensor]
"""It gives the polynomial of degree 1. That of degree 0 is 1."""
_Next = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""It gives the polynomial of degree k + 1, from x, k, and those of degrees k - 1 and k."""


def _evaluate(
    is_shifted: bool, first: _First, following: _Next, b: Builder, out: Tensor, x: Any, degree: Any
) -> Tensor:
    x, degree = (b.lift(each, out.dtype).double().expand(out.shape) for each in (x, degree))
    x, degree = 2 * x - 1 if is_shifted else x, degree.trunc()

    def step(k: Tensor, before: Tensor, last: Tensor) -> list[Tensor]:
        return [k + 1, last, torch.where(k < degree, following(x, k, before, last), last)]

    def goes_on(k: Tensor, _: Tensor, last: Tensor) -> Tensor:
        return ((k < degree) & degree.isfinite() & ~last.isnan()).any()

    result = loop(b, goes_on, step, [x.new_ones(()), torch.ones_like(x), first(x)])[2]
    return torch.where((degree > 0) & degree.isfinite(), result, (degree == 0).double())


_CHEBYSHEV: dict[str, _First] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
_OTHERS: dict[str, tuple[_First, _Next]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * q - k * p)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * q - k * p) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1)),
}
for _kind, _first in _CHEBYSHEV.items():
    for _prefix in ("", "shifted_"):
        _rule = partial(_evaluate, bool(_prefix), _first, lambda x, k, p, q: 2 * x * q - p)
        translates(f"special_{_prefix}chebyshev_polynomial_{_kind}")(_rule)
for _name, _recurrence in _OTHERS.items():
    translates(f"special_{_name}")(partial(_evaluate, False, *_recurrence))
