"""The CPU's templates other than the GEMM, at the sizes where they change course."""

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices.native import cpu_device
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent

FREE = Extent()


def normal(*shape, scale=1.0):
    return np.random.default_rng(sum(shape)).normal(0, scale, shape).astype(np.float32)


def learned(*shape):
    return constant("weights", normal(*shape, scale=shape[-1] ** -0.5), DType.f32)


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setenv("TWINFER_BOUNDS_CHECK", "1")
    return cpu_device(threads=3)


def check(executable, graph, *inputs):
    assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs)


def convolve(shape, weights, kind="GroupConvolution", **window):
    """The transposes keep the channels last, as they are between the layers of a network."""
    x = parameter("x", DType.f32, shape)
    y = layer(kind, layer("Transpose", x, [0, 3, 1, 2]), weights, **window)
    return model([x], layer("Transpose", layer("Relu", y), [0, 2, 3, 1]))


@pytest.mark.parametrize(
    ("channels", "side", "window"),
    [
        pytest.param(19, 3, {"pads_begin": (1, 1), "pads_end": (1, 1)}, marks=pytest.mark.sweep),
        pytest.param(5, 3, {"auto_pad": "same_upper", "strides": (2, 2)}, marks=pytest.mark.sweep),
        (19, 2, {"pads_begin": (0, 5), "pads_end": (2, 4), "dilations": (1, 2)}),
        pytest.param(304, 3, {"pads_begin": (2, 2), "pads_end": (2, 2), "strides": (1, 2)}, marks=pytest.mark.sweep),
    ],
)
def test_a_depthwise_convolution_of_any_size_is_one_kernel(cpu, channels, side, window):
    graph = convolve((FREE, FREE, FREE, channels), learned(channels, 1, 1, side, side), **window)
    executable = cpu.compile(graph)
    for height, width in ((3, 30), (1, 1), (2, 6), (4, 7), (5, 13), (2, 14), (3, 15)):
        check(executable, graph, normal(2, height, width, channels))
    assert len(executable.sources()) == 1


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((20, 3, 2, 3), {"pads_begin": (1, 1), "pads_end": (1, 1), "strides": (1, 2)}),
        pytest.param((72, 5, 1, 1), {}, marks=pytest.mark.sweep),
        pytest.param((130, 9, 1, 1), {"strides": (2, 2)}, marks=pytest.mark.sweep),
        pytest.param((7, 2, 3, 7), {"auto_pad": "same_lower", "dilations": (2, 2)}, marks=pytest.mark.sweep),
    ],
)
def test_a_convolution_with_few_weights_is_one_stage(cpu, shape, window):
    graph = convolve((FREE, FREE, FREE, shape[1]), learned(*shape), "Convolution", **window)
    executable = cpu.compile(graph)
    for height, width in ((3, 90), (1, 1), (2, 13), (3, 28), (40, 29)):
        check(executable, graph, normal(2, height, width, shape[1]))
    assert "".join(executable.sources().values()).count("define") == 1


def test_padding_times_an_infinite_weight_is_nan():
    weights = normal(16, 1, 1, 3, 3)
    weights[3, 0, 0, 0, 0] = np.inf
    graph = convolve((1, 3, 10, 16), constant("weights", weights, DType.f32), pads_begin=(1, 1), pads_end=(1, 1))
    x = normal(1, 3, 10, 16)
    assert np.isnan(run("REF", graph, [x]).outputs[0][0, 0, :, 3]).all()
    check(cpu_device().compile(graph), graph, x)


@pytest.mark.parametrize(
    ("kind", "gates", "size", "attributes"),
    [
        ("LSTM", 4, 200, {}),
        ("GRU", 3, 150, {}),
        ("RNN", 1, 1, {}),
        pytest.param("GRU", 3, 170, {"linear_before_reset": True}, marks=pytest.mark.sweep),
        pytest.param("RNN", 1, 300, {"clip": 0.5}, marks=pytest.mark.sweep),
    ],
)
def test_a_sequence_is_the_same_few_kernels_at_any_length_and_batch(cpu, kind, gates, size, attributes):
    x, lengths = parameter("x", DType.f32, (FREE, FREE, 3)), parameter("lengths", DType.i32, (FREE,))
    state = parameter("state", DType.f32, (FREE, 2, size))
    biases = (gates + ("linear_before_reset" in attributes)) * size
    weights = learned(2, gates * size, 3), learned(2, gates * size, size), learned(2, biases)
    states = [state] * (1 + (kind == "LSTM"))
    y = layer(
        f"{kind}Sequence", x, *states, lengths, *weights, hidden_size=size, direction="bidirectional", **attributes
    )
    graph = model([x, state, lengths], *y.node.outputs)
    executable, launches = cpu.compile(graph), []
    for batch, steps in ((19, 4), (1, 30), (2, 1), (2, 0)):
        inputs = normal(batch, steps, 3), normal(batch, 2, size), (steps - np.arange(batch, dtype=np.int32) % 6)
        check(executable, graph, *inputs)
        launches.append(len(executable.profile(inputs)))
    assert launches[0] == launches[1] == launches[2]


@pytest.mark.parametrize(("dtype", "planes"), [(DType.f32, 3), (DType.u8, 2), (DType.i64, 4)])
def test_planes_are_interleaved(cpu, dtype, planes):
    x = parameter("x", dtype, (2, planes, FREE))
    graph = model([x], layer("Transpose", x, [0, 2, 1]))
    executable = cpu.compile(graph)
    for length in (5000, 1, 16, 21):
        check(executable, graph, dtype.cast(abs(normal(2, planes, length, scale=50))))
    assert "gather" not in "".join(executable.sources().values())


@pytest.mark.parametrize("dtype", [DType.f32, DType.u8])
def test_pieces_of_the_last_axis_are_joined(cpu, dtype):
    widths = 70, 1, 16, 5
    pieces = [parameter(f"x{width}", dtype, (3, width)) for width in widths]
    graph = model(pieces, layer("Concat", *pieces, axis=1))
    check(cpu.compile(graph), graph, *(dtype.cast(abs(normal(3, width, scale=50))) for width in widths))
