"""Recognises a 2-D convolution in a product, and gives one over few channels an easier input."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from twinfer.kernels.contraction import sides
from twinfer.kernels.cpu.module import WORKSPACE
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import LOOP, TRUE, ZERO, Expr, fresh_var
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load, substituter, walk

_FEW_CHANNELS = 4
_LONGEST_STRIDE = 4


class Sliding(NamedTuple):
    dot: Expr
    channel: Expr
    taps: Sequence[Expr]
    axes: Sequence[Expr]
    """The output axis that each tap slides along."""
    stride: int
    places: Sequence[Expr]
    """Counters over the padded input: each stands for `axis * stride + tap`."""
    pixel: Expr
    """The left operand, in terms of the places."""


class Padded(NamedTuple):
    before: Kernel
    """Writes the workspace, which the other reads."""
    product: Kernel
    workspace: Expr


def match_convolution(kernel: Kernel) -> Sliding | None:
    dot, *other_loops = (
        e for e in walk(kernel.roots, lambda e: e.holds & LOOP) if e.op in (Opcode.DOT, Opcode.REDUCE, Opcode.FOLD)
    )
    if other_loops or len(dot.args[2:]) != 3:
        return None
    (channel, *taps), (left, right) = dot.args[2:], sides(dot)
    rows = [axis for axis in kernel.axes if axis in left.free - right.free]
    for stride, axes in itertools.product(range(1, _LONGEST_STRIDE + 1), itertools.combinations(rows, 2)):
        pairs = list(zip(axes, taps, strict=True))
        places = [
            fresh_var(f"place{n}", (axis.extent - 1) * stride + tap.extent) for n, (axis, tap) in enumerate(pairs)
        ]
        pixel = substituter(dict(zip((*taps, *axes), (*places, ZERO, ZERO), strict=True)))(left)
        slid = substituter({place: axis * stride + tap for place, (axis, tap) in zip(places, pairs, strict=True)})
        if slid(pixel) is left:
            return Sliding(dot, channel, taps, axes, stride, places, pixel)
    return None


def pad_input(kernel: Kernel, found: Sliding) -> Padded | None:
    """A network's first layer would test for padding at every third product. In a padded copy of the image,
    with channels last, each row of the window is one plain run."""
    if found.channel.extent.high > _FEW_CHANNELS or all(e.args[1] is TRUE for e in accesses(found.pixel)):
        return None
    if any(tap.extent.low < found.stride for tap in found.taps):  # the copy would hold what no window reads
        return None
    axes = (*(axis for axis in kernel.axes if axis in found.pixel.free), *found.places, found.channel)
    extents = [axis.extent for axis in axes]
    offset = indices.flatten(axes, extents)
    slid = {p: axis * found.stride + tap for p, axis, tap in zip(found.places, found.axes, found.taps, strict=True)}
    left, copied = sides(found.dot)[0], load(WORKSPACE, substituter(slid)(offset))
    product = kernel.map_roots(Rewriter({left: copied}))
    if len(product.buffers) != len(kernel.buffers):  # packed weights are numbered by that count
        return None
    return Padded(Kernel(axes, (Store(WORKSPACE, offset, found.pixel),)), product, indices.product(extents))
