"""Finds what must stay in f32 under `@f16` and `@bf16`, because rounding would ruin it and not merely blur it.

| kept in f32 | what rounding would do |
|---|---|
| small constants and shape arithmetic | move scales, limits and sizes |
| the statistics of a norm that is spelled out | overflow the squares, so that the norm gives zeros |
| a value that an epsilon keeps from zero | flush it to zero, or overflow its reciprocal |
| floats that count, such as positions | merge neighbours past 2,048 in f16, and past 256 in bf16 |
| a mask, and the scores that it is added to | give -inf, and so NaN for a row that is all padding |
| whatever leads to a sine or a cosine | turn a large angle into any other |
| all but the float products, where others multiply bytes | move values to other levels |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import ControlFlowOp, Graph, Node, Value
from twinfer.runtime.ops.attention.scaled_dot_product import ScaledDotProductAttention
from twinfer.runtime.ops.elementwise.activation import Clamp
from twinfer.runtime.ops.elementwise.arithmetic import Add, Maximum, Minimum, Multiply
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.logic import Select
from twinfer.runtime.ops.elementwise.unary import Cos, Sin, Tan
from twinfer.runtime.ops.reduction.reduce import ReduceL1, ReduceL2, ReduceMax, ReduceMin
from twinfer.runtime.ops.reduction.softmax import LogSoftmax, Softmax
from twinfer.runtime.passes.int8.layers import reads_bytes
from twinfer.runtime.traits import Trait

_FEWEST_WEIGHTS = 65
"""Smaller constants are scales, limits and epsilons rather than weights."""
_LARGEST_EPSILON = 2.0**-14
"""This is f16's least normal value."""
_SMALLEST_MASK = 1e4
"""Masks start at BERT's -10,000."""
_ATTENTION_MASK = 3
_BITS = {DType.f16: np.int16, DType.bf16: np.int16, DType.f32: np.int32, DType.f64: np.int64}


def find_roundable(graph: Graph) -> set[Value]:
    """Return the f32 weights and activations that may be rounded."""
    bulk = _find_bulk(graph)
    magnitudes = _measure_constants(graph)
    kept = _find_statistics(graph, bulk, magnitudes) | _find_masked(graph, magnitudes)
    values = {value for node in bulk - kept if not node.precise for value in node.outputs if value.dtype is DType.f32}
    return values - _find_attention_masks(graph)


def find_precise_readers(graph: Graph) -> set[Node]:
    """Return the layers that get all of their operands unrounded. A body rounds its own inputs."""
    marked = {node for node in graph.nodes if node.precise or isinstance(node.op, ControlFlowOp)}
    return marked | _find_angles(graph) | _find_scores(graph) | _find_decompression(graph) | _find_quantised(graph)


def _find_quantised(graph: Graph) -> set[Node]:
    """Return every layer but the products of floats, if the int8 pass has made others multiply bytes."""
    of_bytes = set(filter(reads_bytes, graph.nodes))
    products = {n for n in graph.nodes if Trait.PRODUCT in n.op.traits or isinstance(n.op, ScaledDotProductAttention)}
    return set(graph.nodes) - (products - of_bytes) if of_bytes else set()


def _find_decompression(graph: Graph) -> set[Node]:
    """Return the layers that expand a weight's codes, so that the weight is rounded once, at its reader."""
    frozen: set[Node] = set()
    found: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, Constant) or (node.inputs and frozen.issuperset(x.node for x in node.inputs)):
            frozen.add(node)
            if any(x.node in found or x.dtype.bits <= 8 for x in node.inputs):
                found.add(node)
    return found


def _find_bulk(graph: Graph) -> set[Node]:
    """Return the inputs, the weights, and whatever is computed from their values."""
    bulk: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            is_bulk = math.prod(node.op.shape) >= _FEWEST_WEIGHTS
        else:
            is_bulk = isinstance(node.op, Parameter) or any(x.node in bulk for x in _data_inputs(node))
        if is_bulk:
            bulk.add(node)
    return bulk


def _find_statistics(graph: Graph, bulk: set[Node], magnitudes: dict[Node, float]) -> set[Node]:
    """Return the sums of squares, the values that an epsilon guards, the counts, and all that needs only those."""
    epsilons = {node for node, magnitude in magnitudes.items() if 0 < magnitude < _LARGEST_EPSILON}
    terms: set[Node] = set()
    found: set[Node] = set()
    for node in graph.nodes:
        operands = _data_inputs(node)
        has_epsilon = any(x.node in epsilons for x in operands)
        if has_epsilon and (node not in bulk or all(x.node in epsilons or x.node not in bulk for x in operands)):
            epsilons.add(node)
        elif Trait.SUMS in node.op.traits and _grows(operands[0].node):
            terms.add(operands[0].node)
            found.add(node)
        elif isinstance(node.op, ReduceL1 | ReduceL2) or _guards(node, epsilons):
            found.add(node)
        elif node in bulk and operands:
            bulk_operands = (x for x in operands if x.node in bulk)
            if all(x.node in found if x.dtype.is_float else _counts(x.dtype) for x in bulk_operands):
                found.add(node)
    return epsilons | terms | found


