"""The table of GEMM micro-kernels: for each type of operands, the instructions that multiply them, fastest first.

Every instruction reads 32-bit words, which hold one f32, or narrower numbers that are neighbours along K.
Floats are summed in f32, and bytes exactly in 32 bits. The bf16 instructions take subnormal numbers as zero.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from twinfer.kernels.cpu.code import Code, LlvmValue
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir.expr import F32, I8, I16, I32, U8, U16, Scalar

_WIDE_PRODUCTS = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}

MultiplyAdd = Callable[[Code, LlvmValue, LlvmValue, LlvmValue], LlvmValue]


class Operands(Enum):
    """Each kind of product has a type for its left elements, its right elements and its sums."""

    FLOATS = F32, F32, F32
    BF16 = U16, U16, F32
    BYTES = U8, I8, I32
    SHORTS = I16, I8, I32
    """These are bytes whose left side has been widened."""

    def __init__(self, left: Scalar, right: Scalar, total: Scalar) -> None:
        self.left, self.right, self.total = left, right, total
        self.in_a_word = 32 // left.bits


class Microkernel(NamedTuple):
    instruction: str
    operands: Operands
    runs_on: Callable[[Target], bool]
    multiply_add: MultiplyAdd | None = None
    """This adds the products of two vectors of words to a vector of sums. An AMX instruction has none."""
    registers: int = 1
    """Each vector of operands takes this many registers."""
    spare: int = 0
    """The products take this many more, until they are added."""


def _multiply_floats(code: Code, left: LlvmValue, right: LlvmValue, total: LlvmValue) -> LlvmValue:
    return code.intrinsic("fmuladd", left, right, total)


def _multiply_bf16(code: Code, left: LlvmValue, right: LlvmValue, total: LlvmValue) -> LlvmValue:
    lanes = total.width
    pairs = (_split_words(code, words, "bfloat", lanes) for words in (left, right))
    return code.call(f"llvm.x86.avx512bf16.dpbf16ps.{lanes * 32}", "float", lanes, total, *pairs)


def _multiply_bytes(code: Code, left: LlvmValue, right: LlvmValue, total: LlvmValue) -> LlvmValue:
    lanes = total.width
    return code.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", "i32", lanes, *code.alike(total, left, right))


def _multiply_widened_bytes(code: Code, left: LlvmValue, right: LlvmValue, total: LlvmValue) -> LlvmValue:
    """Widen the bytes to 16 bits first, since the older instruction that multiplies them directly saturates."""
    lanes = total.width
    a, b = (_split_words(code, words, "i16", lanes) for words in (left, right))
    eight = code.given("8", "i16")
    evens = code.binary("and", a, code.given("255", "i16")), code.binary("ashr", code.binary("shl", b, eight), eight)
    odds = code.binary("lshr", a, eight), code.binary("ashr", b, eight)
    for pair in (evens, odds):
        total = code.add(total, code.call(f"llvm.x86.{_WIDE_PRODUCTS[lanes]}", "i32", lanes, *pair))
    return total


def _multiply_shorts(code: Code, left: LlvmValue, right: LlvmValue, total: LlvmValue) -> LlvmValue:
    """The right operand comes as pairs of bytes, which are widened as they are loaded."""
    lanes = total.width
    pairs = _split_words(code, left, "i16", lanes), code.convert("sext", _split_words(code, right, "i8", lanes), "i16")
    return code.add(total, code.call(f"llvm.x86.{_WIDE_PRODUCTS[lanes]}", "i32", lanes, *pairs))


def _split_words(code: Code, words: LlvmValue, element: str, lanes: int) -> LlvmValue:
    words = code.spread(words, lanes)
    return code.pure(f"bitcast {words} to <{2 * lanes} x {element}>", element, 2 * lanes, words)


FMA = Microkernel("fma", Operands.FLOATS, lambda _: True, _multiply_floats)
_TABLE = (
    Microkernel("tdpbf16ps", Operands.BF16, lambda target: target.has_masks and target.has("amx-bf16")),
    Microkernel(
        "vdpbf16ps", Operands.BF16, lambda target: target.has_masks and target.has("avx512bf16"), _multiply_bf16
    ),
    Microkernel("tdpbusd", Operands.BYTES, lambda target: target.has_masks and target.has("amx-int8")),
    Microkernel("vpdpbusd", Operands.BYTES, lambda target: target.has_byte_products, _multiply_bytes),
    Microkernel("pmaddwd", Operands.BYTES, lambda target: target.is_x86, _multiply_widened_bytes, registers=2),
    Microkernel("pmaddwd", Operands.SHORTS, lambda target: target.is_x86, _multiply_shorts, spare=1),
    FMA,
)


def list_microkernels(operands: Operands, target: Target) -> list[Microkernel]:
    """Return the micro-kernels that a processor has for these operands, fastest first."""
    return [entry for entry in _TABLE if entry.operands is operands and entry.runs_on(target)]
