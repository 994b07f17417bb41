"""The schedule for matrix products and convolutions: a few prebuilt tile shapes, and one chosen for each size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from twinfer.kernels.contraction import match_contraction
from twinfer.kernels.gpu import tiles
from twinfer.kernels.gpu.gemm import PARTIAL_SUMS, SPLITS, local_bytes, partial_sum_offset, write_gemm
from twinfer.kernels.gpu.general import GeneralSchedule
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.microkernels import FmaMicrokernel, Microkernel, TensorCoreMicrokernel, half_bits
from twinfer.kernels.gpu.operands import SUM, Gemm
from twinfer.kernels.gpu.schedule import Grid, LaunchPlan, Schedule
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import F32, Expr, node
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, substituter

_LEAST_DEPTH = 8
_LEAST_SPLIT_DEPTH = 512
_LEAST_EMULATED_WORK = 1 << 16
"""Multiply-adds below which a CPU takes far longer to build the template than to run plain loops."""


def schedule_gemm(kernel: Kernel, hardware: Hardware) -> Schedule | None:
    """None if the kernel is no product that tiles would help."""
    if (found := match_contraction(kernel)) is None:
        return None
    product = Gemm(found)
    work = product.batch.extent * product.row.extent * product.column.extent * product.depth
    if product.depth.high < _LEAST_DEPTH or (hardware.emulated and work.high < _LEAST_EMULATED_WORK):
        return None
    cores = _cores(product, hardware)
    return GemmSchedule(product, cores, hardware) if cores else None


def _cores(product: Gemm, hardware: Hardware) -> list[Microkernel]:
    along_depth = (product.left.along_depth, product.right.along_depth)
    cores: list[Microkernel]
    if hardware.has_tensor_cores and all(half_bits(side.value) is not None for side in (product.left, product.right)):
        cores = [TensorCoreMicrokernel(tile, along_depth) for tile in tiles.TENSOR]
    else:
        cores = [FmaMicrokernel(tile, along_depth) for tile in (tiles.EMULATED if hardware.emulated else tiles.PLAIN)]
    fitting = [
        core for core in cores if core.items <= hardware.largest_group and local_bytes(core) <= hardware.local_bytes
    ]
    rows, columns = product.row.extent.high, product.column.extent.high
    return [core for core in fitting if core.tile.rows < 2 * rows and core.tile.columns < 2 * columns] or fitting[:1]


class GemmSchedule(Schedule):
    def __init__(self, product: Gemm, cores: Sequence[Microkernel], hardware: Hardware) -> None:
        self.relayouts = product.relayouts
        self._extents, self._compute_units = product.extents, hardware.compute_units
        self._tiles = [core.tile for core in cores]
        self._may_split = not hardware.emulated and product.depth.high >= _LEAST_SPLIT_DEPTH
        if all(extent.is_const for extent in self._extents):
            only = self._choice(self._size({}))
            self._tiles, self._may_split = [only.tile], only.splits > 1
        self._variants = {
            core.tile: write_gemm(product, core, self._may_split, unrolls=not hardware.emulated)
            for core in cores
            if core.tile in self._tiles
        }
        self._finish = GeneralSchedule(_split_k_reduction(product), teams=False) if self._may_split else None
        self.functions = [*self._variants.values(), *(self._finish.functions if self._finish else ())]

    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan:
        size = self._size(sizes)
        _, tile, splits = self._choice(size)
        step = Grid(self._variants[tile], tiles.group_count(tile, size) * splits)
        if self._finish is None or splits == 1:
            return LaunchPlan((step,))
        scratch_bytes = splits * size.batches * size.rows * size.columns * 4
        return LaunchPlan((step, *self._finish.plan(sizes).grids), splits, scratch_bytes)

    def _size(self, sizes: dict[Expr, Any]) -> tiles.GemmSize:
        return tiles.GemmSize(*(evaluate(extent, sizes) for extent in self._extents))

    def _choice(self, size: tiles.GemmSize) -> tiles.TileChoice:
        return tiles.choose_tile(self._tiles, size, self._compute_units, self._may_split)


def _split_k_reduction(product: Gemm) -> Kernel:
    """Adds up the splits' sums in a fixed order, and applies the epilogue."""
    kernel = replace(product.epilogue, axes=(product.batch, product.row, product.column))
    split = kernel.fresh_counter(SPLITS)
    total = node(Opcode.REDUCE, F32, (load(PARTIAL_SUMS, partial_sum_offset(product, split)), split), "sum")
    return kernel.map_roots(substituter({SUM: total}))
