"""Quicker ways through the last axis of a kernel that has no reductions, where plain lanes along it would be slow."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import INDEX, LOOP, ONE, TRUE, Expr, const, fresh_var
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, substituter, walk

_MOST_PLANES = 4
_MOST_PIECES = 16
_LONGEST_CUT = 1 << 15
"""A thread takes all the pieces of a row, so a longer one is better shared."""


def cut_pieces(kernel: Kernel) -> list[Kernel]:
    """Cut the last axis wherever a comparison with a literal changes, as in a Concat. Each piece then compares none."""
    axis = kernel.axes[-1]
    if not _is_plain(kernel) or not axis.extent.is_const or axis.extent.value > _LONGEST_CUT:
        return [kernel]
    cuts = {0, axis.extent.value}
    for e in walk(kernel.roots, lambda e: axis in e.free):
        line = indices.linear(e.args[0] - e.args[1], axis) if e.op is Opcode.LT and e.args[0].type is INDEX else None
        if line and line[1].is_const and line[0] in (ONE, const(-1)):
            cuts.add(-line[1].value if line[0] is ONE else line[1].value + 1)
    if not 2 < len(cuts) <= _MOST_PIECES + 1:
        return [kernel]
    pieces = []
    for start, stop in pairwise(sorted(cuts)):
        part = fresh_var("piece", const(stop - start))
        pieces.append(replace(kernel.map_roots(substituter({axis: start + part})), axes=(*kernel.axes[:-1], part)))
    return pieces


def can_interleave(kernel: Kernel) -> bool:
    """Tell whether the kernel reads a few planes, such as an image's colours, and stores them as its last axis."""
    if len(kernel.axes) < 2 or len(kernel.stores) > 1 or not _is_plain(kernel):
        return False
    *_, along, plane = kernel.axes
    (store,) = kernel.stores
    if not plane.extent.is_const or plane.extent.value > _MOST_PLANES or store.mask is not TRUE:
        return False
    steps = [_find_stride(store.offset, axis) for axis in (along, plane)]
    loads = [e.args[0] for e in accesses(store.value) if along in e.args[0].free]
    return steps == [plane.extent, ONE] and bool(loads) and all(_find_stride(e, along) is ONE for e in loads)


def write_interleaved(frame: Frame, kernel: Kernel, plane: Expr) -> None:
    """Compute a vector of each plane, with lanes along the kernel's last axis, and shuffle them into place."""
    (store,), along, lanes, code = kernel.stores, kernel.axes[-1], frame.lanes, frame.code
    assert lanes is not None
    count, width = plane.extent.value, lanes.width
    vectors = [code.spread(frame.bind({plane: n % count}).value(store.value), width) for n in range(_MOST_PLANES)]
    low, high = (code.shuffled(vectors[n], vectors[n + 1], range(2 * width)) for n in (0, 2))
    position = fresh_var("interleaved", along.extent * count)
    offset = substituter({along: const(0), plane: position})(store.offset)
    start = code.mul(lanes.first, code.index(count))
    for first in range(0, count * width, width):
        order = [n % count * width + n // count for n in range(first, first + width)]
        stop = None if lanes.active is None else position.extent
        part = frame.spread(position, width, code.add(start, code.index(first)), stop)
        access.store(part, store.buffer, offset, code.shuffled(low, high, order))


def _is_plain(kernel: Kernel) -> bool:
    written = {store.buffer for store in kernel.stores}
    is_in_place = any(e.value in written for e in accesses(*kernel.roots))
    return not (kernel.serial or is_in_place or any(e.holds & LOOP for e in kernel.roots))


def _find_stride(offset: Expr, axis: Expr) -> Expr | None:
    line = indices.linear(offset, axis)
    return line[0] if line else None
