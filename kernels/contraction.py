"""Sees a kernel as a GEMM with a fused prologue and epilogue, for the back ends' templates.

Convolutions and attention are the same thing with more counters and a mask on the left operand. So a convolution is
an implicit GEMM: the left operand is the im2col matrix as a function of its index, and is never stored.
"Row", "column" and "depth" are a GEMM's M, N and K.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from twinfer.kernels.backend import Relayout
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import DOT, F32, ONE, SYMBOL, TRUE, U8, Expr, Scalar, fresh_var, var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load, mask_accesses, substituter, walk

FEWEST_COLUMNS = 4


@dataclass(frozen=True)
class Contraction:
    """At each (batch, row, column) the kernel's stores use `dot`: the sum of left * right over `depth`."""

    kernel: Kernel
    dot: Expr
    batch: Expr
    row: Expr
    column: Expr
    depth: tuple[Expr, ...]
    """K has one or more counters. The one along which `left` is contiguous comes last."""
    left: Expr
    """The left operand does not depend on the column."""
    right: Expr
    """The right operand does not depend on the row."""

    @property
    def depth_size(self) -> Expr:
        return indices.product(counter.extent for counter in self.depth)

    @property
    def can_pack(self) -> bool:
        """Tell whether the right operand is made of constants, none indexed by another, as `pack_weights` needs."""
        loads = accesses(self.right)
        has_weights = any(self.column in e.free for e in loads)
        return has_weights and _is_constant(self.right) and all(len(accesses(e)) == 1 for e in loads)


def sides(dot: Expr) -> tuple[Expr, Expr]:
    """Return a dot's operands, with weights on the right."""
    a, b = dot.args[:2]
    return (b, a) if _is_constant(a) and not _is_constant(b) else (a, b)


def match_contraction(kernel: Kernel) -> Contraction | None:
    """Return the kernel as a GEMM, if it has one F32 dot with enough columns to tile. `loops` arranges the rest."""
    dots = _find_dots(kernel)
    if len(dots) != 1 or kernel.serial or dots[0].type is not F32 or not dots[0].free <= set(kernel.axes):
        return None
    left, right = sides(dots[0])
    columns = [axis for axis in kernel.axes if axis in right.free and axis not in left.free]
    width = indices.product(axis.extent for axis in columns)
    if width.high < FEWEST_COLUMNS:
        return None
    batches = [axis for axis in kernel.axes if axis in right.free and axis in left.free]
    rows = [axis for axis in kernel.axes if axis not in right.free]
    kernel, column = kernel.merge_axes(columns)
    kernel, row = kernel.merge_axes(rows)
    kernel, batch = kernel.merge_axes(batches)
    (dot,) = _find_dots(kernel)
    left, right = sides(dot)
    return Contraction(kernel, dot, batch, row, column, *_order_depth(kernel, dot.args[2:], left, right))


