"""What the compiler promises beyond right answers: few kernels, no compile for a new size, compact weights."""

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.graph import Extent

ANY = Extent()
COMPILED = pytest.mark.parametrize("name", ["CPU", "GPU"])
EVERY = pytest.mark.parametrize("name", ["REF", "CPU", "GPU"])
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def weight(*shape):
    return constant("weight", floats(*shape) / shape[0] ** 0.5, DType.f32)


def attention_block():
    x = parameter("x", DType.f32, (ANY, ANY, 32))
    leading = layer("Gather", layer("ShapeOf", x), [0, 1], 0)

    def heads():
        split = layer(
            "Reshape",
            layer("MatMul", x, weight(32, 32)),
            layer("Concat", leading, [-1, 16], axis=0),
            special_zero=False,
        )
        return layer("Transpose", split, [0, 2, 1, 3])

    attended = layer(
        "Transpose", layer("ScaledDotProductAttention", heads(), heads(), heads(), causal=False), [0, 2, 1, 3]
    )
    joined = layer("MatMul", layer("Reshape", attended, [0, 0, 32], special_zero=True), weight(32, 32))
    return model(
        [x], layer("MVN", layer("Add", joined, x), [-1], normalize_variance=True, eps=1e-5, eps_mode="inside_sqrt")
    )


@COMPILED
def test_a_new_length_compiles_nothing(name):
    graph = attention_block()
    executable = device(name).compile(graph)
    executable.run([floats(1, 1, 32)])
    builds, kernels = device(name).backend.builds, len(executable.sources())
    for shape in [(2, 7), (1, 130), (3, 16), (1, 2), (0, 4), (2, 7)]:
        inputs = [floats(*shape, 32)]
        assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs, 1e-4)
    assert (device(name).backend.builds, len(executable.sources())) == (builds, kernels)


def test_a_convolution_takes_its_bias_residual_and_activation_into_one_kernel():
    x = parameter("x", DType.f32, (ANY, 8, ANY, ANY))
    pads = {"strides": (1, 1), "dilations": (1, 1), "pads_begin": (0, 0), "pads_end": (0, 0)}
    biased = layer(
        "Add", layer("Convolution", x, weight(8, 8, 1, 1), name="conv", **pads), weight(1, 8, 1, 1), name="bias"
    )
    graph = model([x], layer("Relu", layer("Add", biased, x, name="residual"), name="relu"))
    (kernel,) = device("CPU").compile(graph).profile([floats(1, 8, 5, 6)])
    assert kernel.layers == ("conv", "bias", "residual", "relu")


def test_a_norm_written_out_in_layers_is_one_kernel():
    x = parameter("x", DType.f32, (ANY, 48))
    mean = layer("ReduceMean", layer("Multiply", x, x), [-1], keep_dims=True)
    graph = model([x], layer("Multiply", layer("Divide", x, layer("Sqrt", mean)), weight(48)))
    assert len(device("CPU").compile(graph).profile([floats(5, 48)])) == 1


@EVERY
def test_declared_rounding_survives_fusion(name):
    x = parameter("x", DType.f32, (3,))
    back = layer("Convert", layer("Convert", x, destination_type=DType.f16), destination_type=DType.f32)
    (y,) = run(name, model([x], layer("Negative", back)), [np.array([2049, 2051, 1e6], np.float32)]).outputs
    assert y.tolist() == [-2048, -2052, -np.inf]


@COMPILED
@pytest.mark.parametrize("dtype", [DType.i8, DType.u4, DType.i4, DType.nf4])
def test_compressed_weights_stay_compressed(name, dtype, monkeypatch):
    x, codes = (
        parameter("x", DType.f32, (ANY, 512)),
        dtype.cast(rng.uniform(-1, 1, (256, 8, 64)) * (1 + 6 * dtype.is_integer)),
    )
    scale = constant("scale", rng.uniform(0.01, 0.02, (256, 8, 1)), DType.f16)
    scaled = layer("Multiply", layer("Convert", constant("codes", codes, dtype), destination_type=DType.f16), scale)
    matrix = layer("Convert", layer("Reshape", scaled, [256, 512], special_zero=False), destination_type=DType.f32)
    graph, inputs = model([x], layer("MatMul", x, matrix, transpose_b=True)), [floats(3, 512)]
    backend, sizes = device(name).backend, []
    allocate, upload = backend.allocate, backend.upload
    monkeypatch.setattr(backend, "allocate", lambda size, *rest: sizes.append(size) or allocate(size, *rest))
    monkeypatch.setattr(backend, "upload", lambda data, *rest: sizes.append(data.nbytes) or upload(data, *rest))
    assert_agree(graph, run(name, graph, inputs).outputs, run("REF", graph, inputs).outputs)
    assert max(sizes) == codes.size * dtype.bits // 8


@COMPILED
def test_a_shape_computed_from_data_is_followed_from_call_to_call(name):
    x = parameter("x", DType.f32, (ANY,))
    count = layer("Convert", layer("ReduceSum", x, [0], keep_dims=True), destination_type=DType.i64)
    executable = device(name).compile(model([x], layer("Slice", x, [0], count, [1])))
    for values, expected in [([1, 0, 1, 0], [1, 0]), ([3, 0, 0, 0], [3, 0, 0]), ([0, 0], []), ([9, 1], [9, 1])]:
        outcome = executable.run([np.array(values, np.float32)])
        assert (outcome.outputs[0].tolist(), outcome.fallback_layers) == (expected, 0)


