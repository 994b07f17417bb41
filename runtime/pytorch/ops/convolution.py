"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, along
from twinfer.runtime.pytorch.ops.movement import crop
from twinfer.runtime.pytorch.ops.products import multiply_parts
from twinfer.runtime.pytorch.registry import translates

Numbers = Sequence[int]


def _spread(numbers: Numbers | int, rank: int) -> tuple[int, ...]:
    """One number stands for every spatial axis."""
    listed = [int(n) for n in numbers] if isinstance(numbers, Sequence) else [int(numbers)]
    return tuple(listed * rank if len(listed) == 1 else listed)


@translates("convolution", "_convolution")
def convolve(
    b: Builder,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: int,
    *_: bool,
) -> Value:
    rank = x.ndim - 2
    window = {"strides": stride, "dilations": dilation, "pads_begin": padding, "pads_end": padding}
    if transposed:
        window["output_padding"] = output_padding
    layer = f"{'Group' if groups > 1 else ''}Convolution{'BackpropData' if transposed else ''}"
    filters = weight.unflatten(0, (groups, -1)) if groups > 1 else weight
    result = b.layer(layer, x, filters, **{name: _spread(numbers, rank) for name, numbers in window.items()})
    return result if bias is None else b.layer("Add", result, bias.view(1, -1, *[1] * rank))


@translates("convolution", kind="complex")
def convolve_complex(b: Builder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    result = multiply_parts(b, lambda part, filters: torch.convolution(part, filters, None, *window), x, weight)
    return result if bias is None else result + along(bias, 1, x.ndim)


def _pool_batches(pool: Callable[..., Sequence[Value]], rank: int, b: Builder, out: Any, x: Tensor, *args: Any) -> Any:
    """Apply a pooling to a tensor that may have no axis of batches."""
    outs = out if isinstance(out, tuple) else (out,)
    results = pool(b, outs[0].shape[-rank:], x if x.ndim == rank + 2 else x.unsqueeze(0), *args)[: len(outs)]
    if x.ndim < rank + 2:
        results = [b.layer("Squeeze", result, [0]) for result in results]
    return results if isinstance(out, tuple) else results[0]


def _describe_window(rank: int, kernel: Numbers, stride: Numbers, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    sizes = {"kernel": kernel, "strides": stride or kernel, "pads_begin": padding, "pads_end": padding}
    rounding = "ceil_torch" if ceil_mode else "floor"
    return {"rounding_type": rounding, **{name: _spread(numbers, rank) for name, numbers in sizes.items()}}


def _max_pool(
    b: Builder,
    size: Sequence[Any],
    x: Tensor,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Sequence[Value]:
    window = _describe_window(len(size), kernel, stride, padding, ceil_mode)
    return b.outputs("MaxPool", x, dilations=_spread(dilation, len(size)), axis=2, **window)


def _average_pool(
    b: Builder,
    size: Sequence[Any],
    x: Tensor,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Sequence[Value]:
    window = _describe_window(len(size), kernel, stride, padding, ceil_mode)
    counts_padding = counts_padding and any(window["pads_begin"])
    if x.is_floating_point() and divisor is None and not (ceil_mode and counts_padding):
        return b.outputs("AvgPool", x, exclude_pad=not counts_padding, **window)
    # IR's pooling divides otherwise here, so the windows are summed and counted apart.
    pads = [pad for pad in window["pads_begin"][::-1] for _ in range(2)]
    overhang = [pad for step in window["strides"][::-1] for pad in (0, step - 1)]
    dtype = x.dtype if x.is_floating_point() else torch.float64

    def add_up(y: Tensor, filler: int) -> Tensor:
        padded = torch.constant_pad_nd(torch.constant_pad_nd(y.to(dtype), pads, filler), overhang)
        means = b.layer("AvgPool", padded, kernel=window["kernel"], strides=window["strides"])
        shape = [*y.shape[:2], *size]
        return b.wrap(crop(b, means, [*y.shape[:2], *[None] * len(size)], shape), shape, dtype) * math.prod(
            window["kernel"]
        )

    sums, counts = add_up(x, 0), divisor or add_up(x.new_ones(1, 1, *x.shape[2:]), int(counts_padding)).round()
    return [b.read((sums if x.is_floating_point() else sums.round()) / counts)]


def _adapt(layer: str, b: Builder, size: Sequence[Any], x: Tensor, _: Any) -> Sequence[Value]:
    return b.outputs(layer, x, size)


for _rank in (1, 2, 3):
    translates(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_pool_batches, _max_pool, _rank))
    translates(f"avg_pool{_rank}d")(partial(_pool_batches, _average_pool, _rank))
    translates(f"_adaptive_avg_pool{_rank}d")(partial(_pool_batches, partial(_adapt, "AdaptiveAvgPool"), _rank))
    translates(f"adaptive_max_pool{_rank}d")(partial(_pool_batches, partial(_adapt, "AdaptiveMaxPool"), _rank))
