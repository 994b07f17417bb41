"""Discrete Fourier transforms. PyTorch decomposes `torch.fft` and `stft` to these three."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.builder import Builder, find_axis
from twinfer.runtime.pytorch.registry import translates


def _scale(b: Builder, x: Tensor, sizes: Sequence[Any], normalisation: int, is_inverse: bool) -> Tensor:
    """PyTorch divides by the count to the power of 0, 1/2 or 1. IR's inverse transforms have divided by it."""
    power = is_inverse - normalisation / 2
    return x * b.lift(math.prod(sizes), x.dtype.to_real()) ** power if power else x


@translates("_fft_c2c", kind="complex")
def transform(b: Builder, out: Tensor, x: Tensor, dims: Sequence[int], normalisation: int, forward: bool) -> Tensor:
    if not dims:
        return x
    value = b.layer("DFT" if forward else "IDFT", b.pack(x), [find_axis(dim, x) for dim in dims])
    result = b.wrap(b.unpack(value, x.ndim), out.shape, out.dtype)
    return _scale(b, result, [x.shape[dim] for dim in dims], normalisation, not forward)


@translates("_fft_r2c")
def transform_real(
    b: Builder, out: Tensor, x: Tensor, dims: Sequence[int], normalisation: int, onesided: bool
) -> Tensor:
    if not onesided:
        return transform(b, out, torch.complex(x, torch.zeros_like(x)), dims, normalisation, True)
    value = b.layer("RDFT", x, [find_axis(dim, x) for dim in dims])
    result = b.wrap(b.unpack(value, x.ndim), out.shape, out.dtype)
    return _scale(b, result, [x.shape[dim] for dim in dims], normalisation, False)


@translates("_fft_c2r", kind="complex")
def transform_to_real(b: Builder, out: Tensor, x: Tensor, dims: Sequence[int], normalisation: int, _: Any) -> Tensor:
    sizes = [out.shape[dim] for dim in dims]
    value = b.layer("IRDFT", b.pack(x), [find_axis(dim, x) for dim in dims], sizes)
    return _scale(b, b.wrap(value, out.shape, out.dtype), sizes, normalisation, True)
