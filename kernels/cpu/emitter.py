"""Chooses the instructions for each kind of expression."""

from __future__ import annotations

from functools import reduce

from twinfer.kernels.cpu import access, bf16, elementary, operations, reductions
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.opcodes import Opcode


class Emitter(Frame):
    """An emitter is a frame that can compute any expression. `Emitter(module)` is the outermost one of a function."""

    def _emit(self, e: Expr) -> LlvmValue:
        op = e.op
        if e.is_const:
            return self.code.literal(e.value, e.type)
        if op is Opcode.SYMBOL:
            return self.module.argument(e.value[0])
        if op in (Opcode.POLY, Opcode.PRODUCT):
            return reduce(self.code.add, [value for value, _ in self.terms(e)])
        if op is Opcode.REDUCE:
            return reductions.write_reduce(self, e)
        if op is Opcode.ITEM:
            if e.args[0] not in self._folds:
                self._folds[e.args[0]] = reductions.write_fold(self, e.args[0])
            return self._folds[e.args[0]][e.value]
        for expand in (bf16.expand, elementary.expand, self.module.legaliser.expand):
            if (simpler := expand(e)) is not None:
                return self.value(simpler)
        if op is Opcode.LOAD:
            return access.load_value(self, e)
        return operations.apply(self.code, e, [self.value(arg) for arg in e.args])
