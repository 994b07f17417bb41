"""Converts operands to the types that their ops compute in, so that no later pass or lowering meets a mix.

A file may give an op f16 data with f32 limits, or an axis as a float.
`Op.promoted_inputs` and `Op.cast_inputs` say where.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.unary import Round


def coerce_operands(graph: Graph) -> Graph:
    return graph.rewritten(_coerce)


def _coerce(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    given = tuple(value.dtype for value in inputs)
    computed = node.op.choose_operand_types(given)
    if computed == given:
        return None

    def convert(value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        return Value(Node(node.name, Convert(destination_type=dtype), (value,), node.precise))

    def convert_result(value: Value, dtype: DType) -> Value:
        if value.dtype.is_float and dtype.is_integer:  # OpenVINO rounds here, where a Convert would drop the fraction
            value = Value(Node(node.name, Round(), (value,), node.precise))
        return convert(value, dtype)

    uniform = replace(node, inputs=tuple(map(convert, inputs, computed)))
    return list(map(convert_result, uniform.outputs, node.dtypes))