def pack_weights(
    product: Contraction, lane: Expr, panel: Expr, holder: Scalar = U8
) -> tuple[Expr, tuple[Relayout, ...]]:
    """Return the right operand at column `panel * width + lane`, reading constants rearranged into panels.

    `lane` is a counter whose extent is the width, and `panel` is any index expression. Each constant that
    moves with the column is laid out as [batch][panel][depth...][lane], less the counters that it does not
    depend on, in its stored type, and padded with zero bits to a whole panel. 4-bit codes that are neighbours
    along the last depth counter fill a `holder`, or else a byte. The new buffers' ids follow the kernel's own.
    A weight that is rounded to a type no wider than its stored one is packed rounded.
    """
    width, column = lane.extent, product.column
    first_id = len(product.kernel.buffers)
    relayouts: list[Relayout] = []
    replacements = {}
    for access in accesses(product.right):
        if column not in access.free:
            continue
        panels = fresh_var("packed_panel", (column.extent + width - 1) // width)
        position = panels * width + lane
        value = mask_accesses(substituter({column: position})(access), position < column.extent)
        depth = [counter for counter in product.depth if counter in access.free]
        axes = [*([product.batch] if product.batch in access.free else []), panels, *depth]
        index = [panel if axis is panels else axis for axis in axes]
        holders = (holder, U8) if access.value.nibbles and depth else ()
        count = next((s.bits // 4 for s in holders if indices.is_multiple(depth[-1].extent, s.bits // 4)), 1)
        if count > 1:
            stored, group = U8 if count == 2 else holder, fresh_var("code_pair", depth[-1].extent // count)
            codes = (substituter({depth[-1]: group * count + n})(value).to(stored) << 4 * n for n in range(count))
            value = reduce(Expr.__or__, codes)
            axes[-1], index[-1] = group, depth[-1] // count
        extents = [axis.extent for axis in (*axes, lane)]
        target = Buffer(first_id + len(relayouts), value.type, constant=True)
        store = Store(target, indices.flatten([*axes, lane], extents), value)
        size = indices.product(extents).value * value.type.numpy.itemsize
        relayouts.append(Relayout(access.value.id, canonicalise(Kernel((*axes, lane), (store,))).kernel, size))
        fetched = load(target, indices.flatten([*index, lane], extents), TRUE)
        if count > 1:
            fetched = (fetched >> (depth[-1] % count * 4).to(value.type) & 15).to(U8)
        replacements[access] = fetched
    right = substituter({column: panel * width + lane})(Rewriter(replacements)(product.right))
    return _convert_when_packing(right, tuple(relayouts))


def _convert_when_packing(weight: Expr, relayouts: tuple[Relayout, ...]) -> tuple[Expr, tuple[Relayout, ...]]:
    """Have the relayout round the weights, where that takes no more room, so that the product need only copy them."""
    if weight.op is not Opcode.DECODE or len(loads := accesses(weight)) != 1:
        return weight, relayouts
    (bits,), (stored,), (relayout,) = weight.args, loads, relayouts
    (store,) = relayout.kernel.stores
    rounded = Rewriter({stored: store.value})(bits)
    if bits is stored or bits.type.bits > stored.type.bits or not rounded.free <= store.value.free:
        return weight, relayouts
    kernel = replace(
        relayout.kernel, stores=(store._replace(buffer=replace(store.buffer, type=bits.type), value=rounded),)
    )
    converting = relayout._replace(kernel=kernel, size=relayout.size * bits.type.bits // stored.type.bits)
    return Rewriter({bits: load(replace(stored.value, type=bits.type), *stored.args)})(weight), (converting,)


def _is_constant(e: Expr) -> bool:
    return not e.holds & SYMBOL and all(part.value.constant for part in accesses(e))


def _find_dots(kernel: Kernel) -> list[Expr]:
    return [e for e in walk(kernel.roots, lambda e: e.holds & DOT) if e.op is Opcode.DOT]


def _order_depth(
    kernel: Kernel, counters: tuple[Expr, ...], left: Expr, right: Expr
) -> tuple[tuple[Expr, ...], Expr, Expr]:
    """Order the depth counters for the left operand's layout, and merge those that run on."""

    def is_contiguous(counter: Expr) -> bool:
        found = [indices.linear(e.args[0], counter) for e in accesses(left)]
        return bool(found) and all(f is not None and f[0] is ONE for f in found)

    def is_masked(counter: Expr) -> bool:
        return any(counter in e.args[1].free for e in accesses(left))

    depth = sorted(counters, key=lambda c: (not is_masked(c), is_contiguous(c)))
    number = kernel.fresh_counter(ONE).value
    while len(depth) > 1:
        extents = [counter.extent for counter in depth[-2:]]
        joint = var(number + len(depth), indices.product(extents))
        merge = substituter(dict(zip(depth[-2:], indices.unflatten(joint, extents), strict=True)))
        if any(e.op in (Opcode.FLOORDIV, Opcode.MOD) and joint in e.free for e in walk([merge(left), merge(right)])):
            break
        depth[-2:] = [joint]
        left, right = merge(left), merge(right)
    return tuple(depth), left, right
