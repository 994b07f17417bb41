"""What a GEMM does with a finished tile of sums: the fused layers after the product, and their stores."""

from __future__ import annotations

from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.ir.expr import F32, Expr
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.rewrite import Rewriter, accesses


def build_epilogue(product: Contraction, total: Expr) -> Kernel:
    """Return the product's kernel with a finished sum in place of its dot."""
    return product.kernel.map_roots(Rewriter({product.dot: total.to(F32)}))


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
