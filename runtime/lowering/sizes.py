"""Turns a model's shape arithmetic, which is ordinary i32 and i64 data, into index arithmetic."""

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import BOOL, I32, I64, INDEX, Expr
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import walk
from twinfer.runtime.shapes import Scope


def as_size(e: Expr, scope: Scope) -> Expr:
    """A closed expression as an INDEX, in a form that simplifies against other sizes where that is possible."""
    opaque, plain = e.to(INDEX), _unwrapped(e, {})
    # Indices never wrap. Lengths of real tensors cannot make the difference show, but a caller's values can.
    could_wrap = any(part.low < 0 for part in walk([e]) if part.op is Opcode.SYMBOL)
    if could_wrap and scope.has_call and not scope.decide(plain.eq(opaque)):
        return opaque
    return plain


def _unwrapped(e: Expr, done: dict[Expr, Expr]) -> Expr:
    if e not in done:
        found = _step(e, done) if e.type in (I32, I64) and e.args else None
        done[e] = e.to(INDEX) if found is None else found
    return done[e]


def _step(e: Expr, done: dict[Expr, Expr]) -> Expr | None:
    if e.op is Opcode.CAST:
        return _unwrapped(e.args[0], done) if e.args[0].type in (I32, I64, INDEX) else None
    if e.op is Opcode.SELECT:
        return fn.where(_condition(e.args[0], done), *(_unwrapped(side, done) for side in e.args[1:]))
    if len(e.args) != 2:
        return None
    a, b = (_unwrapped(side, done) for side in e.args)
    if e.op in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.MIN, Opcode.MAX) or (
        e.op in (Opcode.FLOORDIV, Opcode.MOD) and b.low > 0
    ):
        return fn.binary(e.op, a, b)
    if e.op in (Opcode.DIV, Opcode.REM) and a.low >= 0 and b.low > 0:
        return a // b if e.op is Opcode.DIV else a % b
    return None


def _condition(e: Expr, done: dict[Expr, Expr]) -> Expr:
    if e.op in (Opcode.LT, Opcode.LE, Opcode.EQ) and e.args[0].type in (I32, I64):
        return fn.binary(e.op, *(_unwrapped(side, done) for side in e.args))
    if e.op in (Opcode.AND, Opcode.OR, Opcode.XOR) and e.type is BOOL:
        return fn.binary(e.op, *(_condition(side, done) for side in e.args))
    return e
