"""The GEMM template's main loop, a pipeline of K blocks through local memory.

    start to copy the first few blocks of both operands
    for each K block:
        wait for its copy; barrier
        start to copy a later block into the stage that has just been freed
        multiply this block                             the micro-kernel, while those copies fly

A plain operand goes straight to local memory where the hardware has asynchronous copies. Any other is fetched into
registers before the multiplication, and after it has its prologue applied and is stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from twinfer.kernels.gpu.dialect import BARRIER
from twinfer.kernels.gpu.microkernels import BLOCKS, BlockMicrokernel, LocalBlock
from twinfer.kernels.gpu.operands import Operand
from twinfer.kernels.gpu.placement import Placement
from twinfer.kernels.gpu.vectors import choose_width, is_whole_vector
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import TRUE, Expr, const
from twinfer.kernels.ir.kernel import Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import mask_accesses, substituter


class _Copies(NamedTuple):
    """These are a work item's part in copying a K block to local memory."""

    direct: list[Store]
    """Each is the first element of a vector that is copied asynchronously."""
    indirect: list[Store]


def multiply_blocks(placement: Placement, microkernel: BlockMicrokernel) -> None:
    """Write the loop that leaves the work-group's share of the sums in the accumulators."""
    _Pipeline(placement, microkernel).write()


class _Pipeline:
    def __init__(self, placement: Placement, microkernel: BlockMicrokernel) -> None:
        self.placement, self.microkernel, self.writer = placement, microkernel, placement.writer
        element = self.writer.dialect.stored_name(microkernel.scalar)
        self.writer.line(f"__local {element} *const {BLOCKS} = (__local {element} *)shared;")
        self.blocks = self.writer.local(microkernel.scalar, BLOCKS)
        self.ahead = microkernel.tile.stages - 1 - microkernel.lag
        """Copies run this many K blocks ahead of the multiplication."""
        self.step = self.writer.new_counter(placement.steps)
        self.stage = self.writer.new_counter(microkernel.tile.stages)
        self.is_live = self.step < self.writer.counter("last", placement.end, None)

    def write(self) -> None:
        writer, placement, microkernel, gemm = self.writer, self.placement, self.microkernel, self.placement.gemm
        left = self._list_copies(gemm.left, microkernel.left, placement.tile_row, microkernel.tile.rows)
        right = self._list_copies(gemm.right, microkernel.right, placement.tile_column, microkernel.tile.columns)
        both = _Copies(left.direct + right.direct, left.indirect + right.indirect)
        has_early_weights = writer.hardware.overlaps_launches and bool(gemm.relayouts)
        if has_early_weights:
            self._fill_pipeline(right, commits=False)
        writer.wait_for_inputs()
        self._fill_pipeline(left if has_early_weights else both, commits=True)

        direct, indirect = both
        microkernel.clear(writer)
        n = writer.new_counter(None)
        base = n % microkernel.tile.stages * microkernel.step_size
        with writer.loop(n, end=placement.end - placement.first, unroll=1):
            self._write_ptx(f"cp.async.wait_group {self.ahead - 1};")
            if microkernel.is_asynchronous:
                self._write_ptx("fence.proxy.async.shared::cta;")
            writer.line(BARRIER)
            if microkernel.is_asynchronous:
                microkernel.multiply(writer, placement.item, base)
            self._aim(n + self.ahead)
            writer.fetch(store.value for store in indirect)
            self._copy(direct, [])
            self._write_ptx("cp.async.commit_group;")
            if not microkernel.is_asynchronous:
                microkernel.multiply(writer, placement.item, base)
            self._copy([], indirect)
            microkernel.wait(writer, microkernel.lag)
        microkernel.wait(writer, 0)
        writer.line(BARRIER)

    def _fill_pipeline(self, copies: _Copies, commits: bool) -> None:
        writer = self.writer
        writer.precompute(e for s in (*copies.direct, *copies.indirect) for e in (s.offset, *s.value.args))
        n = writer.new_counter(self.ahead)
        with writer.loop(n, unroll=1):
            self._aim(n)
            self._copy(*copies)
            if commits:
                self._write_ptx("cp.async.commit_group;")

    def _aim(self, n: Expr) -> None:
        """Make the copies those of the work-group's n-th K block."""
        self.writer.bind(self.step, self.writer(self.placement.first + n))
        self.writer.bind(self.stage, self.writer(n % self.microkernel.tile.stages))

    def _copy(self, direct: Sequence[Store], indirect: Sequence[Store]) -> None:
        if direct or indirect:
            with self.writer.block(f"if ({self.writer(self.is_live)})"):
                for copy in direct:
                    self.writer.copy_async(copy)
                self.writer.store(indirect)

    def _write_ptx(self, instruction: str) -> None:
        if self.writer.hardware.has_ptx:
            self.writer.line(f'asm volatile("{instruction}" ::: "memory");')

    def _list_copies(self, operand: Operand, block: LocalBlock, corner: Expr, extent: int) -> _Copies:
        placement, microkernel = self.placement, self.microkernel
        depth, whole_depth, along_depth = microkernel.tile.depth, placement.gemm.depth, operand.along_depth
        count = extent * depth // microkernel.items
        width = choose_width(whole_depth if along_depth else operand.across.extent, min(microkernel.width, count))
        across_width, depth_width = (1, width) if along_depth else (width, 1)
        per_line = (depth if along_depth else extent) // width
        pattern = operand.take_vector(width)
        elements = [_zero_outside(microkernel.encode(e), TRUE) for e in pattern.elements]
        is_direct = self.writer.hardware.has_ptx and block.along_depth == along_depth and is_whole_vector(elements)
        copies = _Copies([], [])
        for piece in range(count // width):
            position = placement.item + piece * microkernel.items
            line, vector = position // per_line, position % per_line
            across, k = (line, vector) if along_depth else (vector, line)
            held = placement.clamp(corner * (extent // across_width) + across, pattern.across.extent)
            wanted = self.step * (depth // depth_width) + k
            is_inside = wanted < pattern.depth.extent
            place = substituter({pattern.across: held, pattern.depth: wanted})
            for part, element in enumerate(elements):
                x, y = (0, part) if along_depth else (part, 0)
                offset = self.stage * microkernel.step_size + block.place(
                    across * across_width + x, k * depth_width + y
                )
                value = _zero_outside(place(element), is_inside)
                if is_direct and value.op is Opcode.LOAD:  # one that is always past the end has become a zero
                    copies.direct.append(Store(self.blocks, offset, value))
                    break
                copies.indirect.append(Store(self.blocks, offset, mask_accesses(value, self.is_live)))
        return copies


def _zero_outside(value: Expr, mask: Expr) -> Expr:
    if value.op is Opcode.SELECT and value.args[2] is const(0, value.type):
        return _zero_outside(value.args[1], mask & value.args[0])
    masked = mask_accesses(value, mask)
    return masked if masked.op is Opcode.LOAD else fn.where(mask, masked, 0)  # a prologue may make something of a zero
