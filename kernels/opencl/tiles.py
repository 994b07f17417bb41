"""The tile shapes of the matrix product template, and the model of their cost that chooses among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

WARP = 32


class Tile(NamedTuple):
    """The block of the product that one work-group computes."""

    rows: int
    columns: int
    depth: int
    """How much of the sum is in local memory at a time."""
    own_rows: int
    own_columns: int
    """The share of one work item or, on tensor cores, of one warp."""
    slices: int = 1
    """How many sets of work items divide the depth between them."""
    rate: float = 100
    """Multiply-adds a nanosecond that a compute unit full of these reaches."""
    resident: int = 2
    """How many fit on a compute unit at once."""

    @property
    def owners(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns)


class Size(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


class Choice(NamedTuple):
    nanoseconds: float
    tile: Tile
    splits: int
    """How many work-groups divide each tile's depth. Above 1, a second kernel adds their sums up."""


EMULATED = (Tile(32, 32, 16, 4, 8),)
PLAIN = (
    Tile(32, 32, 32, 4, 4, 2, 90, 6),
    Tile(64, 64, 16, 8, 4, 1, 130, 4),
    Tile(128, 64, 16, 8, 8, 1, 160, 3),
    Tile(128, 128, 16, 8, 8, 1, 170, 2),
)
TENSOR = (
    Tile(32, 32, 64, 16, 16, 1, 300, 6),
    Tile(64, 64, 64, 32, 32, 1, 700, 4),
    Tile(128, 128, 32, 64, 32, 1, 1100, 2),
)

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_STEP_NS = 600
_FINISH_NS = 3000
_BYTES_A_NS = 2000


def group_count(tile: Tile, size: Size) -> int:
    return size.batches * -(-size.rows // tile.rows) * -(-size.columns // tile.columns)


def cheapest(tiles: Sequence[Tile], size: Size, compute_units: int, may_split: bool) -> Choice:
    return min(
        Choice(_cost(tile, size, splits, compute_units), tile, splits)
        for tile in tiles
        for splits in (_SPLITS if may_split and group_count(tile, size) < compute_units * tile.resident else (1,))
        if splits == 1 or splits * tile.depth <= size.depth
    )


def _cost(tile: Tile, size: Size, splits: int, compute_units: int) -> float:
    queued = -(-group_count(tile, size) * splits // compute_units)
    steps = -(-size.depth // (tile.depth * splits))
    arithmetic = queued * (steps + 1) * tile.rows * tile.columns * tile.depth / tile.rate
    waiting = -(-queued // tile.resident) * (steps + 2) * _STEP_NS
    finish = _FINISH_NS + 8 * splits * size.batches * size.rows * size.columns / _BYTES_A_NS
    return max(arithmetic, waiting) + (finish if splits > 1 else 0)
