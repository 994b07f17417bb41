"""Quantised convolutions and matrix products, which the CPU computes on bytes."""

from dataclasses import replace

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.passes.int8.lowering import lower_int8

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
    ("low", "padding", "on_bytes"),
    [(0, PADDED, True), (-4, {}, True), (-4, PADDED, True), (-1.51, {}, True), (-1.51, PADDED, False)],
)
def test_a_convolution_with_a_residual(low, padding, on_bytes):
    x = parameter("x", DType.f32, (2, 8, 7, 6))
    levels = quantised(x, low, low + 255 / 32)
    y = layer("Convolution", levels, weights((20, 8, 3, 3), (20, 1, 1, 1)), **padding)
    source = check(x, (2, 8, 7, 6), [y, layer("Add", levels, x)], on_bytes)
    assert ("dpbusd" in source or "pmadd" in source) == (on_bytes and device("CPU").backend.multiplies_bytes)


@pytest.mark.parametrize(
    ("shape", "scales", "on_bytes"),
    [((9, 64), (9, 1), True), ((64, 9), (9,), True), ((64, 9), (), True), ((64, 9), (64, 1), False)],
)
def test_a_matrix_product_after_a_reshape(shape, scales, on_bytes):
    x = parameter("x", DType.f32, (3, 64, 1, 1))
    rows = layer("Reshape", quantised(x, -4, 127 / 32), [3, 64], special_zero=False)
    check(x, (3, 64, 1, 1), [layer("MatMul", rows, weights(shape, scales), transpose_b=shape[1] == 64)], on_bytes)


@pytest.mark.parametrize("window", [{"auto_pad": "same_lower", "strides": (2, 2)}, {"auto_pad": "same_upper"}])
def test_a_grouped_convolution_pads_with_the_code_of_zero(window):
    x = parameter("x", DType.f32, (1, 16, 7, 6))
    w = weights((2, 12, 8, 3, 2), (2, 12, 1, 1, 1))
    check(x, (1, 16, 7, 6), [layer("GroupConvolution", quantised(x, -4, 127 / 32), w, **window)], True)


@pytest.mark.parametrize("low", [0, -4])
def test_a_convolution_with_its_channels_last(low):
    x = parameter("x", DType.f32, (1, 3, 17, 20))
    levels = quantised(layer("Transpose", x, [0, 3, 1, 2]), low, low + 255 / 32)
    y = layer("Add", layer("Convolution", levels, weights((20, 20, 3, 3), (20, 1, 1, 1)), **PADDED), levels)
    check(x, (1, 3, 17, 20), [layer("Transpose", y, [0, 2, 3, 1])], True)


def test_an_image_of_three_channels():
    x = parameter("x", DType.f32, (1, 3, 9, 37))
    w = weights((16, 3, 3, 3), (16, 1, 1, 1))
    check(x, (1, 3, 9, 37), [layer("Convolution", quantised(x, -4, 127 / 32), w, strides=(2, 2), **PADDED)], True)


def test_a_depthwise_convolution_with_levels_for_each_channel():
    x = parameter("x", DType.f32, (1, 5, 9, 20))
    low = (np.arange(20) * -6 / 32 + 0.01).reshape(1, 20, 1, 1)
    levels = quantised(layer("Transpose", x, [0, 3, 1, 2]), low, low + 255 / 32)
    w = weights((20, 1, 1, 3, 3), (20, 1, 1, 1, 1))
    check(x, (1, 5, 9, 20), [layer("GroupConvolution", levels, w, **PADDED)], True)


def test_bytes_pass_through_splits_pools_and_joins():
    x = parameter("x", DType.f32, (1, 5, 6, 72))
    levels = quantised(layer("Transpose", x, [0, 3, 1, 2]), -4, 127 / 32)
    first, second = layer("VariadicSplit", levels, 1, [68, 4], output_count=2).node.outputs
    pooled = layer("MaxPool", first, kernel=(3, 3), **PADDED)
    summed = quantised(layer("Add", layer("Swish", second), floats(0.003)), -4, 127 / 32)
    joined = layer("Concat", second, pooled, summed, axis=1)
    y = layer("Add", layer("Convolution", joined, weights((8, 76, 1, 1), (8, 1, 1, 1))), floats(np.ones((1, 8, 1, 1))))
    check(x, (1, 5, 6, 72), [y, pooled], True)
    lowered = lower_int8(model([x], y))
    assert len(lowered.outputs) == 2  # only the input can bring a NaN
    assert {node.dtypes[0] for node in lowered.nodes if node.op.type_name in ("MaxPool", "Concat")} == {DType.u8}


def test_an_f16_model_whose_weights_are_fake_quantised():
    """Its levels and its sums are exact in f16, so leaving out the roundings changes nothing."""

    def halves(*values):
        return [constant("limit", value, DType.f16) for value in values]

    x = parameter("x", DType.f16, (1, 16, 4, 5))
    rng, tops = np.random.default_rng(0), 127 / 2.0 ** np.arange(16).reshape(16, 1, 1, 1).clip(3, 6)

    def fake_weights(*shape):
        codes = constant("codes", rng.integers(124, 131, shape), DType.u8)
        return layer(
            "FakeQuantize",
            layer("Convert", codes, destination_type=DType.f16),
            *halves(0, 254, -tops, tops),
            levels=255,
        )

    levels = layer("FakeQuantize", layer("Relu", x), *halves(0, 255 / 4, 0, 255 / 4), levels=256)
    dense = layer("Convolution", levels, fake_weights(16, 16, 1, 1))
    grouped = layer("Reshape", fake_weights(16, 1, 3, 3), [16, 1, 1, 3, 3], special_zero=False)
    graph = model([x], dense, layer("GroupConvolution", levels, grouped, **PADDED))
    assert not any(node.op.type_name == "FakeQuantize" for node in lower_int8(graph).nodes)
    inputs = [(rng.integers(-9, 20, (1, 16, 4, 5)) / 4 + 0.06).astype(np.float16)]
    for actual, expected in zip(run("CPU", graph, inputs).outputs, run("REF", graph, inputs).outputs, strict=True):
        np.testing.assert_array_equal(actual, expected)


def two_layers(x, between):
    first = layer("MatMul", quantised(x, -4, 127 / 32), weights((64, 64), (64,)))
    return model([x], layer("MatMul", quantised(layer(between, first), 0, 255 / 8), weights((64, 9), (9,))))


@pytest.mark.parametrize(("between", "watched"), [("Relu", 1), ("Swish", 1), ("Sqrt", 2)])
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
