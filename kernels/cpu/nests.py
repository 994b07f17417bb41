"""The schedule of every kernel that is not a matrix product: nested loops, one of them across the lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from twinfer.kernels.backend import Relayout
from twinfer.kernels.cpu import access, last_axis, reductions
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import Module, StageLoops
from twinfer.kernels.cpu.weights import WeightPacker, can_pack
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import INDEX, LOOP, MEMORY, ONE, TRUE, ZERO, Expr, Like, fresh_var
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.loops import Nest, loop_nest
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load, walk

UNIT_WORK = 8192
"""With this many loads, a unit of work outweighs handing it to a thread."""
_LARGEST_TRANSPOSED = 1 << 20
_USUAL_SIZE = 64
"""This stands in for a size that is not known until the launch."""


def write_nest(module: Module, kernel: Kernel) -> StageLoops:
    kernel, relayouts = _transpose_weights(kernel)
    nest = loop_nest(kernel)
    *outer, last = nest.kernel.axes
    by_rows = Nest(replace(nest.kernel, axes=tuple(outer)), (), tuple(outer), ())
    if last_axis.can_interleave(nest.kernel):
        lanes = outer[-1], module.target.lanes
        return write_points(module, by_rows, partial(last_axis.write_interleaved, plane=last), lanes, last.extent)
    if outer and len(pieces := last_axis.cut_pieces(nest.kernel)) > 1:
        return write_points(module, by_rows, lambda frame, _: _write_pieces(frame, pieces), (None, 1), last.extent)
    return replace(write_points(module, nest, write_stores), relayouts=relayouts)


def write_points(
    module: Module,
    nest: Nest,
    write_point: Callable[[Frame, Kernel], None],
    lanes: tuple[Expr | None, int] | None = None,
    point_size: Expr = ONE,
) -> StageLoops:
    """`lanes` is the axis to vectorise with its width, if the caller has chosen. A point stores `point_size` values."""
    kernel = _anchor_loads(nest.kernel)
    axes = kernel.axes
    lane, width = lanes or _choose_lanes(nest, module.target.lanes)
    inner_work = _point_work(kernel) * point_size
    split, chunk = _split(nest, inner_work)
    if axes[split] is lane:
        chunk = -(-chunk // width) * width
    counts = [*(axis.extent for axis in axes[:split]), (axes[split].extent + chunk - 1) // chunk]
    unit = fresh_var("unit", indices.product(counts))
    *outer, piece = indices.unflatten(unit, counts)

    def write_loops(frame: Frame, remaining: Sequence[Expr], span: tuple[Like, Like] | None = None) -> None:
        if not remaining:
            return write_point(frame, kernel)
        axis, *rest = remaining
        frame.sweep(axis, span or (0, axis.extent), width if axis is lane else 1, lambda f, _: write_loops(f, rest))
        return None

    with module.code.loop(module.begin, module.end) as loop:
        frame = Emitter(module).bind({unit: loop.counter})
        frame = frame.bind(dict(zip(axes[:split], outer, strict=True)))
        write_loops(frame, axes[split:], (piece * chunk, fn.minimum((piece + 1) * chunk, axes[split].extent)))
    return StageLoops(unit.extent, indices.product(axis.extent for axis in axes) * inner_work)


def write_stores(frame: Frame, kernel: Kernel) -> None:
    with ExitStack() as loops:
        for counter in kernel.serial:
            frame = loops.enter_context(frame.loop(counter))
        if kernel.proceeds is not TRUE:
            frame.code.break_unless(frame.value(kernel.proceeds))
        # An offset or a mask may load what another store is about to change.
        for e in walk(kernel.roots if kernel.serial else (), lambda e: e.holds & MEMORY):
            if e.op in (Opcode.LOAD, Opcode.REDUCE, Opcode.ITEM) and e.free <= {*kernel.axes, *kernel.serial}:
                frame.value(e)
        values = [frame.value(store.value) for store in kernel.stores]
        for store, value in zip(kernel.stores, values, strict=True):
            access.store(frame, store.buffer, store.offset, value, store.mask)


def _write_pieces(frame: Frame, pieces: Sequence[Kernel]) -> None:
    def write(piece: Kernel) -> None:
        axis = piece.axes[-1]
        width = reductions.lane_width(axis, piece.roots, _count_lanes(piece, axis, frame.module.target.lanes))
        frame.sweep(axis, (0, axis.extent), width, lambda inner, _: write_stores(inner, piece))

    for piece in pieces:
        write(piece)


def _count_lanes(kernel: Kernel, axis: Expr, floats: int) -> int:
    """Return the lanes to give an axis: more than a register's floats, if it only runs through narrower values."""
    moving = list(walk(kernel.roots, lambda e: axis in e.free))
    offsets = [*(e.args[0] for e in moving if e.op is Opcode.LOAD), *(store.offset for store in kernel.stores)]
    uses_index = any(
        e.type is not INDEX and e.op not in (Opcode.LOAD, Opcode.REDUCE) and any(arg.type is INDEX for arg in e.args)
        for e in moving
    )
    if uses_index or any((indices.linear(offset, axis) or [None])[0] not in (ZERO, ONE) for offset in offsets):
        return floats
    values = [*(e for e in moving if e.type is not INDEX), *(store.value for store in kernel.stores)]
    return max(floats, floats * 32 // max(8, *(e.type.bits for e in values)))


def _transpose_weights(kernel: Kernel) -> tuple[Kernel, tuple[Relayout, ...]]:
    """Lay out along the last axis the weights that many points would gather."""
    if not any(e.holds & LOOP for e in kernel.roots) or not kernel.axes or kernel.serial:
        return kernel, ()
    packer, lane = WeightPacker(kernel), kernel.axes[-1]
    transposed = {}
    for e in filter(can_pack, accesses(*kernel.roots)):
        is_gathered = lane in e.free and access.lane_stride(e.args[0], lane, 1) is not ONE
        size = math.prod(counter.extent.value for counter in e.free) * e.type.numpy.itemsize
        if is_gathered and size <= _LARGEST_TRANSPOSED and not e.free.issuperset(kernel.axes):
            transposed[e] = packer.pack(e, lane)
    return kernel.map_roots(Rewriter(transposed, enter=lambda e: e.holds & MEMORY)), packer.relayouts


def _anchor_loads(kernel: Kernel) -> Kernel:
    """Keep loads of what the kernel stores inside all its loops."""
    written = {store.buffer for store in kernel.stores}

    def anchor(e: Expr) -> Expr:
        return load(e.value, *e.args, *kernel.axes, *kernel.serial) if e.op is Opcode.LOAD and e.value in written else e

    return kernel.map_roots(Rewriter(rule=anchor, enter=lambda e: e.holds & MEMORY))


def _choose_lanes(nest: Nest, most: int) -> tuple[Expr | None, int]:
    """Return the output's contiguous axis and a vector width, unless the reductions are better off with the lanes."""
    kernel = nest.kernel
    if kernel.proceeds is not TRUE:  # lanes cannot leave a loop apart
        return None, 1
    for axis in reversed(kernel.axes):
        width = reductions.lane_width(axis, kernel.roots, _count_lanes(kernel, axis, most))
        if width > 1 and access.lane_stride(kernel.stores[0].offset, axis, width) is ONE:
            for e in nest.reductions:
                gathers = any(stride is not ONE for stride in reductions.strides(e, axis, width))
                own = reductions.contiguous_counter(e, most)
                if gathers and own is not None and 2 * own[1] >= width:
                    return None, 1
            return axis, width
    return None, 1


def _point_work(kernel: Kernel) -> Expr:
    """Estimate the loads for one point of the axes, leaving out reductions that a whole row shares."""
    loops = [e for e in walk(kernel.roots, lambda e: e.holds & LOOP) if e.op in (Opcode.REDUCE, Opcode.FOLD)]
    work = ONE + sum(e.op is Opcode.LOAD for e in walk(kernel.roots)) + len(loops)
    for e in loops:
        if kernel.axes[-1] in e.free:
            extents = [counter.extent for counter in e.args[1:]] if e.op is Opcode.REDUCE else e.args[:1]
            work += indices.product(n if n.is_closed else ONE * _USUAL_SIZE for n in extents)
    return work * indices.product(counter.extent for counter in kernel.serial)


def _split(nest: Nest, point_work: Expr) -> tuple[int, int]:
    """Return the axis that is cut into units of work, and the length of a piece. A row stays whole."""
    axes = nest.kernel.axes
    work = _estimate(point_work)
    for position in reversed(range(len(axes))):
        extent = axes[position].extent
        can_cut = not nest.rows or position < len(nest.rows)
        if position == 0 or (can_cut and (not extent.is_const or work * extent.value > UNIT_WORK)):
            break
        work *= _estimate(extent)
    return position, max(1, UNIT_WORK // work)


def _estimate(size: Expr) -> int:
    return max(1, sum(abs(c) * _USUAL_SIZE ** len(atoms) for atoms, c in polynomials.terms(size).items()))
