"""The schedule for matrix products and convolutions: the GEMM template, built ahead for a few tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from twinfer.kernels import cache
from twinfer.kernels.contraction import match_contraction
from twinfer.kernels.gpu import tensor_cores, tiles
from twinfer.kernels.gpu.dialect import MOST_ARRIVALS, Dialect
from twinfer.kernels.gpu.epilogue import SPLIT_BUFFERS, count_band_rows, count_local_bytes, write_results
from twinfer.kernels.gpu.function import GpuFunction, finish_function
from twinfer.kernels.gpu.gemm import multiply_blocks
from twinfer.kernels.gpu.gemv import GemvMicrokernel, stream_weights
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.microkernels import BlockMicrokernel, FmaMicrokernel, Microkernel
from twinfer.kernels.gpu.operands import Gemm
from twinfer.kernels.gpu.placement import Placement
from twinfer.kernels.gpu.schedule import Choice, Grid, LaunchPlan, Schedule
from twinfer.kernels.gpu.tiles import Tile
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir import polynomials
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.kernel import Kernel

_LEAST_DEPTH = 8
_LEAST_SPLIT_DEPTH = 512
_LEAST_SHARE = 128
"""Each split has at least this much of the depth."""
_LEAST_EMULATED_WORK = 1 << 16
"""Below this many multiply-adds, a CPU takes far longer to build the template than to run plain loops."""
_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_MOST_WAVES = 4
"""A split is tried only while it gives each compute unit no more work-groups than this."""
_MOST_GEMV_PASSES = 4
_SHORT_TILE = 32
"""A taller tile is not tried on rows that would leave most of it empty."""


class _Size(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int

    def count_tiles(self, tile: Tile) -> int:
        return self.batches * -(-self.rows // tile.rows) * -(-self.columns // tile.columns)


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

    def fits(microkernel: Microkernel) -> bool:
        return microkernel.items <= hardware.largest_group and count_local_bytes(microkernel) <= hardware.local_bytes

    fitting: list[Microkernel] = []
    for make, tile in _list_tiles(gemm, hardware):
        depths = range(tile.stages if hardware.has_ptx else 2, 1, -1)
        fitting += [m for stages in depths if fits(m := make(tile._replace(stages=stages)))][:1]
    rows, columns = gemm.row.extent.high, gemm.column.extent.high
    chosen = [m for m in fitting if m.tile.rows < 2 * rows and m.tile.columns < 2 * columns] or fitting[:1]
    if chosen and _may_stream(gemm) and not (hardware.emulated or hardware.has_few_registers):
        offered = (*tiles.GEMV, *tiles.DEEP_GEMV) if hardware.language == "cuda" else tiles.GEMV
        few = [tile for tile in offered if gemm.row.extent.low <= _MOST_GEMV_PASSES * tile.rows < 8 * rows]
        chosen += filter(fits, map(GemvMicrokernel, few))
    return chosen


def _may_stream(gemm: Gemm) -> bool:
    """Tell whether a few rows may meet weights. Rows that span three sizes, as a batch of images does, are many."""
    return bool(gemm.relayouts) and all(len(sizes) < 3 for sizes in polynomials.terms(gemm.row.extent))


def _list_tiles(gemm: Gemm, hardware: Hardware) -> list[tuple[Callable[[Tile], Microkernel], Tile]]:
    along_depth = (gemm.left.along_depth, gemm.right.along_depth)
    for name in tensor_cores.FORMATS if hardware.has_ptx else ():
        if all(tensor_cores.find_bits(side.value, name) is not None for side in (gemm.left, gemm.right)):
            mma = partial(tensor_cores.MmaMicrokernel, along_depth=along_depth, format_name=name)
            wgmma = partial(tensor_cores.WgmmaMicrokernel, along_depth=along_depth, format_name=name)
            wide = tiles.WGMMA if hardware.has_wgmma else ()
            narrow = [tile for tile in tiles.MMA if all(tile.rows < other.rows for other in wide)]
            narrow += [tile for tile in tiles.FEW_ROWS if _may_stream(gemm) and gemm.row.extent.low <= tile.rows]
            return [*((mma, tile) for tile in narrow), *((wgmma, tile) for tile in wide)]
    plain = tiles.EMULATED if hardware.emulated else tiles.FEW_REGISTERS if hardware.has_few_registers else tiles.PLAIN
    if hardware.has_few_registers and gemm.has_varying_window:  # the tall tile has no registers left for that
        plain = plain[:1]
    small = tiles.SMALL_PLAIN if hardware.language == "cuda" else ()
    return [(partial(FmaMicrokernel, along_depth=along_depth), tile) for tile in (*plain, *small)]


class GemmSchedule(Schedule):
    """Sizes that round up to the same powers of two are a class, with one list of plans and one measurement."""

    def __init__(self, gemm: Gemm, microkernels: Sequence[Microkernel], hardware: Hardware, dialect: Dialect) -> None:
        self.relayouts = gemm.relayouts
        self._extents = gemm.extents
        self._hardware = hardware
        self._microkernels = microkernels
        is_deep = not hardware.emulated and gemm.depth.high >= _LEAST_SPLIT_DEPTH
        self._splittable = {m for m in microkernels if is_deep and count_band_rows(m) == m.tile.rows}
        if all(extent.is_const for extent in self._extents):
            candidates = list(self._list_candidates(self._measure({})))
            self._splittable = {m for m, splits in candidates if splits > 1}
            microkernels = [m for m, splits in candidates if splits == 1]
        self._variants = {m: _write(Writer(hardware, dialect), gemm, m, m in self._splittable) for m in microkernels}
        self.functions = list(self._variants.values())
        self._key = cache.key(*(function.name for function in self.functions))

    def plan(self, sizes: dict[Expr, Any]) -> Choice:
        size = self._measure(sizes)
        pairs = zip(self._extents, size, strict=True)
        rounded = _Size(*(n if extent.is_const else 1 << max(n - 1, 0).bit_length() for extent, n in pairs))
        plans = [self._make_plan(size, *candidate) for candidate in self._list_candidates(rounded)]
        return Choice(f"{self._key} {tuple(rounded)}", tuple(plans))

    def _measure(self, sizes: dict[Expr, Any]) -> _Size:
        return _Size(*(evaluate(extent, sizes) for extent in self._extents))

    def _list_candidates(self, size: _Size) -> Iterator[tuple[Microkernel, int]]:
        """Yield each micro-kernel that is worth timing, with each number of splits that is."""
        most_groups = min(_MOST_WAVES * self._hardware.compute_units, MOST_ARRIVALS)
        least_rows = min(microkernel.tile.rows for microkernel in self._microkernels)
        for microkernel in self._microkernels:
            tile = microkernel.tile
            if isinstance(microkernel, GemvMicrokernel) and size.rows > _MOST_GEMV_PASSES * tile.rows:
                continue
            if tile.rows > max(2 * size.rows, least_rows, _SHORT_TILE):
                continue
            yield microkernel, 1
            for splits in _SPLITS if microkernel in self._splittable else ():
                if (
                    splits * size.count_tiles(tile) <= most_groups
                    and splits * max(tile.depth, _LEAST_SHARE) <= size.depth
                ):
                    yield microkernel, splits

    def _make_plan(self, size: _Size, microkernel: Microkernel, splits: int) -> LaunchPlan:
        function, tile = self._variants[microkernel], microkernel.tile
        count = size.count_tiles(tile)
        if splits == 1:
            return LaunchPlan((Grid(function, count),))
        summing = () if self._hardware.has_ptx else (Grid(function, count, -splits),)
        scratch_bytes = count * splits * tile.rows * tile.columns * 4
        return LaunchPlan((Grid(function, count * splits), *summing), splits, scratch_bytes)


def _write(writer: Writer, gemm: Gemm, microkernel: Microkernel, may_split: bool) -> GpuFunction:
    writer.declare_shared(count_local_bytes(microkernel))
    placement = Placement(writer, gemm, microkernel, may_split)
    if isinstance(microkernel, BlockMicrokernel):
        multiply_blocks(placement, microkernel)
    else:
        stream_weights(placement, microkernel)
    write_results(placement, microkernel)
    stored = {buffer.id for buffer in (*SPLIT_BUFFERS, *(store.buffer for store in gemm.epilogue.stores))}
    tile = microkernel.tile
    stem = f"product_{tile.rows}x{tile.columns}x{tile.depth}_{tile.stages}"
    function = finish_function(stem, writer, microkernel.items, [*gemm.buffers, *SPLIT_BUFFERS], stored, tile.resident)
    return replace(function, may_overlap=not isinstance(microkernel, FmaMicrokernel))
