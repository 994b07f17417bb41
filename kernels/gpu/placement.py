"""Which tile of a product a work-group computes, and with split-K which share of its depth."""

from __future__ import annotations

from twinfer.kernels.gpu.dialect import LAST
from twinfer.kernels.gpu.microkernels import Microkernel
from twinfer.kernels.gpu.operands import Gemm
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import ONE, ZERO, Expr, symbol

SPLITS = symbol(LAST, 1)
"""Without PTX, split-K launches its function a second time, for the sums, and says so by negating this."""


class Placement:
    """It declares the work-group's place as it is made. The K blocks from `first` to `end` are this one's."""

    def __init__(self, writer: Writer, gemm: Gemm, microkernel: Microkernel, may_split: bool) -> None:
        self.writer, self.gemm, self.may_split = writer, gemm, may_split
        tile = microkernel.tile
        self.item = writer.counter("item", "get_local_id(0)", microkernel.items)
        self.tile_row = writer.new_counter(_count_tiles(gemm.row.extent, tile.rows))
        self.tile_column = writer.new_counter(_count_tiles(gemm.column.extent, tile.columns))
        self.steps = _count_tiles(gemm.depth, tile.depth)
        # Work-groups that read the same part of the larger operand should run together.
        grid = [gemm.batch, *[self.tile_row, self.tile_column][:: 1 if microkernel.block_bytes else -1]]
        tiles = indices.product(counter.extent for counter in grid)
        group = writer.counter("group", "get_group_id(0)", None if may_split else tiles)
        self.number = writer.counter("tile", group % tiles, tiles)
        writer.spread(self.number, grid)
        self.splits, self.split, self.first, self.end = ONE, ZERO, ZERO, self.steps
        if may_split:
            given = writer(SPLITS)
            self.splits = writer.counter("parts", f"{given} < 0 ? -{given} : {given}", None)
            self.split = writer.counter("split", group // tiles, None)
            self.first = writer.counter("first", self.steps * self.split // self.splits, None)
            end = writer(self.steps * (self.split + 1) // self.splits)
            self.end = writer.counter("end", f"{given} < 0 ? 0 : {end}", None)


def _count_tiles(extent: Expr, size: int) -> Expr:
    return (extent + (size - 1)) // size
