"""Arithmetic on sizes wraps at its declared width, whether the host follows it or a kernel computes it."""

import random

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent

DEVICES = ["CPU", "GPU"]
INTEGERS = [DType.i8, DType.u8, DType.i16, DType.u16, DType.i32, DType.u32, DType.i64, DType.u64]
SIZE_TYPES = [DType.i32, DType.i64]
DIVISIONS = ["Divide", "FloorMod", "Mod"]


def literal(value, dtype):
    return constant(f"literal{value}", np.array([value % 2**64], np.uint64).astype(dtype.numpy), dtype)


def convert(x, dtype):
    return layer("Convert", x, destination_type=dtype)


def use_as_size(value):
    """Return the value, its low digits as the length of a Range, and that length as data again."""
    low = convert(layer("FloorMod", value, literal(11, value.dtype)), DType.i64)
    counted = layer("Range", 0, layer("Squeeze", low), 1, output_type=DType.i64)
    return value, counted, layer("ShapeOf", counted)


def assert_like_reference(name, graph, calls):
    compiled, reference = device(name).compile(graph), device("REF").compile(graph)
    for inputs in calls:
        assert_agree(graph, compiled.run(inputs).outputs, reference.run(inputs).outputs)


def vectors(*lengths):
    return [[np.arange(n, dtype=np.float32)] for n in lengths]


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("lengths", [(1, 2, 9, 10, 12), (12, 10, 1)])
def test_a_slice_starts_where_the_wrapped_product_says(name, lengths):
    x = parameter("x", DType.f32, (Extent(),))
    product = layer("Multiply", layer("ShapeOf", x, output_type=DType.i32), literal(1_500_000_001, DType.i32))
    start = layer("FloorMod", product, literal(7, DType.i32))
    compiled = device(name).compile(model([x], layer("Slice", x, convert(start, DType.i64), [1000], [1])))
    for inputs, length in zip(vectors(*lengths), lengths, strict=True):
        wrapped = (length * 1_500_000_001 + 2**31) % 2**32 - 2**31
        assert compiled.run(inputs).outputs[0].tolist() == list(range(wrapped % 7, length))


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_integer_type_wraps(name, dtype):
    x = parameter("x", DType.f32, (Extent(),))
    length = convert(layer("ShapeOf", x), dtype)
    value = layer("Subtract", layer("Multiply", length, literal(2 ** (dtype.bits - 3) + 1, dtype)), literal(3, dtype))
    assert_like_reference(name, model([x], *use_as_size(value)), vectors(1, 3, 5, 9, 300, 70_000))


@pytest.mark.parametrize("name", DEVICES)
def test_the_shape_of_a_long_empty_tensor_and_its_product_wrap(name):
    x = parameter("x", DType.u8, (Extent(), Extent(), Extent()))
    sizes = layer("Gather", layer("ShapeOf", x, output_type=DType.i32), [1, 2], 0)
    values = layer("Gather", sizes, [0], 0), layer("ReduceProd", sizes, [0], keep_dims=True)
    graph = model([x], *(output for value in values for output in use_as_size(value)))
    shapes = (0, 5, 3), (0, 70_000, 70_000), (0, 2**31 + 5, 3), (0, 2**32 + 1, 2), (0, 6, 2)
    assert_like_reference(name, graph, [[np.empty(shape, np.uint8)] for shape in shapes])


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("dtype", SIZE_TYPES)
def test_an_input_that_becomes_a_size_wraps(name, dtype):
    n = parameter("n", dtype, (1,))
    graph = model([n], *use_as_size(layer("Add", layer("Multiply", n, n), n)))
    least, greatest = dtype.limits
    assert_like_reference(name, graph, [[np.array([v], dtype.numpy)] for v in (3, greatest - 4, least, -7, 2**30 + 1)])


def test_reported_shapes_do_not_assume_that_nothing_wraps():
    x = parameter("x", DType.f32, (Extent(),))
    length = layer("Add", layer("ShapeOf", x, output_type=DType.i32), literal(1, DType.i32))
    huge = layer("Multiply", length, literal(2**30, DType.i32))
    clipped = layer("Maximum", layer("Minimum", huge, literal(5, DType.i32)), literal(2, DType.i32))
    y = layer("Broadcast", constant("one", 1, DType.f32), clipped)
    graph = model([x], y)
    assert [run("CPU", graph, inputs).outputs[0].shape for inputs in vectors(4, 1)] == [(5,), (2,)]
    assert not isinstance(infer(graph).shape(y)[0], int)


def test_lengths_that_do_not_wrap_share_one_program():
    x = parameter("x", DType.f32, (Extent(), Extent()))
    count = layer("ReduceProd", layer("ShapeOf", x, output_type=DType.i32), [0], keep_dims=True)
    compiled = device("CPU").compile(model([x], layer("Relu", layer("Reshape", x, count, special_zero=False))))
    compiled.run([np.ones((2, 3), np.float32)])
    sources = compiled.sources()
    assert compiled.run([np.ones((50, 7), np.float32)]).outputs[0].shape == (350,)
    assert compiled.sources() == sources


def draw_arithmetic(rng, leaves, dtype, depth):
    if not depth:
        number = rng.choice([rng.getrandbits(dtype.bits), 2 ** (dtype.bits - 2), rng.randint(-3, 9)])
        return convert(rng.choice(leaves), dtype) if rng.random() < 0.6 else literal(number, dtype)
    kind = rng.choice(
        ["Add", "Subtract", "Multiply", "Multiply", "Minimum", "Maximum", "Select", "Convert", *DIVISIONS]
    )
    if kind == "Convert":
        return convert(draw_arithmetic(rng, leaves, rng.choice(INTEGERS + SIZE_TYPES), depth - 1), dtype)
    a, b = (draw_arithmetic(rng, leaves, dtype, depth - 1) for _ in range(2))
    if kind == "Select":
        return layer("Select", layer(rng.choice(["Less", "Equal", "GreaterEqual"]), a, b), a, literal(4, dtype))
    return layer(kind, a, rng.choice([b, literal(rng.randint(2, 9), dtype)]) if kind in DIVISIONS else b)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        *(("CPU", seed) for seed in range(6)),
        *(pytest.param(name, seed, marks=pytest.mark.sweep) for name in DEVICES for seed in range(6, 40)),
    ],
)
def test_random_size_arithmetic(name, seed):
    rng = random.Random(seed)
    x = parameter("x", DType.u8, (Extent(), Extent()))
    leaves = [layer("Gather", layer("ShapeOf", x, output_type=t), [axis], 0) for axis in (0, 1) for t in SIZE_TYPES]
    values = [draw_arithmetic(rng, leaves, rng.choice(SIZE_TYPES), 3) for _ in range(4)]
    graph = model([x], *(output for value in values for output in use_as_size(value)))
    shapes = (1, 1), (3, 2), (70_001, 5), (2, 300), (0, 2**31 + 3), (4, 7)
    assert_like_reference(name, graph, [[np.zeros(shape, np.uint8)] for shape in shapes])
