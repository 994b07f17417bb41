"""Operators that resample images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, widen
from twinfer.runtime.pytorch.registry import decomposes, translates
from twinfer.runtime.pytorch.sizes import is_fixed, is_same

_Scales = Sequence[float | None]


def _list_scales(rank: int, scales: Sequence[Any]) -> _Scales:
    """Return the scale of each spatial axis, which one overload takes as a list and the other one by one."""
    given = list(scales[0]) if scales and isinstance(scales[0], Sequence) else list(scales)
    return [*given, *[None] * (rank - len(given))]


def _follows_sizes(before: Any, after: Any, scale: float | None) -> bool:
    """Tell whether a scale says no more than the two sizes do."""
    return not scale or float(scale).is_integer() or (is_fixed(before, after) and int(before) * scale == int(after))


def _interpolate(b: Builder, out: Tensor, x: Tensor, **attributes: Any) -> Value:
    return b.layer("Interpolate", x, out.shape[2:], list(range(2, x.ndim)), **attributes)


def _find_step(b: Builder, before: Any, after: Any, scale: float | None, dtype: torch.dtype) -> Tensor:
    return b.lift(1 / scale, dtype) if scale else b.lift(before, dtype) / b.lift(after, dtype)


def _resize_nearest(offset: float, b: Builder, out: Tensor, x: Tensor, _: Any, *given: Any) -> Any:
    axes = list(zip(x.shape[2:], out.shape[2:], _list_scales(x.ndim - 2, given), strict=True))
    if all(_follows_sizes(m, n, scale) and any(is_same(m * k, n) for k in (1, 2, 4, 8)) for m, n, scale in axes):
        return _interpolate(
            b, out, x, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    # PyTorch finds each pixel in f32, and where that rounds it takes another one than Interpolate does.
    for axis, (before, after, scale) in enumerate(axes, 2):
        places = (torch.arange(after).float() + offset) * _find_step(b, before, after, scale, torch.float32)
        x = x.index_select(axis, places.long().clamp(max=before - 1))
    return x


def _blend(mode: str, b: Builder, out: Tensor, x: Tensor, _: Any, align_corners: bool, *given: Any) -> Any:
    scales = _list_scales(x.ndim - 2, given)
    if not x.is_floating_point() or not (align_corners or all(map(_follows_sizes, x.shape[2:], out.shape[2:], scales))):
        return NotImplemented
    return _interpolate(
        b, out, x, mode=mode, coordinate_transformation_mode="align_corners" if align_corners else "half_pixel"
    )


def _weigh_cubic(t: Tensor) -> Tensor:
    return torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, torch.where(t < 2, ((2.5 - 0.5 * t) * t - 4) * t + 2, 0))


def _antialias(
    mode: str | None,
    weigh: Callable[[Tensor], Tensor],
    b: Builder,
    out: Tensor,
    x: Tensor,
    _: Any,
    align_corners: bool,
    *given: Any,
) -> Any:
    scales = _list_scales(2, given)
    if not x.is_floating_point():
        raise b.refuse("PyTorch antialiases bytes in fixed point, which IR cannot follow")
    if mode and not align_corners and all(map(_follows_sizes, x.shape[2:], out.shape[2:], scales)):
        return _interpolate(b, out, x, mode=mode, cube_coeff=-0.5)
    dtype = widen(x.dtype)
    x = x.to(dtype)
    for axis, scale in enumerate(scales, 2):
        before, after = x.shape[axis], out.shape[axis]
        if is_same(before, after):
            continue
        step = _find_step(b, before, after, scale, dtype)
        if align_corners:
            step = torch.where(b.lift(after, dtype) > 1, _find_step(b, before - 1, after - 1, None, dtype), 0)
        centres = (torch.arange(after).to(dtype) + 0.5) * step
        weights = weigh((torch.arange(before).to(dtype)[:, None] + 0.5 - centres).abs() / step.clamp(min=1))
        x = (x.movedim(axis, -1) @ (weights / weights.sum(0))).movedim(-1, axis)
    return x


for _rank in (1, 2, 3):
    translates(f"upsample_nearest{_rank}d")(partial(_resize_nearest, 0.0))
    translates(f"_upsample_nearest_exact{_rank}d")(partial(_resize_nearest, 0.5))
translates("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(partial(_blend, "linear_onnx"))
translates("upsample_bicubic2d")(partial(_blend, "cubic"))
translates("_upsample_bilinear2d_aa")(partial(_antialias, "bilinear_pillow", lambda t: (1 - t).clamp(min=0)))
translates("_upsample_bicubic2d_aa")(partial(_antialias, "bicubic_pillow", _weigh_cubic))
translates("_upsample_lanczos2d_aa")(partial(_antialias, None, lambda t: (t < 3) * t.sinc() * (t / 3).sinc()))


@translates("grid_sampler_2d")
def sample_image(
    b: Builder, out: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Value:
    how = {"mode": ("bilinear", "nearest", "bicubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return b.layer("GridSample", x, grid, align_corners=align_corners, **how)


@decomposes("grid_sampler_3d")
def sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    taps = []
    for size, at in zip(x.shape[2:], grid.unbind(-1)[::-1], strict=True):
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        at = (at + 1) / 2 * span
        if padding == 2:
            at = (span - (at.remainder(2 * span) - span).abs()).nan_to_num(0)
        at = (at + low).clamp(0, size - 1) if padding else at + low
        near = [(at.round(), 1)] if mode else [(at.floor(), 1 - (at - at.floor())), (at.floor() + 1, at - at.floor())]
        taps.append([(i.long().clamp(0, size - 1), ((i >= 0) & (i < size)) * weight) for i, weight in near])
    batches, voxels = torch.arange(x.shape[0]).view(-1, 1, 1, 1), x.movedim(1, -1)
    corners = (zip(*corner, strict=True) for corner in product(*taps))
    terms = [voxels[(batches, *places)] * torch.stack(weights, -1).prod(-1, True) for places, weights in corners]
    return sum(terms[1:], terms[0]).movedim(-1, 1)
