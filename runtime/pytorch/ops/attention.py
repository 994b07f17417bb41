"""Attention, and the encoder layer that PyTorch fuses around it for inference."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from twinfer.runtime.pytorch.builder import Builder
from twinfer.runtime.pytorch.registry import decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same

_MASKS_KEYS = 1
"""A fused layer's mask of this kind has a row for each batch, and not for each query."""


@translates("scaled_dot_product_attention")
def attend(
    b: Builder,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout or not 3 <= query.ndim == key.ndim == value.ndim or any(is_same(n, 0) for n in key.shape[-2:]):
        return NotImplemented
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    if mask is not None:
        mask = torch.atleast_2d(mask if mask.dtype is torch.bool else mask.to(query.dtype))
    extras: list[Any] = [] if mask is None else [mask]
    if scale is not None:
        extras = [b.read(0, query.dtype) if mask is None else mask, b.read(scale, query.dtype)]
    result = b.layer("ScaledDotProductAttention", query, key, value, *extras, causal=is_causal)
    if mask is None:
        return result
    # A query that may attend to no key gives NaN in IR, and zeros in PyTorch.
    attends = (mask if mask.dtype is torch.bool else mask != -math.inf).any(-1, keepdim=True)
    return b.layer("Select", attends, result, b.read(0, out.dtype))


def _repeat_heads(x: Tensor, heads: Any) -> Tensor:
    *batch, own, length, width = x.shape
    if is_same(own, heads):
        return x
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).reshape(*batch, heads, length, width)


@decomposes("_transformer_encoder_layer_fwd")
def encode(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    inward, outward, (uses_gelu, norms_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_kind = (*rest[15:], None, None)[:2]
    if mask is not None:
        mask = ~(mask[:, None, None] if mask_kind == _MASKS_KEYS and mask.ndim == 2 else mask).bool()

    def mix(y: Tensor) -> Tensor:
        query, key, value = functional.linear(y, *inward).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return functional.linear(mixed.transpose(1, 2).flatten(2), *outward)

    def feed_forward(y: Tensor) -> Tensor:
        return functional.linear((functional.gelu if uses_gelu else torch.relu)(functional.linear(y, *up)), *down)

    for block, norm in zip((mix, feed_forward), norms, strict=True):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x
