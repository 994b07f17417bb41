"""What a GEMM does with a finished tile of sums: the fused layers after the product, and their stores."""

from __future__ import annotations

from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import access, reductions
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.nests import write_stores
from twinfer.kernels.ir.expr import F32, Expr
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.rewrite import Rewriter, accesses


def build_epilogue(product: Contraction, total: Expr) -> Kernel:
    """Return the product's kernel with a finished sum in place of its dot."""
    return product.kernel.map_roots(Rewriter({product.dot: total.to(F32)}))


def write_epilogue(
    frame: Frame,
    product: Contraction,
    epilogue: Kernel,
    rows: tuple[Expr, Expr],
    columns: tuple[Expr, Expr],
    lanes: int,
) -> None:
    """Finish a tile, up to `lanes` columns at a time. They are outermost, so that their biases stay in registers."""

    def finish_columns(across: Frame, _: object) -> None:
        with across.loop(product.row, *rows) as row:
            write_stores(row, epilogue)

    frame.sweep(product.column, columns, reductions.lane_width(product.column, epilogue.roots, lanes), finish_columns)


def prefetch_epilogue(frame: Frame, product: Contraction, first_column: Expr, width: int) -> None:
    """Prefetch what the epilogue touches in the frame's row.

    A tile's rows are short runs far apart, which the processor does not foresee.
    """
    axes = {product.batch, product.row, product.column}
    places = [(store.buffer, store.offset) for store in product.kernel.stores]
    places += [(e.value, e.args[0]) for e in accesses(*product.kernel.roots)]
    at_panel = frame.bind({product.column: first_column})
    for buffer, offset in places:
        if product.row in offset.free and offset.free <= axes:
            access.prefetch(at_panel, buffer, offset, width)
