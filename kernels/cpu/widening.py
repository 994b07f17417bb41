"""Widens a product's left operand in a stage of its own, where no instruction multiplies it as it is stored.

The micro-kernel broadcasts each element once for every panel of columns. From memory that costs no arithmetic, but
widening an element there would take as long as its multiplications.

    stage 1   copy the operand to the workspace, with any padding: narrow floats as f32, and bytes as 16-bit integers
    stage 2   the product, which reads the copy
"""

from __future__ import annotations

from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import words
from twinfer.kernels.cpu.microkernels import Operands, list_microkernels
from twinfer.kernels.cpu.sliding import FEW_CHANNELS, StagedInput, match_window, stage_input
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import I16
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.rewrite import accesses


def widen_floats(kernel: Kernel, product: Contraction) -> StagedInput | None:
    """Return the two stages, if the left operand is stored in fewer than 32 bits."""
    if not any(e.type.bits < 32 for e in accesses(product.left)):
        return None
    window = match_window(kernel)
    return window and stage_input(kernel, window)


def widen_bytes(kernel: Kernel, product: Contraction, target: Target) -> StagedInput | None:
    """Return the two stages of a product of bytes with weights, on a processor that multiplies only 16-bit pairs."""
    if target.has_byte_products or not list_microkernels(Operands.SHORTS, target) or not product.can_pack:
        return None
    narrow = words.match_narrow(product, Operands.BYTES)
    window = narrow and not words.is_compressed(narrow) and match_window(kernel)
    if not window or not indices.is_multiple(window.channel.extent, Operands.SHORTS.in_a_word):
        return None
    pixel = words.find_narrow(window.pixel, Operands.BYTES.left)
    if pixel is None or window.channel.extent.high <= FEW_CHANNELS:  # a first layer has a copy of its own
        return None
    return stage_input(kernel, window._replace(pixel=pixel.to(I16)))
