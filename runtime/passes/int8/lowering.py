"""Keeps a quantised model's activations as bytes, for a back end that multiplies bytes faster than floats.

Each FakeQuantize on the way to a product gives codes. Layers that only move elements move the codes, products read
them, and any other layer turns them back into floats inside its own kernel. A byte cannot hold a NaN, so a call that
has one to quantise is run again in floats.

In an f16 model, the layers between the quantisers are computed in f32: bytes have no use for the roundings to f16.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Port, Value, ancestry
from twinfer.runtime.ops.elementwise.activation import Clamp, Relu
from twinfer.runtime.ops.elementwise.arithmetic import Add
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.passes.int8 import layers
from twinfer.runtime.passes.int8.matching import (
    Levels,
    Quantiser,
    list_moved_inputs,
    match_levels,
    match_quantiser,
    read_floats,
)
from twinfer.runtime.passes.int8.products import ByteProduct, DepthwiseProduct, match_product
from twinfer.runtime.passes.int8.range_analysis import find_nan_sources


def lower_int8(graph: Graph) -> Graph:
    """The result has extra scalar outputs. If one is NaN, a NaN may have been lost, and the others are not sound."""
    levels = match_levels(graph.nodes)
    inferred = cache(partial(infer, graph))
    readers = (node for node in graph.nodes if node.inputs and node.inputs[0] in levels)
    matches = {node: match_product(node, levels[node.inputs[0]], lambda x: inferred().shape(x)) for node in readers}
    products = {node: found for node, found in matches.items() if found}
    return _Rewrite(graph, levels, products).run() if products else graph


class _Rewrite:
    """Its dictionaries are keyed by the values of the original graph."""

    def __init__(
        self, graph: Graph, levels: dict[Value, Levels], products: dict[Node, ByteProduct | DepthwiseProduct]
    ) -> None:
        self._graph, self._products = graph, products
        self._readers = Counter(value for node in graph.nodes for value in node.inputs)
        self._readers.update(port.value for port in graph.outputs)
        self._region = set(ancestry(products))
        self._levels = {value: found for value, found in levels.items() if value.node in self._region}
        self._codes: dict[Value, Value] = {}
        self._singles: dict[Value, Value] = {}
        """These are in f32, even where the original is f16."""

    def run(self) -> Graph:
        quantisers = {value.node for value in self._levels if not list_moved_inputs(value.node)}
        watched = find_nan_sources(self._graph, quantisers, self._is_widened)
        lowered = self._graph.rewritten(self._rewrite)
        alarms = (Port(f"nan{n}", layers.watch_for_nan(self._read(value))) for n, value in enumerate(watched))
        return replace(lowered, outputs=(*lowered.outputs, *alarms))

    def _is_widened(self, node: Node) -> bool:
        """Tell whether a layer is computed in f32 if it is declared in f16."""
        follows_type = isinstance(node.op, Elementwise) and node.dtypes == (node.inputs[0].dtype,)
        return node in self._products or Value(node) in self._levels or (node in self._region and follows_type)

    def _rewrite(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if Value(node) in self._levels:
            outputs = self._give_codes(node, inputs)
        elif product := self._products.get(node):
            outputs = [product.rewrite(self._codes[node.inputs[0]])]
        elif (biased := self._add_bias(node)) is not None:
            outputs = [biased]
        else:
            widens = self._is_widened(node)
            operands = tuple(
                self._read(old)
                if (widens and old.dtype is DType.f16) or (old in self._codes and old.dtype is DType.f32)
                else new
                for old, new in zip(node.inputs, inputs, strict=True)
            )
            outputs = (node if operands == node.inputs else replace(node, inputs=operands)).outputs
        self._singles.update(zip(node.outputs, outputs, strict=True))
        return [_convert(new, dtype) for new, dtype in zip(outputs, node.dtypes, strict=True)]

    def _read(self, old: Value) -> Value:
        """Return a value in f32. Each reader of codes widens them for itself, so that only the bytes are stored."""
        if old not in self._codes:
            return _convert(self._singles[old], DType.f32)
        name, levels = old.node.name, self._levels[old]
        floats = layers.apply(name, Convert(destination_type=DType.f32), self._codes[old])
        return layers.scale(name, floats, levels.step, levels.low)

    def _give_codes(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if quantiser := match_quantiser(node):
            x = self._read(_skip_clipping(node.inputs[0], quantiser))
            outputs: Sequence[Value] = [
                layers.quantise(node.name, x, quantiser.low, quantiser.high, quantiser.levels.steps)
            ]
        else:
            moved = [self._codes[value] for value in list_moved_inputs(node)]
            outputs = replace(node, inputs=(*moved, *inputs[len(moved) :])).outputs
        self._codes.update((old, new) for old, new in zip(node.outputs, outputs, strict=True) if old in self._levels)
        return [self._read(old) if old in self._codes else new for old, new in zip(node.outputs, outputs, strict=True)]

    def _add_bias(self, node: Node) -> Value | None:
        """Return a byte product with the bias that this layer adds to it, which joins the product's own shift."""
        if not isinstance(node.op, Add) or node.op.auto_broadcast != "numpy":
            return None
        product, bias = self._products.get(node.inputs[0].node), read_floats(node.inputs[1])
        if not isinstance(product, ByteProduct) or bias is None or self._readers[node.inputs[0]] > 1:
            return None
        if bias.size > 1 and bias.shape[-product.factor.ndim :] != product.factor.shape:
            return None
        return product.rewrite(self._codes[product.node.inputs[0]], bias)


def _skip_clipping(x: Value, quantiser: Quantiser) -> Value:
    """Return what a Relu or a Clamp reads, if it clips only what the quantiser would."""
    layer = x.node.op
    least, most = (layer.min, layer.max) if isinstance(layer, Clamp) else (0, np.inf)
    is_idle = isinstance(layer, Relu | Clamp) and least <= quantiser.low.min() and most >= quantiser.high.max()
    return x.node.inputs[0] if is_idle else x


def _convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else layers.apply(x.node.name, Convert(destination_type=dtype), x)
