"""What scheduling a kernel gives: OpenCL functions, and which of them to launch for given sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from twinfer.kernels import cache
from twinfer.kernels.backend import Relayout
from twinfer.kernels.gpu.dialect import buffer_name, size_name, stored_name
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.kernel import Buffer


@dataclass(frozen=True)
class GpuFunction:
    """A `__kernel`. Its parameters are buffers and then sizes, given here by their ids."""

    name: str
    source: str
    group: int
    buffers: tuple[int, ...]
    symbols: tuple[int, ...]


class Grid(NamedTuple):
    function: GpuFunction
    groups: int


class LaunchPlan(NamedTuple):
    """One launch's work. `splits` follows its arguments, and the scratch memory follows its memories."""

    grids: tuple[Grid, ...]
    splits: int = 1
    scratch_bytes: int = 0


class Schedule(ABC):
    functions: Sequence[GpuFunction]
    """All that any plan may use."""
    relayouts: tuple[Relayout, ...] = ()

    @abstractmethod
    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan:
        """For these values of the kernel's symbols."""


def finish_function(
    stem: str, writer: Writer, group: int, buffers: Sequence[Buffer], stored: Collection[int]
) -> GpuFunction:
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
    return GpuFunction(name, source, group, tuple(buffer.id for buffer in used), tuple(symbols))
