"""A kernel: a loop nest that stores expressions into buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import INDEX, SYMBOL, TRUE, Expr, Scalar, bound_by, node, symbol, var
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, load, rebuild, substituter, walk


@dataclass(frozen=True)
class Buffer:
    id: int
    type: Scalar
    constant: bool = False
    """A constant buffer has the same contents on every launch, so a back end may ask for them in another layout."""
    nibbles: bool = False
    """If this is set, offsets count 4-bit codes, two to a byte, the first in the low half. Only constants are so."""


class Store(NamedTuple):
    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Expr = TRUE


@dataclass(frozen=True)
class Kernel:
    """For each point of `axes`, in any order or at once, the stores run for each point of `serial` in turn.

    At one point every value is computed before any is stored. No axis is empty.
    """

    axes: tuple[Expr, ...]
    """The axes are counters. The one that moves fastest through the output comes last."""
    stores: tuple[Store, ...]
    serial: tuple[Expr, ...] = ()
    in_lockstep: bool = False
    """If this is set, all points finish one point of `serial` before any starts the next. Only the CPU offers it."""
    proceeds: Expr = TRUE
    """The last of the serial loops ends early, before the first of its points at which this is false."""

    @property
    def roots(self) -> list[Expr]:
        parts = [e for store in self.stores for e in (store.offset, store.value, store.mask)]
        return parts if self.proceeds is TRUE else [*parts, self.proceeds]

    def walk(self) -> Iterator[Expr]:
        return walk([*self.axes, *self.serial, *self.roots])

    @property
    def buffers(self) -> list[Buffer]:
        """Return the buffers in the order of their ids, which is how a launch lists them."""
        found = {store.buffer for store in self.stores} | {e.value for e in self.walk() if e.op is Opcode.LOAD}
        return sorted(found, key=lambda buffer: buffer.id)

    @property
    def symbols(self) -> list[Expr]:
        """Return the symbols in the order of their ids, which is how a launch lists their values."""
        return sorted((e for e in self.walk() if e.op is Opcode.SYMBOL), key=lambda e: e.value[0])

    def fresh_counter(self, extent: Expr) -> Expr:
        """Return a counter whose number is higher than any in the kernel."""
        ids = (e.value for e in self.walk() if e.op in (Opcode.VAR, Opcode.CARRY))
        return var(1 + max((n for n in ids if isinstance(n, int)), default=0), extent)

    def map_roots(self, change: Callable[[Expr], Expr]) -> Kernel:
        """Return the kernel with a change made to every stored expression."""
        stores = (Store(s.buffer, change(s.offset), change(s.value), change(s.mask)) for s in self.stores)
        proceeds = TRUE if self.proceeds is TRUE else change(self.proceeds)
        return replace(self, stores=tuple(stores), proceeds=proceeds)

    def merge_axes(self, group: Sequence[Expr]) -> tuple[Kernel, Expr]:
        """Return the kernel with one axis in place of the group's, and that axis. An empty group adds an axis."""
        if len(group) == 1:
            return self, group[0]
        extents = [axis.extent for axis in group]
        joint = self.fresh_counter(indices.product(extents))
        kernel = self.map_roots(substituter(dict(zip(group, indices.unflatten(joint, extents), strict=True))))
        if not group:
            return replace(kernel, axes=(joint, *self.axes)), joint
        axes = (joint if axis is group[-1] else axis for axis in self.axes if axis not in group[:-1])
        return replace(kernel, axes=tuple(axes)), joint


class KernelCall(NamedTuple):
    """A call pairs a canonical kernel, which is equal for equal work, with what its buffers and symbols stand for."""

    kernel: Kernel
    buffers: tuple[Buffer, ...]
    arguments: tuple[Expr, ...]


def canonicalise(kernel: Kernel) -> KernelCall:
    """Number the counters and buffers, and make an argument of each size that the host can work out."""
    arguments: dict[Expr, Expr] = {}
    buffers: dict[Buffer, Buffer] = {}
    counters: list[Expr] = []

    def is_argument(e: Expr) -> bool:
        return e.type is INDEX and e.is_closed and bool(e.holds & SYMBOL) and e.op not in (Opcode.POLY, Opcode.PRODUCT)

    def slot(buffer: Buffer) -> Buffer:
        return buffers.setdefault(buffer, replace(buffer, id=len(buffers)))

    for store in kernel.stores:
        slot(store.buffer)
    seen: set[Expr] = set()
    stack = [*kernel.axes, *kernel.serial, *kernel.roots][::-1]
    while stack:
        e = stack.pop()
        if e in seen:
            continue
        seen.add(e)
        if is_argument(e):
            arguments[e] = symbol(len(arguments), min(e.low, 1) if e.low >= 0 else float("-inf"))
            continue
        if e.op in (Opcode.VAR, Opcode.CARRY):
            counters.append(e)
        elif e.op is Opcode.LOAD:
            slot(e.value)
        # A loop's counters go first: where its body meets them depends on the numbers that they had before.
        stack.extend(reversed((*bound_by(e), *e.args)))

    sizes = Rewriter(arguments)
    renamed = {
        e: var(n, sizes(e.extent) if e.args else None) if e.op is Opcode.VAR else node(Opcode.CARRY, e.type, (), n)
        for n, e in enumerate(counters)
    }
    done: dict[Expr, Expr] = {**arguments, **renamed}

    def convert(e: Expr) -> Expr:
        if e not in done:
            args = [convert(arg) for arg in e.args]
            done[e] = load(buffers[e.value], *args) if e.op is Opcode.LOAD else rebuild(e, args) if args else e
        return done[e]

    stores = (Store(buffers[s.buffer], convert(s.offset), convert(s.value), convert(s.mask)) for s in kernel.stores)
    axes, serial = tuple(map(convert, kernel.axes)), tuple(map(convert, kernel.serial))
    numbered = Kernel(axes, tuple(stores), serial, kernel.in_lockstep, convert(kernel.proceeds))
    return KernelCall(numbered, tuple(buffers), tuple(arguments))
