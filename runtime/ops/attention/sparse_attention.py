"""Attention over chosen blocks of keys, and the op that chooses them.

Sequences are padded on the left: `key_length` says how many of the last keys are real, and positions and blocks
are counted from the first of those. The queries are the last tokens.
"""

from __future__ import annotations

import math

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.attention.scaled_dot_product import score_factor, softmax_parts
from twinfer.runtime.ops.elementwise.base import NOT_IN_PLUGIN, require_spreads
from twinfer.runtime.ops.linalg.matmul import product
from twinfer.runtime.ops.movement.base import require_single
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, integers, normal
from twinfer.runtime.ops.search.sorting import best_positions
from twinfer.runtime.shapes import Dim, Shape, ceil_div, greatest, least, require, same_shape

_QKV = normal(2, 4, 3, 8), normal(2, 2, 11, 8), normal(2, 2, 11, 5)
_LONGEST = 2**31 - 1


def require_ranks(rank: int, **operands: Operand) -> None:
    for name, x in operands.items():
        require(x.rank == rank, f"{name} must have {rank} axes, but has the shape {list(x.shape)}")


def _require_divides(part: Dim, heads: Dim, what: str) -> None:
    require((part >= 1) & (heads % greatest(part, 1) == 0), f"{part} {what} do not divide {heads} heads")


def lengths_of(k: Builder, key_length: Tensor, batch: Dim, most: Dim = _LONGEST) -> Tensor:
    """Return each sequence's length, clamped between 0 and `most`."""
    spread = k.broadcast(key_length, [batch])
    return k.map([batch], lambda i: fn.clamp(spread.at(*i).to(INDEX), 0, most))


