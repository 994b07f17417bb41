"""A contraction as the GEMM template reads it: two operands, each a function of a position across and one in depth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from twinfer.kernels.backend import Relayout
from twinfer.kernels.contraction import Contraction, pack_weights
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import DOT, F32, ONE, Expr, const, fresh_carry, fresh_var
from twinfer.kernels.ir.kernel import Buffer, Kernel
from twinfer.kernels.ir.rewrite import Rewriter, accesses, substituter

PANEL = 64
"""Weights are stored in panels this many columns wide, so that 16-bit ones fill a cache line at each depth."""
SUM = fresh_carry("sum", F32)
"""This stands for the dot in the epilogue."""


class OperandVector(NamedTuple):
    """Its elements are functions of two counters, one of which counts whole vectors."""

    across: Expr
    depth: Expr
    elements: Sequence[Expr]


@dataclass(frozen=True)
class Operand:
    value: Expr
    across: Expr
    """This is the operand's row or column counter."""
    depth: Sequence[Expr]
    _vectors: dict[int, OperandVector] = field(default_factory=dict)

    @property
    def whole_depth(self) -> Expr:
        return indices.product(counter.extent for counter in self.depth)

    @cached_property
    def along_depth(self) -> bool:
        """Return whether work items should follow the depth, and not go across, to read neighbouring elements."""
        return bool(self.depth) and self._runs_along(self.depth[-1]) and not self._runs_along(self.across)

    def _runs_along(self, counter: Expr) -> bool:
        """Return whether a counter steps through memory, in a load that moves both ways (not a scale or a bias)."""
        moving = [e.args[0] for e in accesses(self.value) if not e.free.isdisjoint(self.depth)]
        offsets = [offset for offset in moving if self.across in offset.free] or moving
        step = fresh_var("step", const(2))
        pairs = substituter({counter: fresh_var("pair") * 2 + step})
        return any((found := indices.linear(pairs(offset), step)) and found[0] is ONE for offset in offsets)

    def take_vector(self, width: int) -> OperandVector:
        """Return neighbouring elements, for any place. Substituting that is much quicker than `at` for each."""
        if width in self._vectors:
            return self._vectors[width]
        across_width, depth_width = (1, width) if self.along_depth else (width, 1)
        across = fresh_var("vector_across", self.across.extent // across_width)
        depth = fresh_var("vector_depth", self.whole_depth // depth_width)
        places = [(0, part) if self.along_depth else (part, 0) for part in range(width)]
        elements = [self.at(across * across_width + x, depth * depth_width + y) for x, y in places]
        return self._vectors.setdefault(width, OperandVector(across, depth, elements))

    def at(self, across: Expr, depth: Expr) -> Expr:
        index = indices.unflatten(depth, [counter.extent for counter in self.depth])
        return substituter({self.across: across, **dict(zip(self.depth, index, strict=True))})(self.value)


class Gemm:
    def __init__(self, found: Contraction) -> None:
        self.batch, self.row, self.column = found.batch, found.row, found.column
        self.depth = indices.product(counter.extent for counter in found.depth)
        self.has_varying_window = not all(counter.extent.is_const for counter in found.depth[1:])
        """If so, each element's address takes divisions by sizes that come with the launch."""
        self.left = Operand(found.left, found.row, found.depth)
        self.right = Operand(found.right, found.column, found.depth)
        self.relayouts: tuple[Relayout, ...] = ()
        if found.can_pack:
            column = fresh_var("column", (found.column.extent + PANEL - 1) // PANEL * PANEL)
            lane = fresh_var("lane", const(PANEL))
            value, self.relayouts = pack_weights(found, lane, column // PANEL)
            self.right = Operand(substituter({lane: column % PANEL})(value), column, found.depth)
        self.epilogue: Kernel = found.kernel.map_roots(Rewriter({found.dot: SUM}, enter=lambda e: e.holds & DOT))
        loaded = {e.value for e in accesses(self.right.value)}
        self.buffers: list[Buffer] = sorted({*found.kernel.buffers, *loaded}, key=lambda buffer: buffer.id)

    @property
    def extents(self) -> tuple[Expr, Expr, Expr, Expr]:
        return self.batch.extent, self.row.extent, self.column.extent, self.depth
