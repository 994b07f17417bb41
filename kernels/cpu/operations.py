"""The instructions for each primitive that `legalise` leaves."""

from __future__ import annotations

from twinfer.kernels.cpu.code import Code, LlvmValue, element_type
from twinfer.kernels.ir.expr import F64, INDEX, Expr, Scalar
from twinfer.kernels.ir.opcodes import Opcode

_FARTHEST_INDEX = 1 << 60

_ON_FLOATS = {
    Opcode.ADD: "fadd",
    Opcode.SUB: "fsub",
    Opcode.MUL: "fmul",
    Opcode.DIV: "fdiv",
    Opcode.REM: "frem",
    Opcode.LT: "fcmp olt",
    Opcode.LE: "fcmp ole",
    Opcode.EQ: "fcmp oeq",
}
_FLOAT_INTRINSICS = {
    Opcode.ABS: "fabs",
    Opcode.FMA: "fmuladd",
    **{op: op.value for op in (Opcode.FLOOR, Opcode.CEIL, Opcode.TRUNC, Opcode.RINT, Opcode.SQRT)},
}
_ON_INTEGERS = {
    Opcode.EQ: "icmp eq",
    Opcode.RAW_SHL: "shl",
    **{op: op.value for op in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR)},
}
_ON_SIGNED = _ON_INTEGERS | {
    Opcode.LT: "icmp slt",
    Opcode.LE: "icmp sle",
    Opcode.QUOT: "sdiv",
    Opcode.REST: "srem",
    Opcode.RAW_SHR: "ashr",
}
_ON_UNSIGNED = _ON_INTEGERS | {
    Opcode.LT: "icmp ult",
    Opcode.LE: "icmp ule",
    Opcode.QUOT: "udiv",
    Opcode.REST: "urem",
    Opcode.RAW_SHR: "lshr",
}


def apply(code: Code, e: Expr, args: list[LlvmValue]) -> LlvmValue:
    op, operand = e.op, e.args[-1].type
    if op is Opcode.SELECT:
        return code.select(*args)
    if op in (Opcode.CAST, Opcode.RAW_CAST):
        return _cast(code, args[0], operand, e.type)
    if op is Opcode.BITCAST:
        return code.convert("bitcast", args[0], element_type(e.type))
    if op is Opcode.ENCODE:
        return code.convert("bitcast", code.convert("fptrunc", args[0], "half"), "i16")
    if op is Opcode.DECODE:
        return code.convert("fpext", code.convert("bitcast", args[0], "half"), "float")
    if operand.is_float:
        return _on_floats(code, op, args)
    if op in (Opcode.MIN, Opcode.MAX):
        return code.intrinsic(f"{'s' if operand.is_signed else 'u'}{op}", *args)
    if operand is INDEX and op in (Opcode.QUOT, Opcode.REST):
        return _index_division(code, e, *args)
    return code.binary((_ON_SIGNED if operand.is_signed else _ON_UNSIGNED)[op], *args)


def _on_floats(code: Code, op: Opcode, args: list[LlvmValue]) -> LlvmValue:
    if op in _ON_FLOATS:
        return code.binary(_ON_FLOATS[op], *args)
    if op in _FLOAT_INTRINSICS:
        return code.intrinsic(_FLOAT_INTRINSICS[op], *args)
    element, width = args[0].element, max(arg.width for arg in args)
    if op is Opcode.NEG:
        return code.pure(f"fneg {args[0]}", element, width, *args)
    function = f"{op}f" if element == "float" else op.value  # in the C library
    if width == 1:
        return code.call(function, element, 1, *args)
    result = code.given("poison", element, width)
    for lane in range(width):
        result = code.inserted(result, code.call(function, element, 1, *[code.lane(a, lane) for a in args]), lane)
    return result


def _index_division(code: Code, e: Expr, x: LlvmValue, divisor: LlvmValue) -> LlvmValue:
    if divisor.width > 1:  # an idle lane is outside the bounds that proved the divisor positive
        divisor = code.intrinsic("umax", divisor, code.index(1))
    if _is_count(e.args[0]) and e.args[1].is_closed and not divisor.is_literal:
        quotient = _divide_by_reciprocal(code, x, divisor)
        return quotient if e.op is Opcode.QUOT else code.binary("sub", x, code.mul(quotient, divisor))
    if x.width > 1 and divisor.is_literal and max(arg.high for arg in e.args) < 1 << 31:
        # Vector units can multiply by the reciprocal only in 32 bits.
        narrow = code.binary(_ON_UNSIGNED[e.op], code.convert("trunc", x, "i32"), divisor._replace(element="i32"))
        return code.convert("zext", narrow, "i64")
    return code.binary(_ON_UNSIGNED[e.op], x, divisor)


def _is_count(e: Expr) -> bool:
    """Tell whether an index is a loop's counter or a quotient of one, and so far below 2⁵¹."""
    return e.op is Opcode.VAR or (e.op is Opcode.FLOORDIV and _is_count(e.args[0]))


def _divide_by_reciprocal(code: Code, x: LlvmValue, divisor: LlvmValue) -> LlvmValue:
    """Divide by a size with no division in the loop. Adding a half makes that exact below 2⁵¹."""
    reciprocal = code.binary("fdiv", code.literal(1, F64), code.convert("sitofp", divisor, "double"))
    middle = code.binary("fadd", code.convert("sitofp", x, "double"), code.literal(0.5, F64))
    return code.convert("fptosi", code.binary("fmul", middle, reciprocal), "i64")


def _cast(code: Code, value: LlvmValue, source: Scalar, target: Scalar) -> LlvmValue:
    if target is INDEX:
        below = code.intrinsic("smin", value, code.index(_FARTHEST_INDEX))
        return code.intrinsic("smax", below, code.index(-_FARTHEST_INDEX))
    if source.is_float and target.is_float:
        instruction = "fpext" if target.bits > source.bits else "fptrunc"
    elif source.is_float:
        instruction = "fptosi" if target.is_signed else "fptoui"
    elif target.is_float:
        instruction = "sitofp" if source.is_signed else "uitofp"
    elif target.bits == source.bits:
        return value
    else:
        instruction = "trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext"
    return code.convert(instruction, value, element_type(target))
