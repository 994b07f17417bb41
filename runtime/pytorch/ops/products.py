"""Matrix products and distances."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, as_number
from twinfer.runtime.pytorch.registry import decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same


@translates("mm", "bmm", "matmul", "mv", "dot", "_int_mm")
def multiply(b: Builder, out: Tensor, x: Tensor, y: Tensor, *_: Any) -> Value | None:
    if is_same(x.shape[-1], 0):
        return None
    dtype = torch.int32 if out.dtype is torch.bool else as_number(out.dtype)
    return b.layer("MatMul", b.read(x, dtype), b.read(y, dtype))


def multiply_parts(b: Builder, product: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Apply to complex tensors a product that is linear in each of its factors."""
    (p, q), (r, s) = b.split(x), b.split(y)
    return torch.complex(product(p, r) - product(q, s), product(p, s) + product(q, r))


@translates("mm", "bmm", "matmul", "mv", "dot", kind="complex")
def multiply_complex(b: Builder, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return multiply_parts(b, torch.matmul, x, y)


@translates("linear")
def linear(b: Builder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or is_same(x.shape[-1], 0):
        return NotImplemented
    product = b.layer("MatMul", x, weight, transpose_b=True)
    return product if bias is None else b.layer("Add", product, bias)


def _accumulate(start: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """A beta of 0 ignores the start, even if that holds NaN."""
    if not (product.is_floating_point() or product.is_complex()):
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (start if beta == 1 else start * beta)


@decomposes("addmm.default", "addmv", "baddbmm.default", kind="any")
def add_product(start: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _accumulate(start, x @ y, beta, alpha)


@decomposes("addbmm", kind="any")
def add_products(start: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _accumulate(start, (x @ y).sum(0), beta, alpha)


@decomposes("_trilinear", kind="any")
def trilinear(*arguments: Any) -> Tensor:
    factors = []
    for x, dims in zip(arguments[:3], arguments[3:6], strict=True):
        for dim in sorted(dims):
            x = x.unsqueeze(dim)
        factors.append(x)
    return (factors[0] * factors[1] * factors[2]).sum(arguments[6])


@decomposes("_cdist_forward")
def measure_distances(x: Tensor, y: Tensor, p: float, _: Any) -> Tensor:
    return _measure(x.unsqueeze(-2) - y.unsqueeze(-3), p)


@decomposes("_pdist_forward")
def measure_pairs(x: Tensor, p: float = 2) -> Tensor:
    pairs: Sequence[Tensor] = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return _measure(x[pairs[0]] - x[pairs[1]], p)


def _measure(differences: Tensor, p: float) -> Tensor:
    return differences.sum(-1) if is_same(differences.shape[-1], 0) else torch.linalg.vector_norm(differences, p, -1)