@op(17)
class SparseAttentionIndexer(Op):
    key_block_size: int
    token_budget: int
    num_selection_heads: int = 1

    choices = (
        Choice("A score that is NaN counts as -inf.", When.NAN),
        "Blocks beyond those in block_index_keys are not seen.",
    )

    def validate(self) -> None:
        size, budget = self.key_block_size, self.token_budget
        require(budget <= _LONGEST, f"a budget of {budget} is out of range")
        require(1 <= size <= budget and budget % size == 0, f"a budget of {budget} is not whole blocks of {size}")

    def dtypes(self, query: DType, keys: DType, key_length: DType, weights: DType | None = None) -> list[DType]:
        common_type(query, keys, weights, among=FLOATS)
        require_integers(key_length=key_length)
        return [DType.i32, DType.i32]

    def shapes(self, query: Operand, keys: Operand, key_length: Operand, weights: Operand | None = None) -> list[Shape]:
        require_ranks(4, index_query=query)
        require_ranks(3, block_index_keys=keys)
        batch, heads, length, width = query.shape
        same_shape(keys.shape[::2], (batch, width), "the batch sizes and widths of keys and queries")
        require_spreads(key_length.shape, [batch], "key_length's shape")
        _require_divides(self.num_selection_heads, heads, "selection heads")
        if weights is not None:
            same_shape(weights.shape, (batch, length, heads), "the shape of index_weights and [N, L, Hi]")
        rows = (batch, self.num_selection_heads, length)
        return [(*rows, self._most), rows]

    def reference(
        self, query: np.ndarray, keys: np.ndarray, key_length: np.ndarray, weights: np.ndarray | None = None
    ) -> list[np.ndarray]:
        length, blocks = query.shape[2], keys.shape[1]
        votes = np.maximum(query @ keys.mT[:, None], 0) * (1 if weights is None else weights.mT[..., None])
        scores = np.stack([group.sum(1) for group in np.split(votes, self.num_selection_heads, 1)], 1)
        seen = np.clip(DType.i64.cast(key_length), 0, _LONGEST).reshape(-1, 1, 1) - length + 1 + np.arange(length)
        visible = np.broadcast_to(np.clip(seen // self.key_block_size, 0, blocks), scores.shape[:-1])[..., None]
        scores = np.where((np.arange(blocks) < visible) & ~np.isnan(scores), scores, -np.inf)
        ranked = np.full((*scores.shape[:-1], self._most), -1)
        ranked[..., :blocks] = np.argsort(-scores, kind="stable")[..., : self._most]
        return [np.where(np.arange(self._most) < visible, ranked, -1), np.minimum(visible[..., 0], self._most)]

    def lower(
        self, k: Builder, query: Tensor, keys: Tensor, key_length: Tensor, weights: Tensor | None = None
    ) -> list[Tensor]:
        (batch, heads, length, _), blocks = query.shape, keys.shape[1]
        rows, group = (batch, self.num_selection_heads, length), heads // self.num_selection_heads
        lengths = lengths_of(k, key_length, batch)
        matches = product(k, query, k.reshape(keys, (batch, 1, *keys.shape[1:])), transpose_b=True)

        def visible(i: Index) -> Expr:
            return fn.clamp((lengths.at(i[0]).to(INDEX) - length + 1 + i[2]) // self.key_block_size, 0, blocks)

        def vote(i: Index, head: Expr) -> Expr:
            return fn.maximum(matches.at(i[0], head, *i[2:]), 0) * (weights.at(i[0], i[2], head) if weights else 1)

        def score(i: Index) -> Expr:
            total = k.reduce("sum", [group], lambda r: vote(i, i[1] * group + r[0]))
            return fn.where((i[3] < visible(i)) & ~fn.isnan(total), total, -math.inf)

        scores = k.map((*rows, blocks), score)
        best = scores if scores.is_empty else best_positions(k, scores, least(self._most, blocks), descending=True)
        return [
            k.map((*rows, self._most), lambda i: best.at(*i, where=i[3] < visible(i), other=-1)),
            k.map(rows, lambda i: fn.minimum(visible(i), self._most)),
        ]

    @property
    def _most(self) -> int:
        return self.token_budget // self.key_block_size

    samples = (
        Sample(
            normal(2, 2, 9, 4),
            normal(2, 5, 4),
            given([11, 7], DType.i32),
            key_block_size=2,
            token_budget=6,
            differs=NOT_IN_PLUGIN,
        ),
        Sample(
            *(normal(1, 4, 3, 8), normal(1, 19, 8), given([19], DType.i64), normal(1, 3, 4)),
            key_block_size=1,
            token_budget=7,
            num_selection_heads=2,
            differs=NOT_IN_PLUGIN,
            types=F32_ONLY,
        ),
        Sample(normal(1, 1, 2, 4), normal(1, 0, 4), fixed([2]), key_block_size=4, token_budget=8, types=F32_ONLY),
        Sample(
            *(normal(2, 1, 2, 4), normal(2, 3, 4), given([2**62, -5], DType.i64)),
            key_block_size=2,
            token_budget=8,
            types=F32_ONLY,
            differs="the lengths are out of range",
        ),
    )


@op(17)
class SparseAttention(Op):
    key_block_size: int
    query_block_size: int = 1
    causal: bool = True

    promoted_inputs = (0, 1, 2, 6, 7)
    choices = "A block outside the sequence is skipped, and one that is listed twice counts twice."

    def validate(self) -> None:
        sizes = self.key_block_size, self.query_block_size
        require(min(sizes) >= 1 and max(sizes) <= _LONGEST, f"the block sizes {sizes} are out of range")

    def dtypes(self, query: DType, key: DType, value: DType, blocks: DType, count: DType, *rest: DType) -> DType:
        require_integers(block_indices=blocks, block_count=count, key_length=rest[0] if rest else None)
        return common_type(query, key, value, *rest[1:], among=FLOATS)

    def shapes(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        blocks: Operand,
        count: Operand,
        key_length: Operand | None = None,
        scale: Operand | None = None,
        sinks: Operand | None = None,
    ) -> Shape:
        require_ranks(4, query=query, key=key, value=value, block_indices=blocks)
        batch, heads, length, width = query.shape
        same_shape(key.shape, (batch, *value.shape[1:3], width), "the key's shape and [N, Hkv, S, E]")
        same_shape(value.shape[:1], [batch], "the batch sizes of value and query")
        rows = (batch, blocks.shape[1], ceil_div(length, self.query_block_size))
        same_shape(blocks.shape[:3], rows, "the start of block_indices' shape and [N, Hs, Lq]")
        same_shape(count.shape, rows, "block_count's shape and [N, Hs, Lq]")
        _require_divides(key.shape[1], heads, "key heads")
        _require_divides(blocks.shape[1], heads, "selection heads")
        require_spreads(key_length.shape if key_length else (), [batch], "key_length's shape")
        require_spreads(sinks.shape if sinks else (), [heads], "the sinks' shape")
        require_single(scale=scale)
        return batch, heads, length, value.shape[3]

    def reference(
        self,
        query: np.ndarray,
        key: np.ndarray,
        value: np.ndarray,
        blocks: np.ndarray,
        count: np.ndarray,
        key_length: np.ndarray | None = None,
        scale: np.ndarray | None = None,
        sinks: np.ndarray | None = None,
    ) -> np.ndarray:
        (_, heads, length, width), keys = query.shape, key.shape[2]
        lengths = np.clip(DType.i64.cast(keys if key_length is None else key_length), 0, keys).reshape(-1, 1, 1, 1)
        listed = self._count_attended(blocks, count, lengths, length, keys)
        times, key, value = (np.repeat(x, heads // x.shape[1], 1) for x in (listed, key, value))
        scores = query @ key.mT * (1 / np.sqrt(width) if scale is None else scale.item())
        scores = np.where(times > 0, scores + np.log(times), -np.inf)
        total = np.logaddexp.reduce(scores, -1, keepdims=True)
        total = total if sinks is None else np.logaddexp(total, sinks.reshape(-1, 1, 1))
        return np.where(times > 0, np.exp(scores - total), 0) @ np.where(np.any(times, 2, keepdims=True).mT, value, 0)

    def _count_attended(
        self, blocks: np.ndarray, count: np.ndarray, lengths: np.ndarray, length: int, keys: int
    ) -> np.ndarray:
        """Count how often each query attends to each key, as [N, Hs, L, S]."""
        size, token = self.key_block_size, np.arange(keys) - (keys - lengths)
        times = np.zeros((*count.shape, keys), np.int64)
        for slot in range(blocks.shape[-1]):
            times += (blocks[..., slot, None] == token // size) & (slot < count[..., None])
        times = times[:, :, np.arange(length) // self.query_block_size]
        if self.causal:
            seen = lengths - length + 1 + np.arange(length)[:, None]
            times += (seen // size * size <= token) & (token < seen)
        return times * (token >= 0)

    def lower(
        self,
        k: Builder,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Tensor,
        count: Tensor,
        key_length: Tensor | None = None,
        scale: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (batch, heads, length, width), keys = query.shape, key.shape[2]
        lengths = lengths_of(k, key_length, batch, keys) if key_length else k.map([batch], lambda _: keys)
        places = self._locate_keys(k, blocks, count, lengths, length, keys)
        rows, slots = (batch, heads, length), places.shape[3:]

        def place(i: Index, slot: Expr) -> Expr:
            return places.at(i[0], i[1] // (heads // places.shape[1]), i[2], slot).to(INDEX)

        def gather(x: Tensor, i: Index, slot: Expr, feature: Expr) -> Expr:
            return x.at(i[0], i[1] // (heads // x.shape[1]), place(i, slot), feature, where=place(i, slot) >= 0)

        def score(i: Index) -> Expr:
            match = k.reduce("sum", [width], lambda r: query.at(*i[:3], *r) * gather(key, i, i[3], *r))
            return fn.where(place(i, i[3]) >= 0, match * score_factor(query, scale), -math.inf)

        sink = sinks and k.reshape(sinks, (sinks.size, 1, 1))
        raised, share = softmax_parts(k, k.map((*rows, *slots), score), sink)
        attends = k.map(rows, lambda i: k.reduce("max", slots, lambda r: place(i, *r) >= 0))

        def element(i: Index) -> Expr:
            mixed = k.reduce("sum", slots, lambda r: raised.at(*i[:3], *r) * gather(value, i, r[0], i[3]))
            return fn.where(attends.at(*i[:3]), mixed * share.at(*i[:3], 0), 0)

        return k.map((*rows, value.shape[3]), element)

    def _locate_keys(
        self, k: Builder, blocks: Tensor, count: Tensor, lengths: Tensor, length: Dim, keys: Dim
    ) -> Tensor:
        """Return where each query's keys lie, or -1: first its listed blocks, then the unfinished one that it is in."""
        size, listed = self.key_block_size, blocks.shape[3]
        span = least(size, greatest(keys, 1))

        def element(i: Index) -> Expr:
            row, slot = (*i[:2], i[2] // self.query_block_size), i[3] // span
            real, is_listed = lengths.at(i[0]).to(INDEX), slot < listed
            seen = real - length + 1 + i[2]
            chosen = blocks.at(*row, slot, where=is_listed & (slot < count.at(*row).to(INDEX)), other=-1).to(INDEX)
            token = fn.clamp(fn.where(is_listed, chosen, seen // size), -1, keys // size + 1) * size + i[3] % span
            return fn.where(fn.inside(token, fn.where(is_listed, real, seen)), token + keys - real, -1)

        return k.map((*blocks.shape[:2], length, (listed + int(self.causal)) * span), element)

    samples = (
        Sample(
            *_QKV,
            given([[[[1, 0], [2, -1], [0, 2]]], [[[0, 9], [1, 0], [0, 1]]]], DType.i32),
            given([[[2, 1, 2]], [[1, 2, 0]]], DType.i32),
            given([11, 8], DType.i32),
            key_block_size=3,
        ),
        Sample(
            *_QKV,
            given(np.broadcast_to([[2, 0], [1, 2]], (2, 2, 2, 2)), DType.i64),
            integers(0, 3, 2, 2, 2),
            key_block_size=4,
            query_block_size=2,
            causal=False,
            differs=NOT_IN_PLUGIN,
            types=F32_ONLY,
        ),
        Sample(
            *(*_QKV, integers(0, 1, 2, 4, 3, 1), given(np.arange(2).repeat(12).reshape(2, 4, 3), DType.i64)),
            *(given([2, 9], DType.i64), fixed(0.7, None), normal(4)),
            differs=NOT_IN_PLUGIN,
            key_block_size=2,
            types=F32_ONLY,
        ),
        Sample(
            *(*_QKV, integers(-2, 9, 2, 1, 3, 6), integers(-1, 9, 2, 1, 3), given([2**62], DType.i64)),
            key_block_size=2,
            types=F32_ONLY,
            differs="blocks are out of range and repeated",
        ),
    )
