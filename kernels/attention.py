"""Sees a kernel as fused attention, for the back ends' templates, which never store the scores.

    score(row, key) = sum over depth of query(row, depth) * key(key, depth), plus bias(row, key)
    result(row, column) = sum over keys of softmax(score)(row, key) * value(key, column)

A row attends to the keys from its `first` up to its `stop`, and to a `sink`: one more score, whose weight goes
nowhere. Heads that share keys are rows of one batch. A template takes the keys in spans, and merges the spans'
partial results, as in FlashAttention. With few rows, different spans go to different threads, as in Flash-Decoding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import DOT, F32, INDEX, ZERO, Expr, const, fresh_carry, fresh_var, node
from twinfer.kernels.ir.kernel import Buffer, Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, load, substituter, walk

PAGE_TOKENS = 16
"""Templates take keys in aligned groups of this many, which is also what a page of a KV cache holds."""
NO_SCORE = const(-math.inf, F32)
_LEAST_EXPONENT = -80.0
"""A weight below the exponential of this is taken as 0, as subnormal factors stall some processors."""
_RESULT = fresh_carry("attention", F32)


class Partial(NamedTuple):
    """A partial result covers some of a row's keys, each of which has the weight exp(score - top)."""

    top: Expr
    total: Expr
    """This is the sum of the weights."""
    weighted: Expr
    """This is the sum of the values times their weights."""

    def merge(self, other: Partial) -> Partial:
        """Return the result over both sets of keys. Merging with an empty one changes no bit."""
        top = larger(self.top, other.top)
        mine, theirs = weigh(self.top, top), weigh(other.top, top)
        total = blend(self.total, mine, other.total, theirs)
        return Partial(top, total, blend(self.weighted, mine, other.weighted, theirs))


EMPTY = Partial(NO_SCORE, const(0, F32), const(0, F32))


def larger(a: Expr, b: Expr) -> Expr:
    """Return a maximum that passes over a NaN in `b`, which its weight then carries into the result."""
    return fn.where(b > a, b, a)


def weigh(score: Expr, top: Expr, exp: Callable[[Expr], Expr] = fn.exp) -> Expr:
    """Return a score's weight. The exponential gets only NaN, or values from -80 to 0."""
    exponent = score - fn.where(top.eq(NO_SCORE), 0.0, top)
    vanishes = exponent < _LEAST_EXPONENT
    return fn.where(vanishes, 0.0, exp(fn.where(vanishes, 0.0, exponent)))


def blend(mine: Expr, my_factor: Expr, theirs: Expr, their_factor: Expr) -> Expr:
    return fn.fma(mine, my_factor, theirs * their_factor)


@dataclass(frozen=True)
class Attention:
    """Every operand may be read wherever its counters are inside their extents, but a key past `stop` is anything."""

    epilogue: Kernel
    batch: Expr
    row: Expr
    column: Expr
    query: Expr
    key: Expr
    value: Expr
    bias: Expr
    first: Expr
    stop: Expr
    sink: Expr
    position: Expr
    """This counts the keys."""
    depth: Expr

    def find_tile_rows(self, most: int) -> int:
        """Return the largest number up to `most` that always divides the rows, such as the heads that share keys."""
        factor = math.gcd(*polynomials.terms(self.row.extent).values())
        return max(n for n in range(1, most + 1) if factor % n == 0)

    def add_bias(self, product: Expr) -> Expr:
        """Return the score at `position`, given the product of query and key there."""
        return product if self.bias.is_const and not self.bias.value else product + self.bias

    def mask_score(self, product: Expr) -> Expr:
        """Return the score at `position`, or NO_SCORE if the row does not attend to that key."""
        return fn.where((self.position >= self.first) & (self.position < self.stop), self.add_bias(product), NO_SCORE)

    def finish(self, whole: Partial) -> Kernel:
        """Return the kernel's stores, given the result over all keys."""
        if self.sink is not NO_SCORE:
            whole = whole.merge(Partial(self.sink, const(1, F32), const(0, F32)))
        return self.epilogue.map_roots(substituter({_RESULT: whole.weighted / whole.total}))


class PartialLayout(NamedTuple):
    """The layout says where a buffer keeps a partial result for each row and split."""

    attention: Attention
    splits: Expr

    @property
    def size(self) -> Expr:
        return self._count * (self.attention.column.extent + 2)

    def locate(self, split: Expr) -> Partial:
        """Return the offsets of the parts, in terms of the attention's own counters."""
        batch, row, column = self.attention.batch, self.attention.row, self.attention.column
        entry = indices.flatten([batch, row, split], [batch.extent, row.extent, self.splits])
        statistics = self._count * column.extent + entry * 2
        return Partial(statistics, statistics + 1, entry * column.extent + column)

    def merge_splits(self, buffer: Buffer) -> Kernel:
        """Return the kernel that merges the splits in order, and applies the epilogue."""
        split = fresh_var("split", self.splits)
        so_far = Partial(*(fresh_carry(name, F32) for name in Partial._fields))
        merged = so_far.merge(Partial(*(load(buffer, offset) for offset in self.locate(split))))
        loop = node(Opcode.FOLD, INDEX, (self.splits, split, *so_far, *EMPTY, *merged), len(EMPTY))
        return self.attention.finish(Partial(*(node(Opcode.ITEM, F32, (loop,), n) for n in range(len(EMPTY)))))

    @property
    def _count(self) -> Expr:
        return self.attention.batch.extent * self.attention.row.extent * self.splits


def match_attention(kernel: Kernel) -> Attention | None:
    """Return the kernel as attention, if it has any. Fusion gives such a kernel no other loop."""
    if (found := _find(kernel)) is None:
        return None
    query, key, value, *settings = found.args[:-2]
    scored = query.free.union(key.free, *(e.free for e in settings))
    columns = [axis for axis in kernel.axes if axis in value.free and axis not in scored]
    batches = [axis for axis in kernel.axes if axis in key.free | value.free and axis not in columns]
    rows = [axis for axis in kernel.axes if axis not in (*columns, *batches)]
    kernel, column = kernel.merge_axes(columns)
    kernel, row = kernel.merge_axes(rows)
    kernel, batch = kernel.merge_axes(batches)
    found = _find(kernel)
    assert found is not None
    query, key, value, bias, first, stop, sink, position, depth = found.args
    first, stop = (fn.clamp(bound, ZERO, position.extent) for bound in (first, stop))
    take_out = Rewriter({found: _RESULT}, enter=lambda e: e.holds & DOT)
    epilogue = replace(kernel.map_roots(take_out), axes=(batch, row, column))
    return Attention(epilogue, batch, row, column, query, key, value, bias, first, stop, sink, position, depth)


def _find(kernel: Kernel) -> Expr | None:
    return next((e for e in walk(kernel.roots, lambda e: e.holds & DOT) if e.op is Opcode.ATTEND), None)
