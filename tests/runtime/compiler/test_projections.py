"""Merging linear layers that read one tensor."""

import numpy as np
import pytest

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.elementwise.arithmetic import Add
from twinfer.runtime.ops.linalg.matmul import MatMul
from twinfer.runtime.passes.projections import merge_projections


@pytest.mark.parametrize("transposed", [False, True])
def test_only_alike_layers_merge_and_results_do_not_change(transposed):
    rng, x = np.random.default_rng(0), parameter("x", DType.f32, (Extent(), 5, 8))

    def linear(source, columns, *bias_shape):
        weights = constant("w", rng.integers(-9, 9, (columns, 8) if transposed else (8, columns)), DType.f32)
        product = Value(Node("product", MatMul(transpose_b=transposed), (source, weights)))
        return Value(Node("sum", Add(), (product, constant("b", rng.integers(-9, 9, bias_shape), DType.f32))))

    first = linear(x, 8, 1, 8)
    siblings, odd_biases = [linear(x, 3, 1, 3), linear(x, 6, 1, 6)], [linear(x, 4, 5, 4), linear(x, 4, 1, 1)]
    outputs = [first, *siblings, *odd_biases, linear(first, 2, 2), linear(first, 7, 7)]
    graph = Graph((Port("x", x),), tuple(Port(f"y{n}", value) for n, value in enumerate(outputs)))
    merged, inputs = merge_projections(graph), [rng.integers(-9, 9, (2, 5, 8)).astype(np.float32)]
    assert sum(isinstance(node.op, MatMul) for node in merged.nodes) == 4
    before, after = (ReferenceDevice().compile(each).run(inputs).outputs for each in (graph, merged))
    for expected, actual in zip(before, after, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
