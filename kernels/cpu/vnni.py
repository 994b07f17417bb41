"""The int8 GEMM micro-kernel: unsigned bytes times signed byte weights, four steps of K to a VNNI instruction.

The accumulators are exact in 32 bits. Without VNNI the bytes are widened to 16 bits first: the instruction that
multiplies them directly, pmaddubsw, saturates.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu.code import Code, LlvmValue
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, I8, I32, ONE, U8, ZERO, Expr, Scalar, const, fresh_var
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load, substituter

_DEEPEST = (2**31 - 1) // (255 * 128)
_WIDE_PRODUCTS = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}


def match_byte_product(product: Contraction, target: Target) -> Contraction | None:
    """Return the same product with I32 operands that hold four bytes each, if it is a product of bytes."""
    left, right = _find_byte_load(product.left, U8), _find_byte_load(product.right, I8)
    if left is None or right is None or not (target.is_x86 and product.can_pack) or product.batch in right.free:
        return None
    *outer, inner = sorted(product.depth, key=lambda counter: indices.is_multiple(counter.extent, 4))
    if not indices.is_multiple(inner.extent, 4) or indices.product(c.extent for c in product.depth).high > _DEEPEST:
        return None
    word = fresh_var("k_word", inner.extent // 4)
    lefts, rights = ([substituter({inner: word * 4 + n})(e) for n in range(4)] for e in (left, right))
    return replace(product, depth=(*outer, word), left=_join_bytes(lefts), right=_join_bytes(rights))


def multiply_add(code: Code, target: Target, left: LlvmValue, right: LlvmValue, total: LlvmValue) -> LlvmValue:
    lanes = total.width
    left, right = code.spread(left, lanes), code.spread(right, lanes)
    if target.has_byte_products:
        return code.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", "i32", lanes, total, left, right)
    a, b = (code.pure(f"bitcast {v} to <{2 * lanes} x i16>", "i16", 2 * lanes, v) for v in (left, right))
    eight = code.given("8", "i16")
    evens = code.binary("and", a, code.given("255", "i16")), code.binary("ashr", code.binary("shl", b, eight), eight)
    odds = code.binary("lshr", a, eight), code.binary("ashr", b, eight)
    for pair in (evens, odds):
        total = code.add(total, code.call(f"llvm.x86.{_WIDE_PRODUCTS[lanes]}", "i32", lanes, *pair))
    return total


def _find_byte_load(e: Expr, scalar: Scalar) -> Expr | None:
    """Return the load that an operand only converts. A masked one gives zero with no need for a select around it."""
    if e.op is Opcode.SELECT and e.args[2] is const(0, F32):
        found = _find_byte_load(e.args[1], scalar)
        return found if found is not None and found.args[1] is e.args[0] else None
    source = e.args[0] if e.op is Opcode.CAST else e
    return source if source.op is Opcode.LOAD and source.type is scalar and not source.value.nibbles else None


def _join_bytes(loads: Sequence[Expr]) -> Expr:
    first = loads[0]
    offset, *conditions = first.args
    is_run = all(b.args[0] - a.args[0] is ONE and b.args[1:] == a.args[1:] for a, b in pairwise(loads))
    if is_run and offset % 4 is ZERO:
        return load(replace(first.value, type=I32), offset // 4, *conditions)
    return reduce(Expr.__or__, ((e.to(I32) & 255) << 8 * n for n, e in enumerate(loads)))