@EVERY
def test_outputs_share_memory_with_nothing(name):
    x = parameter("x", DType.f32, (2,))
    y = layer("Negative", x)
    executable, given = device(name).compile(model([x], x, y, y, constant("c", [5, 6]))), np.ones(2, np.float32)
    for _ in range(2):
        for output, expected in zip(executable.run([given]).outputs, [[1, 1], [-1, -1], [-1, -1], [5, 6]], strict=True):
            assert output.tolist() == expected
            output[:] = 0


@EVERY
def test_shapes_that_clash_at_run_time_name_the_layer_and_spoil_nothing(name):
    a, b = (parameter(n, DType.f32, (ANY,)) for n in "ab")
    executable = device(name).compile(model([a, b], layer("Add", a, b, name="sum")))
    for right in (3, 1):
        assert executable.run([np.ones(3, np.float32), np.ones(right, np.float32)]).outputs[0].tolist() == [2, 2, 2]
        with pytest.raises(InputError, match=r"'sum'.*\[3\] and \[2\]"):
            executable.run([floats(3), floats(2)])


@EVERY
def test_a_tiny_model_cannot_demand_a_terabyte(name):
    x = parameter("x", DType.f32, (1,))
    with pytest.raises(LimitError, match="'huge'"):
        run(name, model([x], layer("Broadcast", x, [10**6, 10**6], name="huge")), [floats(1)])


@EVERY
def test_a_lower_precision_rounds_between_layers(name):
    x = parameter("x", DType.f32, (2,))
    graph, inputs = model([x], layer("Negative", layer("Multiply", x, x))), [np.array([300, 3], np.float32)]
    assert device(name).compile(graph).run(inputs).outputs[0].tolist() == [-90000, -9]
    assert device(name).compile(graph, "f16").run(inputs).outputs[0].tolist() == [-np.inf, -9]


@EVERY
def test_a_norm_that_is_spelled_out_does_not_overflow_f16(name):
    x = parameter("x", DType.f32, (1, 2))
    mean = layer("ReduceMean", layer("Power", x, constant("two", 2, DType.f32)), [1], keep_dims=True)
    root = layer("Sqrt", layer("Add", mean, constant("epsilon", 1e-5, DType.f32)))
    graph = model([x], layer("Multiply", x, layer("Divide", constant("one", 1, DType.f32), root)))
    (y,) = device(name).compile(graph, "f16").run([np.float32([[1000, 7000]])]).outputs
    np.testing.assert_allclose(y, [[0.2, 1.4]], rtol=1e-6)


@EVERY
@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_row_of_padding_stays_finite_at_a_lower_precision(name, precision):
    x, keep = parameter("x", DType.f32, (2, 2)), parameter("keep", DType.boolean, (2, 2))
    least = constant("least", np.finfo(np.float32).min, DType.f32)
    graph = model([x, keep], layer("SoftMax", layer("Select", keep, x, least), axis=1))
    (y,) = device(name).compile(graph, precision).run([floats(2, 2), np.bool_([[1, 0], [0, 0]])]).outputs
    assert y.tolist() == [[1, 0], [0.5, 0.5]]


def test_a_chain_of_two_thousand_layers_compiles():
    x = y = parameter("x", DType.i64, (ANY,))
    for n in range(2000):
        y = layer("Add" if n % 2 else "BitwiseXor", y, x)
    graph, inputs = model([x], y), [rng.integers(-(2**63), 2**63, 9)]
    assert_agree(graph, run("CPU", graph, inputs).outputs, run("REF", graph, inputs).outputs)


@EVERY
def test_a_compressed_weight_is_scaled_in_f32(name):
    x, scale = parameter("x", DType.f32, (1,)), constant("scale", [1 + 2**-10], DType.f16)
    scaled = layer("Multiply", layer("Convert", constant("codes", [7], DType.u4), destination_type=DType.f16), scale)
    graph = model([x], layer("Multiply", x, layer("Convert", scaled, destination_type=DType.f32)), scaled)
    widened, half = run(name, graph, [np.ones(1, np.float32)]).outputs
    assert (widened[0], half[0]) == (7 + 7 * 2**-10, 7 + 8 * 2**-10)


def test_a_tied_embedding_stays_compressed_under_a_deep_network():
    ids = parameter("ids", DType.i64, (3,))
    codes = layer("Convert", constant("codes", rng.integers(0, 255, (4000, 16)), DType.u8), destination_type=DType.f32)
    table = layer("Multiply", codes, weight(4000, 1))
    for depth in range(28, 36):
        x = layer("Gather", table, ids, 0)
        for _ in range(depth):
            x = layer("Relu", x)
        executable = device("CPU").compile(model([ids], layer("MatMul", x, table, transpose_b=True)))
        assert len(executable.profile([np.arange(3)])) == 2


def test_weights_are_not_decompressed_ahead_of_a_host_step():
    x = parameter("x", DType.f32, (5,))
    rows = layer("Gather", weight(5, 300), layer("Reshape", layer("NonZero", x), [-1], special_zero=False), 0)
    codes = constant("codes", rng.integers(-2, 3, (300, 200)), DType.i8)
    wide = layer("Convert", codes, destination_type=DType.f32, name="wide")
    graph, inputs = model([x], layer("MatMul", rows, wide, name="product")), [floats(5)]
    executable = device("CPU").compile(graph)
    assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs)
    assert [set(time.layers) for time in executable.profile(inputs) if "wide" in time.layers] == [{"wide", "product"}]
