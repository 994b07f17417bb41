"""Chooses the micro-kernel, and with it the template, for a product of bf16 numbers or of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from twinfer.kernels.contraction import Contraction, match_contraction, sides
from twinfer.kernels.cpu import amx, packing, words
from twinfer.kernels.cpu.gemm import write_gemm
from twinfer.kernels.cpu.microkernels import Microkernel, Operands, list_microkernels
from twinfer.kernels.cpu.module import WORKSPACE, Writers
from twinfer.kernels.cpu.sliding import SlidingWindow, StagedInput, match_convolution, pad_input
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, I32, I64, Expr, const, fresh_var, node
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, load, mask_accesses, substituter


def plan_narrow_product(kernel: Kernel, product: Contraction, target: Target) -> Writers | None:
    """Return the stages of such a product, or None if it is to be multiplied in f32.

    The choice never depends on the number of rows, so that a row has the same bits alone and in any batch.
    """
    for operands in (Operands.BF16, Operands.BYTES, Operands.SHORTS):
        for microkernel in list_microkernels(operands, target) if words.match_narrow(product, operands) else ():
            if writers := _plan_padded(kernel, product, microkernel, target) or _plan(product, microkernel, target):
                return writers
    return None


def _plan(product: Contraction, microkernel: Microkernel, target: Target) -> Writers | None:
    narrow = words.match_narrow(product, microkernel.operands)
    if narrow is None:
        return None
    if microkernel.multiply_add is None:
        return amx.plan_tiles(narrow, microkernel)
    in_words = words.join_depth(narrow, microkernel.operands.in_a_word)
    if in_words is None or words.is_compressed(narrow):
        return None
    if product.can_pack:
        panel = packing.pack_computed(in_words, [in_words.right], len(product.kernel.buffers), target)
    else:
        panel = packing.plan_panels(in_words, target)
    return Writers([partial(write_gemm, panel=replace(panel, microkernel=microkernel))])


def _plan_padded(kernel: Kernel, product: Contraction, microkernel: Microkernel, target: Target) -> Writers | None:
    """Plan a convolution over few channels, whose first stage makes a padded copy of the narrow pixels."""
    window = match_convolution(kernel) if product.can_pack else None
    copy = window and pad_input(kernel, window)
    filled = window and copy and _fill_pixels(kernel, window, copy.before.axes[:-1], microkernel.operands)
    easier = filled and match_contraction(filled.product)
    writers = easier and _plan(easier, microkernel, target)
    return filled.precede(writers) if filled and writers else None


def _fill_pixels(kernel: Kernel, window: SlidingWindow, axes: Sequence[Expr], operands: Operands) -> StagedInput | None:
    """Fill each pixel up to four channels with zeros. It is then one integer, so the copy runs along rows."""
    narrow = words.find_narrow(window.pixel, operands.left)
    if narrow is None or not window.channel.extent.is_const:
        return None
    count, holder = window.channel.extent.value, I32 if narrow.type.bits == 8 else I64
    channels = (
        substituter({window.channel: const(n)})(narrow).to(holder) << narrow.type.bits * n for n in range(count)
    )
    extents = [axis.extent for axis in axes]
    pixel = indices.flatten(axes, extents)
    before = Kernel(tuple(axes), (Store(replace(WORKSPACE, type=holder), pixel, reduce(Expr.__or__, channels)),))

    channel = fresh_var("filled_channel", const(4))
    slid = {p: axis * window.stride + tap for p, axis, tap in zip(window.places, window.axes, window.taps, strict=True)}
    left = words.widen(load(replace(WORKSPACE, type=narrow.type), substituter(slid)(pixel) * 4 + channel))
    weight = mask_accesses(substituter({window.channel: channel})(sides(window.dot)[1]), channel < count)
    dot = node(Opcode.DOT, F32, (left, fn.where(channel < count, weight, 0.0), channel, *window.taps))
    product = kernel.map_roots(Rewriter({window.dot: dot}))
    return StagedInput(before, product, indices.product(extents) * (holder.bits // 32))
