"""Chooses the micro-kernel, and with it the template, for a product of bf16 numbers or of bytes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from twinfer.kernels.contraction import Contraction, match_contraction
from twinfer.kernels.cpu import amx, packing, words
from twinfer.kernels.cpu.gemm import write_gemm
from twinfer.kernels.cpu.microkernels import Microkernel, Operands, list_microkernels
from twinfer.kernels.cpu.module import WORKSPACE, Writers
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.sliding import PaddedConvolution, match_convolution, pad_input
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir.expr import MEMORY, Expr, Scalar
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, load


def plan_narrow_product(kernel: Kernel, product: Contraction, target: Target) -> Writers | None:
    """Return the stages of such a product, or None if it is to be multiplied in f32.

    The choice never depends on the number of rows, so that a row has the same bits alone and in any batch.
    """
    for operands in (Operands.BF16, Operands.BYTES):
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
    in_words = words.join_depth(narrow, microkernel.operands.in_a_word) if product.can_pack else None
    if in_words is None:
        return None
    panel = packing.pack_computed(in_words, [in_words.right], len(product.kernel.buffers), target)
    return Writers([partial(write_gemm, panel=replace(panel, microkernel=microkernel))])


def _plan_padded(kernel: Kernel, product: Contraction, microkernel: Microkernel, target: Target) -> Writers | None:
    """Plan a convolution over few channels, whose first stage makes a padded copy of the narrow pixels."""
    window = match_convolution(kernel) if product.can_pack else None
    copy = window and pad_input(kernel, window)
    narrow = copy and _narrow_copy(copy, microkernel.operands.left)
    easier = narrow and match_contraction(narrow.product)
    writers = easier and _plan(easier, microkernel, target)
    if not narrow or not writers:
        return None
    return Writers([partial(write_nest, kernel=narrow.before), *writers.stages], narrow.workspace)


def _narrow_copy(copy: PaddedConvolution, scalar: Scalar) -> PaddedConvolution | None:
    (store,) = copy.before.stores
    buffer, pixel = replace(WORKSPACE, type=scalar), words.find_narrow(store.value, scalar)
    if pixel is None:
        return None

    def read_narrow(e: Expr) -> Expr:
        return words.widen(load(buffer, *e.args)) if e.op is Opcode.LOAD and e.value == WORKSPACE else e

    before = replace(copy.before, stores=(store._replace(buffer=buffer, value=pixel),))
    product = copy.product.map_roots(Rewriter(rule=read_narrow, enter=lambda e: e.holds & MEMORY))
    return PaddedConvolution(before, product, copy.workspace)
