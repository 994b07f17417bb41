"""The primitives that ops are lowered to, once for every back end.

A lowering describes each output element as a function of its index. Nothing is stored until fusion
decides so, so a lowering should be written in as many small steps as reads best.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, INDEX, ONE, TRUE, ZERO, Expr, Like, const, node, var
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import substituter
from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.elements import natural_dtype, rounded
from twinfer.runtime.lowering.tensors import Change, Computed, Index, Input, Tensor, Updated, Weight, Write
from twinfer.runtime.shapes import Dim, Scope, broadcast, identical, volume

Reduction = Literal["sum", "prod", "max", "min"]
"""On booleans, "max" is any and "min" is all."""

_LONGEST_UNROLLED = 8


class Builder:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.layer = ""
        """This layer is being lowered."""
        self.effects: list[Updated] = []
        """These tensors change inputs in place, so they are computed whether or not anything reads them."""
        self._numbers = itertools.count()

    # Tensors

    def map(self, shape: Sequence[Dim], element: Callable[[Index], Like], dtype: DType | None = None) -> Tensor:
        """Return the tensor whose element at each index is `element(index)`, converted to `dtype` if one is given."""
        axes = self._counters(shape)
        body = fn.as_expr(element(axes))
        dtype = dtype or natural_dtype(body.type)
        return Computed(*self._identity(dtype, shape), axes, rounded(body, dtype))

    def elementwise(self, function: Callable[..., Like], *tensors: Tensor) -> Tensor:
        """Apply a function to one element from each tensor, broadcast by NumPy's rule."""
        shape = broadcast(*(x.shape for x in tensors))
        spread = [self.broadcast(x, shape) for x in tensors]
        return self.map(shape, lambda i: function(*(x.at(*i) for x in spread)))

    def convert(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is dtype else self.map(x.shape, lambda i: x.at(*i), dtype)

    def unstored(self, x: Tensor) -> Tensor:
        """Have the readers of a cheap tensor compute it themselves, whatever fusion would choose."""
        if isinstance(x, Computed):
            x.is_unstored = True
        return x

    def row_major(self, x: Tensor) -> Tensor:
        """Keep the axes of an update's result in their order in memory, whatever layout would choose."""
        if isinstance(x, Updated):
            x.is_row_major = True
        return x

    def constant(self, values: Any, dtype: DType) -> Tensor:
        """Return a table that the lowering itself supplies. It must not depend on a symbolic size."""
        return self.weight(Constant.of(values, dtype))

    def reduce_axes(self, kind: Reduction, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
        """Reduce along some axes, each counted from the start."""
        axes = sorted(axes)

        def element(i: Index) -> Expr:
            return self.reduce(kind, [x.shape[a] for a in axes], lambda r: x.at(*placed(i, axes, r)))

        kept = self.map([1 if a in axes else dim for a, dim in enumerate(x.shape)], element)
        return kept if keep else self.reshape(kept, [dim for a, dim in enumerate(x.shape) if a not in axes])

    def update(
        self,
        base: Tensor,
        parallel: Sequence[Dim],
        serial: Sequence[Dim],
        writes: Callable[[Tensor, Index, Index], Write | list[Write]],
        in_lockstep: bool = False,
        proceeds: Callable[[Tensor, Index, Index], Expr] | None = None,
    ) -> Tensor:
        """Return a copy of `base` changed in place: for scatters, scans and whatever else is a matter of order.

        For every index `p` of `parallel` at once, and for each index `s` of `serial` in row-major order,
        `writes(current, p, s)` says what to store, and may read `current`. Different `p` must never touch
        an element that one of them writes. Each stored value is rounded to the type of `base`. With
        `in_lockstep`, which only the CPU offers, each may also read what any other wrote at an earlier `s`.
        Without it, the last serial loop ends early, before the first step at which `proceeds(current, p, s)` is false.
        """
        if base.is_empty or any(dim == 0 for dim in (*parallel, *serial)):
            return base
        axes, p, s = self._counters(base.shape), self._counters(parallel), self._counters(serial)
        current = Updated(*self._identity(base.dtype, base.shape), axes, base.at(*axes), p, s, [], in_lockstep)
        stores = writes(current, p, s)
        goes_on = proceeds(current, p, s) if proceeds else TRUE
        current.proceeds, is_due = (goes_on, TRUE) if s and not s[-1].is_const else (TRUE, goes_on)
        for position, value, where in stores if isinstance(stores, list) else [stores]:
            stored = rounded(value if isinstance(value, Expr) else fn.as_expr(value, base.scalar), base.dtype)
            index = tuple(fn.as_expr(i, INDEX) for i in position)
            current.changes.append(Change(index, stored, fn.as_expr(where) & is_due))
        current.id = next(self._numbers)  # after any tensor that `writes` made
        return current

    def overwrite(self, base: Tensor, parallel: Sequence[Dim], writes: Callable[[Index], list[Write]]) -> Tensor:
        """Change an input of the trace where it lies, and return it as it is afterwards.

        Nothing may read the changed elements from `base` itself, and no value may depend on them.
        """
        if not isinstance(base, Input):
            raise TypeError("only an input can be overwritten")
        changed = self.update(base, parallel, (), lambda _, p, __: writes(p))
        if isinstance(changed, Updated):
            changed.overwrites = base
            self.effects.append(changed)
        return changed

    # Views, which cost nothing

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        if x.rank == len(shape) and all(map(identical, x.shape, shape)):
            return x
        axes = list(enumerate(x.shape, len(shape) - x.rank))
        moves = [not identical(dim, 1) and bool(dim == shape[a]) for a, dim in axes]
        return self.map(
            shape, lambda i: x.at(*(i[a] if m else 0 for (a, _), m in zip(axes, moves, strict=True))), x.dtype
        )

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Return the view whose axis `a` is axis `order[a]` of x."""
        return self.map([x.shape[a] for a in order], lambda i: x.at(*(i[a] for a in np.argsort(order))), x.dtype)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Return a view of the same elements in row-major order. The sizes must be equal."""

        def element(i: Index) -> Expr:
            index: list[Expr] = []
            for (a, b), (c, d) in itertools.pairwise(_common_cuts(x.shape, shape)):
                position = indices.flatten(i[b:d], [fn.as_expr(dim) for dim in shape[b:d]])
                index += indices.unflatten(position, x.extents[a:c])
            return x.at(*index)

        return self.map(shape, element, x.dtype)

    # Loops, for use inside an element's function

    def reduce(self, kind: Reduction, extents: Sequence[Dim], element: Callable[[Index], Expr]) -> Expr:
        """Combine `element(r)` over every index r, in any order. Over none it gives the identity."""
        counters = self._counters(extents)
        body = element(counters)
        moving = tuple(c for c in counters if not c.is_const)
        if body.type is INDEX:
            raise TypeError("indices cannot be reduced; convert them with .to(), or use fold")
        if any(dim == 0 for dim in extents):
            return fn.identity(kind, body.type)
        count = volume(extents)
        if isinstance(count, int) and count <= (1 if body.type.is_float else _LONGEST_UNROLLED):
            # Spelled out, the product of a shape is something that the host can follow.
            points = itertools.product(*(map(const, range(c.extent.value)) for c in moving))
            values = (substituter(dict(zip(moving, point, strict=True)))(body) for point in points)
            return reduce(lambda a, b: fn.combine(kind, a, b), values)
        return node(Opcode.REDUCE, body.type, (body, *moving), kind)

    def dot(self, extents: Sequence[Dim], left: Callable[[Index], Expr], right: Callable[[Index], Expr]) -> Expr:
        """Return the sum of left(r) * right(r), for the GEMM template. Weights belong on the right.

        It should be the whole element of its map, or nearly, and each side one `at`, masked or not.
        """
        counters = self._counters(extents)
        a, b = left(counters), right(counters)
        moving = tuple(c for c in counters if not c.is_const)
        if any(dim == 0 for dim in extents):
            return const(0, a.type)
        product = a * b
        return node(Opcode.DOT, a.type, (a, b, *moving)) if moving else product

    def attend(
        self,
        extents: tuple[Dim, int],
        query: Callable[[Expr], Expr],
        key: Callable[[Expr, Expr], Expr],
        value: Callable[[Expr], Expr],
        bias: Callable[[Expr], Like],
        keys: tuple[Like, Like],
        sink: Like = -np.inf,
    ) -> Expr:
        """Return the softmax of `sum of query(d) * key(j, d), plus bias(j)`, times `value(j)`, for the fused template.

        `extents` bound j and d, and `keys` is the range of j that counts. It is in f32, and should be the whole element
        of a map whose last axis, which only `value` reads, has a fixed size.
        """
        j, d = (var(next(self._numbers), fn.as_expr(extent)) for extent in extents)
        first, stop = (fn.as_expr(bound, INDEX) for bound in keys)
        operands = query(d), key(j, d), value(j), fn.as_expr(bias(j), F32), first, stop, fn.as_expr(sink, F32)
        return node(Opcode.ATTEND, F32, (*operands, j, d))

    def fold(self, count: Like, first: Sequence[Like], step: Callable[..., Sequence[Like]]) -> list[Expr]:
        """Loop in order: `values = step(n, *values)` for n in range(count). The count may depend on data."""
        extent = fn.as_expr(count, INDEX)
        starts = [fn.as_expr(value) for value in first]
        counter = var(next(self._numbers), extent)
        carries = [node(Opcode.CARRY, start.type, (), next(self._numbers)) for start in starts]
        nexts = [
            value if isinstance(value, Expr) else fn.as_expr(value, carry.type)
            for value, carry in zip(step(counter, *carries), carries, strict=True)
        ]
        if [e.type for e in nexts] != [e.type for e in starts]:
            raise TypeError("a fold's step must keep the types of its first values")
        loop = node(Opcode.FOLD, INDEX, (extent, counter, *carries, *starts, *nexts), len(starts))
        return [node(Opcode.ITEM, start.type, (loop,), n) for n, start in enumerate(starts)]

    # For whoever walks the graph

    def input(self, dtype: DType, shape: Sequence[Dim], fetch: Callable[[], np.ndarray] | None = None) -> Input:
        return Input(*self._identity(dtype, shape), fetch)

    def weight(self, constant: Constant) -> Weight:
        return Weight(*self._identity(constant.element_type, constant.shape), constant)

    def counter(self, extent: Expr) -> Expr:
        return ZERO if extent is ONE else var(next(self._numbers), extent)

    def _counters(self, extents: Sequence[Dim]) -> Index:
        return tuple(self.counter(fn.as_expr(dim)) for dim in extents)

    def _identity(self, dtype: DType, shape: Sequence[Dim]) -> tuple[int, DType, tuple[Dim, ...], Scope, str]:
        dims = tuple(int(dim) if isinstance(dim, np.integer) else dim for dim in shape)
        return next(self._numbers), dtype, dims, self.scope, self.layer


def placed(index: Sequence[Any], axes: Sequence[int], values: Sequence[Any]) -> tuple[Any, ...]:
    """Return an index or a shape with other values at some axes."""
    changed = dict(zip(axes, values, strict=True))
    return tuple(changed.get(axis, old) for axis, old in enumerate(index))


def _common_cuts(a: Sequence[Dim], b: Sequence[Dim]) -> list[tuple[int, int]]:
    """Return where two shapes of one size can both be cut, so that a reshape mixes only the axes between cuts."""
    before_a, before_b = ([volume(shape[:n]) for n in range(len(shape) + 1)] for shape in (a, b))
    after_a, after_b = ([volume(shape[n:]) for n in range(len(shape) + 1)] for shape in (a, b))
    cuts = [(0, 0)]
    for i in range(1, len(a)):
        for j in range(cuts[-1][1], len(b) + 1):
            if identical(before_a[i], before_b[j]) or identical(after_a[i], after_b[j]):
                cuts.append((i, j))
                break
    return [*cuts, (len(a), len(b))]
