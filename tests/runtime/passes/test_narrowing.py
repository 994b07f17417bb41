"""Storing a decoder's widened weights in 16 bits."""

import numpy as np
import pytest
from building import layer
from running import run

from twinfer.runtime.boundary import Constant, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Port
from twinfer.runtime.passes.narrowing import narrow_weights

rng = np.random.default_rng(0)


def decoder(weights):
    x = parameter("x", DType.f32, (1, 256))
    y = layer("MatMul", x, constant("w", weights, DType.f32), transpose_b=True)
    past = layer("ReadValue", y, variable_id="v", variable_type=DType.f32, variable_shape=(1, len(weights)))
    total = layer("Add", past, y)
    return Graph((Port("x", x),), (Port("y", total),), (layer("Assign", total, variable_id="v").node,))


def widened(dtype):
    return dtype.cast(rng.standard_normal((512, 256)) * 10.0 ** rng.integers(-7, 2, (512, 256))).astype(np.float32)


def list_weight_types(graph):
    return [node.op.element_type for node in narrow_weights(graph).nodes if isinstance(node.op, Constant)]


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16])
def test_widened_weights_are_narrowed_and_give_the_same_bits(dtype, monkeypatch):
    weights, inputs = widened(dtype), [rng.standard_normal((1, 256), np.float32)]
    assert list_weight_types(decoder(weights)) == [dtype]
    (narrow,) = run("CPU", decoder(weights), inputs).outputs
    monkeypatch.setenv("TWINFER_SKIP_PASSES", "narrow")
    np.testing.assert_array_equal(narrow, run("CPU", decoder(weights), inputs).outputs[0])


@pytest.mark.parametrize("last", [1 + 2**-12, 65537, 1e-9, np.nan])
def test_one_value_that_needs_more_bits_keeps_the_weights_wide(last):
    weights = widened(DType.f16)
    weights[-1, -1] = last
    assert list_weight_types(decoder(weights)) == [DType.f32]
