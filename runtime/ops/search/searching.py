"""Ops that find where values belong in sorted lists."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F64, I64, U64, Expr, Like
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.movement.base import LONGEST_BITS, RANK_8, edge, require_index_types
from twinfer.runtime.ops.samples import Feed, Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, choose, require, same_shape
from twinfer.runtime.traits import Trait

_NAN_LAST = (Choice("NaN comes after every number.", When.NAN), "A list that is not sorted is bisected all the same.")


def count_leading(k: Builder, length: Like, longest: Dim, holds: Callable[[Expr, Expr], Expr]) -> Expr:
    """Count by binary search how many of the first `length` positions pass a test that, once it fails, keeps failing.

    `holds(position, exists)` may read memory only where `exists`.
    """

    def halve(_: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        middle, is_open = fn.maximum(low + high, 0) // 2, low < high
        passes = is_open & holds(middle, is_open)
        return fn.where(passes, middle + 1, low), fn.where(passes, high, middle)

    halvings: Dim = 0
    for bit in range(LONGEST_BITS):
        halvings = choose(longest >= 1 << bit, bit + 1, halvings)
    return k.fold(halvings, [0, length], halve)[0]


def _precedes(a: Expr, b: Expr) -> Expr:
    return _is_less(a, b) & ~fn.isnan(a) | fn.isnan(b) & ~fn.isnan(a)


def _is_less(a: Expr, b: Expr) -> Expr:
    """Compare two numbers of any types exactly."""
    if a.type is b.type:
        return a < b
    if a.type.is_float and b.type.is_float:
        return a.to(F64) < b.to(F64)
    if a.type.is_float:
        return (a < float(b.type.least)) | (fn.floor(a).to(b.type) < b)
    if b.type.is_float:
        return (b >= float(a.type.greatest + 1)) | (a < fn.ceil(b).to(a.type))
    if U64 not in (a.type, b.type):
        return a.to(I64) < b.to(I64)
    is_less = a.to(U64) < b.to(U64)
    return (a < 0) | is_less & (b >= 0)


def _find_insertion_point(k: Builder, lists: Tensor, row: Index, value: Expr, after_equals: bool) -> Expr:
    def is_passed(n: Expr, exists: Expr) -> Expr:
        entry = lists.at(*row, n, where=exists)
        return ~_precedes(value, entry) if after_equals else _precedes(entry, value)

    return count_leading(k, lists.shape[-1], lists.shape[-1], is_passed)


def _bisect(lists: np.ndarray, values: np.ndarray, after_equals: bool) -> np.ndarray:
    """Find insertion points.

    Unlike np.searchsorted, it takes a list for each row and has one answer for an unsorted list.
    """
    if (lists.dtype.kind == "f") != (values.dtype.kind == "f"):  # Python compares integers with floats exactly
        lists, values = lists.astype(object), values.astype(object)
    low, high = np.zeros(values.shape, np.int64), np.full(values.shape, lists.shape[-1])
    while (is_open := low < high).any():
        middle = np.where(is_open, (low + high) // 2, 0)
        entries = lists[middle] if lists.ndim == 1 else np.take_along_axis(lists, middle, -1)
        is_nan = values != values
        passed = (entries <= values) | is_nan if after_equals else (entries < values) | is_nan & (entries == entries)
        low, high = np.where(is_open & passed, middle + 1, low), np.where(is_open & ~np.asarray(passed), middle, high)
    return low


def _sort_feed(feed: Feed) -> Feed:
    def draw(rng: np.random.Generator, dtype: DType) -> np.ndarray:
        return np.sort(feed.draw(rng, dtype))

    return Feed(draw)


@op()
class _Search(Op):
    output_type: DType = DType.i64

    types = NUMBERS

    def validate(self) -> None:
        require_index_types(output_type=self.output_type)


@op(3)
class Bucketize(_Search):
    with_right_bound: bool = True

    traits = Trait.EXACT
    choices = _NAN_LAST

    def dtypes(self, x: DType, borders: DType) -> DType:
        require(x.is_number and borders.is_number, f"takes numbers, not {x} and {borders}")
        return self.output_type

    def shapes(self, x: Operand, borders: Operand) -> Shape:
        require(borders.rank == 1, f"the boundaries must be a list, not of shape {list(borders.shape)}")
        return x.shape

    def reference(self, x: np.ndarray, borders: np.ndarray) -> np.ndarray:
        return _bisect(borders, x, not self.with_right_bound)

    def lower(self, k: Builder, x: Tensor, borders: Tensor) -> Tensor:
        return k.map(x.shape, lambda i: _find_insertion_point(k, borders, (), x.at(*i), not self.with_right_bound))

    samples = (
        Sample(normal(3, 13), given([0, 1, 3, 4])),
        edge(given([0, 1, 2, 3, 5]), fixed([0, 2, 3], None), with_right_bound=False, output_type=DType.i32),
        Sample(wide(5, 9), _sort_feed(wide(12)).typed(DType.f32), differs="it compares in f32"),
        Sample(wide(5, 9), _sort_feed(wide(12)).typed(DType.i64), with_right_bound=False, differs="it compares in f32"),
        edge(normal(*RANK_8), _sort_feed(normal(1))),
        edge(normal(), _sort_feed(normal(7))),
        edge(normal(4), normal(0)),
    )


@op(15)
class SearchSorted(_Search):
    right_mode: bool = False

    traits = Trait.EXACT
    choices = _NAN_LAST

    def dtypes(self, lists: DType, values: DType) -> DType:
        require(common_type(lists, values).is_number, f"takes numbers, not {lists}")
        return self.output_type

    def shapes(self, lists: Operand, values: Operand) -> Shape:
        require(lists.rank >= 1, "the sorted sequence cannot be a scalar")
        if lists.rank > 1:
            same_shape(lists.shape[:-1], values.shape[:-1], "the leading sizes of the sequences and the values")
        return values.shape

    def reference(self, lists: np.ndarray, values: np.ndarray) -> np.ndarray:
        return _bisect(lists, values, self.right_mode)

    def lower(self, k: Builder, lists: Tensor, values: Tensor) -> Tensor:
        return k.map(
            values.shape, lambda i: _find_insertion_point(k, lists, i[: lists.rank - 1], values.at(*i), self.right_mode)
        )

    samples = (
        Sample(_sort_feed(normal(2, 3, 16)), normal(2, 3, 5)),
        edge(_sort_feed(normal(37)), normal(4, 5), right_mode=True, output_type=DType.i32),
        Sample(_sort_feed(wide(2, 13)), wide(2, 11), right_mode=True, differs="NaN and 64-bit values"),
        edge(normal(2, 13), normal(2, 11)),
        edge(_sort_feed(normal(*RANK_8)), normal(*RANK_8)),
        edge(_sort_feed(normal(5)), normal()),
        edge(normal(2, 0), normal(2, 3)),
    )
