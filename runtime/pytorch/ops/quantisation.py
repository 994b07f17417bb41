"""The fake quantisation that quantisation-aware training leaves in a model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.pytorch.builder import Builder, along, find_axis
from twinfer.runtime.pytorch.registry import translates


@translates("fake_quantize_per_tensor_affine")
def quantise_tensor(b: Builder, out: Tensor, x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    """FakeQuantize would round its ties after adding the zero point, where PyTorch rounds before."""
    scale, zero = (b.lift(each, torch.float32) for each in (scale, zero))
    return ((((x * scale.reciprocal()).round() + zero).clamp(low, high) - zero) * scale).view(x.shape)


@translates("fake_quantize_per_channel_affine")
def quantise_channels(b: Builder, out: Tensor, x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int) -> Any:
    if zero.is_floating_point():
        return NotImplemented
    return quantise_tensor(b, out, x, *(along(each, find_axis(axis, x), x.ndim) for each in (scale, zero)), *limits)
