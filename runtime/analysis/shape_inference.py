"""Works out a graph's shapes without running it, and refuses a graph whose shapes cannot agree."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.errors import ModelError, OperandError
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Value
from twinfer.runtime.interpreter import blame_layer
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import SMALL, Tensor
from twinfer.runtime.op import as_list
from twinfer.runtime.shapes import Dim, Scope, Shape, UndecidedError, require, volume
from twinfer.runtime.traits import Trait

Partial = Sequence[Dim | Extent | None] | None
"""In a partial shape, an Extent or None stands for a size that is not known."""


@dataclass
class Inferred:
    scope: Scope
    tensors: dict[Value, Tensor] = field(default_factory=dict)
    """This maps each value to its symbolic tensor. Values of unknown rank are absent."""

    def shape(self, value: Value) -> Shape | None:
        return self.tensors[value].shape if value in self.tensors else None

    def declared(self, value: Value) -> DeclaredShape:
        shape = self.shape(value)
        return None if shape is None else tuple(dim if isinstance(dim, int) else Extent() for dim in shape)


def infer(graph: Graph, shapes: Sequence[Partial] | None = None) -> Inferred:
    """Infer the shape of every value in a graph. If `shapes` are given, they replace those that the inputs declare."""
    k = Builder(Scope(has_call=False))
    found = Inferred(k.scope)
    given = dict(zip((port.value.node for port in graph.inputs), shapes, strict=True)) if shapes is not None else {}
    doubtful: set[Node] = set()
    for node in graph.nodes:
        results: Sequence[Tensor | None]
        if isinstance(node.op, Constant):
            results = [k.weight(node.op)]
        elif isinstance(node.op, Parameter):
            results = _make_opaque(k, node, [given.get(node, node.op.shape)])
        else:
            if any(value.node in doubtful for value in node.inputs):
                doubtful.add(node)
            try:
                with blame_layer(node, ModelError):
                    results = _infer_outputs(k, node, [found.tensors.get(value) for value in node.inputs])
            except (UndecidedError, ModelError) as error:
                if isinstance(error, ModelError) and node not in doubtful:
                    raise
                # All that is left to go by is the file's word, which must never get a model refused.
                doubtful.add(node)
                results = _make_opaque(k, node, [hint or None for hint in node.hints])
        found.tensors.update((v, x) for v, x in zip(node.outputs, results, strict=False) if x is not None)
    return found


def _infer_outputs(k: Builder, node: Node, operands: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    tensors = [x for x in operands if x is not None]
    if len(tensors) < len(operands):
        raise UndecidedError
    if node.op.promoted_inputs or node.op.cast_inputs:
        tensors = list(map(k.convert, tensors, node.op.choose_operand_types([x.dtype for x in tensors])))
    shapes = as_list(node.op.shapes(*tensors))
    for shape in shapes:
        require(
            all(dim >= 0 for dim in shape or () if isinstance(dim, int)), f"the output would have the shape {shape}"
        )
    is_small = all(s is not None and all(isinstance(d, int) for d in s) and 0 < volume(s) <= SMALL for s in shapes)
    is_known = Trait.READS_SHAPE in node.op.traits or all(x.host_depth < float("inf") for x in tensors)
    # The coerce pass settles how the result of promoted operands is rounded, so its values are not followed here.
    is_known = is_known and all(tensors[n].dtype is node.inputs[n].dtype for n in node.op.promoted_inputs[:1])
    if is_small and is_known and node.op.lower is not None and all(x.dtype.bits for x in tensors):
        # Shape arithmetic: later shape rules will want its values.
        with contextlib.suppress(UndecidedError, OperandError):
            results = as_list(node.op.lower(k, *tensors))
            return [k.convert(x, dtype) for x, dtype in zip(results, node.dtypes, strict=True)]
    return _make_opaque(k, node, shapes)


def _make_opaque(k: Builder, node: Node, shapes: Sequence[Partial]) -> list[Tensor | None]:
    def size(dim: Dim | Extent | None) -> Dim:
        return k.scope.symbol() if dim is None or isinstance(dim, Extent) else dim

    pairs = zip(shapes, node.dtypes, strict=False)
    return [None if shape is None else k.input(dtype, [size(dim) for dim in shape]) for shape, dtype in pairs]
