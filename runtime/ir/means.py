"""The <pre-process> block of older files: means to subtract from one input."""

from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from twinfer.runtime import limits
from twinfer.runtime.boundary import constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ir.attributes import integer, optional, required
from twinfer.runtime.ir.layers import blame_layer
from twinfer.runtime.ir.opsets import resolve
from twinfer.runtime.ir.weights import Weights
from twinfer.runtime.shapes import require


def subtract_means(graph: Graph, block: Element, weights: Weights) -> Graph:
    if block.find("channel/mean") is None:
        return graph
    with blame_layer("<pre-process>"):
        image = _find_reference_input(graph, block.get("reference-layer-name", "").strip())
        name = image.node.name
        means = constant(f"{name}/means", _read_means(block, image, weights), image.dtype)
    subtract, _ = resolve("Subtract", "opset1")
    centred = Node(f"{name}/subtract_means", subtract(), (image, means))
    changed = graph.rewritten(lambda node, _: centred.outputs if node is image.node else None)
    return Graph(graph.inputs, changed.outputs, changed.sinks, graph.name, graph.metadata)


def _find_reference_input(graph: Graph, name: str) -> Value:
    """Return the input with this name, or without a name the first input that looks like a batch of images."""
    inputs = [port.value for port in graph.inputs if name in ("", port.value.node.name)]
    require(inputs, f"no input layer is named {name!r}")
    return min(inputs, key=lambda value: len(value.node.op.shapes() or ()) != 4)


def _read_means(block: Element, image: Value, weights: Weights) -> np.ndarray:
    """Return the means: one value, or one plane, for each channel."""
    shape: tuple[Any, ...] = image.node.op.shapes() or ()
    require(2 <= len(shape) <= 5 and image.dtype.is_number, f"{image.node} is not numbers of rank 2 to 5")
    channels, *plane = shape if len(shape) == 3 else shape[1:]
    found = {
        optional(channel.attrib, "id", integer, position): mean.attrib
        for position, channel in enumerate(block.findall("channel"))
        if (mean := channel.find("mean")) is not None
    }
    require(
        sorted(found) == list(range(len(found))) and channels in (None, len(found)),
        f"it has means for the channels {sorted(found)[:16]}, but {image.node} has {channels} channels",
    )
    means = [found[channel] for channel in sorted(found)]
    if not any("size" in mean for mean in means):
        return np.reshape([required(mean, "value", float) for mean in means], [-1] + [1] * len(plane))
    require(None not in plane, f"a mean image needs a fixed size, which {image.node} does not have")
    dtype = optional(block.attrib, "mean-precision", _parse_precision, image.dtype)
    limits.check_tensor([len(means), *plane], dtype)
    return np.stack([weights.stored(dtype, tuple(plane), mean).reference() for mean in means])


def _parse_precision(text: str) -> DType:
    dtype = DType.__members__.get(text.strip().lower().replace("fp", "f"))
    if dtype is None or not dtype.is_number:
        raise ValueError("expected a numeric precision, such as FP32")
    return dtype
