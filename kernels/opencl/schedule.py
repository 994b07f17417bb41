"""What scheduling a kernel gives: OpenCL functions, and which of them to launch for given sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from twinfer.kernels import cache
from twinfer.kernels.backend import Relayout
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.kernel import Buffer
from twinfer.kernels.opencl.spelling import buffer_name, size_name, stored_name
from twinfer.kernels.opencl.writer import Writer


@dataclass(frozen=True)
class Function:
    """A `__kernel`. Its parameters are buffers and then sizes, given here by their ids."""

    name: str
    source: str
    group: int
    buffers: tuple[int, ...]
    symbols: tuple[int, ...]


class Step(NamedTuple):
    function: Function
    groups: int


class Plan(NamedTuple):
    """One launch's work. `splits` follows its arguments, and the scratch memory follows its memories."""

    steps: tuple[Step, ...]
    splits: int = 1
    scratch_bytes: int = 0


class Schedule(ABC):
    functions: Sequence[Function]
    """All that any plan may use."""
    relayouts: tuple[Relayout, ...] = ()

    @abstractmethod
    def plan(self, sizes: dict[Expr, Any]) -> Plan:
        """For these values of the kernel's symbols."""


def finished(stem: str, writer: Writer, group: int, buffers: Sequence[Buffer], stored: Collection[int]) -> Function:
    """The function with the writer's body, named by a hash so that equal ones are built once."""
    used = [buffer for buffer in buffers if buffer.id in writer.buffer_ids]
    symbols = sorted(writer.symbol_ids)
    parameters = [
        *(
            f"__global {'const ' * (b.id not in stored)}{stored_name(b.type)} *restrict {buffer_name(b.id)}"
            for b in used
        ),
        *(f"const idx {size_name(number)}" for number in symbols),
    ]
    rest = "(\n    " + ",\n    ".join(parameters) + ")\n{\n" + "\n".join(writer.lines) + "\n}\n"
    name = f"{stem}_{cache.key(group, rest)[:20]}"
    source = f"__kernel __attribute__((reqd_work_group_size({group}, 1, 1))) void {name}{rest}"
    return Function(name, source, group, tuple(buffer.id for buffer in used), tuple(symbols))
