"""The micro-kernels for NVIDIA's tensor cores, which multiply 16-bit floats and sum in f32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from twinfer.kernels.gpu.blocks import BLOCKS, LocalBlock, PaddedBlock
from twinfer.kernels.gpu.microkernels import Accumulator, BlockMicrokernel
from twinfer.kernels.gpu.tiles import WARP, Tile
from twinfer.kernels.gpu.writer import WHOLLY, Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, INDEX, U16, Expr, const, node
from twinfer.kernels.ir.opcodes import Opcode

FORMATS = ("f16", "bf16")
_WARPGROUP = 4 * WARP
_LINE = 64
"""A line of a swizzled block holds this many elements, and a K block for wgmma is as deep."""


def find_bits(operand: Expr, name: str) -> Expr | None:
    """Return the bits, in the format of this name, that an operand is a widening of, or None if it is not one."""
    if operand.op is Opcode.DECODE and operand.value == name:
        return operand.args[0]
    if operand is const(0, F32):
        return const(0, U16)
    if operand.op is Opcode.SELECT:
        first, second = (find_bits(arg, name) for arg in operand.args[1:])
        return None if first is None or second is None else fn.where(operand.args[0], first, second)
    return None


def take_bits(operand: Expr, format_name: str) -> Expr:
    bits = find_bits(operand, format_name)
    assert bits is not None
    return bits


def load_fragments(writer: Writer, block: PaddedBlock, corner: Expr, item: Expr, is_left: bool) -> list[str]:
    """Load the 16×16 elements at this offset in local memory, and return the names of this lane's four words.

    A left operand's words are one fragment. A right operand's are two, each of eight columns.
    """
    low, high = item // 8 % 2 * 8, item // 16 % 2 * 8
    # Each eight lanes point to the eight lines of one 8×8 matrix.
    own = block.place(*((low, high) if is_left else (high, low))) - block.start + item % 8 * block.stride
    address = f"local_address({BLOCKS} + {writer(own)} + {writer(corner)})"
    words = [writer.declare("uint", "0", "word") for _ in range(4)]
    outputs = ", ".join(f'"=r"({word})' for word in words)
    writer.line(
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{"" if block.along_depth else ".trans"}.shared.b16 '
        f'{{%0,%1,%2,%3}}, [%4];"\n    : {outputs} : "r"({address}) : "memory");'
    )
    return words


def multiply_fragments(writer: Writer, format_name: str, sums: Sequence[str], words: Sequence[str]) -> None:
    """Add a 16×8×16 product to four sums, given the left fragment's four words and then the right one's two."""
    results, factors = ", ".join(f'"+f"({name})' for name in sums), ", ".join(f'"r"({word})' for word in words)
    writer.line(
        f'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{format_name}.{format_name}.f32 '
        f'{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"\n    : {results} : {factors});'
    )


class _TensorCoreMicrokernel(BlockMicrokernel):
    scalar = U16

    def __init__(self, tile: Tile, along_depth: tuple[bool, bool], format_name: str) -> None:
        super().__init__(tile, along_depth)
        self.format_name = format_name

    def encode(self, operand: Expr) -> Expr:
        return take_bits(operand, self.format_name)


class MmaMicrokernel(_TensorCoreMicrokernel):
    """It uses the 16×8×16 product of fragments that every card has from Ampere on. PTX fixes which lane holds what."""

    owner_items = WARP
    left: PaddedBlock
    right: PaddedBlock

    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        tile = self.tile
        row, column = self._warp_corner(item)
        first = self._first_depth(item)
        starts = [
            writer.counter("start", base + b.place(at, first), None)
            for b, at in ((self.left, row), (self.right, column))
        ]
        k = writer.new_counter(tile.depth // tile.slices)

        def load(block: PaddedBlock, start: Expr, extent: int) -> list[list[str]]:
            corners = (start + block.place(across, k) - block.start for across in range(0, extent, 16))
            return [load_fragments(writer, block, corner, item, block is self.left) for corner in corners]

        with writer.loop(k, step=16, unroll=WHOLLY):
            left, right = load(self.left, starts[0], tile.own_rows), load(self.right, starts[1], tile.own_columns)
            for i, j in self._sums():
                sums = [f"sum{i}_{j}_{part}" for part in range(4)]
                multiply_fragments(writer, self.format_name, sums, left[i] + right[j // 2][j % 2 * 2 :][:2])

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


class _SwizzledBlock(LocalBlock):
    """It has lines of 128 bytes, whose 16-byte pieces are permuted by the line's number, as wgmma reads them."""

    def place(self, across: Expr | int, depth: Expr | int) -> Expr:
        across, depth = fn.as_expr(across), fn.as_expr(depth)
        line, position = (across, depth) if self.along_depth else (depth, across % _LINE)
        piece = node(Opcode.XOR, INDEX, (position // 8, line % 8), None, 0, 7)
        panel = 0 if self.along_depth else across // _LINE * _LINE**2
        return line * _LINE + piece * 8 + position % 8 + panel + self.start


class WgmmaMicrokernel(_TensorCoreMicrokernel):
    """It uses Hopper's product of 64 rows by the tile's whole width, which four warps start and later wait for."""

    owner_items = _WARPGROUP
    block_type = _SwizzledBlock
    is_asynchronous = True

    @property
    def lag(self) -> int:
        return 1 if self.tile.stages > 3 else 0

    def multiply(self, writer: Writer, item: Expr, base: Expr) -> None:
        starts = (base + item // _WARPGROUP * _LINE**2, base + self.right.start)
        # A descriptor has the address, the bytes between panels and between eights of lines, and the kind of swizzle.
        layout = 1 << 62 | (16 * _LINE >> 4) << 32 | (2 * _LINE**2 >> 4) << 16
        descriptors = [
            writer.declare("const ulong", f"{layout:#x}UL | local_address({BLOCKS} + {writer(start)}) >> 4 & 0x3fff")
            for start in starts
        ]
        count, kind = self.tile.columns // 2, self.format_name
        registers = ",".join(f"%{n}" for n in range(count + 2)).rsplit(",", 2)
        transposed = ", ".join("0" if block.along_depth else "1" for block in (self.left, self.right))
        advances = (32 if block.along_depth else 32 * _LINE for block in (self.left, self.right))
        operands = ", ".join(f'"l"({name} + k * {step >> 4})' for name, step in zip(descriptors, advances, strict=True))
        writer.ptx("wgmma.fence.sync.aligned;")
        writer.line("#pragma unroll")
        with writer.block(f"for (int k = 0; k < {_LINE // 16}; k++)"):
            writer.line(
                f'asm volatile("wgmma.mma_async.sync.aligned.m64n{self.tile.columns}k16.f32.{kind}.{kind} "\n'
                f'    "{{{registers[0]}}}, {registers[1]}, {registers[2]}, 1, 1, 1, {transposed};"\n'
                f"    : {self._list_sums()} : {operands});"
            )
        writer.ptx("wgmma.commit_group.sync.aligned;")

    def wait(self, writer: Writer, pending: int) -> None:
        sums = "" if pending else self._list_sums()
        writer.line(f'asm volatile("wgmma.wait_group.sync.aligned {pending};" : {sums} :: "memory");')

    def accumulators(self) -> Iterator[Accumulator]:
        for n in range(self.tile.columns // 2):
            yield Accumulator(n // 2 % 2 * 8, n // 4 * 8 + n % 2, f"sum{n}")

    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        return item // WARP * 16 + item // 4 % 8, item % 4 * 2

    def _list_sums(self) -> str:
        return ", ".join(f'"+f"({each.name})' for each in self.accumulators())
