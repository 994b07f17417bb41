"""Tensors during a trace. Each says how to get any one of its elements; none has a layout or memory yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, F64, FALSE, I32, I64, INDEX, LOOP, MEMORY, TRUE, Expr, Like, Scalar, const
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, mask_accesses, read, substituter, walk
from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.elements import compute_type
from twinfer.runtime.lowering.sizes import as_size
from twinfer.runtime.op import Operand
from twinfer.runtime.shapes import Dim, Scope, Shape, UndecidedError

Index = tuple[Expr, ...]

SMALL = 64
"""The host follows a tensor of up to this many elements one by one."""
_DEEPEST_ON_HOST = 48
_LARGEST_INLINED = 32
_SLOW = (Opcode.SIN, Opcode.COS, Opcode.POW, Opcode.EXP, Opcode.LOG)
"""A table of rotary embeddings is better stored than worked out again for every head."""


class OnDeviceError(UndecidedError):
    """The host needs values that only a kernel can compute."""


@dataclass(eq=False, repr=False)
class Tensor(Operand):
    id: int
    """The id is higher than that of any tensor that this one reads."""
    dtype: DType
    shape: Shape
    scope: Scope
    layer: str
    frozen_cost: float = field(default=np.inf, init=False)
    """An element takes this many operations from constants and sizes alone, as in decompressing a weight."""

    def __repr__(self) -> str:
        return f"t{self.id}"

    @property
    def scalar(self) -> Scalar:
        """Return the type of the expressions that `at` gives."""
        return compute_type(self.dtype)

    @cached_property
    def extents(self) -> Index:
        return tuple(fn.as_expr(dim) for dim in self.shape)

    @cached_property
    def is_empty(self) -> bool:
        return any(dim == 0 for dim in self.shape)

    def at(self, *index: Like, where: Like = True, other: Like = 0) -> Expr:
        """Return one element, or `other` where the condition is false.

        Wherever the condition holds the index must be inside the tensor, whatever the data, and even if
        the value is then thrown away or the loop around it never runs.
        """
        if len(index) != self.rank:
            raise TypeError(f"{len(index)} indices for a tensor of rank {self.rank}")
        mask, fill = fn.as_expr(where), fn.as_expr(other, self.scalar)
        if mask is FALSE or self.is_empty:
            return fill
        return fn.where(mask, self._element(tuple(fn.as_expr(i, INDEX) for i in index), mask), fill)

    def _element(self, index: Index, mask: Expr) -> Expr:
        return read(self, self.scalar, mask, *index)

    @property
    def host_depth(self) -> float:
        """Return how many steps the host would take to evaluate an element, or infinity if it cannot."""
        return np.inf

    def on_host(self, index: Index) -> Expr:
        """Return an element as a closed expression."""
        raise OnDeviceError

    def ints(self) -> list[Dim]:
        return list(self._sizes)

    def fractions(self) -> list[tuple[Dim, Dim]]:
        if not self.scope.has_call:
            return super().fractions()
        terms = (fn.to_fraction(e.to(F32)) for e in self._on_host())
        return [(self.scope.dim(up), self.scope.dim(down)) for up, down in terms]

    def array(self) -> np.ndarray:
        values = np.array([self._fix(e) for e in self._on_host()], self.scalar.numpy)
        return self.dtype.cast(values).reshape([int(dim) for dim in self.shape])

    def _fix(self, e: Expr) -> float:
        if not e.type.is_float:
            return self.scope.decide(as_size(e, self.scope) if e.type.is_signed else e)
        self.scope.decide(fn.bitcast(e, I32 if e.type is F32 else I64))  # a NaN would fail its own guard
        return self.scope.peek(e)

    @cached_property
    def _sizes(self) -> list[Dim]:
        try:
            return [self.scope.dim(as_size(e, self.scope)) for e in self._on_host()]
        except OnDeviceError:
            if self.scope.has_call or int(self.size) > SMALL:
                raise
            return [self.scope.symbol(low=-np.inf) for _ in range(int(self.size))]

    def _on_host(self) -> list[Expr]:
        shape = [int(dim) for dim in self.shape]
        # One at a time: np.ndindex lists every axis first, and a file may declare any length.
        places = (np.unravel_index(n, shape) for n in range(int(self.size)))
        return [self.on_host(tuple(const(int(i)) for i in index)) for index in places]

    def _choose(self, index: Index, element: Callable[[int], Expr]) -> Expr:
        position, size = indices.flatten(index, self.extents), int(self.size)
        if position.is_const:
            return element(position.value) if 0 <= position.value < size else const(0, self.scalar)
        if size > SMALL:
            raise OnDeviceError
        return fn.pick(position, [element(n) for n in range(size)])


@dataclass(eq=False, repr=False)
class Input(Tensor):
    """An input is a row-major tensor from outside the trace."""

    fetch: Callable[[], np.ndarray] | None = None
    """This returns the input's values in the call being traced, if there is one."""
    bound: dict[int, Expr] = field(default_factory=dict)
    """These symbols stand for the input's elements, by position."""
    pinned: np.ndarray | None = None
    """The input must have these values in every call, if the trace depended on them."""

    @property
    def host_depth(self) -> float:
        is_readable = self.fetch and not self.dtype.is_float
        return 0 if is_readable and self.scope.peek(fn.as_expr(self.size)) <= SMALL else np.inf

    def array(self) -> np.ndarray:
        if self.fetch is None:
            raise OnDeviceError
        if self.pinned is None:
            self.pinned = self.fetch().reshape([int(dim) for dim in self.shape]).copy()
        return self.pinned

    def on_host(self, index: Index) -> Expr:
        if self.fetch is None:
            raise OnDeviceError
        return self._choose(index, self._symbol)

    def _symbol(self, position: int) -> Expr:
        if position not in self.bound and self.fetch:
            self.bound[position] = self.scope.symbol(read_symbol(self.fetch(), position, self.dtype), -np.inf).expr
        symbol = self.bound[position]
        return (fn.bitcast(symbol.to(I64), F64) if self.dtype.is_float else symbol).to(self.scalar)


