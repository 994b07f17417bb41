"""`@f16` and `@bf16` blur a model's values, and must not ruin them."""

import re

import numpy as np
import pytest
from building import layer, model
from running import device

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType

pytestmark = pytest.mark.parametrize("precision", ["f16", "bf16"])
EVERY = pytest.mark.parametrize("name", ["REF", "CPU", "GPU"])
LEAST = float(np.finfo(np.float32).min)
rng = np.random.default_rng(0)


def f32(values):
    return constant("constant", values, DType.f32)


def widen(x):
    return layer("Convert", x, destination_type=DType.f32)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def assert_only_blurred(name, precision, graph, *inputs):
    exact = device("REF").compile(graph).run(inputs).outputs
    for actual, expected in zip(device(name).compile(graph, precision).run(inputs).outputs, exact, strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, rtol=0.03, atol=0.03)


def mask_by_select(scores, keep, huge):
    return layer("Select", keep, scores, f32(huge))


def mask_by_product(scores, keep, huge):
    return layer("Add", scores, layer("Multiply", layer("Subtract", f32(1), widen(keep)), f32(huge)))


def mask_by_table(scores, keep, huge):
    causal = layer("Broadcast", f32(np.triu(np.full((12, 12), huge), 0)), layer("ShapeOf", scores))
    return layer("Add", scores, layer("Select", keep, causal, f32(huge)))


def mask_with_floor(scores, keep, huge):
    return layer("Maximum", mask_by_product(scores, keep, huge), f32(LEAST))


@pytest.mark.parametrize("huge", [-1e4, -1e5, -1e9, -1e30, LEAST])
@pytest.mark.parametrize("mask", [mask_by_select, mask_by_product, mask_by_table, mask_with_floor])
def test_a_mask_of_any_size_gives_no_NaN(precision, mask, huge):
    x, keep = parameter("x", DType.f32, (12, 12)), parameter("keep", DType.boolean, (12, 12))
    graph = model([x, keep], layer("SoftMax", mask(layer("MatMul", x, x), keep, huge), axis=1))
    flags = np.arange(12) < np.arange(12)[:, None]  # the first row is all padding
    assert_only_blurred("REF", precision, graph, floats(12, 12) / 3, flags)


@EVERY
def test_a_mask_that_is_an_input_gives_no_NaN(precision, name):
    x, mask = parameter("x", DType.f32, (1, 4, 8)), parameter("mask", DType.f32, (1, 4, 4))
    spelled_out = layer("SoftMax", layer("Add", layer("MatMul", x, x, transpose_b=True), mask), axis=2)
    graph = model([x, mask], spelled_out, layer("ScaledDotProductAttention", x, x, x, mask, causal=False))
    hidden = np.triu(np.full((1, 4, 4), -1e9, np.float32))
    (y, z) = device(name).compile(graph, precision).run([floats(1, 4, 8), hidden]).outputs
    assert np.isfinite(z).all()
    np.testing.assert_allclose(y.sum(-1), 1, rtol=1e-5)


@pytest.mark.parametrize("epsilon", [1e-6, 1e-9, 1e-12, 1e-30])
@pytest.mark.parametrize("guard", ["Add", "Maximum", "Clamp"])
def test_a_tiny_epsilon_still_keeps_a_divisor_from_zero(precision, guard, epsilon):
    x = parameter("x", DType.f32, (2, 80))
    total = layer("ReduceSum", layer("Abs", x), [1], keep_dims=True)
    guarded = layer(guard, total, min=epsilon, max=1e38) if guard == "Clamp" else layer(guard, total, f32(epsilon))
    inverse = layer("Power", guarded, f32(-1))
    graph = model([x], layer("Divide", x, guarded), layer("Multiply", x, inverse), layer("Log", guarded))
    assert_only_blurred("REF", precision, graph, floats(2, 80) * np.float32([[0], [1]]))


@EVERY
@pytest.mark.parametrize("spelling", ["Multiply", "MatMul"])
def test_rotary_angles_are_right_at_late_positions(precision, name, spelling):
    positions = parameter("positions", DType.i64, (1, 5))
    angles = layer(spelling, f32(1e4 ** -np.linspace(0, 1, 128)[:, None]), widen(positions))
    both = layer("Concat", *[layer("Transpose", angles, [1, 0])] * 2, axis=1)
    graph = model([positions], layer("Sin", both), layer("Cos", both))
    assert_only_blurred(name, precision, graph, np.array([[1, 257, 2049, 4099, 70001]]))


