"""The tile shapes of the GEMM template. Each kernel is built for a few, and the autotuner chooses among them."""

from __future__ import annotations

from typing import NamedTuple

WARP = 32
WIDEST_HEAD = 128
"""The attention templates for many queries keep a row's sums in registers, and so serve heads up to this width."""


class Tile(NamedTuple):
    """A tile is the block of the product that one work-group computes."""

    rows: int
    columns: int
    depth: int
    """This much of the sum, a K block, is taken at a time."""
    own_rows: int
    own_columns: int
    """One work item, or on tensor cores one warp or warpgroup, has accumulators for this many rows and columns."""
    slices: int = 1
    """This many sets of work items divide a K block between them."""
    stages: int = 2
    """Local memory holds this many K blocks, if it is large enough and copies can be asynchronous. Otherwise two."""
    resident: int = 1
    """CUDA is asked to leave registers for this many work-groups on a compute unit."""

    @property
    def owners(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns)


EMULATED = (Tile(32, 32, 8, 4, 8),)
PLAIN = (Tile(32, 64, 32, 8, 4, slices=2, stages=3), Tile(128, 64, 16, 8, 8, resident=3))
SMALL_PLAIN = (Tile(32, 32, 32, 4, 4, slices=2, stages=3),)
"""These join the plain tiles under CUDA, where a further function costs little, as it is built beside the others."""
# Accumulators, fetched operands and their addresses must fit in 128 registers, so more work items share a tile.
FEW_REGISTERS = (PLAIN[0]._replace(own_rows=4), PLAIN[1]._replace(own_columns=4, depth=8))
MMA = (
    Tile(32, 32, 128, 32, 32, slices=4, stages=4),
    Tile(64, 64, 64, 32, 32, stages=4),
    Tile(128, 128, 32, 64, 32, stages=4, resident=2),
)
WGMMA = (
    Tile(64, 64, 64, 64, 64, stages=6),
    Tile(128, 128, 64, 64, 128, stages=3, resident=2),
)
FEW_ROWS = (Tile(32, 64, 128, 32, 32, slices=4, stages=4),)
"""These join the tiles for tensor cores where the rows may be few, as they are in decoding."""
GEMV = (
    Tile(1, 64, 256, 1, 8, slices=32),
    Tile(1, 32, 512, 1, 8, slices=64),
    Tile(4, 32, 512, 4, 8, slices=64),
)
DEEP_GEMV = (Tile(1, 64, 512, 1, 8, slices=32), Tile(1, 32, 1024, 1, 8, slices=64))
"""These have twice as many loads in flight. Like the small plain tile, they are built only under CUDA."""
