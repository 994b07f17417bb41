"""Constant folding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from twinfer.runtime.boundary import Constant, constant
from twinfer.runtime.errors import LimitError, OperandError
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.interpreter import HostTensor, run_reference
from twinfer.runtime.op import as_list

_FREELY_FOLDED_BYTES = 1 << 16


def fold_constants(graph: Graph) -> Graph:
    """Compute layers of constants once, unless the result is much larger: compressed weights stay so."""
    return graph.rewritten(_fold)


def _fold(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    constants = [value.node.op for value in inputs if isinstance(value.node.op, Constant)]
    if not inputs or len(constants) < len(inputs) or not node.op.foldable or node.op.reference is None:
        return None
    held = sum(c.data.nbytes for c in constants)
    # An op that only moves a large constant costs nothing in a kernel, and a folded copy would cost memory.
    if held > _FREELY_FOLDED_BYTES and (not node.op.widens or any(c.element_type.is_packed for c in constants)):
        return None
    operands = [HostTensor(c.reference(), c.element_type) for c in constants]
    try:
        shapes = as_list(node.op.shapes(*operands))
        sizes = [math.prod(dim or 0 for dim in s) * t.bits // 8 for s, t in zip(shapes, node.dtypes, strict=True)]
        if sum(sizes) > max(held, _FREELY_FOLDED_BYTES):
            return None
        results = run_reference(node.op, operands)
    except (OperandError, LimitError):
        return None  # reported if and when the layer runs
    return [constant(node.name, result.array(), result.dtype) for result in results]
