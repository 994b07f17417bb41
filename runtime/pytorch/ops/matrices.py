"""Inverses, linear systems, determinants and the exponential of square matrices, computed in double precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.control import loop
from twinfer.runtime.pytorch.registry import decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same

_TAYLOR_TERMS = 14


def _in_double(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


@translates("linalg_inv_ex", kind="any")
def invert(b: Builder, out: Any, x: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """The status is 1 for a singular matrix, where PyTorch's is the number of the pivot that failed."""
    size = x.shape[-1]
    if is_same(x.numel(), 0):
        result = x
    elif x.is_complex():
        real, imag = b.split(x, torch.float64)
        blocks = b.map("Inverse", torch.cat([torch.cat([real, -imag], -1), torch.cat([imag, real], -1)], -2))
        result = torch.complex(blocks[..., :size, :size], blocks[..., size:, :size])
    else:
        result = b.map("Inverse", x.double())
    return result, result.isnan().flatten(-2).any(-1)


def _solve(a: Tensor, y: Tensor, left: bool) -> Tensor:
    inverse = torch.linalg.inv(_in_double(a))
    return inverse @ _in_double(y) if left else _in_double(y) @ inverse


@decomposes("linalg_solve", kind="any")
def solve(a: Tensor, y: Tensor, left: bool = True) -> Tensor:
    is_vector = y.ndim == 1 or (y.ndim == a.ndim - 1 and all(map(is_same, y.shape, a.shape)))
    return _solve(a, y.unsqueeze(-1), left).squeeze(-1) if is_vector else _solve(a, y, left)


@decomposes("linalg_solve_ex", kind="any")
def solve_with_status(a: Tensor, y: Tensor, left: bool = True, **_: Any) -> tuple[Tensor, Tensor]:
    return solve(a, y, left), torch.linalg.inv_ex(a).info


@decomposes("linalg_solve_triangular", kind="any")
def solve_triangular(a: Tensor, y: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    a = a.triu() if upper else a.tril()
    return _solve(torch.where(torch.eye(a.shape[-1], dtype=torch.bool), 1, a) if unitriangular else a, y, left)


@translates("triangular_solve", kind="any")
def solve_and_copy(
    b: Builder, out: Any, y: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    result = solve_triangular(a.mT if transpose else a, y, upper != transpose, True, unitriangular)
    return result, a.expand(out[1].shape)


@decomposes("cholesky_solve", kind="any")
def solve_from_factor(y: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    return invert_from_factor(_in_double(factor), upper) @ _in_double(y)


@decomposes("cholesky_inverse", kind="any")
def invert_from_factor(factor: Tensor, upper: bool = False) -> Tensor:
    inverse = torch.linalg.inv(_in_double(factor.triu().mH if upper else factor.tril()))
    return inverse.mH @ inverse


@translates("linalg_slogdet", kind="any")
def sign_and_log_determinant(b: Builder, out: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Eliminate one column in each step, with the row that has the largest element there."""
    x, rows = _in_double(x), torch.arange(x.shape[-1])
    if is_same(x.numel(), 0):
        return x.new_ones(x.shape[:-2]), x.real.new_zeros(x.shape[:-2])

    def step(k: Tensor, a: Tensor, sign: Tensor, size: Tensor) -> list[Tensor]:
        best = torch.where(rows >= k, a.index_select(-1, k).squeeze(-1).abs(), -1).argmax(-1, keepdim=True)
        order = torch.where(rows == k, best, torch.where(rows == best, k, rows))
        a = a.gather(-2, order[..., None].expand(a.shape))
        row = a.index_select(-2, k)
        pivot = row.index_select(-1, k)
        shares = torch.where((rows > k)[:, None] & (pivot != 0), a.index_select(-1, k) / pivot, 0)
        pivot = pivot[..., 0, 0]
        return [
            k + 1,
            a - shares * row,
            torch.where(best[..., 0] == k[0], sign, -sign) * pivot.sgn(),
            size + pivot.abs().log(),
        ]

    first = [rows.new_zeros(1), x, x.new_ones(x.shape[:-2]), x.real.new_zeros(x.shape[:-2])]
    _, _, sign, size = loop(b, lambda k, *_: k[0] < x.shape[-1], step, first)
    return sign, size


@decomposes("linalg_det", kind="any")
def determinant(x: Tensor) -> Tensor:
    sign, size = torch.linalg.slogdet(_in_double(x))
    return sign * size.exp()


@decomposes("logdet", kind="any")
def log_determinant(x: Tensor) -> Tensor:
    sign, size = torch.linalg.slogdet(x)
    return sign.log() + size


@translates("linalg_matrix_exp", kind="any")
def exponential(b: Builder, out: Tensor, x: Tensor) -> Tensor:
    """Halve the matrix until Taylor's series is exact, and square the result as often."""
    x = _in_double(x)
    halvings = (x.abs().sum(-1, keepdim=True).amax(-2, keepdim=True).log2().ceil() + 1).clamp(0, 1100)
    small, identity = x / halvings.exp2(), torch.eye(x.shape[-1], dtype=x.dtype).expand(x.shape)

    def add_term(k: Tensor, total: Tensor) -> list[Tensor]:
        return [k - 1, identity + small @ total / k]

    def square(left: Tensor, power: Tensor) -> list[Tensor]:
        return [left - 1, torch.where(left > 0, power @ power, power)]

    _, series = loop(b, lambda k, _: k > 0, add_term, [halvings.new_full((), _TAYLOR_TERMS), identity])
    return loop(b, lambda left, _: (left > 0).any(), square, [halvings, series])[1]
