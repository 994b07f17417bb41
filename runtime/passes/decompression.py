"""Computes compressed weights in f32.

A grouped integer weight is written as layers that convert it to f16, shift it, scale it and widen it to f32.
The f16 there is how the scales are stored. Exporters calibrate, and OpenVINO runs, with the product kept in
f32; rounding it to f16 on the way would move a language model's logits in their third digit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.op import op
from twinfer.runtime.ops.elementwise.arithmetic import Multiply, Subtract
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.traits import Trait

_HALVES = (DType.f16, DType.bf16)
_MOST_FOLDED_CODES = 1 << 14
"""A larger weight stays compressed, and its scales and zero points stay as narrow as they are stored."""


@op(name="Convert")
class Widen(Convert):
    """It is never folded, so that a kernel sees that a constant is narrow, and can use instructions made for that."""

    foldable = False


def widen_decompression(graph: Graph) -> Graph:
    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(node.op, Convert) and node.dtypes[0] is DType.f32 and _is_scaled_codes(inputs[0]):
            convert = Widen if _count_codes(inputs[0]) > _MOST_FOLDED_CODES else Convert
            return Node(node.name, node.op, (_widen(inputs[0], convert),), node.precise, node.hints).outputs
        return None

    return graph.rewritten(rule)


def _is_scaled_codes(value: Value, steps: int = 4) -> bool:
    node = value.node
    if value.dtype not in _HALVES or not steps:
        return False
    if Trait.REARRANGES in node.op.traits:
        return _is_scaled_codes(node.inputs[0], steps - 1)
    if not isinstance(node.op, Subtract | Multiply) or not _is_stored(node.inputs[1]):
        return False
    return _is_codes(node.inputs[0]) or _is_scaled_codes(node.inputs[0], steps - 1)


def _is_codes(value: Value) -> bool:
    """Tell whether it is a converted constant of 8 bits or fewer."""
    if not isinstance(value.node.op, Convert):
        return False
    (source,) = value.node.inputs
    return isinstance(source.node.op, Constant) and source.dtype.bits <= 8


def _is_stored(value: Value) -> bool:
    return isinstance(value.node.op, Constant) or _is_codes(value)


def _count_codes(value: Value) -> int:
    layer = value.node.op
    return math.prod(layer.shape) if isinstance(layer, Constant) else _count_codes(value.node.inputs[0])


def _widen(value: Value, convert: type[Convert]) -> Value:
    node = value.node
    if _is_stored(value):
        source = node.inputs[0] if node.inputs else value
        return Value(Node(node.name, convert(destination_type=DType.f32), (source,)))
    inputs = tuple(_widen(x, convert) if x.dtype is value.dtype else x for x in node.inputs)
    return Value(Node(node.name, node.op, inputs, node.precise, node.hints))
