"""Lays out weights along the vector lanes, for the kernels that are not a GEMM."""

from __future__ import annotations

from collections.abc import Sequence

from twinfer.kernels.backend import Relayout
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import INDEX, MEMORY, SYMBOL, TRUE, Expr
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.rewrite import accesses, load, walk


class WeightPacker:
    """A packer collects the relayouts of one kernel, whose buffers they follow."""

    def __init__(self, kernel: Kernel) -> None:
        self._first_id = len(kernel.buffers)
        self.relayouts: tuple[Relayout, ...] = ()

    def pack(self, weight: Expr, lane: Expr, inner: Sequence[Expr] = (), width: int | None = None) -> Expr:
        """Return a load of the weight's values from a copy in which the lane is contiguous.

        The `inner` counters come just before the lane. With a width, the lane is cut into panels that come before them.
        """
        outer = sorted(weight.free.difference([lane, *inner]), key=lambda counter: str(counter.value))
        counters = (*outer, *inner, lane)
        index, extents = list(counters), [counter.extent for counter in counters]
        if width is not None:
            index[-1], extents[-1] = lane % width, indices.from_terms({(): width})
            index.insert(len(outer), lane // width)
            extents.insert(len(outer), (lane.extent + width - 1) // width)
        buffer = Buffer(self._first_id + len(self.relayouts), weight.type, constant=True)
        place = indices.flatten(index, extents)
        copy = canonicalise(Kernel(counters, (Store(buffer, place, weight),))).kernel
        size = indices.product(extents).value * weight.type.numpy.itemsize
        self.relayouts += (Relayout(accesses(weight)[0].value.id, copy, size),)
        return load(buffer, place)


def can_pack(weight: Expr) -> bool:
    """Tell whether an expression is a function of one constant, over counters of fixed extents."""
    loads = accesses(weight)
    if len({e.value for e in loads}) != 1 or weight.holds & SYMBOL:
        return False
    if not all(e.value.constant and e.args[1] is TRUE and not e.args[0].holds & MEMORY for e in loads):
        return False
    return all(counter.args and counter.extent.value > 0 for counter in weight.free)


def find_packable(weight: Expr) -> list[Expr]:
    """Return the largest parts of an expression that can be packed with no more bits than they are stored in."""
    found = []

    def enter(e: Expr) -> bool:
        if e.type.bits >= 8 and e.type is not INDEX and can_pack(e) and e.type.bits <= accesses(e)[0].type.bits:
            found.append(e)
            return False
        return bool(e.holds & MEMORY)

    for _ in walk([weight], enter):
        pass
    return list(dict.fromkeys(found))
