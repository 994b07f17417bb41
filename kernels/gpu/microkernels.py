"""The GEMM template's micro-kernels, which keep a tile's sums in registers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import ClassVar, NamedTuple

from twinfer.kernels.gpu.blocks import BLOCKS, LocalBlock, PaddedBlock
from twinfer.kernels.gpu.tiles import WARP, Tile
from twinfer.kernels.gpu.writer import WHOLLY, Writer
from twinfer.kernels.ir.expr import F32, Expr, Scalar


class Accumulator(NamedTuple):
    """It names one of a work item's sums, and says how far that lies from the work item's corner."""

    down: int
    across: int
    name: str


class Microkernel(ABC):
    owner_items: ClassVar[int] = 1
    block_bytes = 0
    """Its operands take this much local memory."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.items = tile.owners * tile.slices * self.owner_items

    def slice(self, item: Expr) -> Expr:
        return item // (self.items // self.tile.slices)

    def clear(self, writer: Writer) -> None:
        """Declare the accumulators, and set them to zero."""
        writer.line(f"float {', '.join(f'{each.name} = 0' for each in self.accumulators())};")

    @abstractmethod
    def accumulators(self) -> Iterator[Accumulator]: ...

    @abstractmethod
    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        """Return the row and the column in the tile of this work item's first accumulator."""


class BlockMicrokernel(Microkernel):
    """It multiplies two blocks in local memory."""

    scalar: ClassVar[Scalar]
    """Local memory holds the operands in this type."""
    block_type: ClassVar[type[LocalBlock]] = PaddedBlock
    is_asynchronous: ClassVar[bool] = False
    """`multiply` only starts the work, and `wait` ends it."""

    def __init__(self, tile: Tile, along_depth: tuple[bool, bool]) -> None:
        """`along_depth` says of each operand whether neighbours in local memory are to differ in depth."""
        super().__init__(tile)
        vector = 16 // self.scalar.numpy.itemsize
        self.left = self.block_type(0, tile.rows, tile.depth, along_depth[0], vector)
        self.right = self.block_type(self.left.size, tile.columns, tile.depth, along_depth[1], vector)
        self.step_size = self.left.size + self.right.size
        self.block_bytes = tile.stages * self.step_size * self.scalar.numpy.itemsize

    @property
    def lag(self) -> int:
        """Return how many K blocks may still be being multiplied when the next one starts."""
        return 0

    @abstractmethod
    def encode(self, operand: Expr) -> Expr:
        """Return what local memory holds for an operand."""

    @abstractmethod
    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        """Add the product of the blocks that start at `base`."""

    def wait(self, writer: Writer, pending: int) -> None:
        """Wait until all but this many of the latest products are done."""

    def _first_depth(self, item: Expr) -> Expr:
        return self.slice(item) * (self.tile.depth // self.tile.slices)


class FmaMicrokernel(BlockMicrokernel):
    """Each work item has runs of four columns, and runs of rows, that are spread over the tile.

    With two stages a run has four rows, which lie side by side in local memory. With more, the left block keeps its
    order so that it can be copied asynchronously: a run is then one row, which is read four deep at a time.
    """

    scalar = F32

    def __init__(self, tile: Tile, along_depth: tuple[bool, bool]) -> None:
        super().__init__(tile, (along_depth[0] and tile.stages > 2, False))
        self._run = 1 if self.left.along_depth else 4

    def encode(self, operand: Expr) -> Expr:
        return operand

    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        tile, run, deep = self.tile, self._run, 4 // self._run
        first = self._first_depth(item)
        row, column = self.corner(item)
        left, right = writer(base + self.left.place(row, first)), writer(base + self.right.place(column, first))
        k = writer.new_counter(tile.depth // tile.slices)

        def read(name: str, start: str, block: LocalBlock, across: int, step: int) -> None:
            offset = (
                f"{start} + {writer(block.place(0, k) - block.start)} + {block.place(across, step).value - block.start}"
            )
            writer.line(f"const float4 {name} = *(__local float4 *)({BLOCKS} + {offset});")

        with writer.loop(k, step=deep, unroll=WHOLLY):
            for i in range(0, tile.own_rows, run):
                read(f"left{i // run}", left, self.left, self._down(i), 0)
            for step in range(deep):
                for j in range(0, tile.own_columns, 4):
                    read(f"right{step}_{j // 4}", right, self.right, self._across(j), step)
                for i, j in product(range(tile.own_rows), range(tile.own_columns)):
                    factors = f"left{i // run}.{'xyzw'[i % run + step]}, right{step}_{j // 4}.{'xyzw'[j % 4]}"
                    writer.line(f"sum{i}_{j} = fma({factors}, sum{i}_{j});")

    def accumulators(self) -> Iterator[Accumulator]:
        for i, j in product(range(self.tile.own_rows), range(self.tile.own_columns)):
            yield Accumulator(self._down(i), self._across(j), f"sum{i}_{j}")

    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        """A warp sits 4 down and 8 across, so that each of its reads takes one pass over the banks."""
        owner = item % self.tile.owners
        across = self.tile.columns // self.tile.own_columns
        if across <= 8:
            return owner // across * self._run, owner % across * 4
        down = owner // 8 % 4 + owner // (4 * across) * 4
        return down * self._run, (owner % 8 + owner // WARP % (across // 8) * 8) * 4

    def _down(self, row: int) -> int:
        return row // self._run * (self.tile.rows * self._run // self.tile.own_rows) + row % self._run

    def _across(self, column: int) -> int:
        return column // 4 * (self.tile.columns * 4 // self.tile.own_columns) + column % 4
