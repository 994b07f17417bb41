"""Small models to try the server on. They are built here, so the project ships no model files."""

from collections.abc import Callable
from typing import Any

import numpy as np

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.registry import newest
from twinfer.service.models.folders import XML, find_versions
from twinfer.service.models.store import ModelStore


def _layer(name: str, type_name: str, *inputs: Value, **attributes: Any) -> Value:
    return Value(Node(name, newest(type_name)(**attributes), inputs))


def _graph(inputs: list[Value], outputs: list[Value], *sinks: Value) -> Graph:
    ports = (tuple(Port(value.node.name, value) for value in values) for values in (inputs, outputs))
    return Graph(next(ports), next(ports), tuple(sink.node for sink in sinks))


def shift() -> Graph:
    """Build a model of 64-bit shifts and shapes, which a device that narrows integers gets wrong."""
    x, bits = (parameter(name, DType.u64, (Extent(),)) for name in ("x", "bits"))
    return _graph([x, bits], [_layer("shifted", "BitwiseLeftShift", x, bits), _layer("shape", "ShapeOf", x)])


def convnet() -> Graph:
    """Build a classifier of images of any size, with seeded weights."""
    rng = np.random.default_rng(0)

    def weights(name: str, *shape: int) -> Value:
        return constant(name, rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), DType.f32)

    image = x = parameter("image", DType.f32, (Extent(), 3, Extent(), Extent()))
    for n, (before, after) in enumerate([(3, 16), (16, 32)]):
        window = {"strides": (2, 2), "dilations": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1)}
        x = _layer(f"conv{n}", "Convolution", x, weights(f"conv{n}.weight", after, before, 3, 3), **window)
        x = _layer(f"relu{n}", "Relu", x)
    pooled = _layer("pool", "ReduceMean", x, constant("pool.axes", [2, 3]))
    return _graph([image], [_layer("logits", "MatMul", pooled, weights("logits.weight", 10, 32), transpose_b=True)])


def running_sum() -> Graph:
    """Build a model with state, in which the calls of one sequence add up."""
    x = parameter("x", DType.i64, (1,))
    variable = {"variable_id": "total", "variable_type": DType.i64, "variable_shape": (1,)}
    total = _layer("total", "Add", _layer("before", "ReadValue", constant("zero", [0]), **variable), x)
    return _graph([x], [total], _layer("keep", "Assign", total, variable_id="total"))


EXAMPLES: dict[str, Callable[[], Graph]] = {"shift": shift, "convnet": convnet, "running-sum": running_sum}


def add_examples(store: ModelStore) -> None:
    for name, build in EXAMPLES.items():
        if not find_versions(store.folder(name)):
            with store.staged() as folder:
                write_model(build(), folder / XML)
                store.commit(name, folder)
