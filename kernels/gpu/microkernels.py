"""The GEMM template's micro-kernels, which multiply two blocks in local memory into accumulators in registers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import ClassVar, NamedTuple

from twinfer.kernels.gpu.tiles import WARP, Tile
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, U16, Expr, Scalar, const
from twinfer.kernels.ir.opcodes import Opcode

BLOCKS = "blocks"
"""This is the C name of the local memory that holds both operands' blocks, twice over."""


class LocalBlock(NamedTuple):
    """It says where one operand's K block lies in local memory. `across` is a row or a column."""

    start: int
    size: int
    across_stride: int
    depth_stride: int

    def place(self, across: Expr | int, depth: Expr | int) -> Expr:
        return fn.as_expr(across) * self.across_stride + depth * self.depth_stride + self.start


class Accumulator(NamedTuple):
    """It names one of a work item's sums, and says how far that lies from the work item's corner."""

    down: int
    across: int
    name: str


class Microkernel(ABC):
    scalar: ClassVar[Scalar]
    """Local memory holds the operands in this type."""
    owner_items: ClassVar[int]

    def __init__(self, tile: Tile, along_depth: tuple[bool, bool]) -> None:
        """`along_depth` says of each operand whether neighbours in global memory differ in depth."""
        self.tile = tile
        self.items = tile.owners * tile.slices * self.owner_items
        self.width = 16 // self.scalar.numpy.itemsize
        self.left = self._block(0, tile.rows, along_depth[0])
        self.right = self._block(self.left.size, tile.columns, along_depth[1])
        self.step_size = self.left.size + self.right.size

    def _block(self, start: int, extent: int, along_depth: bool) -> LocalBlock:
        """Lay out an operand's block. Lines are padded by one vector, which spreads them over the banks."""
        return LocalBlock(start, self.tile.depth * (extent + self.width), 1, extent + self.width)

    def slice(self, item: Expr) -> Expr:
        return item // (self.items // self.tile.slices)

    def _first_depth(self, item: Expr) -> Expr:
        return self.slice(item) * (self.tile.depth // self.tile.slices)

    @abstractmethod
    def encode(self, operand: Expr) -> Expr:
        """Return what local memory holds for an operand."""

    @abstractmethod
    def clear(self, writer: Writer) -> None:
        """Declare the accumulators, and set them to zero."""

    @abstractmethod
    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        """Add the product of the blocks that start at `base`."""

    @abstractmethod
    def accumulators(self) -> Iterator[Accumulator]: ...

    @abstractmethod
    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        """Return the row and the column in the tile of this work item's first accumulator."""


class FmaMicrokernel(Microkernel):
    """Each work item keeps its share in registers, as 4×4 patches that are spread over the tile."""

    scalar = F32
    owner_items = 1

    def encode(self, operand: Expr) -> Expr:
        return operand

    def clear(self, writer: Writer) -> None:
        writer.line(f"float4 {', '.join(f'sum{i}_{j} = 0' for i, j in self._sums())};")

    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        tile = self.tile
        first = self._first_depth(item)
        k = writer.new_counter(tile.depth // tile.slices)
        row, column = self.corner(item)
        sides = [
            ("left", self.left, row, [self._down(i) for i in range(0, tile.own_rows, 4)]),
            ("right", self.right, column, [self._across(j) for j in range(tile.own_columns // 4)]),
        ]
        starts = [writer(base + block.place(corner, first)) for _, block, corner, _ in sides]
        writer.line("#pragma unroll")
        with writer.loop(k):
            for (side, block, _, shifts), start in zip(sides, starts, strict=True):
                line = f"{BLOCKS} + {start} + {writer(k * block.depth_stride)}"
                for n, shift in enumerate(shifts):
                    writer.line(f"const float4 {side}{n} = *(__local float4 *)({line} + {shift});")
            for i, j in self._sums():
                writer.line(f"sum{i}_{j} = fma((float4)left{i // 4}.s{i % 4}, right{j}, sum{i}_{j});")

    def accumulators(self) -> Iterator[Accumulator]:
        for (i, j), part in product(self._sums(), range(4)):
            yield Accumulator(self._down(i), self._across(j) + part, f"sum{i}_{j}.s{part}")

    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        """A warp sits 4 down and 8 across, so that each of its reads takes one pass over the banks."""
        owner = item % self.tile.owners
        across = self.tile.columns // self.tile.own_columns
        if across <= 8:
            return owner // across * 4, owner % across * 4
        return (owner // 8 % 4 + owner // (4 * across) * 4) * 4, (owner % 8 + owner // WARP % (across // 8) * 8) * 4

    def _sums(self) -> Iterator[tuple[int, int]]:
        return product(range(self.tile.own_rows), range(self.tile.own_columns // 4))

    def _down(self, row: int) -> int:
        return row // 4 * (self.tile.rows * 4 // self.tile.own_rows) + row % 4

    def _across(self, patch: int) -> int:
        return patch * (self.tile.columns * 4 // self.tile.own_columns)


def half_bits(operand: Expr) -> Expr | None:
    """Return the f16 that an operand is a widening of, or None if it is not one."""
    if operand.op is Opcode.DECODE and operand.value == "f16":
        return operand.args[0]
    if operand is const(0, F32):
        return const(0, U16)
    if operand.op is Opcode.SELECT:
        first, second = map(half_bits, operand.args[1:])
        return None if first is None or second is None else fn.where(operand.args[0], first, second)
    return None


class TensorCoreMicrokernel(Microkernel):
    """It uses NVIDIA's 16×8×16 product of f16 fragments, summed in f32. PTX fixes which lane holds what."""

    scalar = U16
    owner_items = WARP

    def _block(self, start: int, extent: int, along_depth: bool) -> LocalBlock:
        if not along_depth:
            return super()._block(start, extent, along_depth)
        return LocalBlock(start, extent * (self.tile.depth + self.width), self.tile.depth + self.width, 1)

    def encode(self, operand: Expr) -> Expr:
        bits = half_bits(operand)
        assert bits is not None
        return bits

    def clear(self, writer: Writer) -> None:
        for i, j in self._sums():
            writer.line(f"float {', '.join(f'sum{i}_{j}_{part} = 0' for part in range(4))};")

    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        tile = self.tile
        row, column = self._warp_corner(item)
        low, high = item // 8 % 2 * 8, item // 16 % 2 * 8
        first = self._first_depth(item)
        left = self._address(writer, self.left, base + self.left.place(row + low, first + high), item)
        right = self._address(writer, self.right, base + self.right.place(column + high, first + low), item)
        k = writer.new_counter(tile.depth // tile.slices)
        writer.line("#pragma unroll")
        with writer.loop(k, step=16):
            for i in range(tile.own_rows // 16):
                self._load_fragments(writer, f"left{i}", self.left, left, i * 16, k)
            for j in range(tile.own_columns // 16):
                self._load_fragments(writer, f"right{j}", self.right, right, j * 16, k)
            for i, j in self._sums():
                sums = ", ".join(f'"+f"(sum{i}_{j}_{part})' for part in range(4))
                words = [f"left{i}_{n}" for n in range(4)] + [f"right{j // 2}_{j % 2 * 2 + n}" for n in range(2)]
                factors = ", ".join(f'"r"({word})' for word in words)
                writer.line(
                    'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 '
                    f'{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"\n    : {sums} : {factors});'
                )

    def accumulators(self) -> Iterator[Accumulator]:
        for (i, j), part in product(self._sums(), range(4)):
            yield Accumulator(i * 16 + part // 2 * 8, j * 8 + part % 2, f"sum{i}_{j}_{part}")

    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        row, column = self._warp_corner(item)
        return row + item // 4 % 8, column + item % 4 * 2

    def _sums(self) -> Iterator[tuple[int, int]]:
        return product(range(self.tile.own_rows // 16), range(self.tile.own_columns // 8))

    def _warp_corner(self, item: Expr) -> tuple[Expr, Expr]:
        warp = item // WARP % self.tile.owners
        across = self.tile.columns // self.tile.own_columns
        return warp // across * self.tile.own_rows, warp % across * self.tile.own_columns

    @staticmethod
    def _address(writer: Writer, block: LocalBlock, corner: Expr, item: Expr) -> str:
        """Declare this lane's address. Each eight lanes point to the eight lines of one 8×8 matrix."""
        offset = writer(corner + item % 8 * max(block.across_stride, block.depth_stride))
        return writer.declare("const uint", f"(uint)(size_t)({BLOCKS} + {offset})", "address")

    @staticmethod
    def _load_fragments(writer: Writer, name: str, block: LocalBlock, address: str, across: int, k: Expr) -> None:
        words = [f"{name}_{n}" for n in range(4)]
        outputs = ", ".join(f'"=r"({word})' for word in words)
        offset = writer((block.place(across, k) - block.start) * 2)
        transposing = ".trans" if block.depth_stride > 1 else ""
        writer.line(
            f"uint {', '.join(words)};\n"
            f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{transposing}.shared.b16 '
            f'{{%0,%1,%2,%3}}, [%4];"\n    : {outputs} : "r"({address} + (uint){offset}) : "memory");'
        )