def read_symbol(values: np.ndarray, position: int, dtype: DType) -> int:
    """Return the value of the symbol that stands for an input's element. For a float, that is its bits as an f64."""
    element = values.flat[position]
    return int(np.float64(element).view(np.int64) if dtype.is_float else element)


@dataclass(eq=False, repr=False)
class Weight(Tensor):
    constant: Constant
    frozen_cost: float = field(default=0, init=False)

    @property
    def host_depth(self) -> float:
        return 0

    def array(self) -> np.ndarray:
        return self._values

    def ints(self) -> list[Dim]:
        return self._values.ravel().tolist() if self.dtype.kind == "signed" else super().ints()

    @property
    def was_consulted(self) -> bool:
        """Tell whether the host has read its values, so that the trace may depend on them."""
        return "_values" in vars(self)

    @cached_property
    def _values(self) -> np.ndarray:
        return self.constant.reference()

    def on_host(self, index: Index) -> Expr:
        return self._choose(index, lambda n: const(self._values.flat[n], self.scalar))

    def _element(self, index: Index, mask: Expr) -> Expr:
        if self.size <= SMALL and all(i.is_const for i in index):
            literal = self.on_host(index)
            # Learned numbers stay in memory, so that layers that differ only in them share a kernel.
            if not self.dtype.is_float or float(DType.bf16.cast(literal.value)) == literal.value:
                return literal
        return super()._element(index, mask)


@dataclass(eq=False, repr=False)
class Computed(Tensor):
    axes: Index
    """Each axis has a counter, or 0 if it is 1 long."""
    body: Expr
    is_unstored: bool = False
    """If this is set, every kernel that reads the tensor computes it, even inside a product."""

    def __post_init__(self) -> None:
        self.reads = accesses(self.body)
        self.cost = sum(e.type is not INDEX and bool(e.args) for e in walk([self.body]))
        self.is_view = self.body.op is Opcode.READ and len(self.reads) == 1
        steps = np.inf if self.body.holds & LOOP else max((e.value.host_depth for e in self.reads), default=0) + 1
        self._host_depth = steps if steps <= _DEEPEST_ON_HOST else np.inf
        self._known: dict[Index, Expr] = {}
        if not self.body.holds & LOOP and not any(e.op in _SLOW for e in walk([self.body])):
            self.frozen_cost = 1 + self.cost + sum(e.value.frozen_cost for e in self.reads)

    def instance(self, index: Sequence[Expr], mask: Expr = TRUE) -> Expr:
        """Return the tensor's body at an index."""
        pairs = {axis: i for axis, i in zip(self.axes, index, strict=True) if not axis.is_const}
        return mask_accesses(substituter(pairs)(self.body), mask, index)

    def _element(self, index: Index, mask: Expr) -> Expr:
        if self.is_view or (not self.body.holds & (MEMORY | LOOP) and self.cost <= _LARGEST_INLINED):
            return self.instance(index, mask)
        return super()._element(index, mask)

    @property
    def host_depth(self) -> float:
        return self._host_depth

    def on_host(self, index: Index) -> Expr:
        if self._host_depth == np.inf and not self.is_view:
            raise OnDeviceError
        if index not in self._known:
            resolve = Rewriter(rule=_read_on_host, enter=lambda e: e.holds & MEMORY)
            self._known[index] = resolve(self.instance(index))
        return self._known[index]


def _read_on_host(e: Expr) -> Expr:
    return e.value.on_host(e.args[1:]) if e.op is Opcode.READ else e


class Write(NamedTuple):
    """A write is one store of `Builder.update`. Where the condition holds, the index must be inside the tensor."""

    position: Sequence[Like]
    value: Like
    where: Like = True


class Change(NamedTuple):
    position: Index
    value: Expr
    mask: Expr


@dataclass(eq=False, repr=False)
class Updated(Tensor):
    """This is a copy of another tensor, changed in place by a kernel that may read what it has written."""

    axes: Index
    first: Expr
    """The copy starts as this expression of `axes`."""
    parallel: Index
    serial: Index
    changes: list[Change] = field(default_factory=list)
    in_lockstep: bool = False
    overwrites: Input | None = None
    """If this is set, no copy is made: the changes go into this input's own memory."""
    proceeds: Expr = TRUE
    """The last serial loop ends as soon as this is false."""
    is_row_major: bool = False
