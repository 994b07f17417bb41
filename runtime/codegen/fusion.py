"""Decides which tensors are stored, and computes each of the others where it is read."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import DOT, LOOP, MEMORY, Expr, bound_by
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, walk
from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.lowering.tensors import Computed, Tensor, Updated
from twinfer.runtime.shapes import Scope

_MOST_OPERATIONS = 256
_MOST_TENSORS = 48
"""These limits on one kernel bound both its compile time and the depth of recursion over it."""
_CHEAP = 4
_SHORTEST_ESTIMATE = 4
"""A size that happens to be 1 in the first call must not make a broadcast look free."""


@dataclass(eq=False)
class FusionGroup:
    """A group is a tensor that is stored, and all that is computed on the way to it."""

    tensor: Computed | Updated
    layers: dict[str, None]
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    """This maps each absorbed read to what it stands for."""
    holds: int = 0
    cost: int = 0
    rows: frozenset[Expr] | None = None
    """The group's loops depend on these axes."""

    def resolver(self) -> Callable[[Expr], Expr]:
        """Return a function that replaces every absorbed read in an expression of the tensor."""
        done: dict[Expr, Expr] = {}

        def resolve(e: Expr) -> Expr:
            if e not in done:
                if e in self.inlined:
                    done[e] = resolve(self.inlined[e])
                elif e.holds & MEMORY:
                    parts = {arg: resolve(arg) for arg in e.args}
                    done[e] = Rewriter(parts)(e)
                else:
                    return e
            return done[e]

        return resolve


@dataclass(frozen=True)
class _Place:
    """A place says where in a group an expression is evaluated."""

    counters: frozenset[Expr]
    loop: Opcode | Literal["update"] | None = None
    """The innermost loop around the expression is of this kind."""


_Uses = dict[tuple[FusionGroup, Expr], list[_Place]]


def fuse(outputs: Sequence[Tensor], scope: Scope, enabled: bool = True) -> list[FusionGroup]:
    """Return the groups that compute these tensors, in running order. If fusion is off, only views are absorbed."""
    return _Fuser(scope, enabled).groups(outputs)


