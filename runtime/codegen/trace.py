"""Lowers a partition's layers for one call, and notes which other calls the result also serves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from twinfer.kernels.ir.evaluate import compile_evaluator
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.analysis.shape_inference import Inferred
from twinfer.runtime.boundary import Constant
from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.errors import DeviceError
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.interpreter import blame_layer, check_size
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Computed, Input, OnDeviceError, Tensor, Updated, read_symbol
from twinfer.runtime.op import Held, as_list
from twinfer.runtime.shapes import Dim, Scope, Size, identical, require


@dataclass
class Trace:
    k: Builder
    length: int
    """The trace covers this many layers. It stops early at one whose shape needs values from a kernel."""
    inputs: list[Input]
    tensors: dict[Value, Tensor]

    def materialise(self, value: Value, taken: Sequence[Tensor]) -> Tensor:
        """Return a value as a tensor that a kernel writes, and that is none of those already taken."""
        tensor = self.tensors[value]
        if isinstance(tensor, Computed | Updated) and tensor not in taken:
            return tensor
        self.k.layer = value.node.name
        return self.k.map(tensor.shape, lambda i: tensor.at(*i), tensor.dtype)


def trace(nodes: Sequence[Node], given: Mapping[Value, Held], static: Inferred) -> Trace:
    k = Builder(Scope())
    inputs = [k.input(held.dtype, _sizes(k.scope, held, static.shape(v)), held.array) for v, held in given.items()]
    tensors: dict[Value, Tensor] = dict(zip(given, inputs, strict=True))
    for length, node in enumerate(nodes):
        poll_deadline()
        for value in node.inputs:
            if value not in tensors and isinstance(value.node.op, Constant):
                tensors[value] = k.weight(value.node.op)
        k.layer = node.name
        try:
            with blame_layer(node):
                tensors.update(zip(node.outputs, _lower(k, node, [tensors[v] for v in node.inputs]), strict=True))
        except OnDeviceError:
            if not length:
                raise DeviceError(f"{node}: its lowering needs values that it computes itself") from None
            return Trace(k, length, inputs, tensors)
    return Trace(k, len(nodes), inputs, tensors)


def _sizes(scope: Scope, held: Held, declared: Sequence[Dim] | None) -> list[Dim]:
    """Return an input's sizes. Those that the model fixes are compiled in, as is emptiness; others are symbols."""
    if declared is None or len(declared) != len(held.shape):
        declared = [-1] * len(held.shape)
    pairs = zip(held.shape, declared, strict=True)
    return [size if size == 0 or identical(size, fixed) else scope.symbol(size, low=1) for size, fixed in pairs]


def _lower(k: Builder, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    shapes = as_list(node.op.shapes(*operands))
    for shape in shapes:
        for dim in shape:
            require(dim >= 0, f"the output would have the shape {list(shape)}")
    if all(any(dim == 0 for dim in shape) for shape in shapes):
        for shape, dtype in zip(shapes, node.dtypes, strict=True):
            check_size(_peek_shape(k.scope, shape), dtype)
        return [k.map(shape, lambda _: 0, dtype) for shape, dtype in zip(shapes, node.dtypes, strict=True)]
    results = as_list(node.op.lower(k, *operands))
    for result, shape in zip(results, shapes, strict=True):
        if _peek_shape(k.scope, result.shape) != _peek_shape(k.scope, shape):
            raise DeviceError(f"{node}: its lowering gave shape {result.shape}, but its rule gives {shape}")
    return [k.convert(result, dtype) for result, dtype in zip(results, node.dtypes, strict=True)]


def _peek_shape(scope: Scope, shape: Sequence[Dim]) -> list[int]:
    return [scope.peek(dim.expr) if isinstance(dim, Size) else int(dim) for dim in shape]


@dataclass(frozen=True)
class Conditions:
    """The conditions say what a call must be like for a trace to hold for it."""

    extents: tuple[tuple[Expr, ...], ...]
    """Each input has these extents, which are literals and symbols."""
    bound: tuple[tuple[int, int, Expr], ...]
    """Each entry is an input, the position of one of its elements, and the symbol for that element."""
    pinned: tuple[tuple[int, bytes], ...]
    guards: tuple[tuple[Expr, Any], ...]

    @staticmethod
    def of(traced: Trace) -> Conditions:
        numbered = list(enumerate(traced.inputs))
        return Conditions(
            tuple(x.extents for x in traced.inputs),
            tuple((n, position, symbol) for n, x in numbered for position, symbol in x.bound.items()),
            tuple((n, x.pinned.tobytes()) for n, x in numbered if x.pinned is not None),
            tuple(traced.k.scope.guards.items()),
        )

    @cached_property
    def watched(self) -> set[int]:
        """Return the inputs whose values matter, and not only their shapes."""
        return {n for n, _, _ in self.bound} | {n for n, _ in self.pinned}

    def symbols_for(self, inputs: Sequence[Held]) -> dict[Expr, Any] | None:
        """Return the value of each symbol in this call, or None if the trace does not hold for it."""
        known: dict[Expr, Any] = {}
        for held, extents in zip(inputs, self.extents, strict=True):
            if len(held.shape) != len(extents):
                return None
            for size, extent in zip(held.shape, extents, strict=True):
                matches = size == extent.value if extent.is_const else size != 0
                if not matches:
                    return None
                known[extent] = size
        for n, position, symbol in self.bound:
            values = inputs[n].array()
            if position >= values.size:
                return None
            known[symbol] = read_symbol(values, position, inputs[n].dtype)
        if any(inputs[n].array().tobytes() != content for n, content in self.pinned):
            return None
        return known if self._evaluate_guards(known) == [value for _, value in self.guards] else None

    @cached_property
    def _evaluate_guards(self) -> Callable[[dict[Expr, Any]], list[Any]]:
        return compile_evaluator([e for e, _ in self.guards])
