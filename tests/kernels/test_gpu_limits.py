"""GPUs that lack doubles, or take few arguments, as Intel's do. The device at hand is opened as if it were one."""

import itertools

import numpy as np
import pytest
from building import layer, model
from gpus import TIGER_LAKE, SourceOnlyBackend, as_device, list_cases, open_altered
from hand_kernels import SIZE, A, B, C, assert_close, at, computed, counters, dot, launch, mapped, normal, run
from running import run as run_graph

from twinfer.kernels.backend import MissingFeatureError
from twinfer.kernels.gpu import tiles
from twinfer.kernels.gpu.opencl.discovery import find_devices
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, F64, I32, I64, U64, symbol
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.rewrite import load
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import UnsupportedError
from twinfer.runtime.executor.partitioning import has_type
from twinfer.runtime.graph import Extent
from twinfer.runtime.ops.registry import definitions

pytestmark = pytest.mark.skipif(not find_devices(), reason="no OpenCL device")
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def backend():
    return open_altered(has_f64=False, parameter_bytes=64)


def count_parameters(source):
    return max(text.partition("{")[0].count(",\n") + 1 for text in source.split("__kernel")[1:])


def test_buffers_and_sizes_past_the_limit_are_read_and_stored(backend):
    (i,) = counters(SIZE)
    stores = tuple(Store(Buffer(n, F32), i, load(Buffer(10 + n, F32), i) + symbol(1 + n).to(F32)) for n in range(10))
    kernel = Kernel((i,), stores)
    assert count_parameters(backend.schedule(kernel).source) == 8
    commands = None
    for size in (3, 200):
        x = normal(10, size)
        memories = [backend.allocate(4 * size) for _ in x] + [backend.upload(row.view("u1")) for row in x]
        arguments = (size, *range(size, size + 10))
        commands = commands or launch(backend, kernel, memories, arguments)[0]
        commands.run(memories, arguments)
        actual = [backend.download(memory, 4 * size).view("f4") for memory in memories[:10]]
        np.testing.assert_array_equal(actual, x + np.float32(arguments[1:])[:, None])


def test_a_split_product_with_a_long_epilogue(monkeypatch):
    monkeypatch.setattr(tiles, "PLAIN", tiles.EMULATED)
    backend = open_altered(emulated=False, compute_units=100, has_few_registers=False, parameter_bytes=24)
    m, n, k = counters(SIZE, 32, 4096)
    biases = {Buffer(number, F32): normal(32) * number for number in range(C.id, C.id + 4)}
    value = sum((load(bias, n) for bias in biases), dot(load(A, at(m, k)), load(B, at(k, n)), k))
    a, b = normal(5, 4096), normal(4096, 32)
    assert_close(
        computed(backend, [m, n], value, {A: a, B: b, **biases}, 5), a.astype(float) @ b + sum(biases.values())
    )


@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.sweep)])
def test_a_concat_and_a_sum_of_many_inputs_of_any_length(count):
    inputs = [parameter(f"x{n}", DType.f32, (2, Extent())) for n in range(count)]
    total = inputs[0]
    for x in inputs[1:]:
        total = layer("Add", total, x)
    graph = model(inputs, layer("Concat", *inputs, axis=0), total)
    executable = as_device(open_altered(parameter_bytes=64)).compile(graph)
    for columns in (1, 3):
        arrays = [np.full((2, columns), n, np.float32) for n in range(count)]
        joined, summed = executable.run(arrays).outputs
        np.testing.assert_array_equal(joined, np.concatenate(arrays))
        np.testing.assert_array_equal(summed, sum(arrays))
    assert max(map(count_parameters, executable.sources().values())) == 8


EDGES = [0, 5e-324, 2e-308, 1e-45, 7e-46, 1e-38, 0.5, 1, 1.5, 2.5, 3, 2.0**52 - 0.5, 2.0**63, 3.5e38, 1.7e308, np.inf]


