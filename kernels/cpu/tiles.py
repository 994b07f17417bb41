"""AMX's micro-kernel, and the layouts that it reads. One instruction multiplies 16 rows by 16 columns over 16 words.

    four tiles of sums = 0
    for each 16 words of K:
        load two tiles of staged rows and two of a packed panel, and multiply each pair
    store the sums in scratch

A staged row is all of K in one run, padded with zeros. A sum is taken in the order of K, whatever rows are beside it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import access, reductions
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.epilogue import write_epilogue
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.microkernels import Microkernel
from twinfer.kernels.cpu.module import SCRATCH
from twinfer.kernels.cpu.packing import count_parts
from twinfer.kernels.cpu.words import join_word
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import FALSE, I32, MEMORY, ONE, TRUE, ZERO, Expr, Like, const, fresh_var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, mask_accesses, substituter

SIDE = 16
"""A tile has this many rows, of this many words."""
HEIGHT = 2 * SIDE
"""The micro-kernel takes this many rows."""
FREE_SCRATCH = const(SIDE)
"""The words of scratch before this hold the tiles' configuration."""
WORDS = replace(SCRATCH, type=I32)
_FIRST_LEFT_TILE, _FIRST_RIGHT_TILE = 4, 6
"""The tile registers before these hold sums."""
_LONGEST_UNROLLED = 4


class Matrix(NamedTuple):
    """A matrix of words lies in a buffer from `start`, with its rows `stride` words apart."""

    buffer: Buffer
    start: Expr
    stride: Expr

    def locate(self, row: Like, word: Like = 0) -> Expr:
        return self.start + self.stride * row + word

    def shift(self, row: Like, word: Like = 0) -> Matrix:
        return self._replace(start=self.locate(row, word))


@contextmanager
def use_tiles(frame: Frame, rows: Expr) -> Iterator[None]:
    """Configure tiles with rows of 64 bytes, no taller than a left operand of this many rows, and release them."""
    height = fn.minimum(rows, SIDE).to(I32)
    palette, row_bytes = const(1, I32), const(0x00400040, I32)
    heights = {12: height * 0x01010101, 13: height * 0x0101 + SIDE * 0x01010000}
    words = frame.code.given("zeroinitializer", "i32", SIDE)
    for position, field in {0: palette, **dict.fromkeys(range(4, 8), row_bytes), **heights}.items():
        words = frame.code.inserted(words, frame.value(field), position)
    address = frame.module.address(SCRATCH)
    frame.code.effect(f"store {words}, {address}, align 1")
    _call(frame, "ldtilecfg", address)
    yield
    _call(frame, "tilerelease")


