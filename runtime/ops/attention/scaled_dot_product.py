"""Scaled dot-product attention."""

from __future__ import annotations

import math
import operator

import numpy as np
import scipy

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.elementwise.base import require_spreads
from twinfer.runtime.ops.linalg.matmul import product
from twinfer.runtime.ops.movement.base import only, require_single
from twinfer.runtime.ops.movement.joining import Concat
from twinfer.runtime.ops.samples import F32_ONLY, Sample, fixed, given, normal
from twinfer.runtime.shapes import Dim, Shape, broadcast, require, same

_MOST_SCORES, _MOST_CHUNKS = 1 << 26, 32
"""With more scores than this, the queries are taken in chunks, whose scores share the same memory."""
_QKV = normal(2, 3, 5, 8), normal(2, 3, 7, 8), normal(2, 3, 7, 8)


@op(13)
class ScaledDotProductAttention(Op):
    causal: bool = False

    choices = "A query that may attend to no key gives NaN. Keys and values that are quantisation codes are refused."

    def dtypes(self, query: DType, key: DType, value: DType, mask: DType | None = None, *rest: DType) -> DType:
        require(mask is None or mask.is_float or mask is DType.boolean, f"the mask must not be {mask}")
        return common_type(query, key, value, *rest, among=FLOATS)

    def shapes(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Operand | None = None,
        scale: Operand | None = None,
        sink: Operand | None = None,
    ) -> Shape:
        require(min(query.rank, key.rank, value.rank) >= 2, "query, key and value must each have two axes or more")
        require_single(scale=scale)
        same(query.shape[-1], key.shape[-1], "the widths of query and key")
        length, keys = query.shape[-2], same(key.shape[-2], value.shape[-2], "the lengths of key and value")
        batch = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        if mask is not None and not self.causal:
            require_spreads(mask.shape[-2:], (length, keys), "the end of the mask's shape")
            batch = broadcast(batch, mask.shape[:-2])
        if sink is not None:
            require_spreads(sink.shape, (*batch, length, 1), "the sink's shape")
        return (*batch, length, value.shape[-1])

    def reference(
        self,
        query: np.ndarray,
        key: np.ndarray,
        value: np.ndarray,
        mask: np.ndarray | None = None,
        scale: np.ndarray | None = None,
        sink: np.ndarray | None = None,
    ) -> np.ndarray:
        scores = query @ key.mT * (1 / np.sqrt(query.shape[-1]) if scale is None else scale.item())
        if self.causal:
            mask = np.tri(*scores.shape[-2:], dtype=bool)
        if mask is not None and mask.ndim:
            scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
        if sink is not None:
            take_rows = np.broadcast_shapes(scores.shape[:-1], sink.shape[:-1])
            parts = [np.broadcast_to(scores, (*take_rows, key.shape[-2])), np.broadcast_to(sink, (*take_rows, 1))]
            return scipy.special.softmax(np.concatenate(parts, -1), -1)[..., :-1] @ value
        return (scipy.special.softmax(scores, -1) if scores.size else scores) @ value

    def lower(
        self,
        k: Builder,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        scale: Tensor | None = None,
        sink: Tensor | None = None,
    ) -> Tensor:
        *batch, length, _ = self.shapes(query, key, value, mask, scale, sink)
        factor = score_factor(query, scale)
        count = 1
        pairs = math.prod(batch) * length * key.shape[-2]
        while count < _MOST_CHUNKS and (pairs > count * _MOST_SCORES) & (length >= 2 * count):
            count *= 2

        def attend_chunk(start: Dim, stop: Dim) -> Tensor:
            def take_rows(x: Tensor) -> Tensor:
                if count == 1 or x.rank < 2 or x.shape[-2] == 1:
                    return x
                shape = (*x.shape[:-2], stop - start, x.shape[-1])
                return k.map(shape, lambda i: x.at(*i[:-2], i[-2] + start, i[-1]), x.dtype)

            scores = k.elementwise(lambda score: score * factor, product(k, take_rows(query), key, transpose_b=True))
            if self.causal:
                scores = k.elementwise(_apply_mask, scores, k.map(scores.shape[-2:], lambda i: i[1] <= i[0] + start))
            elif mask is not None and mask.rank:
                scores = k.elementwise(_apply_mask, scores, take_rows(mask))
            return _attend(k, scores, value, None if sink is None else take_rows(sink))

        chunks = [attend_chunk(length * n // count, length * (n + 1) // count) for n in range(count)]
        return chunks[0] if count == 1 else Concat(axis=-2).lower(k, *chunks)

    samples = (
        Sample(*_QKV),
        Sample(normal(2, 19, 16), normal(2, 37, 16), normal(2, 37, 16), normal(2, 1, 37), types=F32_ONLY),
        Sample(*_QKV, given(np.tri(5, 7, 1), DType.boolean), given([0.2]), types=F32_ONLY),
        Sample(*_QKV, causal=True, types=F32_ONLY),
        Sample(*_QKV, normal(5, 7), fixed(0.5, None), causal=True, types=F32_ONLY),
        Sample(*_QKV, fixed(0, None), fixed(40, None), types=F32_ONLY),
        Sample(*_QKV, normal(2, 1, 5, 7), fixed(0.3, None), normal(1, 3, 1, 1), types=F32_ONLY),
        Sample(normal(2, 2, 3, 1, 8), normal(2, 2, 1, 9, 8), normal(1, 2, 1, 9, 5), types=F32_ONLY),  # grouped heads
        Sample(*_QKV, given(np.tri(5, 7, -1), DType.boolean), types=F32_ONLY),
        Sample(normal(1, 3, 4), normal(1, 0, 4), normal(1, 0, 4), types=F32_ONLY, differs="there are no keys"),
    )


def _attend(k: Builder, scores: Tensor, value: Tensor, sink: Tensor | None = None) -> Tensor:
    """Compute softmax(scores) @ value. Dividing comes last, where there are fewer elements to divide."""
    if scores.is_empty:
        return product(k, scores, value)
    raised, share = softmax_parts(k, scores, sink)
    return k.elementwise(operator.mul, product(k, raised, value), share)


def softmax_parts(k: Builder, scores: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return two factors of the softmax along the last axis. The sink is one more score, whose weight goes nowhere."""
    top = k.reduce_axes("max", scores, [scores.rank - 1])
    if sink is not None:
        top = k.elementwise(fn.maximum, top, sink)
    raised = k.elementwise(lambda score, most: fn.exp(score - most), scores, top)
    total = k.reduce_axes("sum", raised, [raised.rank - 1])
    if sink is not None:
        total = k.elementwise(lambda rest, own, most: rest + fn.exp(own - most), total, sink, top)
    return raised, k.elementwise(lambda whole: 1 / whole, total)


def score_factor(query: Tensor, scale: Tensor | None) -> Expr:
    return 1 / fn.sqrt(fn.as_expr(query.shape[-1], query.scalar)) if scale is None else only(scale)


def _apply_mask(score: Expr, mask: Expr) -> Expr:
    return score + mask.to(score.type) if mask.type.is_float else fn.where(mask, score, score - math.inf)
