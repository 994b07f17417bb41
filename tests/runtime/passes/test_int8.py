"""Quantised convolutions and matrix products, which the CPU computes on bytes."""

from dataclasses import replace

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.passes.int8 import lower_int8

PADDED = {"pads_begin": (1, 1), "pads_end": (1, 1)}


def floats(values):
    return constant("floats", values, DType.f32)


def quantised(x, low, high):
    return layer("FakeQuantize", x, *map(floats, (low, high, low, high)), levels=256)


def weights(shape, scale_shape):
    rng = np.random.default_rng(1)
    codes = layer("Convert", constant("codes", rng.integers(-127, 128, shape), DType.i8), destination_type=DType.f32)
    return layer("Multiply", codes, floats(rng.uniform(0.01, 0.02, scale_shape)))


def check(x, shape, outputs, on_bytes):
    """Inputs are well away from the ties between levels, so the devices must agree as closely as on floats."""
    graph = model([x], *outputs)
    inputs = [(np.random.default_rng(0).integers(-140, 270, shape) / 32 + 0.004).astype(np.float32)]
    assert (lower_int8(graph) is not graph) == on_bytes
    executable = device("CPU").compile(graph)
    assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs)
    return "".join(executable.sources().values())


@pytest.mark.parametrize(
    ("low", "padding", "on_bytes"), [(0, PADDED, True), (-4, {}, True), (-4, PADDED, False), (-1.5, {}, True)]
)
def test_a_convolution_with_a_residual(low, padding, on_bytes):
    x = parameter("x", DType.f32, (2, 8, 7, 6))
    levels = quantised(x, low, low + 255 / 32)
    y = layer("Convolution", levels, weights((20, 8, 3, 3), (20, 1, 1, 1)), **padding)
    source = check(x, (2, 8, 7, 6), [y, layer("Add", levels, x)], on_bytes)
    assert ("vpdpbusd" in source or "pmadd" in source) == (on_bytes and device("CPU").backend.multiplies_bytes)


@pytest.mark.parametrize(
    ("shape", "scales", "on_bytes"),
    [((9, 64), (9, 1), True), ((64, 9), (9,), True), ((64, 9), (), True), ((64, 9), (64, 1), False)],
)
def test_a_matrix_product_after_a_reshape(shape, scales, on_bytes):
    x = parameter("x", DType.f32, (3, 64, 1, 1))
    rows = layer("Reshape", quantised(x, -4, 127 / 32), [3, 64], special_zero=False)
    check(x, (3, 64, 1, 1), [layer("MatMul", rows, weights(shape, scales), transpose_b=shape[1] == 64)], on_bytes)


def two_layers(x, between):
    first = layer("MatMul", quantised(x, -4, 127 / 32), weights((64, 64), (64,)))
    return model([x], layer("MatMul", quantised(layer(between, first), 0, 255 / 8), weights((64, 9), (9,))))


@pytest.mark.parametrize(("between", "watched"), [("Relu", 1), ("Sqrt", 2)])
def test_a_nan_reaches_the_outputs_that_it_should(between, watched):
    graph = two_layers(parameter("x", DType.f32, (3, 64)), between)
    assert len(lower_int8(graph).outputs) == 1 + watched
    executable, values = device("CPU").compile(graph), np.zeros((3, 64), np.float32)
    for spoilt in (0, np.inf, np.nan, 0):  # infinity gives negative sums, whose roots are NaN
        values[1, 5] = spoilt
        (actual,), (expected,) = executable.run([values]).outputs, run("REF", graph, [values]).outputs
        assert np.isnan(expected[1]).all() == (np.isnan(spoilt) or (spoilt > 0 and between == "Sqrt"))
        assert_agree(graph, [actual], [expected])


def test_a_call_that_is_run_again_in_floats_changes_the_state_once():
    x = parameter("x", DType.f32, (1, 64))
    variable = {"variable_id": "calls", "variable_type": DType.i64, "variable_shape": (1,)}
    calls = layer("Add", layer("ReadValue", constant("zero", [0]), **variable), 1)
    graph = model([x], two_layers(x, "Relu").outputs[0].value, calls)
    graph = replace(graph, sinks=(layer("Assign", calls, variable_id="calls").node,))
    executable, state = device("CPU").compile(graph), {}
    outputs = [executable.run([np.full((1, 64), n, np.float32)], state).outputs for n in (1, np.nan, 1)]
    assert [(np.isnan(y).all(), count.item()) for y, count in outputs] == [(False, 1), (True, 2), (False, 3)]
