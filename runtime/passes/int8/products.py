"""Rewrites a convolution or a matrix product of quantised activations and weights to read their codes.

An activation is `low + step * q`, and a weight is `scale * w`, where q and w are bytes. So their product is
`step * scale * sum(q * w) + low * scale * sum(w)`. The first sum is exact, and the second is known beforehand.
A depthwise convolution is too shallow for byte products: it reads bytes, and multiplies them as floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinfer.runtime.boundary import constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.ops.convolution.convolution import Convolution, GroupConvolution
from twinfer.runtime.ops.convolution.windows import Windowed, dilate
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.passes.int8 import layers
from twinfer.runtime.passes.int8.matching import Levels, Weights, match_weights
from twinfer.runtime.shapes import Shape

_BYTES_IN_A_WORD = 4
_SHALLOWEST = 16


@dataclass(frozen=True)
class ByteProduct:
    node: Node
    weights: Value
    factor: np.ndarray
    shift: np.ndarray
    pads: Sequence[tuple[int, int]] = ()
    zero: int = 0
    """If this code of zero is not 0, the pads are filled with it before the product."""

    def rewrite(self, codes: Value, bias: np.ndarray | float = 0.0) -> Value:
        name, layer = self.node.name, self.node.op
        x = layers.widen(name, codes)
        if self.zero and isinstance(layer, Windowed):
            x = layers.pad(name, x, self.pads, self.zero)
            none = (0,) * len(self.pads)
            layer = replace(layer, auto_pad="explicit", pads_begin=none, pads_end=none)
        total = Value(replace(self.node, op=layer, inputs=(x, layers.widen(name, self.weights))))
        return layers.scale(name, total, self.factor, self.shift + bias)


@dataclass(frozen=True)
class DepthwiseProduct:
    node: Node
    weights: Value
    """These floats hold both scales."""
    zero: np.ndarray

    def rewrite(self, codes: Value) -> Value:
        x = layers.centre(self.node.name, layers.widen(self.node.name, codes), self.zero)
        return Value(replace(self.node, inputs=(x, self.weights)))


def match_product(
    node: Node, levels: Levels, find_shape: Callable[[Value], Shape | None]
) -> ByteProduct | DepthwiseProduct | None:
    """`levels` are those of the layer's first input."""
    layer = node.op
    if not isinstance(layer, Convolution | GroupConvolution | MatMul) or node.dtypes[0] not in (DType.f32, DType.f16):
        return None
    weights = match_weights(node.inputs[1])
    if weights is None or not weights.codes.size:
        return None
    codes, scale = weights.codes, weights.scale
    if isinstance(layer, MatMul):
        if codes.ndim != 2:
            return None
        codes, scale = (codes, scale) if layer.transpose_b else (codes.T, scale.T)
    elif not 3 <= codes.ndim - layer.is_grouped <= 5:
        return None
    elif layer.is_grouped and codes.shape[1:3] == (1, 1):
        return _match_depthwise(node, levels, weights)
    elif layer.is_grouped:
        scale = np.broadcast_to(scale, (*codes.shape[:2], *scale.shape[2:]))
        codes, scale = (x.reshape(-1, *x.shape[2:]) for x in (codes, scale))
    if not levels.is_per_tensor or scale.size != len(scale) or codes[0].size < _SHALLOWEST:
        return None
    pads = _find_pads(layer, codes.shape[2:], lambda: find_shape(node.inputs[0])) if isinstance(layer, Windowed) else []
    is_padded = pads is None or any(map(any, pads))
    zero = levels.find_zero_point() if is_padded else 0
    is_image = codes.ndim == 4 and codes.shape[1] < _BYTES_IN_A_WORD and is_padded
    if zero is None or (zero and pads is None) or (codes.shape[1] % _BYTES_IN_A_WORD and not is_image):
        return None
    by_channel = (-1, *[1] * (codes.ndim - 2))
    low, step, scale = levels.low.item(), levels.step.item(), scale.reshape(by_channel)
    totals = codes.sum(tuple(range(1, codes.ndim)), np.int64).reshape(by_channel) if low else 0
    stored = weights.stored or constant(node.inputs[1].node.name, weights.codes, DType.i8)
    return ByteProduct(
        node, stored, step * scale, (-step * zero if is_padded else low) * scale * totals, pads or (), zero
    )


def _match_depthwise(node: Node, levels: Levels, weights: Weights) -> DepthwiseProduct | None:
    channels, _, _, *window = weights.codes.shape
    by_channel = (channels, *[1] * len(window))
    if not all(x.size == 1 or x.shape in (by_channel, (1, *by_channel)) for x in (levels.low, levels.step)):
        return None
    low, step = (np.broadcast_to(x.reshape(-1), channels).reshape(by_channel) for x in (levels.low, levels.step))
    floats = weights.codes * weights.scale * step[:, None, None]
    return DepthwiseProduct(node, constant(node.inputs[1].node.name, floats, DType.f32), -low / step)


def _find_pads(
    layer: Windowed, window: Sequence[int], find_shape: Callable[[], Shape | None]
) -> list[tuple[int, int]] | None:
    """Return the padding before and after each spatial axis, unless it changes from one call to another."""
    if not all(len(x) in (0, len(window)) for x in (layer.strides, layer.dilations, layer.pads_begin, layer.pads_end)):
        return None
    settings = layer.list_settings(len(window))
    if layer.is_explicit or layer.auto_pad == "valid":
        return [(before, after) for _, _, before, after in settings]
    shape = find_shape() if any(stride > 1 for stride, *_ in settings) else (1, 1, *[1] * len(window))
    lengths = [dim for dim in (shape or ())[2:] if isinstance(dim, int) and dim]
    if len(lengths) != len(window):
        return None
    dims = layer.place_window(lengths, window)
    ends = ((d.output_length - 1) * d.stride + dilate(d.taps, d.dilation) - d.length - d.before for d in dims)
    return [(int(dim.before), max(int(end), 0)) for dim, end in zip(dims, ends, strict=True)]
