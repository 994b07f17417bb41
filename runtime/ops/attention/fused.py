"""Attention as one kernel that never stores its scores. No file names it: a pass puts it in."""

from __future__ import annotations

import math
from collections.abc import Callable

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, Expr, Like
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import op
from twinfer.runtime.ops.attention.scaled_dot_product import ScaledDotProductAttention, score_factor
from twinfer.runtime.shapes import Shape

WIDEST_HEAD = 512
"""A wider query would not fit a GPU's local memory."""


@op(name="ScaledDotProductAttention")
class FusedAttention(ScaledDotProductAttention):
    """The widths of its heads are compiled in, even where the model leaves them open."""

    widest_head: int = WIDEST_HEAD
    """With wider queries it is lowered as two GEMMs after all."""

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
        if query.scalar is not F32 or key.is_empty or query.shape[-1] > self.widest_head:
            return super().lower(k, query, key, value, mask, scale, sink)
        *batch, length, width = self.shapes(query, key, value, mask, scale, sink)
        count, factor = key.shape[-2], score_factor(query, scale)
        queries, keys, values = (k.broadcast(x, (*batch, *x.shape[-2:])) for x in (query, key, value))
        masks = None if self.causal else spread_mask(k, mask, (*batch, length, count))
        sinks = None if sink is None else k.broadcast(sink, (*batch, length, 1))

        def attend(i: Index) -> Expr:
            *outer, row, column = i
            return k.attend(
                (count, int(query.shape[-1])),
                lambda d: queries.at(*outer, row, d) * factor,
                lambda j, d: keys.at(*outer, j, d),
                lambda j: values.at(*outer, j, column),
                lambda j: 0.0 if masks is None else to_bias(masks.at(*outer, row, j)),
                (0, row + 1 if self.causal else count),
                -math.inf if sinks is None else sinks.at(*outer, row, 0),
            )

        shape = (*batch, length, int(width))
        if len(batch) != 2:
            return k.map(shape, attend)
        return lay_heads_last(k, shape, attend)


def lay_heads_last(k: Builder, shape: Shape, attend: Callable[[Index], Expr]) -> Tensor:
    """Return [batch, heads, tokens, width] as a view of tokens that hold all their heads, as the next product wants."""
    order = (0, 2, 1, 3)
    return k.transpose(k.map([shape[a] for a in order], lambda i: attend(tuple(i[a] for a in order))), order)


def spread_mask(k: Builder, mask: Tensor | None, shape: Shape) -> Tensor | None:
    """Return the mask for every score, or None if it is a scalar, which the op passes over."""
    return k.broadcast(mask, shape) if mask is not None and mask.rank else None


def to_bias(mask: Expr) -> Like:
    return mask.to(F32) if mask.type.is_float else fn.where(mask, fn.as_expr(0.0, F32), -math.inf)
