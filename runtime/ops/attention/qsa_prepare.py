"""QSAPrepare: one key for each complete block of tokens, for SparseAttentionIndexer to score."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.attention.sparse_attention import lengths_of, require_ranks
from twinfer.runtime.ops.elementwise.base import NOT_IN_PLUGIN, require_spreads
from twinfer.runtime.ops.reduction.normalization import by_root_mean_square
from twinfer.runtime.ops.reduction.reduce import mean
from twinfer.runtime.ops.samples import Sample, fixed, given, normal
from twinfer.runtime.shapes import Dim, Shape, ceil_div, greatest, require, same_shape

_ABSENT = normal(0).const()


@op(17)
class QSAPrepare(Op):
    key_block_size: int
    epsilon: float = 1e-6

    choices = (
        Choice("A negative length counts as 0.", When.NEGATIVE_ARGUMENT),
        "Lengths that need more past blocks than there are, are an error.",
    )

    def validate(self) -> None:
        require(self.key_block_size >= 2, f"key_block_size must be 2 or more, not {self.key_block_size}")

    def dtypes(self, keys: DType, past_blocks: DType, key_length: DType, *rest: DType) -> list[DType]:
        require_integers(key_length=key_length)
        return [common_type(keys, past_blocks, *rest, among=FLOATS)] * 3

    def shapes(
        self,
        keys: Operand,
        past_blocks: Operand,
        key_length: Operand,
        cos: Operand,
        sin: Operand,
        weight: Operand,
        past_keys: Operand,
        past_rope: Operand,
    ) -> list[Shape]:
        require_ranks(3, raw_index_keys=keys, past_block_index_keys=past_blocks)
        (batch, length, width), size = keys.shape, self.key_block_size
        same_shape(past_blocks.shape[::2], (batch, width), "the batch sizes and widths of past and new keys")
        same_shape(past_keys.shape, (batch, size - 1, width), "the shapes given and needed for the unfinished block")
        require_spreads(key_length.shape, [batch], "key_length's shape")
        if weight.size:
            same_shape(weight.shape, [width], "k_norm_weight's shape and the keys' width")
        if cos.size or past_rope.size:
            require_ranks(3, rope_cos=cos)
            rope_width = same_shape(cos.shape, sin.shape, "the shapes of rope_cos and rope_sin")[2]
            require(
                (rope_width % 2 == 0) & (rope_width <= width),
                f"cannot rotate {rope_width} of {width} features in pairs",
            )
            require_spreads(cos.shape, (batch, length, rope_width), "rope_cos' shape")
            same_shape(past_rope.shape, (batch, 2 * rope_width), "past_incomplete_rope's shape and [N, 2 * Dr]")
        lengths: list[Dim] = [0, *key_length.ints()]
        longest = reduce(greatest, lengths)
        needed, cached = greatest(longest - length, 0) // size, past_blocks.shape[1]
        require(needed <= cached, f"key_length needs {needed} past blocks, but there are {cached}")
        return [(batch, longest // size, width), past_keys.shape, past_rope.shape]

    def reference(self, *operands: np.ndarray) -> list[np.ndarray]:
        keys, past_blocks, key_length, cos, sin, weight, past_keys, past_rope = operands
        (batch, length, width), size = keys.shape, self.key_block_size
        lengths = np.maximum(key_length, 0)
        rope = np.concatenate([cos, sin], -1) if past_rope.size else np.zeros(0)
        rope = np.broadcast_to(rope, (batch, length, rope.shape[-1]))
        old_rope = past_rope.reshape(batch, 1, rope.shape[-1])
        blocks = np.zeros((batch, int(lengths.max(initial=0)) // size, width))
        next_keys, next_rope = np.zeros_like(past_keys), np.zeros_like(old_rope)
        for n, total in enumerate(np.broadcast_to(lengths, batch).tolist()):
            (cached, waiting), start = divmod(max(total - length, 0), size), max(length - total, 0)
            pending = np.concatenate([past_keys[n, :waiting], keys[n, start:]])
            angles = np.concatenate([old_rope[n].repeat(waiting, 0), rope[n, start:]])
            whole, rest = divmod(len(pending), size)
            pooled = pending[: whole * size].reshape(whole, size, width).mean(1)
            blocks[n, :cached] = past_blocks[n, :cached]
            blocks[n, cached : cached + whole] = self._normalise_and_rotate(
                pooled, weight, angles[: whole * size : size]
            )
            if rest:
                next_keys[n, :rest], next_rope[n] = pending[-rest:], angles[-rest]
        return [blocks, next_keys, next_rope.reshape(past_rope.shape)]

    def _normalise_and_rotate(self, pooled: np.ndarray, weight: np.ndarray, angles: np.ndarray) -> np.ndarray:
        if weight.size:
            pooled = pooled / np.sqrt(np.mean(pooled**2, 1, keepdims=True) + self.epsilon) * weight
        cos, sin = np.split(angles, 2, 1)
        first, second, still = np.split(pooled, [cos.shape[1] // 2, cos.shape[1]], 1)
        return np.hstack([np.hstack([first, second]) * cos + np.hstack([-second, first]) * sin, still])

    def lower(self, k: Builder, *operands: Tensor) -> list[Tensor]:
        keys, past_blocks, key_length, cos, sin, weight, past_keys, past_rope = operands
        (batch, length, width), size = keys.shape, self.key_block_size
        if not past_rope.is_empty:
            cos, sin = (k.broadcast(x, (batch, length, x.shape[2])) for x in (cos, sin))
        tokens = _Tokens(size, lengths_of(k, key_length, batch), keys, past_keys, cos, sin, past_rope)
        grouped = k.map(
            (batch, ceil_div(length, size), width, size),
            lambda i: tokens.key(i[0], (tokens.cached(i[0]) + i[1]) * size + i[3], i[2]),
        )
        new = k.reshape(mean(k, grouped, [3]), grouped.shape[:3])
        if not weight.is_empty:
            new = k.elementwise(lambda v, gain: v * gain, by_root_mean_square(k, new, [2], self.epsilon), weight)
        if not past_rope.is_empty:
            new = _apply_rope(k, new, tokens)

        def block(i: Index) -> Expr:
            n, number, feature = i
            fresh = number - tokens.cached(n)
            is_new = fn.inside(fresh, new.shape[1]) & (number < tokens.total(n) // size)
            old = past_blocks.at(*i, where=(fresh < 0) & (number < past_blocks.shape[1]))
            return new.at(n, fresh, feature, where=is_new, other=old)

        def unfinished(n: Expr) -> Expr:
            return tokens.total(n) // size * size

        return [
            k.map(self.shapes(*operands)[0], block),
            k.map(past_keys.shape, lambda i: tokens.key(i[0], unfinished(i[0]) + i[1], i[2])),
            past_rope
            if past_rope.is_empty
            else k.map(past_rope.shape, lambda i: tokens.rope(i[0], unfinished(i[0]), i[1])),
        ]

    samples = (
        Sample(
            *(normal(2, 10, 6), normal(2, 0, 6), given([10, 7], DType.i32), normal(2, 10, 4), normal(2, 10, 4)),
            *(normal(6).const(), normal(2, 3, 6), normal(2, 8)),
            key_block_size=4,
        ),
        Sample(
            *(normal(3, 1, 4), normal(3, 2, 4), given([11, 8, 9], DType.i64), normal(1, 1, 4), normal(1, 1, 4)),
            *(normal(4), normal(3, 3, 4), normal(3, 8)),
            key_block_size=4,
            epsilon=0.1,
            differs=NOT_IN_PLUGIN,
            types=[DType.f32],
        ),
        Sample(
            *(normal(2, 5, 3), normal(2, 2, 3), fixed([10]), _ABSENT, _ABSENT, _ABSENT, normal(2, 1, 3), _ABSENT),
            key_block_size=2,
            types=[DType.f32],
        ),
    )


class _Tokens(NamedTuple):
    """This reads the tokens that are in no block yet, past and new, by their position in the sequence. Others are 0."""

    size: int
    lengths: Tensor
    keys: Tensor
    past_keys: Tensor
    cos: Tensor
    sin: Tensor
    past_rope: Tensor

    def total(self, n: Expr) -> Expr:
        return self.lengths.at(n).to(INDEX)

    def cached(self, n: Expr) -> Expr:
        return fn.maximum(self.total(n) - self.keys.shape[1], 0) // self.size

    def key(self, n: Expr, token: Expr, feature: Expr) -> Expr:
        row, slot = self._find_row(n, token), token - self.cached(n) * self.size
        old = self.past_keys.at(n, slot, feature, where=(row < 0) & fn.inside(slot, self.size - 1))
        return self.keys.at(n, row, feature, where=fn.inside(row, self.keys.shape[1]), other=old)

    def rope(self, n: Expr, token: Expr, column: Expr, where: Expr | bool = True) -> Expr:
        """Read the cosines and then the sines of a token that starts a block."""
        row, rope_width = self._find_row(n, token), self.cos.shape[2]
        is_new = fn.inside(row, self.keys.shape[1]) & where
        old = self.past_rope.at(n, column, where=(row < 0) & where)
        sine = self.sin.at(n, row, column - rope_width, where=is_new & (column >= rope_width), other=old)
        return self.cos.at(n, row, column, where=is_new & (column < rope_width), other=sine)

    def _find_row(self, n: Expr, token: Expr) -> Expr:
        return token + self.keys.shape[1] - self.total(n)


def _apply_rope(k: Builder, x: Tensor, tokens: _Tokens) -> Tensor:
    rope_width = tokens.cos.shape[2]

    def element(i: Index) -> Expr:
        n, number, feature = i
        token = (tokens.cached(n) + number) * tokens.size
        is_rotated, is_first = feature < rope_width, feature < rope_width // 2
        cos, sin = (tokens.rope(n, token, feature + start, is_rotated) for start in (0, rope_width))
        partner = x.at(
            n, number, fn.where(is_first, feature + rope_width // 2, feature - rope_width // 2), where=is_rotated
        )
        return fn.where(is_rotated, x.at(*i) * cos + fn.where(is_first, -partner, partner) * sin, x.at(*i))

    return k.map(x.shape, element)