@dataclass
class TileProduct:
    product: Contraction
    """The operands are narrow elements."""
    microkernel: Microkernel

    def __post_init__(self) -> None:
        self._in_a_word = self.microkernel.operands.in_a_word
        self.width = SIDE if self.product.column.extent.high <= SIDE else 2 * SIDE
        self.panel = fresh_var("panel", count_parts(self.product.column.extent, self.width))
        self.step = fresh_var("k_step", count_parts(self.product.depth_size, SIDE * self._in_a_word))
        self.row_words = (self.step.extent // 2 * 2 + 1) * SIDE
        """A staged row is an odd number of cache lines, so that a tile's rows fall in different sets."""
        self.panel_words = self.step.extent * SIDE * self.width
        self.packed_words = self.panel.extent * self.panel_words

    def locate_panel(self, buffer: Buffer, start: Expr) -> Matrix:
        """Return the current panel of a right operand that is packed from `start` as [panel][word of K][column]."""
        return Matrix(buffer, start + self.panel * self.panel_words, const(self.width))

    def pack_right(self, panel: Matrix) -> Kernel:
        product, count = self.product, self._in_a_word
        word, lane = fresh_var("k_word", self.step.extent * SIDE), fresh_var("panel_column", const(self.width))
        column = self.panel * self.width + lane
        fills_words = indices.is_multiple(product.depth_size, count)
        parts = []
        for n in range(count):
            index = indices.unflatten(word * count + n, [counter.extent for counter in product.depth])
            value = substituter({product.column: column, **dict(zip(product.depth, index, strict=True))})(product.right)
            inside = (word * count + (0 if fills_words else n) < product.depth_size) & (column < product.column.extent)
            parts.append(fn.where(inside, mask_accesses(value, inside), 0))
        return Kernel((self.panel, word, lane), (Store(panel.buffer, panel.locate(word, lane), join_word(parts)),))

    def locate_left(self) -> Matrix | None:
        """Return the left operand where it lies, if its rows are evenly spaced runs of whole lines."""
        product, count = self.product, self._in_a_word
        left, (inner, *others) = product.left, product.depth
        if others or left.op is not Opcode.LOAD or left.args[1] is not TRUE or left.args[0].holds & MEMORY:
            return None
        along = indices.linear(left.args[0], inner)
        down = along and indices.linear(along[1], product.row)
        if not along or not down or along[0] is not ONE or not indices.is_multiple(inner.extent, SIDE * count):
            return None
        stride, start = down
        is_in_words = indices.is_multiple(stride, count) and indices.is_multiple(start, count)
        return Matrix(replace(left.value, type=I32), start // count, stride // count) if is_in_words else None

    def stage_row(self, frame: Frame, first_word: Expr) -> None:
        """Copy the frame's row of the left operand to scratch."""
        product = self.product
        buffer, line = replace(SCRATCH, type=product.left.type), SIDE * self._in_a_word
        start = first_word * self._in_a_word
        offset = start + indices.flatten(product.depth, [counter.extent for counter in product.depth])

        def clear_last_line(frame: Frame) -> None:
            lane = fresh_var("padding", const(line))
            across, zero = frame.spread(lane, line, frame.value(0)), frame.value(const(0, buffer.type))
            access.store(across, buffer, start + (self.step.extent - 1) * line + lane, zero)

        def copy(frame: Frame, counters: Sequence[Expr]) -> None:
            if not counters:
                access.store(frame, buffer, offset, frame.value(product.left))
                return
            counter, *rest = counters
            extent, width = counter.extent, 1 if rest else reductions.lane_width(counter, [product.left], line)
            if len(rest) > 1 or not extent.is_const or extent.value > _LONGEST_UNROLLED * width:
                frame.sweep(counter, (0, extent), width, lambda inner, _: copy(inner, rest))
                return
            for first in range(0, extent.value, width):
                stop = extent if first + width > extent.value else None
                copy(frame.spread(counter, width, frame.value(first), stop), rest)

        frame.when((product.depth_size % line).ne(0), clear_last_line)
        copy(frame, product.depth)

    def multiply(
        self,
        frame: Frame,
        span: tuple[Expr, Expr],
        operands: tuple[Matrix, Matrix],
        sums: Matrix,
        steps: Expr | None = None,
        after_step: Callable[[Frame], None] | None = None,
    ) -> None:
        """Write the micro-kernel for a span of up to HEIGHT rows and a panel, over some steps of K, or all of them.

        The left operand and the sums are given from the span's first row. Rows that lie outside scratch must not be
        overrun, so there the last tile is moved back, and its sums may start up to SIDE rows before the others.
        """
        (left, right), (first, stop) = operands, span
        tops, height = [ZERO, const(SIDE)], fn.minimum(self.product.row.extent, SIDE)
        if left.buffer.id != SCRATCH.id:
            tops = [fn.minimum(top, self.product.row.extent - height - first) for top in tops]

        def write(frame: Frame, strips: int) -> None:
            cells = list(itertools.product(range(strips), range(self.width // SIDE)))
            for strip, half in cells:
                _call(frame, "tilezero", 2 * strip + half)
            with frame.loop(self.step, 0, steps) as step:
                for strip, half in cells:
                    left_tile, right_tile = _FIRST_LEFT_TILE + strip, _FIRST_RIGHT_TILE + half
                    if not half:
                        _move_tile(step, "tileloadd64", left_tile, left.shift(tops[strip], self.step * SIDE), height)
                    if not strip:
                        _move_tile(step, "tileloadd64", right_tile, right.shift(self.step * SIDE, half * SIDE))
                    _call(step, self.microkernel.instruction, 2 * strip + half, left_tile, right_tile)
                if after_step:
                    after_step(step)
            for strip, half in cells:
                _move_tile(frame, "tilestored64", 2 * strip + half, sums.shift(tops[strip], half * SIDE))

        is_tall = stop - first > SIDE if self.product.row.extent.high > SIDE else FALSE
        frame.when(is_tall, partial(write, strips=2))
        frame.when(~is_tall, partial(write, strips=1))

    def finish_panel(self, frame: Frame, span: tuple[Expr, Expr], epilogue: Kernel) -> None:
        first = self.panel * self.width
        columns = first, fn.minimum(first + self.width, self.product.column.extent)
        write_epilogue(frame, self.product, epilogue, span, columns, self.width)


def _move_tile(frame: Frame, instruction: str, tile: int, place: Matrix, height: Expr | int = SIDE) -> None:
    if frame.module.checked:
        for corner in (place.start, place.locate(height - 1, SIDE - 1)):
            frame.value(load(place.buffer, corner))
    address = frame.module.address(place.buffer)
    for term, _ in frame.terms(place.start):
        address = frame.code.advanced(address, "i32", term)
    _call(frame, instruction, tile, address, frame.value(place.stride * 4))


def _call(frame: Frame, instruction: str, *operands: int | LlvmValue) -> None:
    """Write an AMX instruction. A number among its operands names a tile register."""
    code = frame.code
    values = (code.given(str(x), "i8") if isinstance(x, int) else x for x in operands)
    code.effect(code.call_text(f"llvm.x86.{instruction}", "void", *values))
