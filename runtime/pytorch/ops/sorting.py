"""Operators that order, search and count. For PyTorch, NaN is above every number."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.builder import Builder, as_number, find_axis
from twinfer.runtime.pytorch.registry import FAKES, decomposes, translates
from twinfer.runtime.pytorch.sizes import is_same, make_size


def _pick(b: Builder, x: Tensor, count: Any, axis: int, largest: bool, negates: bool) -> tuple[Value, Value]:
    """Return the best elements and their places. TopK puts NaN below every number, so negating puts it above."""
    keys = b.layer("Negative", x) if negates else b.read(x, as_number(x.dtype))
    how = {"mode": "max" if largest != negates else "min", "sort": "value", "stable": True}
    values, places = b.outputs("TopK", keys, count, axis=axis, index_element_type=DType.i64, **how)
    return b.layer("Negative", values) if negates else values, places


@translates("topk")
def top(b: Builder, out: Any, x: Tensor, count: Any, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return _pick(b, x, count, find_axis(dim, x), largest, x.is_floating_point()) if x.ndim else (x, None)


@translates("sort.default", "sort.stable")
def sort(b: Builder, out: Any, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return top(b, out, x, x.shape[dim] if x.ndim else 1, dim, descending)


def _find_extreme(largest: bool, b: Builder, out: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """NaN wins both as the largest and as the least."""
    if not x.ndim:
        return x, None
    axis = find_axis(dim, x)
    found = _pick(b, x, 1, axis, largest, largest and x.is_floating_point())
    return found if keepdim else [b.layer("Squeeze", value, [axis]) for value in found]


def _locate_extreme(largest: bool, b: Builder, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return b.reshape(_find_extreme(largest, b, out, x.flatten(), 0, True)[1], out.shape)
    return _find_extreme(largest, b, out, x, dim, keepdim)[1]


for _name, _largest in (("max", True), ("min", False)):
    translates(f"{_name}.dim")(partial(_find_extreme, _largest))
    translates(f"arg{_name}")(partial(_locate_extreme, _largest))


def _take_rank(x: Tensor, rank: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """Return the element of each row that has a rank, and its place."""
    picked = [each.gather(dim, rank) for each in x.sort(dim=dim, stable=True)]
    return picked if keepdim else [each.squeeze(dim) for each in picked]


@decomposes("kthvalue.default")
def kth_value(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _take_rank(x, torch.full_like(x.sum(dim, keepdim=True), k - 1, dtype=torch.int64), dim, keepdim)


def _find_median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return x.new_full((), torch.nan) if is_same(x.numel(), 0) else _find_median(skips_nan, x.flatten(), 0)[0]
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    return _take_rank(x, rank if skips_nan else torch.where(x.isnan().any(dim, True), numbers, rank), dim, keepdim)


decomposes("median.default", "median.dim")(partial(_find_median, False))
decomposes("nanmedian.default", "nanmedian.dim")(partial(_find_median, True))


@decomposes("mode.default")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    if not x.ndim:
        return [x, torch.zeros((), dtype=torch.int64)]
    rows = x.movedim(dim, -1).to(as_number(x.dtype)).sort().values
    ends = torch.searchsorted(rows, rows, right=True)
    commonest = (ends - torch.searchsorted(rows, rows)).argmax(-1, keepdim=True)
    return _take_rank(x, (ends.gather(-1, commonest) - 1).movedim(-1, dim), dim, keepdim)


@translates("searchsorted")
def search(
    b: Builder, out: Tensor, lists: Tensor, x: Any, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    if is_same(lists.shape[-1], 0):
        return None
    dtype = as_number(torch.result_type(lists, x))
    lists, x = lists if sorter is None else lists.gather(-1, sorter), b.lift(x, dtype)
    found = b.layer("SearchSorted", lists.to(dtype), x if x.ndim else x[None], right_mode=right or side == "right")
    return found if x.ndim else b.reshape(found, ())


@decomposes("bucketize")
def bucketize(x: Any, borders: Tensor, right: bool = False, **_: Any) -> Tensor:
    return torch.searchsorted(borders, x, right=right)


def _fake_unique(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> tuple[Tensor, ...]:
    count, axis = make_size(x), find_axis(dim or 0, x)
    values = x.new_empty([count] if dim is None else [*x.shape[:axis], count, *x.shape[axis + 1 :]])
    places = (x.shape if inverse else [0]) if dim is None else [x.shape[axis]]
    return values, *(
        torch.empty(shape, dtype=torch.int64) for shape in (places, [count if counts or dim is not None else 0])
    )


def _fake_bins(x: Tensor, weights: Tensor | None = None, _: Any = 0) -> Tensor:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return torch.empty(make_size(x), dtype=dtype)


# PyTorch's own fake results of these have other types or shapes than its real ones.
FAKES["_unique2.default"] = lambda x, _=True, inverse=False, counts=False: _fake_unique(
    x, inverse or counts, counts, None
)
FAKES["unique_dim.default"] = lambda x, dim, *_: _fake_unique(x, True, True, dim)
FAKES["unique_consecutive.default"] = lambda x, inverse=False, counts=False, dim=None: _fake_unique(
    x, inverse, counts, dim
)
FAKES["bincount.default"] = _fake_bins


@translates("_unique2")
def unique(
    b: Builder, out: Sequence[Tensor], x: Tensor, _: bool = True, inverse: bool = False, counts: bool = False
) -> Any:
    values, _first, places, tallies = b.outputs("Unique", b.read(x.flatten(), as_number(x.dtype)))
    places = b.reshape(places, x.shape)
    return [values, *(None if is_same(y.numel(), 0) else v for y, v in zip(out[1:], (places, tallies), strict=False))]


@translates("unique_dim")
def unique_slices(b: Builder, out: Sequence[Tensor], x: Tensor, dim: int, *_: bool) -> Any:
    values, _first, *rest = b.outputs("Unique", b.read(x, as_number(x.dtype)), find_axis(dim, x))
    return [values, *(None if is_same(y.numel(), 0) else value for y, value in zip(out[1:], rest, strict=True))]


@translates("unique_consecutive")
def unique_runs(
    b: Builder, out: Sequence[Tensor], x: Tensor, _i: bool = False, _c: bool = False, dim: Any = None
) -> Any:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    if is_same(rows.shape[0], 0):
        return x, None, None
    differs = (rows != rows.roll(1, 0)).unsqueeze(-1).flatten(1).any(1) | (torch.arange(rows.shape[0]) == 0)
    starts = differs.nonzero()[:, 0]
    runs = differs.cumsum(0) - 1
    rest = runs.view(x.shape) if dim is None else runs, torch.searchsorted(runs, runs[starts], right=True) - starts
    values = rows[starts] if dim is None else x.index_select(dim, starts)
    return [values, *(None if is_same(y.numel(), 0) else value for y, value in zip(out[1:], rest, strict=True))]


@translates("bincount")
def count_bins(b: Builder, out: Tensor, x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Value:
    length = torch.constant_pad_nd(x.long() + 1, [0, 1], minlength).amax(0, keepdim=True)
    bins = b.layer("Broadcast", b.read(0, out.dtype), length)
    updates = torch.ones_like(x) if weights is None else weights
    return b.layer("ScatterElementsUpdate", bins, x.long(), b.read(updates, out.dtype), 0, reduction="sum")


@decomposes("histc")
def histogram(x: Tensor, bins: int = 100, least: Any = 0, most: Any = 0) -> Tensor:
    x = x.flatten()
    if is_same(x.numel(), 0):
        return x.new_zeros(bins)
    low, high = x.aminmax() if least == most else (x.new_full((), least), x.new_full((), most))
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= low) & (x <= high)).to(x.dtype))
