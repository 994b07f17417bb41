"""The GEMM template's main loop for a few rows, where reading the weights is all that takes time.

No weight is used by two work items, so they skip local memory. Each work item takes a few columns and a run of the
depth, and issues all its loads before it uses any. Prefetching later runs into the card's cache slows a single row.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, product

from twinfer.kernels.gpu.microkernels import Accumulator, Microkernel
from twinfer.kernels.gpu.placement import Placement
from twinfer.kernels.gpu.vectors import choose_width
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import ZERO, Expr
from twinfer.kernels.ir.rewrite import substituter


class GemvMicrokernel(Microkernel):
    def accumulators(self) -> Iterator[Accumulator]:
        for i, j in product(range(self.tile.rows), range(self.tile.own_columns)):
            yield Accumulator(i, j, f"sum{i}_{j}")

    def corner(self, item: Expr) -> tuple[Expr, Expr]:
        return ZERO, item % self.tile.owners * self.tile.own_columns


def stream_weights(placement: Placement, microkernel: Microkernel) -> None:
    """Write the loop that leaves the work-group's share of the sums in the accumulators. The weights are packed."""
    writer, gemm, tile = placement.writer, placement.gemm, microkernel.tile
    run = choose_width(gemm.depth, tile.depth // tile.slices)
    runs = writer.new_counter(gemm.depth // run)
    rows = [writer.clamp(placement.tile_row * tile.rows + i, gemm.row.extent) for i in range(tile.rows)]
    depths = [runs * run + k for k in range(run)]
    pattern = gemm.right.take_vector(tile.own_columns)
    vector = writer.counter(
        "vector", placement.tile_column * tile.owners + placement.item % tile.owners, pattern.across.extent
    )
    weights = [list(map(substituter({pattern.across: vector, pattern.depth: k}), pattern.elements)) for k in depths]
    inputs = [[gemm.left.at(row, k) for row in rows] for k in depths]

    first = placement.first * (tile.depth // run) + microkernel.slice(placement.item)
    end = fn.minimum(placement.end * (tile.depth // run), runs.extent)

    microkernel.clear(writer)
    with writer.loop(runs, writer(first), tile.slices, end):
        writer.fetch(chain(*weights), is_read_once=True)
        writer.wait_for_inputs()
        writer.fetch(chain(*inputs))
        for left, right in zip(inputs, weights, strict=True):
            for i, j, name in microkernel.accumulators():
                writer.line(f"{name} = fma({writer(left[i])}, {writer(right[j])}, {name});")
    writer.wait_for_inputs()  # for a work item that had no run
