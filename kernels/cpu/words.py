"""Finds the bf16 numbers or the bytes behind a product's f32 operands, and joins them into 32-bit words along K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu.microkernels import Operands
from twinfer.kernels.cpu.module import WORKSPACE
from twinfer.kernels.ir import formats, indices
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I16, I32, ONE, U16, ZERO, Expr, Scalar, fresh_var
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, load, substituter

_MOST_BYTES_IN_A_SUM = (2**31 - 1) // (255 * 128)


def match_narrow(product: Contraction, operands: Operands) -> Contraction | None:
    """Return the product with the narrow elements as its operands, if it has such."""
    left, right = find_narrow(product.left, operands.left), find_narrow(product.right, operands.right)
    if left is None or right is None or (product.can_pack and not product.depth_size.is_const):
        return None
    if operands is Operands.BYTES and product.depth_size.high > _MOST_BYTES_IN_A_SUM:
        return None
    if operands is Operands.SHORTS and not is_widened_byte(product.left):
        return None
    return replace(product, left=left, right=right)


def is_widened_byte(e: Expr) -> bool:
    """Tell whether an f32 value comes from our own 16-bit copy of bytes. A model's 16-bit integers could overflow."""
    short = find_narrow(e, I16)
    return short is not None and short.op is Opcode.LOAD and short.value.id == WORKSPACE.id


def is_compressed(product: Contraction) -> bool:
    """Tell whether a narrow product's weights come from several constants, or would grow if they were packed."""
    sources = {e.value for e in accesses(product.right)}
    grows = any(source.nibbles or source.type.bits < product.right.type.bits for source in sources)
    return product.can_pack and (len(sources) > 1 or grows)


def find_narrow(e: Expr, scalar: Scalar) -> Expr | None:
    """Return what an f32 value is widened from: a byte of this type, or the bits of a bf16 if the type is U16."""
    if e.is_const:
        narrow = formats.encode(e, "bf16") if scalar is U16 else e.to(scalar)
        return narrow if widen(narrow) is e else None
    if e.op is Opcode.SELECT:
        a, b = (find_narrow(choice, scalar) for choice in e.args[1:])
        return None if a is None or b is None else fn.where(e.args[0], a, b)
    return e.args[0] if e.args and e.args[0].type is scalar and widen(e.args[0]) is e else None


def widen(narrow: Expr) -> Expr:
    """Undo `find_narrow`."""
    return formats.decode(narrow, "bf16") if narrow.type is U16 else narrow.to(F32)


def join_depth(product: Contraction, count: int) -> Contraction | None:
    """Return a narrow product with operands of words, if one of its depth counters fills whole words of `count`."""
    *outer, inner = sorted(product.depth, key=lambda counter: indices.is_multiple(counter.extent, count))
    if not indices.is_multiple(inner.extent, count):
        return None
    word = fresh_var("k_word", inner.extent // count)
    left, right = (
        join_word([substituter({inner: word * count + n})(e) for n in range(count)])
        for e in (product.left, product.right)
    )
    return replace(product, depth=(*outer, word), left=left, right=right)


def join_word(parts: Sequence[Expr]) -> Expr:
    """Return the integer that holds these elements, the first in its lowest bits. Neighbours take one load."""
    first, count = parts[0], len(parts)
    holder = I32 if count * first.type.bits == I32.bits else U16
    if all(e.op is Opcode.SELECT and e.args[0] is first.args[0] for e in parts):
        return fn.where(first.args[0], *(join_word([e.args[n] for e in parts]) for n in (1, 2)))
    if all(e.op is Opcode.LOAD and not e.value.nibbles for e in parts):
        offset, *conditions = first.args
        is_run = all(b.args[0] - a.args[0] is ONE and b.args[1:] == a.args[1:] for a, b in pairwise(parts))
        if is_run and offset % count is ZERO:
            return load(replace(first.value, type=holder), offset // count, *conditions)
    bits = first.type.bits
    return reduce(Expr.__or__, ((e.to(I32) & (1 << bits) - 1) << bits * n for n, e in enumerate(parts))).to(holder)
