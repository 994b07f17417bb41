"""Operators that read or write the elements which other tensors name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, along, as_number, find_axis
from twinfer.runtime.pytorch.ops.movement import crop
from twinfer.runtime.pytorch.registry import LINEAR, decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same

_REDUCTIONS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}

LINEAR.update(dict.fromkeys(("index.Tensor", "index_select", "gather", "embedding"), (0,)))
LINEAR.update({"index_put": (0, 2), "scatter.src": (0, 3), "scatter.value": (0, 3), "scatter_add": (0, 3)})


def _as_vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.unsqueeze(0)


@translates("index_select")
def index_select(b: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor) -> Value:
    return b.layer("Gather", x, _as_vector(index), find_axis(dim, x)) if x.ndim else b.reshape(x, out.shape)


@translates("embedding")
def embedding(b: Builder, out: Tensor, table: Tensor, index: Tensor, *_: Any) -> Value:
    return b.layer("Gather", table, index, 0)


@decomposes("embedding_renorm")
def limit_rows(table: Tensor, index: Tensor, limit: float, order: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, order, 1, keepdim=True)
    is_used = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, index.flatten().long(), True)
    return torch.where(is_used & (norms > limit), table * (limit / (norms + 1e-7)), table)


@translates("gather")
def gather(b: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> Value:
    axis, x, places = find_axis(dim, x), _as_vector(x), _as_vector(index)
    rows = crop(b, x, x.shape, [*places.shape[:axis], x.shape[axis], *places.shape[axis + 1 :]])
    value = b.layer("GatherElements", rows, places, axis=axis)
    return value if index.ndim else b.reshape(value, ())


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _arrange(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor], int]:
    """Return the order that puts the indexed axes first, the indices of each, and where a result has their axes."""
    spread: list[Tensor | None] = []
    for index in indices:
        spread.extend(index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index])
    named = {axis: index.long() for axis, index in enumerate(spread) if index is not None}
    start = min(named) if max(named) - min(named) < len(named) else 0
    order = [*named, *(axis for axis in range(x.ndim) if axis not in named)]
    return order, list(torch.broadcast_tensors(*named.values())), start


@translates("index.Tensor")
def index(b: Builder, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Value:
    order, named, start = _arrange(x, indices)
    if len(named) == 1:
        return b.layer("Gather", x, named[0], order[0])
    value, rank = b.layer("GatherND", x.permute(order), torch.stack(named, -1)), named[0].ndim
    if not start:
        return value
    return b.layer("Transpose", value, [*range(rank, rank + start), *range(rank), *range(rank + start, out.ndim)])


@translates("index_put")
def index_put(
    b: Builder, out: Tensor, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values, given = values.to(x.dtype), [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]) and is_same(values.numel(), 1):
        axis, mask = given[0]
        mask = mask.bool().reshape([*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
        return torch.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    order, named, start = _arrange(x, indices)
    data, rank = x.permute(order).to(as_number(x.dtype)), named[0].ndim
    rest = data.shape[len(named) :]
    shape = [*rest[:start], *named[0].shape, *rest[start:]]
    updates = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    updates = updates.movedim(list(range(start, start + rank)), list(range(rank))).to(data.dtype)
    reduction = "none" if not accumulate else "max" if x.dtype is torch.bool else "sum"
    result = b.map("ScatterNDUpdate", data, torch.stack(named, -1), updates, reduction=reduction)
    return result.movedim(list(range(x.ndim)), order)


@translates("scatter", "scatter_reduce")
def scatter(
    b: Builder,
    out: Tensor,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str = "none",
    include_self: bool = True,
) -> Tensor:
    if is_same(index.numel(), 0):
        return x
    dtype, index, reduction = as_number(x.dtype), _as_vector(index), _REDUCTIONS.get(reduce, reduce)
    if isinstance(source, Tensor):
        updates = b.read(crop(b, _as_vector(source), _as_vector(source).shape, index.shape), dtype)
    else:
        updates = b.read(b.fill(index.shape, source, x.dtype), dtype)
    how = {
        "reduction": "max" if x.dtype is torch.bool and reduction == "sum" else reduction,
        "use_init_val": include_self,
    }
    return b.map("ScatterElementsUpdate", _as_vector(x).to(dtype), index, updates, find_axis(dim, x), **how).view(
        x.shape
    )


@decomposes("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_reduce(dim, index, source, "sum")


@decomposes("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    source = _as_vector(source)
    places = along(_as_vector(index).long(), find_axis(dim, x), source.ndim).expand(source.shape)
    return _as_vector(x).scatter_reduce(dim, places, source, reduce, include_self=include_self).view(x.shape)


@decomposes("take", kind="any")
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten().index_select(0, index.flatten()).view(index.shape)


@decomposes("put", kind="any")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@translates("nonzero", kind="any")
def nonzero(b: Builder, out: Tensor, x: Tensor) -> Value:
    places = b.layer("Transpose", b.layer("NonZero", _as_vector(x.bool())), [1, 0])
    return places if x.ndim else b.layer("Slice", places, [0], [0], [1], [1])


@translates("nonzero_static", kind="any")
def nonzero_static(b: Builder, out: Tensor, x: Tensor, size: Any, fill_value: int = -1) -> Tensor:
    if is_same(x.numel(), 0):
        return torch.full(out.shape, fill_value)
    rest = torch.searchsorted(x.bool().flatten().cumsum(0), torch.arange(size), right=True)
    exists, places = rest < x.numel(), []
    for length in reversed(x.shape):
        places.append(torch.where(exists, rest % length, fill_value))
        rest = rest // length
    return torch.stack(places[::-1], -1)


@decomposes("masked_select", kind="any")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@decomposes("masked_scatter", kind="any")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if is_same(source.numel(), 0):
        return x
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, places).view(x.shape), x)


@translates("repeat_interleave.Tensor")
def repeat_positions(b: Builder, out: Tensor, repeats: Tensor, output_size: Any = None) -> Value:
    ends = repeats.long().cumsum(0)
    positions = b.layer("Range", 0, repeats.long().sum(), 1, output_type=b.read(ends).dtype)
    return b.layer("SearchSorted", ends, positions, right_mode=True)


@translates("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: Builder,
    out: Sequence[Tensor],
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    _scale: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Tensor | None = None,
    _has_last_offset: bool = False,
    padding_index: int = -1,
) -> list[Tensor | None]:
    """The other three results serve only the gradient, and are zeros."""
    count, width = out[0].shape
    bags = torch.searchsorted(offsets.long(), torch.arange(index.shape[0]), right=True) - 1
    bags = torch.where(index == padding_index, count, bags)  # one more bag takes what counts for none
    rows = table[index] if weights is None else table[index] * weights[:, None]
    reduction = ("sum", "mean", "amax")[mode]
    result = (
        table.new_zeros(count + 1, width).index_reduce(0, bags, rows, reduction, include_self=False)
        if mode
        else table.new_zeros(count + 1, width).index_add(0, bags, rows)
    )
    return [result[:count], None, None, None]
