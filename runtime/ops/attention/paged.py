"""The layers of a paged KV cache. No file names them: the "page" pass puts them in, and the executor feeds them.

Each attention layer has a pool of shape [pages, heads, PAGE_TOKENS * (key width + value width)]. For one head, a page
holds its tokens' keys as [key width, PAGE_TOKENS], so that neighbouring tokens fill a vector, and then their values as
[PAGE_TOKENS, value width]. A page has the same number in every pool, so one table serves all layers.
"""

from __future__ import annotations

import math
from dataclasses import field
from typing import NamedTuple

from twinfer.kernels.attention import PAGE_TOKENS
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, Expr, Like
from twinfer.runtime.boundary import Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.op import Op, Operand, op
from twinfer.runtime.ops.attention.fused import lay_heads_last, spread_mask, to_bias
from twinfer.runtime.ops.elementwise.base import require_spreads
from twinfer.runtime.ops.movement.base import only, require_single
from twinfer.runtime.shapes import Dim, Shape, require, same_shape
from twinfer.runtime.traits import Trait


class PageFormat(NamedTuple):
    heads: int
    key_width: int
    value_width: int

    @property
    def head_size(self) -> int:
        """Return how many elements one head has in a page."""
        return PAGE_TOKENS * (self.key_width + self.value_width)

    def locate_key(self, token: Expr, depth: Expr) -> Expr:
        return depth * PAGE_TOKENS + token

    def locate_value(self, token: Expr, column: Expr) -> Expr:
        return token * self.value_width + column + PAGE_TOKENS * self.key_width


@op(name="Parameter")
class PoolInput(Parameter):
    """It takes the pool that stands for two of the model's variables."""

    format: PageFormat = field(metadata={"xml": None})
    variable_type: DType
    """The pool's own type is narrower if every key and value is rounded to that anyway."""
    key_id: str
    value_id: str


@op(name="Parameter")
class TableInput(Parameter):
    """It takes the pages of each row of the batch, in order, and any valid page after them."""

    tokens_input: int
    """The first two sizes of the model's input at this position are the rows, and the new tokens in each."""
    beam_input: int | None
    """The model's input at this position says which of the state's rows each row continues."""


@op()
class ReadPages(Op):
    """It gives the keys or the values of the past as the model's own tensor, which mostly only ShapeOf reads."""

    format: PageFormat = field(metadata={"xml": None})
    output_type: DType
    reads_values: bool

    traits = Trait.COPY
    foldable = False
    is_private = True

    def dtypes(self, pool: DType, table: DType, length: DType) -> DType:
        return self.output_type

    def shapes(self, pool: Operand, table: Operand, length: Operand) -> Shape:
        width = self.format.value_width if self.reads_values else self.format.key_width
        return table.shape[0], self.format.heads, length.item(), width

    def lower(self, k: Builder, pool: Tensor, table: Tensor, length: Tensor) -> Tensor:
        locate = self.format.locate_value if self.reads_values else self.format.locate_key

        def read(i: Index) -> Expr:
            row, head, position, part = i
            return pool.at(_find_page(table, row, position), head, locate(position % PAGE_TOKENS, part))

        return k.map(self.shapes(pool, table, length), read, self.output_type)


@op()
class PagedAttention(Op):
    """It puts the new keys and values in their slots of the pool, and attends to all that each row then has.

    `slots` numbers the tokens of the whole pool. `lengths` holds each row's number of past tokens, and `length` is that
    number as a size, where all rows have the same.
    """

    format: PageFormat = field(metadata={"xml": None})
    causal: bool = False
    windowed: bool = False
    """If this is set, `length` is not read, and `mask` holds the first key that each new token attends to. The last
    is the token itself."""
    appends: bool = True
    """A layer that is kept only for the shape of its result leaves the pool alone."""

    traits = Trait.PRODUCT | Trait.STATEFUL
    foldable = False
    is_private = True

    def shapes(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Operand,
        scale: Operand,
        pool: Operand,
        table: Operand,
        slots: Operand,
        lengths: Operand,
        length: Operand,
        sink: Operand | None = None,
    ) -> Shape:
        (rows, count), (heads, key_width, value_width) = slots.shape, self.format
        require(query.rank == 4 and query.shape[1] % heads == 0, "the queries' heads do not suit the cache's")
        same_shape(query.shape, (rows, query.shape[1], count, key_width), "the queries and the new tokens")
        same_shape(key.shape, (rows, heads, count, key_width), "the keys and the new tokens")
        same_shape(value.shape, (rows, heads, count, value_width), "the values and the new tokens")
        require_single(scale=scale)
        if not self.causal and not self.windowed:
            require_spreads(mask.shape, (*query.shape[:3], length.item() + count), "the mask's shape")
        if sink is not None:
            require_spreads(sink.shape, (*query.shape[:3], 1), "the sink's shape")
        return (*query.shape[:3], value_width)

    def lower(
        self,
        k: Builder,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        scale: Tensor,
        pool: Tensor,
        table: Tensor,
        slots: Tensor,
        lengths: Tensor,
        length: Tensor,
        sink: Tensor | None = None,
    ) -> Tensor:
        layout, (rows, heads, count, _) = self.format, query.shape
        heads = int(heads)
        if self.appends:
            pool = self._append(k, key, value, pool, slots)
        masks = (
            None if self.causal or self.windowed else spread_mask(k, mask, (rows, heads, count, length.item() + count))
        )
        sinks = None if sink is None else k.broadcast(sink, (rows, heads, count, 1))

        def attend(i: Index) -> Expr:
            row, head, token, column = i
            shared = head // (heads // layout.heads)

            def read_bias(j: Expr) -> Like:
                return 0.0 if masks is None else to_bias(masks.at(row, head, token, j, where=j < masks.shape[-1]))

            return k.attend(
                (table.shape[1] * PAGE_TOKENS, layout.key_width),
                lambda d: query.at(row, head, token, d) * only(scale),
                lambda j, d: pool.at(_find_page(table, row, j), shared, layout.locate_key(j % PAGE_TOKENS, d)),
                lambda j: pool.at(_find_page(table, row, j), shared, layout.locate_value(j % PAGE_TOKENS, column)),
                read_bias,
                self._find_keys(mask, lengths.at(row).to(INDEX), count, row, token),
                -math.inf if sinks is None else sinks.at(row, head, token, 0),
            )

        return lay_heads_last(k, (rows, heads, count, layout.value_width), attend)

    def _find_keys(self, mask: Tensor, past: Expr, count: Dim, row: Expr, token: Expr) -> tuple[Like, Like]:
        if self.windowed:
            return mask.at(row, token).to(INDEX), past + token + 1
        return 0, token + 1 if self.causal else past + count

    def _append(self, k: Builder, key: Tensor, value: Tensor, pool: Tensor, slots: Tensor) -> Tensor:
        layout, (rows, count) = self.format, slots.shape

        def write(p: Index) -> list[Write]:
            row, token, head, part = p
            slot = fn.maximum(slots.at(row, token).to(INDEX), 0)
            writes = []
            for source, locate in ((value, layout.locate_value), (key, layout.locate_key)):
                is_inside = part < source.shape[-1]
                position = slot // PAGE_TOKENS, head, locate(slot % PAGE_TOKENS, part)
                writes.append(Write(position, source.at(row, head, token, part, where=is_inside), is_inside))
            return writes

        return k.overwrite(pool, (rows, count, layout.heads, max(layout.key_width, layout.value_width)), write)


def _find_page(table: Tensor, row: Expr, position: Expr) -> Expr:
    return table.at(row, position // PAGE_TOKENS).to(INDEX)
