"""Recognises a convolution in a GEMM, and gives it an easier input.

A convolution is an implicit GEMM, with no im2col buffer: a row is an output pixel, and K runs over the window.

    for y, x (rows), for o (columns):
        for dy, dx (taps), for c (channel):
            out[y, x, o] += image[y * stride + dy - pad, x * stride + dx - pad, c] * weights[o, c, dy, dx]

The image's load is masked at the padding. Over a few channels that test would outweigh the products, so a first
stage copies the image into the workspace, padded and with channels last. Then dx and c merge into one unmasked run:

    stage 1   for py, px, c:  copy[py, px, c] = image[py - pad, px - pad, c], or 0 in the padding
    stage 2   the GEMM above, with:  for dy, for k in (dx, c):  ... copy[y * stride + dy, x * stride, k] ...
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from twinfer.kernels.contraction import sides
from twinfer.kernels.cpu.module import WORKSPACE, Writers
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.packing import count_parts
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, LOOP, TRUE, ZERO, Expr, fresh_var
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load, substituter, walk

FEW_CHANNELS = 4
_LONGEST_STRIDE = 4


class SlidingWindow(NamedTuple):
    dot: Expr
    channel: Expr
    taps: Sequence[Expr]
    axes: Sequence[Expr]
    """Each tap slides along one of these output axes."""
    stride: int
    places: Sequence[Expr]
    """These counters run over the padded input: each stands for `axis * stride + tap`."""
    pixel: Expr
    """This is the left operand, in terms of the places."""


class StagedInput(NamedTuple):
    before: Kernel
    """This kernel writes the workspace, which the product reads."""
    product: Kernel
    workspace: Expr

    def precede(self, writers: Writers) -> Writers:
        """Return the copy's stage and then the product's, which must need no workspace of their own."""
        return Writers([partial(write_nest, kernel=self.before), *writers.stages], self.workspace)


def match_convolution(kernel: Kernel) -> SlidingWindow | None:
    found = match_window(kernel)
    return found if found and len(found.taps) == 2 else None


def match_window(kernel: Kernel) -> SlidingWindow | None:
    """Match a product with any number of taps. A matrix product has none."""
    dot, *other_loops = (
        e for e in walk(kernel.roots, lambda e: e.holds & LOOP) if e.op in (Opcode.DOT, Opcode.REDUCE, Opcode.FOLD)
    )
    if other_loops or not dot.args[2:]:
        return None
    channel, *taps = dot.args[2:]
    left, right = sides(dot)
    rows = [axis for axis in kernel.axes if axis in left.free - right.free]
    for stride, axes in itertools.product(range(1, _LONGEST_STRIDE + 1), itertools.combinations(rows, len(taps))):
        pairs = list(zip(axes, taps, strict=True))
        places = [
            fresh_var(f"place{n}", (axis.extent - 1) * stride + tap.extent) for n, (axis, tap) in enumerate(pairs)
        ]
        pixel = substituter(dict(zip((*taps, *axes), (*places, *[ZERO] * len(taps)), strict=True)))(left)
        slid = substituter({place: axis * stride + tap for place, (axis, tap) in zip(places, pairs, strict=True)})
        if slid(pixel) is left:
            return SlidingWindow(dot, channel, taps, axes, stride, places, pixel)
    return None


def pad_input(kernel: Kernel, found: SlidingWindow) -> StagedInput | None:
    """Return the two stages of a padded convolution over few channels, such as a network's first layer."""
    if found.channel.extent.high > FEW_CHANNELS or all(e.args[1] is TRUE for e in accesses(found.pixel)):
        return None
    return stage_input(kernel, found)


def stage_input(kernel: Kernel, found: SlidingWindow) -> StagedInput | None:
    """Return a stage that copies the window's pixels to the workspace, in their type, and the product of the copy."""
    if any(tap.extent.low < found.stride for tap in found.taps):  # the copy would hold what no window reads
        return None
    axes = (*(axis for axis in kernel.axes if axis in found.pixel.free), *found.places, found.channel)
    extents = [axis.extent for axis in axes]
    offset = indices.flatten(axes, extents)
    slid = {p: axis * found.stride + tap for p, axis, tap in zip(found.places, found.axes, found.taps, strict=True)}
    left, _ = sides(found.dot)
    buffer = replace(WORKSPACE, type=found.pixel.type)
    copied = load(buffer, substituter(slid)(offset)).to(F32)
    product = kernel.map_roots(Rewriter({left: copied}))
    if len(product.buffers) != len(kernel.buffers):  # packed weights are numbered by that count
        return None
    size = count_parts(indices.product(extents), 32 // buffer.type.bits)
    return StagedInput(Kernel(axes, (Store(buffer, offset, found.pixel),)), product, size)