class _Fuser:
    def __init__(self, scope: Scope, enabled: bool) -> None:
        self._enabled = enabled
        self._estimates: dict[Expr, Any] = {
            e: max(value, _SHORTEST_ESTIMATE) if e.low >= 0 else value
            for e, value in scope.known.items()
            if e.op is Opcode.SYMBOL
        }
        self._uses: dict[Tensor, _Uses] = {}
        self._pending: list[tuple[int, Tensor]] = []

    def groups(self, outputs: Sequence[Tensor]) -> list[FusionGroup]:
        """Visit consumers first, so that all of a tensor's uses are known when it is reached."""
        for tensor in outputs:
            self._uses_of(tensor)
        stored = set(outputs)
        groups = []
        while self._pending:
            _, tensor = heapq.heappop(self._pending)
            uses = self._uses.pop(tensor)
            if isinstance(tensor, Computed) and tensor not in stored and self._is_absorbed(tensor, uses):
                for (group, read), places in uses.items():
                    group.inlined[read] = tensor.instance(read.args[1:], read.args[0])
                    group.layers[tensor.layer] = None
                    self._add(group, [group.inlined[read]], places, tensor.cost)
            elif isinstance(tensor, Computed | Updated):
                groups.append(self._start_group(tensor))
        return groups[::-1]

    def _start_group(self, tensor: Computed | Updated) -> FusionGroup:
        group = FusionGroup(tensor, {tensor.layer: None})
        whole = _Place(_moving(tensor.axes))
        if isinstance(tensor, Computed):
            self._add(group, [tensor.body], [whole], tensor.cost)
        else:
            self._add(group, [tensor.first], [_Place(whole.counters, "update")], 0)
            parts = [e for change in tensor.changes for e in (*change.position, change.value, change.mask)]
            parts.append(tensor.proceeds)
            self._add(group, parts, [_Place(_moving((*tensor.parallel, *tensor.serial)), "update")], 0)
        return group

    def _add(self, group: FusionGroup, expressions: Sequence[Expr], places: Sequence[_Place], cost: int) -> None:
        """Note the loops and reads that these expressions bring into a group."""
        group.cost += cost
        stack = [(e, place) for e in expressions for place in places]
        seen = set()
        while stack:
            e, place = item = stack.pop()
            if item in seen or not e.holds & (MEMORY | LOOP):
                continue
            seen.add(item)
            if e.op is Opcode.READ and e.value is not group.tensor:
                known = self._uses_of(e.value).setdefault((group, e), [])
                if place not in known:
                    known.append(place)
            elif e.op is Opcode.ATTEND:
                group.holds |= e.holds
                query, *rest = e.args  # the template computes each query once, and the rest as a product's operands
                stack.append((query, _Place(frozenset(c for c in query.free if c.op is Opcode.VAR))))
                stack += [(arg, _Place(place.counters, Opcode.DOT)) for arg in rest]
                continue
            elif counters := bound_by(e):
                group.holds |= e.holds
                if group.rows is None:
                    group.rows = e.free
                # A loop runs once for each value of the counters that it depends on.
                place = _Place(frozenset(c for c in (*e.free, *counters) if c.op is Opcode.VAR), e.op)
            stack += [(arg, place) for arg in e.args]

    def _uses_of(self, tensor: Tensor) -> _Uses:
        if tensor not in self._uses:
            self._uses[tensor] = {}
            heapq.heappush(self._pending, (-tensor.id, tensor))
        return self._uses[tensor]

    def _is_absorbed(self, tensor: Computed, uses: _Uses) -> bool:
        poll_deadline()
        if not self._enabled:
            return False
        if tensor.is_unstored:
            return True
        if tensor.frozen_cost <= _MOST_OPERATIONS // 4:
            return all(group.cost <= 4 * _MOST_OPERATIONS for group, _ in uses)
        (group, read), *others = uses
        places = [place for found in uses.values() for place in found]
        if any(g is not group for g, _ in others) or any(place.loop is Opcode.DOT for place in places):
            return False
        if group.cost + tensor.cost > _MOST_OPERATIONS or len(group.inlined) >= _MOST_TENSORS:
            return False
        repeats = max(self._volume(place.counters) for place in places) / self._volume(_moving(tensor.axes))
        if others:  # computing it twice is worth it only to keep a softmax or a norm in one kernel
            return len(uses) <= 3 and repeats <= 1 and not tensor.body.holds & LOOP and self._is_centred(tensor)
        if repeats > 1 and not group.holds & DOT and self._is_row_value(tensor, group, read, places):
            return True
        if group.holds & LOOP and tensor.dtype.bits < 32 and self._follows_product(tensor):
            return False  # the group has no room for the product, which is better stored narrow than in f32
        if not tensor.body.holds & LOOP:
            return repeats <= (2 if tensor.cost <= _CHEAP else 1)
        if repeats > 1 or any(place.loop for place in places) or group.holds & LOOP:
            return False
        return not tensor.body.holds & DOT or _is_epilogue(tensor, group, read)

    def _is_row_value(self, tensor: Computed, group: FusionGroup, read: Expr, places: Sequence[_Place]) -> bool:
        """Tell whether a tensor is a statistic of each row, which the kernel can compute before running along it."""
        axes = _moving(group.tensor.axes)
        if any(place.loop not in (None, Opcode.REDUCE) for place in places) or not read.free <= axes:
            return False
        if group.rows not in (None, read.free) or self._volume(read.free) > self._volume(_moving(tensor.axes)):
            return False
        return 2 * self._reduced_length(tensor) >= self._volume(axes - read.free)

    def _reduced_length(self, tensor: Tensor, depth: int = 8) -> float:
        """Return how many values the reduction behind each element combines, or 0 if there is none."""
        if not isinstance(tensor, Computed) or tensor.body.holds & DOT or not depth:
            return 0
        if tensor.body.holds & LOOP:
            loops = [e for e in walk([tensor.body], lambda e: e.holds & LOOP) if bound_by(e)]
            return self._volume(bound_by(loops[0])) if all(e.op is Opcode.REDUCE for e in loops) else 0
        sources = {e.value for e in tensor.reads if self._size(e.value) == self._size(tensor)}
        return max((self._reduced_length(source, depth - 1) for source in sources), default=0)

    def _follows_product(self, tensor: Computed, depth: int = 6) -> bool:
        """Tell whether a tensor comes from a product element by element, with no narrow type between them."""
        sources = {e.value for e in tensor.reads if isinstance(e.value, Computed) and e.value.dtype.bits >= 32}
        return any(
            source.body.holds & DOT
            or (depth and not source.body.holds & LOOP and self._follows_product(source, depth - 1))
            for source in sources
            if self._size(source) == self._size(tensor)
        )

    def _is_centred(self, tensor: Computed) -> bool:
        """Tell whether a tensor combines one full-size tensor with statistics of its rows."""
        sources = {e.value for e in tensor.reads}
        small = [source for source in sources if self._size(source) < self._size(tensor)]
        return len(sources) - len(small) == 1 and any(map(self._reduced_length, small))

    def _size(self, tensor: Tensor) -> float:
        return math.prod(max(evaluate(extent, self._estimates), 1) for extent in tensor.extents)

    def _volume(self, counters: Iterable[Expr]) -> float:
        return math.prod(max(evaluate(c.extent, self._estimates), 1) if c.args else 16 for c in counters)


def _moving(counters: Iterable[Expr]) -> frozenset[Expr]:
    return frozenset(c for c in counters if not c.is_const)


def _is_epilogue(tensor: Computed, group: FusionGroup, read: Expr) -> bool:
    """Tell whether the group's axes still fall apart into the product's rows and columns."""
    axes = _moving(group.tensor.axes)
    if not read.args[0].is_const or any(i.holds & MEMORY for i in read.args[1:]) or read.free != axes:
        return False
    dot = next(e for e in walk([tensor.body], lambda e: e.holds & DOT) if e.op in (Opcode.DOT, Opcode.ATTEND))
    if dot.op is Opcode.ATTEND and not all(c.extent.is_const for c in read.args[-1].free):
        return False
    for own, index in zip(tensor.axes, read.args[1:], strict=True):
        for e in walk([index], lambda e: e.free):
            if (
                (dot.op is Opcode.ATTEND or own in dot.args[1].free)
                and e.op not in (Opcode.VAR, Opcode.POLY, Opcode.PRODUCT)
                and split_factor(e) is None
            ):
                return False
    return True


def split_factor(e: Expr) -> int | None:
    """Return the divisor, if an expression is a counter divided by a literal that divides its extent."""
    if e.op not in (Opcode.FLOORDIV, Opcode.MOD):
        return None
    counter, divisor = e.args
    if counter.op is Opcode.VAR and counter.args and counter.extent.is_const and divisor.is_const:
        return None if counter.extent.value % divisor.value else divisor.value
    return None
