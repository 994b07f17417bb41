"""The structure of an expression, without the operators that build one."""

from __future__ import annotations

from typing import Any, Self

from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.scalars import Scalar

# The flags in `ExprNode.holds`.
MEMORY, LOOP, SYMBOL, DOT = 1, 2, 4, 8


class ExprNode:
    """A node is an opcode applied to other nodes, with what is known about it as a whole."""

    __slots__ = ("__weakref__", "args", "free", "high", "holds", "is_const", "low", "op", "order", "type", "value")

    op: Opcode
    type: Scalar
    args: tuple[Self, ...]
    value: Any
    is_const: bool
    free: frozenset[Self]
    """The node depends on these counters and carries."""
    holds: int
    """These flags say what occurs anywhere inside the node."""
    order: int
    """Terms are sorted by this hash of their structure, which is the same in every process."""
    low: float
    high: float
    """An INDEX lies between `low` and `high`, inclusive."""

    @property
    def is_closed(self) -> bool:
        """Tell whether the host can evaluate the node from the symbols alone."""
        return not self.free and not self.holds & (MEMORY | LOOP)

    @property
    def extent(self) -> Self:
        """Return the number of values that a counter takes."""
        return self.args[0]

    def __repr__(self) -> str:
        if self.is_const:
            return str(self.value)
        if self.op in (Opcode.VAR, Opcode.CARRY):
            return f"{self.op[0]}{self.value}"
        return f"{self.op}{'' if self.value is None else [self.value]}({', '.join(map(repr, self.args))})"