def test_emulated_f64_gives_the_bits_that_hardware_does(backend):
    edges = np.array([*EDGES, *np.negative(EDGES), np.nan])
    anything = rng.integers(0, 2**64, (2, 3000), np.uint64).view(np.float64)
    near = rng.standard_normal((2, 3000)) * 2.0 ** rng.integers(-3, 56, (2, 3000))
    cancelling = np.stack([near[0], -near[0] * (1 + rng.integers(0, 9, 3000) * 2.0**-52)])
    a, b = np.concatenate([np.transpose(list(itertools.product(edges, edges))), anything, near, cancelling], 1)
    functions = [
        (lambda a, b: a + b, np.add),
        (lambda a, b: a - b, np.subtract),
        (lambda a, b: a * b, np.multiply),
        (lambda a, b: a / b, np.divide),
        (lambda a, b: -abs(a), lambda a, b: -abs(a)),
        (lambda a, b: a < b, np.less),
        (lambda a, b: a <= b, np.less_equal),
        (lambda a, b: a.eq(b), np.equal),
        (lambda a, b: fn.floor(a), lambda a, b: np.floor(a)),
        (lambda a, b: fn.ceil(a), lambda a, b: np.ceil(a)),
        (lambda a, b: fn.trunc(a), lambda a, b: np.trunc(a)),
        (lambda a, b: fn.rint(a), lambda a, b: np.rint(a)),
        (lambda a, b: a.to(F32), lambda a, b: a.astype(np.float32)),
        (lambda a, b: a.to(I32), lambda a, b: DType.i32.cast(a)),
        (lambda a, b: a.to(I64), lambda a, b: DType.i64.cast(a)),
        (lambda a, b: a.to(U64), lambda a, b: DType.u64.cast(a)),
        (lambda a, b: fn.bitcast(a, I64), lambda a, b: a.view(np.int64)),
        (lambda a, b: fn.bitcast(a, U64), lambda a, b: a.view(np.uint64)),
    ]
    (i,) = counters(len(a))
    inputs = {Buffer(1, F64): a, Buffer(2, F64): b}
    values = [function(*(load(buffer, i) for buffer in inputs)).to(F64) for function, _ in functions]
    kernel = Kernel((i,), tuple(Store(Buffer(0, F64), i + n * len(a), value) for n, value in enumerate(values)))
    assert "double" not in backend.schedule(kernel).source
    actual = run(backend, kernel, np.ones((len(values), len(a))), inputs)
    with np.errstate(all="ignore"):
        expected = np.array([function(a, b).astype(np.float64) for _, function in functions])
    np.testing.assert_array_equal(*(np.where(np.isnan(x), np.nan, x).view(np.uint64) for x in (actual, expected)))


def test_a_function_of_an_f64_needs_the_hardware(backend):
    with pytest.raises(MissingFeatureError, match="64-bit floats"):
        mapped(backend, fn.sqrt, F64, np.ones(3))


def test_wide_integers_are_blended_exactly(backend):
    x = parameter("x", DType.i32, (1, 1, 5, 7))
    graph = model([x], layer("Interpolate", x, [9, 4], [2, 3], mode="linear", shape_calculation_mode="sizes"))
    inputs = [rng.integers(-(2**31), 2**31, (1, 1, 5, 7), np.int32)]
    outcome = as_device(backend).compile(graph).run(inputs)
    np.testing.assert_array_equal(outcome.outputs, run_graph("REF", graph, inputs).outputs)
    assert outcome.fallback_layers == 0


def test_an_f64_island_is_a_counted_fallback(backend):
    x = parameter("x", DType.f32, (4,))
    wide = layer("Convert", layer("Abs", x), destination_type=DType.f64)
    large = constant("large", 1e12, DType.f64)
    back = layer("Convert", layer("Subtract", layer("Add", wide, large), large), destination_type=DType.f32)
    outcome = as_device(backend).compile(model([x], layer("Negative", back))).run([np.float32([1, -2, 3, 0.5])])
    assert (outcome.outputs[0].tolist(), outcome.fallback_layers) == ([-1, -2, -3, -0.5], 4)
    with pytest.raises(UnsupportedError, match="no 64-bit floats"):
        as_device(backend).compile(model([x], wide))


def test_an_op_that_the_host_steers_falls_back_whole(backend):
    x = parameter("x", DType.f32, (4,))
    counts = layer("Histc", layer("Convert", x, destination_type=DType.f64), bins=2, preserve_input_type=False)
    outcome = as_device(backend).compile(model([x], counts)).run([np.float32([0, 1, 2, 9])])
    assert (outcome.outputs[0].tolist(), outcome.fallback_layers) == ([3, 1], 2)


WORK_IN_F64 = {"Bucketize", "GridSample", "Histc", "Interpolate", "Log", "Range", "SearchSorted", "Tan"}


@pytest.mark.parametrize(
    "definition",
    [
        pytest.param(each, id=each.__name__, marks=() if each.__name__ in WORK_IN_F64 else pytest.mark.sweep)
        for each in definitions()
        if each.lower or each.drive
    ],
)
def test_a_sample_with_no_f64_tensor_needs_no_doubles(definition):
    backend = SourceOnlyBackend(TIGER_LAKE)
    for variant, (graph, inputs) in list_cases(definition):
        if not any(has_type(node, dtype) for node in graph.nodes for dtype in (DType.f64, DType.string)):
            assert as_device(backend).compile(graph).run(inputs).fallback_layers == 0, str(variant)
    assert not any("double" in function.source for function in backend.functions.values())


def test_a_long_concat_is_joined_in_groups(backend):
    arrays = [np.full((1 + n % 2, 2), n, np.int32) for n in range(50)]
    inputs = [parameter(f"x{n}", DType.i32, array.shape) for n, array in enumerate(arrays)]
    executable = as_device(backend).compile(model(inputs, layer("Concat", *inputs, axis=0)))
    np.testing.assert_array_equal(executable.run(arrays).outputs[0], np.concatenate(arrays))
    assert len(executable.sources()) > 1
