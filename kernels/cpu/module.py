"""A kernel's LLVM module, and how its function is called.

    void kernel(table, slots, arguments, begin, end, scratch)

does the units of work from `begin` up to `end`. `table` holds an address and a size for each of the run's
memories, and `slots` the position there of each of the kernel's buffers. `arguments` holds its symbols.
Just before it is the number of threads, and before that the round; just before `table`, a flag for an access out of
bounds and then the entry of the workspace. `scratch` belongs to the calling thread. Just before it are its size, and a
note that the kernel may leave for its next call, which is 0 when a launch starts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from twinfer.kernels.backend import Relayout
from twinfer.kernels.cpu.code import Code, LlvmValue
from twinfer.kernels.cpu.jit import ENTRY
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir.expr import F32, ONE, ZERO, Expr, symbol
from twinfer.kernels.ir.kernel import Buffer
from twinfer.kernels.ir.legalise import Legaliser

THREADS = symbol(-1, 1)
ROUND = symbol(-2, 0)
TABLE_HEADER, SCRATCH_HEADER = 3, 8
SIZE, NOTE = -1, -2
SCRATCH = Buffer(-2, F32)
WORKSPACE = Buffer(-1, F32)
"""All threads share the workspace, for the stages of one launch to hand on their results."""


@dataclass(frozen=True)
class StageLoops:
    """This is what the host must know about a stage's loops, in terms of the kernel's symbols and THREADS."""

    units: Expr
    work: Expr
    """The stage loads or multiplies roughly this many values."""
    scratch: Expr = ZERO
    """The stage uses this many elements of SCRATCH."""
    relayouts: tuple[Relayout, ...] = ()
    rounds: Expr = ONE
    """The stage runs this many times, each after the one before has finished on every thread."""


class Writers(NamedTuple):
    """Each of the writers generates one stage of a launch."""

    stages: Sequence[Callable[[Module], StageLoops]]
    workspace: Expr = ZERO
    """The stages share this many elements of WORKSPACE."""


class Module:
    def __init__(self, target: Target, checked: bool) -> None:
        self.target, self.checked = target, checked
        self.code = Code()
        self.legaliser = Legaliser(target.native_formats)
        self.begin, self.end = self.code.given("%begin", "i64"), self.code.given("%end", "i64")
        self.touched: set[int] = set()
        self._zero_bytes = 0

    def argument(self, number: int) -> LlvmValue:
        return self._entry("%arguments", self.code.index(number), "i64")

    def address(self, buffer: Buffer) -> LlvmValue:
        if buffer.id == SCRATCH.id:
            return self.code.given("%scratch", "ptr")
        self.touched.add(buffer.id)
        return self._table_entry(buffer, 0, "ptr")

    def size(self, buffer: Buffer) -> LlvmValue:
        """Return a buffer's size in bytes."""
        if buffer.id == SCRATCH.id:
            return self._entry("%scratch", self.code.index(SIZE), "i64")
        return self._table_entry(buffer, 1, "i64")

    def mirror(self, unit: LlvmValue) -> LlvmValue:
        """Return the unit that is as far from the last of the call's as this one is from the first."""
        return self.code.binary("sub", self.code.add(self.begin, self.end), self.code.add(unit, self.code.index(1)))

    def fault_flag(self) -> LlvmValue:
        return self.code.advanced(self.code.given("%table", "ptr"), "i64", self.code.index(-TABLE_HEADER))

    def swap_note(self, note: LlvmValue) -> LlvmValue:
        """Leave a note, and return the one that was there."""
        address = self.code.advanced(self.address(SCRATCH), "i64", self.code.index(NOTE))
        earlier = self.code.pure(f"load i64, {address}", "i64", 1, note._replace(scope=self.code.here))
        self.code.effect(f"store {note}, {address}")
        return earlier

    def zeros(self, size: int) -> LlvmValue:
        """Return the address of at least this many zero bytes."""
        self._zero_bytes = max(self._zero_bytes, size)
        return self.code.given("@zeros", "ptr")

    def source(self) -> str:
        bits = self.target.lanes * 32
        lines = [
            f"define void @{ENTRY}(ptr %table, ptr %slots, ptr %arguments, i64 %begin, i64 %end, ptr %scratch) #0 {{",
            *[f"  {line}" for line in (*self.code.top.lines, "ret void")],
            "}",
            *self.code.declarations,
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}',
        ]
        if self._zero_bytes:
            lines.append(f"@zeros = internal global [{self._zero_bytes} x i8] zeroinitializer, align 64")
        return "\n".join([*lines, ""])

    def _table_entry(self, buffer: Buffer, column: int, element: str) -> LlvmValue:
        code = self.code
        slot = code.index(buffer.id)
        if buffer.id != WORKSPACE.id:
            slot = self._entry("%slots", slot, "i64")
        return self._entry("%table", code.add(code.mul(slot, code.index(2)), code.index(column)), element)

    def _entry(self, parameter: str, position: LlvmValue, element: str) -> LlvmValue:
        address = self.code.advanced(self.code.given(parameter, "ptr"), "i64", position)
        return self.code.pure(f"load {element}, {address}", element, 1)
