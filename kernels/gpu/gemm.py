"""The GEMM template's main loop, a pipeline of K blocks through local memory.

start to copy the first few blocks of both operands
for each K block:
    wait for its copy; barrier
    start to copy a later block into the stage that has just been freed
    multiply this block                             the micro-kernel, while those copies fly
    store what had to be fetched into registers
"""

from __future__ import annotations

from twinfer.kernels.gpu.blocks import BlockCopier, Copies
from twinfer.kernels.gpu.dialect import BARRIER
from twinfer.kernels.gpu.microkernels import BlockMicrokernel
from twinfer.kernels.gpu.placement import Placement
from twinfer.kernels.ir.expr import Expr


def multiply_blocks(placement: Placement, microkernel: BlockMicrokernel) -> None:
    """Write the loop that leaves the work-group's share of the sums in the accumulators."""
    _Pipeline(placement, microkernel).write()


class _Pipeline:
    def __init__(self, placement: Placement, microkernel: BlockMicrokernel) -> None:
        self.placement, self.microkernel, self.writer = placement, microkernel, placement.writer
        self.copier = BlockCopier(self.writer, placement.item, microkernel.scalar, microkernel.encode)
        self.ahead = microkernel.tile.stages - 1 - microkernel.lag
        """Copies run this many K blocks ahead of the multiplication."""
        self.step = self.writer.new_counter(placement.steps)
        self.stage = self.writer.new_counter(microkernel.tile.stages)
        self.is_live = self.step < self.writer.counter("last", placement.end, None)

    def write(self) -> None:
        writer, placement, microkernel, gemm = self.writer, self.placement, self.microkernel, self.placement.gemm
        aim = self.step, self.stage * microkernel.step_size, self.is_live
        left = self.copier.list_copies(gemm.left, microkernel.left, placement.tile_row, *aim)
        right = self.copier.list_copies(gemm.right, microkernel.right, placement.tile_column, *aim)
        both = left.join(right)
        has_early_weights = writer.hardware.overlaps_launches and bool(gemm.relayouts)
        if has_early_weights:
            self._fill(right, commits=False)
        writer.wait_for_inputs()
        self._fill(left if has_early_weights else both, commits=True)

        microkernel.clear(writer)
        n = writer.new_counter(None)
        base = n % microkernel.tile.stages * microkernel.step_size
        with writer.loop(n, end=placement.end - placement.first, unroll=1):
            writer.ptx(f"cp.async.wait_group {self.ahead - 1};")
            if microkernel.is_asynchronous and both.indirect:  # wgmma sees ordinary stores only after this
                writer.ptx("fence.proxy.async.shared::cta;")
            writer.line(BARRIER)
            if microkernel.is_asynchronous:
                microkernel.multiply(writer, placement.item, base)
            self._aim(n + self.ahead)
            writer.fetch(store.value for store in both.indirect)
            self._copy(both._replace(indirect=[]))
            writer.ptx("cp.async.commit_group;")
            if not microkernel.is_asynchronous:
                microkernel.multiply(writer, placement.item, base)
            self._copy(both._replace(direct=[]))
            microkernel.wait(writer, microkernel.lag)
        microkernel.wait(writer, 0)
        writer.line(BARRIER)

    def _fill(self, copies: Copies, commits: bool) -> None:
        writer = self.writer
        writer.precompute(e for s in (*copies.direct, *copies.indirect) for e in (s.offset, *s.value.args))
        n = writer.new_counter(self.ahead)
        with writer.loop(n, unroll=1):
            self._aim(n)
            self._copy(copies)
            if commits:
                writer.ptx("cp.async.commit_group;")

    def _aim(self, n: Expr) -> None:
        """Make the copies those of the work-group's n-th K block."""
        self.writer.bind(self.step, self.writer(self.placement.first + n))
        self.writer.bind(self.stage, self.writer(n % self.microkernel.tile.stages))

    def _copy(self, copies: Copies) -> None:
        if any(copies):
            with self.writer.block(f"if ({self.writer(self.is_live)})"):
                self.copier.start(copies)
