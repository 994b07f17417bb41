"""Gives each stored tensor a buffer and an order of axes, and turns groups into kernels.

Layout belongs to the tensor: every read is turned into an offset through the strides of what it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from twinfer.kernels.contraction import sides
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import DOT, LOOP, MEMORY, U8, Expr, const, node
from twinfer.kernels.ir.kernel import Buffer, Kernel, KernelCall, Store, canonicalise
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, load, substituter, walk
from twinfer.runtime.codegen.fusion import FusionGroup, split_factor
from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.elements import from_storage, storage_type, to_storage
from twinfer.runtime.lowering.tensors import Index, Tensor, Updated, Weight

_SHORTEST_SPLIT = 16
"""Outside a product, an axis is not split into runs too short to fill a vector."""


class KernelStep(NamedTuple):
    call: KernelCall
    tensors: tuple[Tensor, ...]
    """Each of the call's buffers holds one of these tensors."""
    layers: tuple[str, ...]


def stays_packed(weight_type: DType) -> bool:
    return weight_type.bits == 4


def lay_out(groups: Sequence[FusionGroup], row_major: Collection[Tensor], k: Builder) -> list[KernelStep]:
    planner = _Planner(k, row_major)
    return [
        KernelStep(call, tuple(planner.tensors[buffer.id] for buffer in call.buffers), tuple(reversed(group.layers)))
        for group in groups
        for call in map(canonicalise, planner.kernels(group))
    ]


@dataclass
class _Planner:
    k: Builder
    row_major: Collection[Tensor]

    def __post_init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._orders: dict[Tensor, Sequence[int]] = {}

    def kernels(self, group: FusionGroup) -> list[Kernel]:
        poll_deadline()
        tensor, resolve = group.tensor, group.resolver()
        if not isinstance(tensor, Updated):
            return [self._map(tensor, tensor.axes, resolve(tensor.body))]
        copies = [] if tensor.overwrites else [self._map(tensor, tensor.axes, resolve(tensor.first))]
        serial = tuple(c for c in tensor.serial if not c.is_const)
        flatten = self._flattener(tensor, serial)
        stores = tuple(
            Store(
                self._buffer(tensor),
                flatten(self._offset(tensor, [resolve(i) for i in change.position])),
                to_storage(flatten(resolve(change.value)), tensor.dtype),
                flatten(resolve(change.mask)),
            )
            for change in tensor.changes
        )
        parallel = tuple(c for c in tensor.parallel if not c.is_const)
        return [*copies, Kernel(parallel, stores, serial, tensor.in_lockstep, flatten(resolve(tensor.proceeds)))]

    def _map(self, tensor: Tensor, axes: Index, body: Expr) -> Kernel:
        body = Rewriter(rule=self._with_counters_split, enter=lambda e: e.holds & LOOP)(body)
        parts, body = self._split(axes, body, 2 if body.holds & DOT else _SHORTEST_SPLIT)
        if tensor not in self.row_major and not (isinstance(tensor, Updated) and tensor.is_row_major):
            self._orders[tensor] = self._best_order(parts, body)
        index = [indices.flatten(own, [c.extent for c in own]) for own in parts]
        loops = tuple(c for axis in self._order(tensor) for c in parts[axis])
        value = to_storage(self._flattener()(body), tensor.dtype)
        return Kernel(loops, (Store(self._buffer(tensor), self._offset(tensor, index), value),))

    def _split(self, counters: Index, body: Expr, shortest: int) -> tuple[list[list[Expr]], Expr]:
        """Count with two counters wherever the body divides one, so that its indices become linear."""
        parts = [[] if c.is_const else [c] for c in counters]
        while True:
            own = {c: found for found in parts for c in found}
            divisions = (e for e in walk([body], lambda e: e.free) if (split_factor(e) or 0) >= shortest)
            chosen = next((e for e in divisions if e.args[0] in own), None)
            if chosen is None:
                return parts, body
            counter, factor = chosen.args
            coarse, fine = self.k.counter(const(counter.extent.value // factor.value)), self.k.counter(factor)
            body = substituter({counter: coarse * factor + fine})(body)
            position = own[counter].index(counter)
            own[counter][position : position + 1] = [coarse, fine]

    def _with_counters_split(self, e: Expr) -> Expr:
        if e.op is not Opcode.DOT:
            return e
        parts, pair = self._split(e.args[2:], node(Opcode.PAIR, e.type, e.args[:2]), 2)
        return node(Opcode.DOT, e.type, (*pair.args, *(c for own in parts for c in own)))

    def _best_order(self, parts: Sequence[Sequence[Expr]], body: Expr) -> list[int]:
        """Put a product's columns last, which makes convolutions channels-last. Otherwise follow the main input."""
        axes = list(range(len(parts)))
        moving = [a for a in axes if parts[a]]
        for dot in (e for e in walk([body], lambda e: e.holds & DOT) if e.op is Opcode.DOT):
            left, right = sides(self._flattener()(dot))
            columns = [a for a in moving if parts[a][-1] in right.free - left.free]
            if columns:
                return sorted(axes, key=lambda a: a in columns)
        for read in accesses(body):
            if not isinstance(read.value, Weight) and all(not read.free.isdisjoint(parts[a]) for a in moving):
                index = [read.args[1 + axis] for axis in self._order(read.value)]
                ranks = {a: n for n, i in enumerate(index) for a in moving if not i.free.isdisjoint(parts[a])}
                return sorted(axes, key=lambda a: ranks.get(a, -1))
        return axes

    def _order(self, tensor: Tensor) -> Sequence[int]:
        return self._orders.get(tensor, range(tensor.rank))

    def _offset(self, tensor: Tensor, index: Sequence[Expr]) -> Expr:
        order = self._order(tensor)
        return indices.flatten([index[axis] for axis in order], [tensor.extents[axis] for axis in order])

    def _buffer(self, tensor: Tensor) -> Buffer:
        if isinstance(tensor, Updated) and tensor.overwrites:
            tensor = tensor.overwrites
        self.tensors[tensor.id] = tensor
        buffer = Buffer(tensor.id, storage_type(tensor.dtype), isinstance(tensor, Weight))
        return replace(buffer, type=U8, nibbles=True) if buffer.constant and stays_packed(tensor.dtype) else buffer

    def _flattener(self, changing: Tensor | None = None, serial: Index = ()) -> Callable[[Expr], Expr]:
        """Return a rewriter of reads into loads. Those of the tensor being changed stay inside its serial loops."""

        def rule(e: Expr) -> Expr:
            if e.op is not Opcode.READ:
                return e
            anchors = serial if e.value is changing else ()
            bits = load(self._buffer(e.value), self._offset(e.value, e.args[1:]), e.args[0], *anchors)
            return from_storage(bits, e.value.dtype)

        return Rewriter(rule=rule, enter=lambda e: e.holds & MEMORY)
