"""Examples that take tensors."""

import numpy as np

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Value
from twinfer.service.examples.building import build_graph, build_layer


def shift() -> Graph:
    """Build a model of 64-bit shifts and shapes, which a device that narrows integers gets wrong."""
    x, bits = (parameter(name, DType.u64, (Extent(),)) for name in ("x", "bits"))
    return build_graph(
        [x, bits], [build_layer("shifted", "BitwiseLeftShift", x, bits), build_layer("shape", "ShapeOf", x)]
    )


def convnet() -> Graph:
    """Build a classifier of images of any size, with seeded weights."""
    rng = np.random.default_rng(0)

    def weights(name: str, *shape: int) -> Value:
        return constant(name, rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), DType.f32)

    image = x = parameter("image", DType.f32, (Extent(), 3, Extent(), Extent()))
    for n, (before, after) in enumerate([(3, 16), (16, 32)]):
        window = {"strides": (2, 2), "dilations": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1)}
        x = build_layer(f"conv{n}", "Convolution", x, weights(f"conv{n}.weight", after, before, 3, 3), **window)
        x = build_layer(f"relu{n}", "Relu", x)
    pooled = build_layer("pool", "ReduceMean", x, constant("pool.axes", [2, 3]))
    return build_graph(
        [image], [build_layer("logits", "MatMul", pooled, weights("logits.weight", 10, 32), transpose_b=True)]
    )


def running_sum() -> Graph:
    """Build a model with state, in which the calls of one sequence add up."""
    x = parameter("x", DType.i64, (1,))
    variable = {"variable_id": "total", "variable_type": DType.i64, "variable_shape": (1,)}
    total = build_layer("total", "Add", build_layer("before", "ReadValue", constant("zero", [0]), **variable), x)
    return build_graph([x], [total], build_layer("keep", "Assign", total, variable_id="total"))
