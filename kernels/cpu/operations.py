"""The instructions for each primitive that `legalise` leaves."""

from __future__ import annotations

from twinfer.kernels.cpu.code import Code, Value, element_type
from twinfer.kernels.ir.expr import INDEX, Expr, Scalar

_FARTHEST_INDEX = 1 << 60

_ON_FLOATS = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div", "rem")},
    **{op: f"fcmp o{op}" for op in ("lt", "le", "eq")},
}
_FLOAT_INTRINSICS = {"abs": "fabs", "fma": "fmuladd"} | {op: op for op in ("floor", "ceil", "trunc", "rint", "sqrt")}
_ON_INTEGERS = {"eq": "icmp eq", "raw_shl": "shl"} | {op: op for op in ("add", "sub", "mul", "and", "or", "xor")}
_ON_SIGNED = _ON_INTEGERS | {"lt": "icmp slt", "le": "icmp sle", "quot": "sdiv", "rest": "srem", "raw_shr": "ashr"}
_ON_UNSIGNED = _ON_INTEGERS | {"lt": "icmp ult", "le": "icmp ule", "quot": "udiv", "rest": "urem", "raw_shr": "lshr"}


def apply(code: Code, e: Expr, args: list[Value]) -> Value:
    op, operand = e.op, e.args[-1].type
    if op == "select":
        return code.select(*args)
    if op in ("cast", "raw_cast"):
        return _cast(code, args[0], operand, e.type)
    if op == "bitcast":
        return code.convert("bitcast", args[0], element_type(e.type))
    if op == "encode":
        return code.convert("bitcast", code.convert("fptrunc", args[0], "half"), "i16")
    if op == "decode":
        return code.convert("fpext", code.convert("bitcast", args[0], "half"), "float")
    if operand.is_float:
        return _on_floats(code, op, args)
    if op in ("min", "max"):
        return code.intrinsic(f"{'s' if operand.is_signed else 'u'}{op}", *args)
    if operand is INDEX and op in ("quot", "rest"):
        return _index_division(code, e, *args)
    return code.binary((_ON_SIGNED if operand.is_signed else _ON_UNSIGNED)[op], *args)


def _on_floats(code: Code, op: str, args: list[Value]) -> Value:
    if op in _ON_FLOATS:
        return code.binary(_ON_FLOATS[op], *args)
    if op in _FLOAT_INTRINSICS:
        return code.intrinsic(_FLOAT_INTRINSICS[op], *args)
    element, width = args[0].element, max(arg.width for arg in args)
    if op == "neg":
        return code.pure(f"fneg {args[0]}", element, width, *args)
    function = op + "f" * (element == "float")
    if width == 1:
        return code.call(function, element, 1, *args)
    result = code.given("poison", element, width)
    for lane in range(width):
        result = code.inserted(result, code.call(function, element, 1, *[code.lane(a, lane) for a in args]), lane)
    return result


def _index_division(code: Code, e: Expr, x: Value, divisor: Value) -> Value:
    if divisor.width > 1:  # an idle lane is outside the bounds that proved the divisor positive
        divisor = code.intrinsic("umax", divisor, code.index(1))
    if x.width > 1 and divisor.is_literal and max(arg.high for arg in e.args) < 1 << 31:
        # Vector units can multiply by the reciprocal only in 32 bits.
        narrow = code.binary(_ON_UNSIGNED[e.op], code.convert("trunc", x, "i32"), divisor._replace(element="i32"))
        return code.convert("zext", narrow, "i64")
    return code.binary(_ON_UNSIGNED[e.op], x, divisor)


def _cast(code: Code, value: Value, source: Scalar, target: Scalar) -> Value:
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
