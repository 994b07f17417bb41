"""Lets the last of the work-groups that split some work finish it, in the same launch. This needs PTX."""

from twinfer.kernels.gpu.dialect import ARRIVALS, BARRIER, buffer_name
from twinfer.kernels.gpu.writer import Writer
from twinfer.kernels.ir.expr import U32, Expr
from twinfer.kernels.ir.kernel import Buffer

COUNTERS = Buffer(ARRIVALS, U32)


def return_unless_last(writer: Writer, counter: Expr, count: Expr, spare: str) -> None:
    """Go on only in the last of `count` work-groups, which then sees what all of them have stored.

    They share the counter with this number, which wraps to zero with the last. `spare` points to a free local word.
    """
    writer.buffer_ids.add(ARRIVALS)
    last, address, ticket = (
        writer(count - 1),
        f"{buffer_name(ARRIVALS)} + {writer(counter)}",
        f"*(__local uint *)({spare})",
    )
    writer.line(BARRIER)
    with writer.block("if (get_local_id(0) == 0)"):
        writer.line(
            'uint ticket;\nasm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"\n'
            f'    : "=r"(ticket) : "l"({address}), "r"((uint){last}) : "memory");\n{ticket} = ticket;'
        )
    writer.line(f"{BARRIER}\nif ({ticket} != {last}) return;")
