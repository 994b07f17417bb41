"""Multiplies the codes of a quantised model, for a back end that multiplies bytes faster than floats.

A FakeQuantize gives `low + step * q`, and a weight is `scale * w`, where q and w are bytes. So a convolution
or a matrix product of the two is `step * scale * sum(q * w) + low * scale * sum(w)`. The first sum is exact,
and the second is known beforehand. A byte cannot hold a NaN, so a call that has one to quantise is run in floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.runtime.boundary import Constant, constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, op
from twinfer.runtime.ops.convolution.convolution import Convolution
from twinfer.runtime.ops.elementwise.arithmetic import Add, Multiply
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.ops.generation.ranges import Range
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.ops.movement.reshaping import ShapeOf, Squeeze
from twinfer.runtime.ops.reduction.reduce import ReduceMax
from twinfer.runtime.passes.range_analysis import find_nan_sources
from twinfer.runtime.traits import Trait

_DEPTH_STEP = 4
_SHALLOWEST = 32
_WIDEST_RANGE = 1e30


@op(name="Convert")
class _Widen(Convert):
    """It turns bytes into floats inside whichever kernel reads them."""

    foldable = False

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.unstored(k.convert(x, self.destination_type))


class _Levels(NamedTuple):
    """The values that a FakeQuantize gives."""

    quantiser: Node
    low: float
    high: float
    steps: int

    @property
    def step(self) -> float:
        return (self.high - self.low) / self.steps


class _Product(NamedTuple):
    levels: _Levels
    weights: Value
    factor: np.ndarray
    shift: np.ndarray


def lower_int8(graph: Graph) -> Graph:
    """The result has extra scalar outputs. If one is NaN, a NaN may have been lost, and the others are not sound."""
    products = {node: found for node in graph.nodes if (found := _match_product(node))}
    if not products:
        return graph
    watched = find_nan_sources(graph, {product.levels.quantiser for product in products.values()})
    alarms = (Port(f"nan{n}", _reduce_all(value)) for n, value in enumerate(watched))
    graph = replace(graph, outputs=(*graph.outputs, *alarms))
    quantisers = {
        p.levels.quantiser: p.levels for node, p in products.items() if node.inputs[0].node is p.levels.quantiser
    }
    codes: dict[Value, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if levels := quantisers.get(node):  # its other readers take the bytes too, so that no floats are stored
            stored = _quantise(node.name, levels, *inputs[:3])
            floats = _scale(_apply(node.name, Convert(destination_type=DType.f32), stored), levels.step, levels.low)
            codes[floats] = stored
            return [floats]
        if product := products.get(node):
            x = inputs[0]
            if x not in codes:
                ends = (constant(x.node.name, end, DType.f32) for end in (product.levels.low, product.levels.high))
                codes[x] = _quantise(x.node.name, product.levels, x, *ends)
            widened = (_apply(node.name, _Widen(destination_type=DType.f32), v) for v in (codes[x], product.weights))
            return [_scale(Value(replace(node, inputs=tuple(widened))), product.factor, product.shift)]
        return None

    return graph.rewritten(rule)


def _match_product(node: Node) -> _Product | None:
    layer = node.op
    if not isinstance(layer, Convolution | MatMul) or node.dtypes[0] is not DType.f32:
        return None
    levels, found = _match_levels(node.inputs[0]), _match_scaled_bytes(node.inputs[1])
    if levels is None or found is None:
        return None
    stored, weights, scale = found
    if isinstance(layer, MatMul):
        if weights.ndim != 2:
            return None
        if not layer.transpose_b:
            weights, scale = weights.T, scale.T
    elif weights.ndim < 3 or (levels.low and (any(layer.pads_begin + layer.pads_end) or "same" in layer.auto_pad)):
        return None  # padding with the code 0 would pad with the lowest level
    if weights.shape[1] % _DEPTH_STEP or weights[:1].size < _SHALLOWEST or scale.size != len(scale):
        return None
    by_channel = (-1, *[1] * (weights.ndim - 2))
    totals = weights.sum(tuple(range(1, weights.ndim))).reshape(by_channel) if levels.low else 0
    scale = scale.reshape(by_channel)
    return _Product(levels, stored, levels.step * scale, levels.low * scale * totals)


def _match_levels(x: Value) -> _Levels | None:
    while Trait.SELECTS in x.node.op.traits and not x.port:
        x = x.node.inputs[0]
    layer = x.node.op
    if not isinstance(layer, FakeQuantize) or layer.levels > 256:
        return None
    limits = [found for found in map(_read_floats, x.node.inputs[1:]) if found is not None]
    if len(limits) < 4 or not all((np.abs(limit) < _WIDEST_RANGE).all() for limit in limits):
        return None
    numbers = [limit.item() for limit in limits[2:] if limit.size == 1]
    if len(numbers) < 2 or numbers[1] <= numbers[0] or layer.auto_broadcast != "numpy":
        return None
    return _Levels(x.node, numbers[0], numbers[1], layer.levels - 1)


def _match_scaled_bytes(w: Value) -> tuple[Value, np.ndarray, np.ndarray] | None:
    """Return the i8 constant that is converted and scaled, its values, and the scales at the same rank."""
    if not isinstance(w.node.op, Multiply) or w.node.op.auto_broadcast != "numpy":
        return None
    converted, scale = w.node.inputs[0].node, _read_floats(w.node.inputs[1])
    if not isinstance(converted.op, Convert) or scale is None or converted.inputs[0].dtype is not DType.i8:
        return None
    source = converted.inputs[0].node.op
    if not isinstance(source, Constant) or scale.ndim > len(source.shape) or not np.isfinite(scale).all():
        return None
    scale = np.array(scale, np.float64, ndmin=len(source.shape))
    fits = all(n in (1, size) for n, size in zip(scale.shape, source.shape, strict=True))
    return (converted.inputs[0], source.reference(), scale) if fits else None


def _read_floats(value: Value) -> np.ndarray | None:
    """Return the values of a float constant, which may be kept as f16."""
    node = value.node.inputs[0].node if isinstance(value.node.op, Convert) else value.node
    return node.op.reference().astype(np.float32) if isinstance(node.op, Constant) and node.dtypes[0].is_float else None


def _quantise(name: str, levels: _Levels, x: Value, low: Value, high: Value) -> Value:
    ends = (constant(name, end, DType.f32) for end in (0, levels.steps))
    counted = _apply(name, levels.quantiser.op, x, low, high, *ends)
    return _apply(name, Convert(destination_type=DType.u8), counted)


def _scale(x: Value, factor: np.ndarray | float, shift: np.ndarray | float) -> Value:
    name = x.node.name
    scaled = _apply(name, Multiply(), x, constant(name, factor, DType.f32))
    return _apply(name, Add(), scaled, constant(name, shift, DType.f32)) if np.any(shift) else scaled


def _reduce_all(x: Value) -> Value:
    """Return the greatest element of a tensor of any rank, which is NaN if any element is."""
    name = x.node.name
    rank = _apply(name, Squeeze(), _apply(name, ShapeOf(), _apply(name, ShapeOf(), x)))
    axes = _apply(name, Range(output_type=DType.i64), constant(name, 0), rank, constant(name, 1))
    return _apply(name, ReduceMax(), x, axes)


def _apply(name: str, layer: Op, *inputs: Value) -> Value:
    return Value(Node(name, layer, inputs))
