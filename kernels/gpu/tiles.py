"""The tile shapes of the GEMM template, and the model of their cost that chooses among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from twinfer.kernels.gpu.hardware import Hardware

WARP = 32


class Tile(NamedTuple):
    """A tile is the block of the product that one work-group computes."""

    rows: int
    columns: int
    depth: int
    """This much of the sum, a K block, is in local memory at a time."""
    own_rows: int
    own_columns: int
    """One work item, or on tensor cores one warp, has accumulators for this many rows and columns."""
    slices: int = 1
    """This many sets of work items divide a K block between them."""
    rate: int = 100
    """A compute unit that is full of these tiles does this many multiply-adds a nanosecond."""
    step_ns: int = 300
    """Each K block costs this wait, which work-groups on one compute unit sit out together."""
    resident: int = 2
    """This many work-groups fit on a compute unit at once."""

    @property
    def owners(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns)


class GemmSize(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


class TileChoice(NamedTuple):
    nanoseconds: float
    tile: Tile
    splits: int
    """This many work-groups divide each tile's depth. Above 1 that is split-K, and a second kernel adds their sums."""


EMULATED = (Tile(32, 32, 8, 4, 8),)
# The shapes, and every figure from here on, are fitted to timings of ResNet-50's and BERT's products on an H200.
PLAIN = (
    Tile(32, 64, 32, 8, 4, slices=2, rate=154, step_ns=277, resident=5),
    Tile(128, 64, 16, 8, 8, slices=1, rate=180, step_ns=308, resident=3),
)
# Accumulators, fetched operands and their addresses must fit in 128 registers, so more work items share a tile.
FEW_REGISTERS = (PLAIN[0]._replace(own_rows=4), PLAIN[1]._replace(own_columns=4, depth=8))
TENSOR = (
    Tile(32, 32, 128, 32, 32, slices=4, rate=755, step_ns=532, resident=5),
    Tile(64, 64, 64, 32, 32, slices=1, rate=1018, step_ns=441, resident=5),
    Tile(128, 128, 32, 64, 32, slices=1, rate=1617, step_ns=447, resident=2),
)

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_START_NS = 1900
_RESULT_NS = 0.09
_PARTIAL_SUM_NS = 0.0005
_FINISH_NS = 8000
"""Split-K's second kernel costs this much: its own time, and its launch on the host."""


def list_fma_tiles(hardware: Hardware) -> Sequence[Tile]:
    if hardware.emulated:
        return EMULATED
    return FEW_REGISTERS if hardware.has_few_registers else PLAIN


def count_groups(tile: Tile, size: GemmSize) -> int:
    return size.batches * -(-size.rows // tile.rows) * -(-size.columns // tile.columns)


def choose_tile(tiles: Sequence[Tile], size: GemmSize, compute_units: int, may_split: bool) -> TileChoice:
    return min(
        TileChoice(_estimate_ns(tile, size, splits, compute_units), tile, splits)
        for tile in tiles
        for splits in (_SPLITS if may_split and count_groups(tile, size) < compute_units * tile.resident else (1,))
        if splits == 1 or splits * tile.depth <= size.depth
    )


def _estimate_ns(tile: Tile, size: GemmSize, splits: int, compute_units: int) -> float:
    queued = -(-count_groups(tile, size) * splits // compute_units)
    steps = -(-size.depth // (tile.depth * splits))
    busy = queued * tile.rows * tile.columns * (steps * tile.depth / tile.rate + _RESULT_NS)
    waiting = -(-queued // tile.resident) * (steps * tile.step_ns + _START_NS)
    finish = _FINISH_NS + splits * size.batches * size.rows * size.columns * _PARTIAL_SUM_NS
    return busy + waiting + (finish if splits > 1 else 0)
