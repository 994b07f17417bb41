"""A small decoder with a KV cache, spelled as exporters spell one."""

import numpy as np
from building import layer

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Port

ANY = Extent()
VOCABULARY, HIDDEN = 258, 24


def transformer(
    *, heads=2, repeats=3, width=16, value_width=None, layers=2, window=None, sink=False, slope=0, beam=True
):
    """`slope` adds a bias for each key's distance to the mask, as ALiBi does."""
    rng, value_width = np.random.default_rng(0), value_width or width
    ids, mask, positions = (
        parameter(n, DType.i64, (ANY, ANY)) for n in ("input_ids", "attention_mask", "position_ids")
    )
    beams = parameter("beam_idx", DType.i32, (ANY,))
    rows, count = (layer("Gather", layer("ShapeOf", ids), [axis], 0) for axis in (0, 1))
    sinks, bias = [], None

    def floats(values):
        return constant("floats", values, DType.f32)

    def linear(x, inputs, outputs, name=None):
        return layer("MatMul", x, floats(rng.normal(size=(inputs, outputs)) / inputs**0.5), name=name)

    def project(x, many, size):
        split = layer("Reshape", linear(x, HIDDEN, many * size), [0, 0, many, size], special_zero=True)
        return layer("Transpose", split, [0, 2, 1, 3])

    def remember(name, new, size):
        empty = layer("Broadcast", floats(0), layer("Concat", rows, [heads], [0], [size], axis=0))
        past = layer(
            "ReadValue", empty, variable_id=name, variable_type=DType.f32, variable_shape=(ANY, heads, ANY, size)
        )
        past = layer("Gather", past, beams, 0) if beam else past
        joined = layer("Concat", past, new, axis=-2, name=f"{name}/concat")
        sinks.append(layer("Assign", joined, variable_id=name).node)
        if repeats == 1:
            return past, joined
        total = layer("Gather", layer("ShapeOf", joined), [2], 0)
        shape = layer("Concat", rows, [heads], [repeats], total, [size], axis=0)
        spread = layer("Broadcast", layer("Unsqueeze", joined, 2), shape, mode="bidirectional")
        return past, layer("Reshape", spread, [0, heads * repeats, -1, size], special_zero=True)

    def make_bias(past):
        before = layer("Gather", layer("ShapeOf", past), 2, 0)
        total = layer("Add", before, layer("Squeeze", count))
        queries = layer("Unsqueeze", layer("Range", before, total, 1, output_type=DType.i64), 1)
        distance = layer("Subtract", queries, layer("Range", 0, total, 1, output_type=DType.i64))
        allowed = layer("GreaterEqual", distance, 0)
        if window:
            allowed = layer("LogicalAnd", allowed, layer("Less", distance, window))
        unpadded = layer("Unsqueeze", layer("Convert", mask, destination_type=DType.boolean), [1, 2])
        penalty = layer("Multiply", layer("Convert", distance, destination_type=DType.f32), floats(-slope))
        return layer("Select", layer("LogicalAnd", allowed, unpadded), penalty if slope else floats(0), floats(-65504))

    x = layer("Gather", floats(rng.normal(size=(VOCABULARY, HIDDEN))), ids, 0)
    x = layer("Add", x, layer("Gather", floats(rng.normal(size=(1024, HIDDEN))), positions, 0))
    for n in range(layers):
        past, keys = remember(f"key{n}", project(x, heads, width), width)
        _, values = remember(f"value{n}", project(x, heads, value_width), value_width)
        bias = bias or make_bias(past)
        extra = [floats(0.3), floats(rng.normal(size=(1, heads * repeats, 1, 1)))] if sink else []
        query = project(x, heads * repeats, width)
        mixed = layer("ScaledDotProductAttention", query, keys, values, bias, *extra, name=f"attention{n}")
        merged = layer("Reshape", layer("Transpose", mixed, [0, 2, 1, 3]), [0, 0, -1], special_zero=True)
        x = layer("Tanh", layer("Add", x, linear(merged, heads * repeats * value_width, HIDDEN)))
    letters = np.where((np.arange(VOCABULARY) >= ord("a")) & (np.arange(VOCABULARY) <= ord("z")), 0, -50)
    logits = layer("Add", linear(x, HIDDEN, VOCABULARY, name="head"), floats(letters))
    ports = tuple(Port(value.node.name, value) for value in (ids, mask, positions, beams))
    return Graph(ports, (Port("logits", logits),), sinks=tuple(sinks))


def feed(past, count, beams=(0,), seed=0):
    """The inputs for `count` new tokens after `past` earlier ones, in each of the beams."""
    ids = np.random.default_rng([seed, past]).integers(0, VOCABULARY, (len(beams), count))
    positions = np.tile(np.arange(past, past + count), (len(beams), 1))
    return [ids, np.ones((len(beams), past + count), np.int64), positions, np.array(beams, np.int32)]
