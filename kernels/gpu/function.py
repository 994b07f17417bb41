"""Gives a written body its signature, and joins functions into programs.

A device limits the total size of a kernel's arguments, to as little as 1,024 bytes, and OpenCL 1.2 cannot keep a
pointer in memory. So a function with too many arguments takes its sizes and its last buffers in one argument block:

    | an offset for each buffer in the block | each size | a copy of each of those buffers, aligned |

The offsets and sizes are 64-bit. The driver fills the block before a launch, and afterwards copies back what is stored.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from twinfer.kernels import cache
from twinfer.kernels.gpu.dialect import ADMIT_NEXT, WAIT_FOR_INPUTS, buffer_name, size_name
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.preludes import write_prelude
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir.kernel import Buffer

_ARGUMENT_BYTES = 8
"""A pointer takes this much, and so does a size where positions are wide."""


@dataclass(frozen=True)
class ArgumentBlock:
    """These are the ids of the buffers and sizes that reach a function through memory."""

    buffers: tuple[int, ...]
    stored: frozenset[int]
    symbols: tuple[int, ...]


@dataclass(frozen=True)
class GpuFunction:
    """This is a `__kernel`. Its parameters are the buffers with these ids, then either the sizes or the block."""

    name: str
    source: str
    helpers: str
    group: int
    buffers: tuple[int, ...]
    symbols: tuple[int, ...]
    block: ArgumentBlock | None
    shared_bytes: int
    """CUDA must give it this much local memory at its launch."""
    may_overlap: bool = True
    """Where launches overlap, it may do so with its neighbours. Tiles of f32 arithmetic run slower if they do."""

    @property
    def touched(self) -> tuple[int, ...]:
        """Return the ids of all the buffers that it reads or writes."""
        return self.buffers + (self.block.buffers if self.block else ())


def finish_function(
    stem: str, writer: Writer, group: int, buffers: Sequence[Buffer], stored: Collection[int], resident: int = 1
) -> GpuFunction:
    """Return the function with the writer's body, named by a hash so that equal ones are built once.

    It should take so few registers that `resident` work-groups fit on a compute unit.
    """
    hardware = writer.hardware

    def pointer_type(buffer: Buffer) -> str:
        return f"__global {'' if buffer.id in stored else 'const '}{writer.dialect.stored_name(buffer.type)} *"

    def write_parameter(buffer: Buffer) -> str:
        # The compiler takes what a `const restrict` pointer reads to be fixed, and may load it before the wait.
        may_change = hardware.overlaps_launches and not buffer.constant and buffer.id not in stored
        is_shared = buffer.id < 0  # work-groups pass sums to one another through the back end's own buffers
        return f"{pointer_type(buffer)}{'' if may_change or is_shared else 'restrict '}{buffer_name(buffer.id)}"

    direct = [buffer for buffer in buffers if buffer.id in writer.buffer_ids]
    symbols = tuple(sorted(writer.symbol_ids))
    lines = writer.lines
    if hardware.overlaps_launches and not writer.has_waited:
        # The next product may then fetch weights while the last one ends, whatever small kernels lie between.
        lines = [f"    {ADMIT_NEXT} {WAIT_FOR_INPUTS}", *lines]
    block = None
    last_parameters = [f"const idx {size_name(number)}" for number in symbols]

    most = hardware.parameter_bytes // _ARGUMENT_BYTES
    if len(direct) + len(symbols) > most:
        direct.sort(key=lambda buffer: buffer.id not in stored)  # a stored buffer would be copied both ways
        direct, copied = direct[: most - 1], direct[most - 1 :]
        copied_ids = tuple(buffer.id for buffer in copied)
        block = ArgumentBlock(copied_ids, frozenset(stored).intersection(copied_ids), symbols)
        # As variables, hundreds of pointers would all be held in registers from the start.
        unpacking = [
            f"#define {buffer_name(b.id)} (({pointer_type(b)})((__global uchar *)block + block[{n}]))"
            for n, b in enumerate(copied)
        ]
        unpacking += [f"    const idx {size_name(s)} = block[{n}];" for n, s in enumerate(symbols, len(copied))]
        lines = [*unpacking, *lines, *(f"#undef {buffer_name(number)}" for number in copied_ids)]
        last_parameters = ["__global long *block"]
        symbols = ()

    parameters = [*map(write_parameter, direct), *last_parameters]
    rest = "(\n    " + ",\n    ".join(parameters) + ")\n{\n" + "\n".join(lines) + "\n}\n"
    if hardware.language == "cuda":
        kind = f'extern "C" __global__ __launch_bounds__({group}, {resident})'
    else:
        kind = f"__kernel __attribute__((reqd_work_group_size({group}, 1, 1)))"
    name = f"{stem}_{cache.key(kind, writer.shared_bytes, rest)[:20]}"
    source = f"{kind} void {name}{rest}"
    ids = tuple(buffer.id for buffer in direct)
    return GpuFunction(name, source, writer.dialect.helpers, group, ids, symbols, block, writer.shared_bytes)


def write_program(functions: Sequence[GpuFunction], hardware: Hardware, wide: bool) -> str:
    """Return the source of a program that holds these functions. A `wide` one holds positions in 64 bits."""
    helpers = dict.fromkeys(function.helpers for function in functions if function.helpers)
    return "\n".join([write_prelude(hardware, wide), *helpers, *(function.source for function in functions)])
