"""Operators that rearrange elements by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, along, find_axis
from twinfer.runtime.pytorch.registry import FAKES, LINEAR, decomposes, translates
from twinfer.runtime.pytorch.sizes import is_fixed, is_same

aten = torch.ops.aten

_END = 2**63 - 1

FAKES["view.default"] = aten.reshape  # a value can take any shape, whatever strides its fake tensor has
LINEAR.update(
    dict.fromkeys(
        (
            *("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "permute", "transpose.int"),
            *("expand", "repeat", "slice", "select.int", "split_with_sizes", "cat", "flip", "diagonal.default"),
            *("unfold", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
            *("replication_pad1d", "replication_pad2d", "replication_pad3d"),
        ),
        (0,),
    ),
    slice_scatter=(0, 1),
    constant_pad_nd=(0, 2),
)


@translates("view.default", "_unsafe_view", "_reshape_alias")
def view(b: Builder, out: Tensor, x: Tensor, *_: Any) -> Value:
    return b.reshape(x, out.shape)


@translates("view.dtype", kind="any")
def view_as_type(b: Builder, out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype is dtype or (
        x.itemsize == out.itemsize and not any(t.is_floating_point() or t.is_complex() for t in (x, out))
    ):
        return x
    raise b.refuse(f"IR cannot read the bits of {x.dtype} as {dtype}")


@translates("squeeze")
def squeeze(b: Builder, out: Tensor, x: Tensor, dims: Any = None) -> Value:
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [find_axis(dim, x) for dim in named if x.ndim and is_same(x.shape[dim], 1)]
    return b.layer("Squeeze", x, axes) if 0 < len(axes) == x.ndim - out.ndim else b.reshape(x, out.shape)


@translates("unsqueeze")
def unsqueeze(b: Builder, out: Tensor, x: Tensor, dim: int) -> Value:
    return b.layer("Unsqueeze", x, [find_axis(dim, out)])


@translates("permute")
def permute(b: Builder, out: Tensor, x: Tensor, dims: Sequence[int]) -> Value:
    order = [find_axis(dim, x) for dim in dims]
    return b.read(x) if order == sorted(order) else b.layer("Transpose", x, order)


@decomposes("transpose.int")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    swapped = {find_axis(first, x): find_axis(second, x), find_axis(second, x): find_axis(first, x)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.ndim)])


@translates("expand")
def expand(b: Builder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    if x.ndim == out.ndim and all(map(is_same, x.shape, out.shape)):
        return b.read(x)
    return b.layer("Broadcast", x, out.shape)


@translates("repeat")
def repeat(b: Builder, out: Tensor, x: Tensor, repeats: Sequence[Any]) -> Value:
    return b.layer("Tile", x, repeats) if repeats else b.read(x)


@translates("slice")
def take_slice(
    b: Builder, out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    start, end = 0 if start is None else start, _END if end is None else end
    if is_same(start, 0) and is_same(step, 1) and (is_same(end, _END) or is_same(end, x.shape[dim])):
        return b.read(x)
    return b.layer("Slice", x, [start], [end], [step], [find_axis(dim, x)])


def crop(b: Builder, x: Tensor | Value, before: Sequence[Any], after: Sequence[Any]) -> Value:
    """Keep the start of each axis, so that a tensor of one shape gets a smaller one."""
    axes = [axis for axis, size in enumerate(after) if not is_same(size, before[axis])]
    if not axes:
        return b.read(x)
    return b.layer("Slice", x, [0] * len(axes), [after[axis] for axis in axes], [1] * len(axes), axes)


@translates("select.int")
def select(b: Builder, out: Tensor, x: Tensor, dim: int, index: Any) -> Value:
    return b.layer("Gather", x, index, find_axis(dim, x))


@translates("split_with_sizes")
def split(b: Builder, out: Sequence[Tensor], x: Tensor, sizes: Sequence[Any], dim: int = 0) -> Sequence[Value]:
    if is_fixed(*sizes):
        return b.outputs("VariadicSplit", x, find_axis(dim, x), sizes, output_count=len(sizes))
    edges = zip(accumulate(sizes, initial=0), accumulate(sizes), strict=False)
    return [b.layer("Slice", x, [start], [end], [1], [find_axis(dim, x)]) for start, end in edges]


@translates("cat")
def concatenate(b: Builder, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    parts = [b.read(x, out.dtype) for x in tensors if not any(is_same(size, 0) for size in x.shape)]
    return parts[0] if len(parts) == 1 else b.layer("Concat", *parts, axis=find_axis(dim, out))


@translates("flip")
def flip(b: Builder, out: Tensor, x: Tensor, dims: Sequence[int]) -> Value:
    if not (x.ndim and dims):
        return b.read(x)
    back = [-1] * len(dims)
    return b.layer("Slice", x, back, [-_END] * len(dims), back, [find_axis(dim, x) for dim in dims])


@translates("diagonal.default")
def diagonal(b: Builder, out: Tensor, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    matrices, columns = x.movedim((dim1, dim2), (-2, -1)), x.shape[dim2]
    positions = torch.arange(out.shape[-1]) * (columns + 1) + (offset if offset >= 0 else -offset * columns)
    return b.layer("Gather", b.reshape(matrices, [*out.shape[:-1], x.shape[dim1] * columns]), positions, out.ndim - 1)


@translates("unfold")
def unfold(b: Builder, out: Tensor, x: Tensor, dim: int, size: int, step: int) -> Value:
    if not x.ndim:
        return b.reshape(x, out.shape)
    axis = find_axis(dim, x)
    windows = b.layer("Gather", x, torch.arange(out.shape[axis])[:, None] * step + torch.arange(size), axis)
    return b.layer("Transpose", windows, [*range(axis + 1), *range(axis + 2, out.ndim), axis + 1])


@translates("as_strided", kind="any")
def as_strided(
    b: Builder, out: Tensor, root: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any
) -> Tensor:
    memory = root.permute(sorted(range(root.ndim), key=root.stride, reverse=True))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not memory.is_contiguous() or (is_fixed(offset, last, root.numel()) and not 0 <= offset <= last < root.numel()):
        raise b.refuse("as_strided reads memory that lies outside the tensor")
    positions = b.lift(offset, torch.int64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        positions = positions + along(torch.arange(size) * stride, axis, len(shape))
    return memory.flatten().index_select(0, positions.flatten()).view(shape)


@translates("resize", "resize_as", kind="any")
def resize(b: Builder, out: Tensor, x: Tensor, _: Any) -> Tensor:
    if not x.is_contiguous() or (b.aliases[x].view and out.numel() > x.numel()):
        raise b.refuse("the result of resizing a view depends on the memory around it")
    return aten.constant_pad_nd(x.flatten(), [0, out.numel() - x.numel()]).view(out.shape)


@translates("slice_scatter")
def slice_scatter(
    b: Builder, out: Tensor, x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    if is_same(part.shape[dim], 0) or is_same(part.shape[dim], x.shape[dim]):
        return b.read(x if is_same(part.shape[dim], 0) else part)
    limits = [0 if start is None else start], [_END if end is None else end], [step], [find_axis(dim, x)]
    return b.layer("SliceScatter", x, b.read(part, x.dtype), *limits)


@decomposes("select_scatter", kind="any")
def select_scatter(x: Tensor, part: Tensor, dim: int, index: Any) -> Tensor:
    start = index % x.shape[dim]
    return aten.slice_scatter(x, part.unsqueeze(find_axis(dim, x)), dim, start, start + 1)


@decomposes("diagonal_scatter", kind="any")
def diagonal_scatter(x: Tensor, part: Tensor, *where: int) -> Tensor:
    result = x.clone()
    result.diagonal(*where).copy_(part)
    return result


@translates("as_strided_scatter", kind="any")
def as_strided_scatter(b: Builder, out: Tensor, x: Tensor, part: Tensor, *where: Any) -> Tensor:
    result, slot = x.clone(), b.aliases[x]
    if slot.view or not is_same(slot.offset, 0) or not all(map(is_same, result.stride(), x.stride())):
        raise b.refuse("as_strided_scatter writes memory whose layout is not known")
    result.as_strided(*where).copy_(part)
    return result


def _pad(mode: str, b: Builder, out: Tensor, x: Tensor, pads: Sequence[Any], value: Any = 0) -> Any:
    if mode != "constant" and any(is_fixed(pad) and pad < 0 for pad in pads):
        return NotImplemented
    if not x.ndim:
        return x
    spare = [0] * (x.ndim - len(pads) // 2)
    filler = [b.read(value, x.dtype)] if mode == "constant" else []
    return b.layer("Pad", x, [*spare, *pads[-2::-2]], [*spare, *pads[::-2]], *filler, pad_mode=mode)


translates("constant_pad_nd")(partial(_pad, "constant"))
translates("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(partial(_pad, "reflect"))
translates("replication_pad1d", "replication_pad2d", "replication_pad3d")(partial(_pad, "edge"))
