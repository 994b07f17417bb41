"""The schedule for matrix products and convolutions: a few prebuilt GEMM tiles, and one chosen for each size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from twinfer.kernels.contraction import match_contraction
from twinfer.kernels.gpu import tiles
from twinfer.kernels.gpu.dialect import Dialect
from twinfer.kernels.gpu.gemm import PARTIAL_SUMS, SPLITS, local_bytes, partial_sum_offset, write_gemm
from twinfer.kernels.gpu.general import GeneralSchedule
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.microkernels import FmaMicrokernel, Microkernel, TensorCoreMicrokernel, half_bits
from twinfer.kernels.gpu.operands import SUM, Gemm
from twinfer.kernels.gpu.schedule import Grid, LaunchPlan, Schedule
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import F32, Expr, node
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, substituter

_LEAST_DEPTH = 8
_LEAST_SPLIT_DEPTH = 512
_LEAST_EMULATED_WORK = 1 << 16
"""Below this many multiply-adds, a CPU takes far longer to build the template than to run plain loops."""


def schedule_gemm(kernel: Kernel, hardware: Hardware, dialect: Dialect) -> Schedule | None:
    """Return the kernel's schedule as a GEMM, or None if it is no product that tiles would help."""
    if (found := match_contraction(kernel)) is None:
        return None
    gemm = Gemm(found)
    work = gemm.batch.extent * gemm.row.extent * gemm.column.extent * gemm.depth
    if gemm.depth.high < _LEAST_DEPTH or (hardware.emulated and work.high < _LEAST_EMULATED_WORK):
        return None
    microkernels = _choose_microkernels(gemm, hardware)
    return GemmSchedule(gemm, microkernels, hardware, dialect) if microkernels else None


def _choose_microkernels(gemm: Gemm, hardware: Hardware) -> list[Microkernel]:
    """Return those that fit the hardware, less any whose tile would be mostly empty."""
    along_depth = (gemm.left.along_depth, gemm.right.along_depth)
    candidates: list[Microkernel]
    if hardware.has_tensor_cores and all(half_bits(side.value) is not None for side in (gemm.left, gemm.right)):
        candidates = [TensorCoreMicrokernel(tile, along_depth) for tile in tiles.TENSOR]
    else:
        candidates = [FmaMicrokernel(tile, along_depth) for tile in tiles.list_fma_tiles(hardware)]
    fitting = [m for m in candidates if m.items <= hardware.largest_group and local_bytes(m) <= hardware.local_bytes]
    rows, columns = gemm.row.extent.high, gemm.column.extent.high
    return [m for m in fitting if m.tile.rows < 2 * rows and m.tile.columns < 2 * columns] or fitting[:1]


class GemmSchedule(Schedule):
    def __init__(self, gemm: Gemm, microkernels: Sequence[Microkernel], hardware: Hardware, dialect: Dialect) -> None:
        self.relayouts = gemm.relayouts
        self._extents = gemm.extents
        self._compute_units = hardware.compute_units
        self._tiles = [microkernel.tile for microkernel in microkernels]
        self._may_split = not hardware.emulated and gemm.depth.high >= _LEAST_SPLIT_DEPTH
        if all(extent.is_const for extent in self._extents):
            only = self._choose(self._measure({}))
            self._tiles = [only.tile]
            self._may_split = only.splits > 1
        self._variants = {
            microkernel.tile: write_gemm(Writer(hardware, dialect), gemm, microkernel, self._may_split)
            for microkernel in microkernels
            if microkernel.tile in self._tiles
        }
        self.functions = list(self._variants.values())
        self._reduction = None
        if self._may_split:
            self._reduction = GeneralSchedule(_reduce_splits(gemm), hardware, dialect, subgroups=False)
            self.functions += self._reduction.functions

    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan:
        size = self._measure(sizes)
        _, tile, splits = self._choose(size)
        grid = Grid(self._variants[tile], tiles.count_groups(tile, size) * splits)
        if self._reduction is None or splits == 1:
            return LaunchPlan((grid,))
        scratch_bytes = splits * size.batches * size.rows * size.columns * 4
        return LaunchPlan((grid, *self._reduction.plan(sizes).grids), splits, scratch_bytes)

    def _measure(self, sizes: dict[Expr, Any]) -> tiles.GemmSize:
        return tiles.GemmSize(*(evaluate(extent, sizes) for extent in self._extents))

    def _choose(self, size: tiles.GemmSize) -> tiles.TileChoice:
        return tiles.choose_tile(self._tiles, size, self._compute_units, self._may_split)


def _reduce_splits(gemm: Gemm) -> Kernel:
    """Return split-K's second kernel, which adds up the partial sums in a fixed order and applies the epilogue."""
    kernel = replace(gemm.epilogue, axes=(gemm.batch, gemm.row, gemm.column))
    split = kernel.fresh_counter(SPLITS)
    total = node(Opcode.REDUCE, F32, (load(PARTIAL_SUMS, partial_sum_offset(gemm, split)), split), "sum")
    return kernel.map_roots(substituter({SUM: total}))
