"""The five faults, reported against OpenVINO, that twinfer exists to get right. NumPy gives the expected values."""

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Value

ANY = Extent()
pytestmark = pytest.mark.parametrize("name", ["REF", "CPU", "GPU"])


def checker(name, graph):
    """One executable for every call, so that nothing left by one call can pass for the next one's result."""
    executable = device(name).compile(graph)

    def check(inputs, *expected):
        outcome = executable.run(inputs)
        assert outcome.fallback_layers == 0
        assert_agree(graph, outcome.outputs, [np.asarray(array) for array in expected])

    return check


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_shapeof_gives_every_size_at_its_declared_width(name):
    x = parameter("x", DType.f32, (ANY, 3, ANY))
    old, wide = layer("ShapeOf", x, version=1), layer("ShapeOf", x, output_type=DType.i64)
    narrow = layer("ShapeOf", x, output_type=DType.i32)
    check = checker(name, model([x], old, wide, narrow, layer("Multiply", wide, 2**40 + 1)))
    for shape in [(2, 3, 5), (1, 3, 70_000), (0, 3, 2**20)]:
        sizes = np.array(shape, np.int64)
        check([np.zeros(shape, np.float32)], sizes, sizes, sizes.astype(np.int32), sizes * (2**40 + 1))


@pytest.mark.parametrize("dtype", [DType.i16, DType.u16, DType.u64], ids=str)
def test_shifts_keep_every_bit_of_their_type(name, dtype):
    x, count = parameter("x", dtype, (ANY,)), parameter("count", dtype, (ANY,))
    left = layer("BitwiseLeftShift", x, count)
    graph = model([x, count], left, layer("BitwiseRightShift", x, count), layer("BitwiseRightShift", left, count))
    low, high = dtype.limits
    values = np.array([low, high, high - 2, high // 3, 1], dtype.numpy).repeat(dtype.bits)
    counts = np.tile(np.arange(dtype.bits, dtype=dtype.numpy), 5)
    checker(name, graph)([values, counts], values << counts, values >> counts, values << counts >> counts)


def test_an_op_fused_after_a_resized_convolution_reads_its_other_operand_in_its_own_layout(name):
    x, skip = parameter("x", DType.f32, (1, 3, ANY, ANY)), parameter("skip", DType.f32, (1, 20, ANY, ANY))
    weights, gains = floats(20, 3, 3, 3), floats(1, 20, 1, 1)
    features = layer("Convolution", x, constant("w", weights, DType.f32), pads_begin=(1, 1), pads_end=(1, 1))
    resized = layer(
        "Interpolate",
        features,
        layer("Gather", layer("ShapeOf", skip), [2, 3], 0),
        [2, 3],
        mode="nearest",
        shape_calculation_mode="sizes",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    joined = layer("Multiply", layer("Add", resized, skip), constant("gains", gains, DType.f32))
    check = checker(name, model([x, skip], layer("Relu", joined)))
    for height, width in [(3, 5), (8, 2), (1, 1)]:
        image, other = floats(1, 3, height, width), floats(1, 20, 2 * height, 4 * width)
        framed = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
        convolved = np.einsum(
            "nchwij,ocij->nohw", np.lib.stride_tricks.sliding_window_view(framed, (3, 3), (2, 3)), weights
        )
        check([image, other], np.maximum((convolved.repeat(2, 2).repeat(4, 3) + other) * gains, 0))


def test_empty_tensors_pass_through_gather_reshape_squeeze_and_unsqueeze(name):
    x, indices = parameter("x", DType.f32, (ANY, ANY)), parameter("indices", DType.i64, (ANY,))
    taken = layer("Gather", x, indices, 0)
    lifted = layer("Unsqueeze", taken, [1])
    flat = layer("Reshape", layer("Squeeze", lifted, [1]), [-1], special_zero=False)
    check = checker(name, model([x, indices], taken, lifted, flat))
    for shape, rows in [((4, 3), [3, 0]), ((0, 3), [1, 0]), ((4, 3), []), ((4, 0), [3, 0]), ((0, 0), [])]:
        data = floats(*shape)
        # Rows that do not exist are zeros, and not what the call before left in their memory.
        expected = data[rows] if len(data) else np.zeros((len(rows), shape[1]), np.float32)
        check([data, np.array(rows, np.int64)], expected, expected[:, np.newaxis], expected.reshape(-1))


def test_a_diagonal_may_be_empty(name):
    x, offset = parameter("x", DType.i64, (ANY, ANY)), parameter("offset", DType.i64, ())
    rows, columns = (layer("Gather", layer("ShapeOf", x), axis, 0) for axis in (0, 1))
    length = layer("Maximum", layer("Minimum", rows, layer("Subtract", columns, offset)), 0)
    steps = layer("Range", 0, length, 1, output_type=DType.i64)
    places = layer("Add", layer("Multiply", steps, layer("Add", columns, 1)), offset)
    flat = layer("Reshape", x, [-1], special_zero=False)
    check = checker(name, model([x, offset], layer("Gather", flat, places, 0)))
    for shape, shift in [((3, 5), 1), ((3, 5), 5), ((3, 5), 9), ((0, 4), 0), ((4, 2), 0)]:
        matrix = 2**60 + np.arange(np.prod(shape)).reshape(shape)
        check([matrix, np.array(shift)], matrix.diagonal(shift))


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def complex_product(a, b):
    (ar, ai), (br, bi) = ([layer("Gather", z, [part], -1) for part in (0, 1)] for z in (a, b))
    real = layer("Subtract", layer("Multiply", ar, br), layer("Multiply", ai, bi))
    return layer("Concat", real, layer("Add", layer("Multiply", ar, bi), layer("Multiply", ai, br)), axis=-1)


def test_complex_tensors_keep_their_pair_through_unbind_squeeze_select_narrow_and_type_as(name):
    x, like = parameter("x", DType.f32, (2, 1, ANY, 2)), parameter("like", DType.f64, (1, 2))
    halves = layer("Split", x, 0, num_splits=2).node
    unbound = [layer("Squeeze", Value(halves, port), [0]) for port in (0, 1)]
    squeezed = layer("Squeeze", x, [1])
    selected, narrowed = layer("Gather", squeezed, -1, 1), layer("Slice", squeezed, [1], [3], [1], [1])
    retyped = layer("ConvertLike", narrowed, like)
    check = checker(name, model([x, like], complex_product(*unbound), squeezed, selected, narrowed, retyped))
    for length in (5, 2, 1):  # an axis of 2 looks like the pair, and one of 1 like something to squeeze
        z = floats(2, 1, length, 2).view(np.complex64)[..., 0]
        expected = [z[0] * z[1], z[:, 0], z[:, 0, -1], z[:, 0, 1:3], z[:, 0, 1:3].astype(np.complex128)]
        check([pairs(z), np.zeros((1, 2))], *map(pairs, expected))