def test_a_timestep_given_as_a_float_keeps_its_angle(precision):
    t = parameter("t", DType.f32, (3, 1))
    graph = model([t], layer("Cos", layer("Multiply", t, f32(1e4 ** -np.linspace(0, 1, 160)))))
    assert_only_blurred("REF", precision, graph, np.float32([[999], [2049], [30001]]))


def test_positions_that_pass_through_floats_stay_distinct(precision):
    ones = parameter("mask", DType.i64, (3000,))
    counted = layer("Subtract", layer("CumSum", widen(ones), 0), f32(1))
    graph = model([ones], layer("Convert", counted, destination_type=DType.i64))
    (y,) = device("REF").compile(graph, precision).run([np.ones(3000, np.int64)]).outputs
    assert y.tolist() == list(range(3000))


def test_weights_and_activations_are_still_rounded(precision):
    x, weights, given = parameter("x", DType.f32, (4, 32)), floats(32, 32), floats(4, 32)
    graph = model([x], layer("MatMul", x, f32(weights)))
    (y,) = device("REF").compile(graph, precision).run([given]).outputs
    rounded = [DType[precision].cast(each).astype(np.float64) for each in (given, weights)]
    np.testing.assert_allclose(y, rounded[0] @ rounded[1], rtol=1e-6)


def test_a_bias_that_is_only_noise_is_no_epsilon(precision):
    x, values = parameter("x", DType.f32, (4, 80)), floats(4, 80)
    graph = model([x], layer("ReLU", layer("Add", layer("Multiply", x, f32(0.3)), f32(floats(80) * 1e-5))))
    (y,) = device("REF").compile(graph, precision).run([values]).outputs
    np.testing.assert_array_equal(y, DType[precision].cast(y).astype(np.float32))


def test_both_products_of_a_sum_are_stored_narrow(precision):
    x = parameter("x", DType.f32, (4, 64))
    sides = (layer("Add", layer("MatMul", x, f32(floats(64, 80) / 9)), f32(floats(80))) for _ in range(2))
    graph = model([x], layer("Add", *sides))
    assert_only_blurred("CPU", precision, graph, floats(4, 64))
    executable = device("CPU").compile(graph, precision)
    executable.run([floats(4, 64)])
    stores_halves = [bool(re.search(r"store(\.v\d+i16| <\d+ x i16>)", text)) for text in executable.sources().values()]
    assert stores_halves.count(True) == 2  # the input, and the product that is not fused with the sum


def test_a_quantised_model_keeps_its_bytes_and_rounds_only_for_its_float_products(precision):
    x, ends = parameter("x", DType.f32, (4, 64)), [f32(end) for end in (-4, 3.9, -4, 3.9)]
    codes = widen(constant("codes", rng.integers(-127, 128, (64, 80)), DType.i8))
    y = layer("MatMul", layer("FakeQuantize", x, *ends, levels=256), layer("Multiply", codes, f32(0.003)))
    weights = floats(80, 8)
    graph, inputs = model([x], y, layer("MatMul", y, f32(weights))), [floats(4, 64)]
    if not device("CPU").backend.multiplies_bytes:
        pytest.skip("this processor multiplies no bytes")
    of_bytes, of_floats = device("CPU").compile(graph, precision).run(inputs).outputs
    np.testing.assert_array_equal(of_bytes, device("CPU").compile(graph).run(inputs).outputs[0])
    left, right = (DType[precision].cast(v).astype(float) for v in (of_bytes, weights))
    np.testing.assert_allclose(of_floats, left @ right, atol=1e-4)


def test_a_recurrence_with_narrow_weights(precision):
    x, state = parameter("x", DType.f32, (5, 3, 8)), f32(np.zeros((5, 1, 20)))
    weights = (f32(floats(1, 80, *size) / 3) for size in [(8,), (20,), ()])
    y = layer("LSTMSequence", x, state, state, [3] * 5, *weights, hidden_size=20, direction="forward")
    assert_only_blurred("CPU", precision, model([x], y), floats(5, 3, 8))
