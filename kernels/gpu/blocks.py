"""Blocks of an operand in local memory, and how a work-group copies them there.

A plain operand goes straight to local memory where the hardware has asynchronous copies. Any other is fetched into
registers, has its prologue applied, and is stored.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from twinfer.kernels.gpu.operands import Operand
from twinfer.kernels.gpu.vectors import choose_width, is_whole_vector
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import TRUE, ZERO, Expr, Scalar, const
from twinfer.kernels.ir.kernel import Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import mask_accesses, substituter

BLOCKS = "blocks"
"""This is the C name of the local memory that holds the blocks."""


@dataclass(frozen=True)
class LocalBlock(ABC):
    """It says where a K block lies in local memory. `across` is a row or a column."""

    start: int
    extent: int
    depth: int
    along_depth: bool
    """Neighbours in a line differ in depth."""
    vector: int
    """This many elements fill 16 bytes."""

    @property
    def size(self) -> int:
        return self.extent * self.depth

    @abstractmethod
    def place(self, across: Expr | int, depth: Expr | int) -> Expr: ...


class PaddedBlock(LocalBlock):
    """Its lines are padded by one vector, which spreads them over the banks."""

    @property
    def stride(self) -> int:
        return (self.depth if self.along_depth else self.extent) + self.vector

    @property
    def size(self) -> int:
        return (self.extent if self.along_depth else self.depth) * self.stride

    def place(self, across: Expr | int, depth: Expr | int) -> Expr:
        line, position = (across, depth) if self.along_depth else (depth, across)
        return fn.as_expr(line) * self.stride + position + self.start


class Copies(NamedTuple):
    """These are a work item's part in copying blocks."""

    direct: list[Store]
    """Each is the first element of a vector that is copied asynchronously."""
    indirect: list[Store]

    def join(self, other: Copies) -> Copies:
        return Copies(self.direct + other.direct, self.indirect + other.indirect)


class BlockCopier:
    """It declares the blocks' memory as it is made. `encode` gives what that memory holds for an operand."""

    def __init__(self, writer: Writer, item: Expr, scalar: Scalar, encode: Callable[[Expr], Expr]) -> None:
        self._writer, self._item, self._encode = writer, item, encode
        element = writer.dialect.stored_name(scalar)
        writer.line(f"__local {element} *const {BLOCKS} = (__local {element} *)shared;")
        self._blocks = writer.local(scalar, BLOCKS)

    def list_copies(
        self, operand: Operand, block: LocalBlock, corner: Expr, step: Expr, base: Expr = ZERO, is_live: Expr = TRUE
    ) -> Copies:
        """Return the copies of the block that is `corner` blocks across and `step` deep, to its place after `base`."""
        items, along_depth = self._item.extent.value, operand.along_depth
        count = block.extent * block.depth // items
        width = choose_width(operand.whole_depth if along_depth else operand.across.extent, min(block.vector, count))
        across_width, depth_width = (1, width) if along_depth else (width, 1)
        per_line = (block.depth if along_depth else block.extent) // width
        pattern = operand.take_vector(width)
        elements = [_zero_outside(self._encode(e), TRUE) for e in pattern.elements]
        is_direct = self._writer.hardware.has_ptx and block.along_depth == along_depth and is_whole_vector(elements)
        copies = Copies([], [])
        for piece in range(count // width):
            position = self._item + piece * items
            line, vector = position // per_line, position % per_line
            across, k = (line, vector) if along_depth else (vector, line)
            own = corner * (block.extent // across_width) + across
            held = self._writer.clamp(own, pattern.across.extent)
            wanted = step * (block.depth // depth_width) + k
            is_inside = wanted < pattern.depth.extent
            if is_direct:  # these pass the first cache by, so all who repeat one row would queue for it
                is_inside &= own < pattern.across.extent
            place = substituter({pattern.across: held, pattern.depth: wanted})
            for part, element in enumerate(elements):
                x, y = (0, part) if along_depth else (part, 0)
                offset = base + block.place(across * across_width + x, k * depth_width + y)
                value = _zero_outside(place(element), is_inside)
                if is_direct and value.op is Opcode.LOAD:  # one that is always past the end has become a zero
                    copies.direct.append(Store(self._blocks, offset, value))
                    break
                copies.indirect.append(Store(self._blocks, offset, mask_accesses(value, is_live)))
        return copies

    def start(self, copies: Copies) -> None:
        """Write the copies. The direct ones are done once they have been committed and waited for."""
        for store in copies.direct:
            self._writer.copy_async(store)
        self._writer.store(copies.indirect)


def _zero_outside(value: Expr, mask: Expr) -> Expr:
    if value.op is Opcode.SELECT and value.args[2] is const(0, value.type):
        return _zero_outside(value.args[1], mask & value.args[0])
    masked = mask_accesses(value, mask)
    return masked if masked.op is Opcode.LOAD else fn.where(mask, masked, 0)  # a prologue may make something of a zero