def _guards(node: Node, epsilons: set[Node]) -> bool:
    """Tell whether the layer keeps a value from zero. A tiny factor, such as a quantiser's scale, does not."""
    if isinstance(node.op, Clamp):
        return 0 < abs(node.op.min) < _LARGEST_EPSILON or 0 < abs(node.op.max) < _LARGEST_EPSILON
    if isinstance(node.op, Multiply) or node.op.traits & (Trait.PRODUCT | Trait.QUANTISES):
        return False
    return any(x.node in epsilons and not _has_both_signs(x.node) for x in _data_inputs(node))


def _has_both_signs(node: Node) -> bool:
    """Tell whether a tiny constant is no epsilon but noise, as is a bias that a folded norm has all but cancelled."""
    layer = node.inputs[0].node.op if isinstance(node.op, Convert) else node.op
    return isinstance(layer, Constant) and bool((layer.reference() < 0).any() and (layer.reference() > 0).any())


def _counts(dtype: DType) -> bool:
    """Tell whether a type holds positions or flags. Bytes and nibbles hold pixels and weights."""
    return dtype is DType.boolean or dtype.bits > 8


def _grows(node: Node) -> bool:
    return Trait.GROWS in node.op.traits or (isinstance(node.op, Multiply) and node.inputs[0] == node.inputs[1])


def _find_masked(graph: Graph, magnitudes: dict[Node, float]) -> set[Node]:
    """Return the constants that hold a huge value, and the layers that may hand such a value on."""
    found = {node for node, magnitude in magnitudes.items() if magnitude >= _SMALLEST_MASK}
    for node in graph.nodes:
        if isinstance(node.op, ControlFlowOp):
            is_masked = any(x.node in found for x in node.inputs) or any(map(_gives_mask, node.op.bodies))
        elif isinstance(node.op, Maximum | Minimum):  # a huge scalar here is only a limit
            is_masked = any(x.node in found and not _is_scalar_constant(x.node) for x in node.inputs)
        else:
            is_masked = _keeps_magnitude(node) and any(x.node in found for x in _float_inputs(node))
        if is_masked:
            found.add(node)
    return found


def _gives_mask(body: Graph) -> bool:
    return not _find_masked(body, _measure_constants(body)).isdisjoint(port.value.node for port in body.outputs)


def _keeps_magnitude(node: Node) -> bool:
    traits = node.op.traits
    is_linear = Trait.PRODUCT not in traits and bool(traits & (Trait.EXACT | Trait.ALL_DATA | Trait.SUMS))
    return is_linear or isinstance(node.op, LogSoftmax | ReduceMax | ReduceMin)


def _is_scalar_constant(node: Node) -> bool:
    return isinstance(node.op, Constant) and math.prod(node.op.shape) == 1


def _find_angles(graph: Graph) -> set[Node]:
    """Return each sine, cosine and tangent, and the layers before it as far back as the network's own products."""
    deep: set[Node] = set()
    after_product: set[Node] = set()
    for node in graph.nodes:
        if any(x.node in after_product for x in _float_inputs(node)):
            after_product.add(node)
            if Trait.PRODUCT in node.op.traits:
                deep.add(node)
        elif Trait.PRODUCT in node.op.traits:
            after_product.add(node)
    functions = [node for node in graph.nodes if isinstance(node.op, Sin | Cos | Tan)]
    return _walk_back(functions, lambda node: node not in deep)


def _find_scores(graph: Graph) -> set[Node]:
    """Return each softmax, and the layers that add up its scores or bring it a mask, which may be an input."""

    def carries_scores(node: Node) -> bool:
        return isinstance(node.op, Softmax | LogSoftmax | Add | Select) or Trait.MOVES_DATA in node.op.traits

    starts = [node for node in graph.nodes if isinstance(node.op, Softmax | LogSoftmax)]
    starts += [mask.node for mask in _find_attention_masks(graph)]
    return _walk_back(starts, carries_scores)


def _find_attention_masks(graph: Graph) -> set[Value]:
    layers = (node for node in graph.nodes if isinstance(node.op, ScaledDotProductAttention))
    return {node.inputs[_ATTENTION_MASK] for node in layers if len(node.inputs) > _ATTENTION_MASK}


def _walk_back(starts: Iterable[Node], admits: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node not in found and admits(node):
            found.add(node)
            pending += [x.node for x in _float_inputs(node)]
    return found


def _data_inputs(node: Node) -> tuple[Value, ...]:
    return () if Trait.READS_SHAPE in node.op.traits else node.inputs


def _float_inputs(node: Node) -> list[Value]:
    return [x for x in _data_inputs(node) if x.dtype.is_float]


def _measure_constants(graph: Graph) -> dict[Node, float]:
    """Return the greatest finite magnitude in each float constant."""
    constants = ((node, node.op) for node in graph.nodes if isinstance(node.op, Constant))
    return {node: _measure(layer) for node, layer in constants if layer.element_type in _BITS and layer.data.size}


def _measure(constant: Constant) -> float:
    # A float's bits sort as its magnitude does, and integers are compared many times faster than halves.
    values = constant.reference().reshape(-1)
    signed = values.view(_BITS[constant.element_type])
    extremes = values[[signed.argmax(), signed.view(f"u{signed.itemsize}").argmax()]].astype(np.float64)
    if not np.isfinite(extremes).all():
        extremes = values[np.isfinite(values)].astype(np.float64)
    return float(np.abs(extremes).max(initial=0))
