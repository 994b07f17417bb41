"""The reference and triage hold neither a whole widened weight nor every layer's values."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from building import layer, model
from stateful import ANY, decoder
from threadpoolctl import threadpool_info, threadpool_limits

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices import deferred_weights
from twinfer.runtime.devices.reference import ReferenceDevice, evaluate
from twinfer.runtime.diff.simulation import Rounding
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.triage import recording
from twinfer.runtime.triage.subgraphs import SubgraphExtractor


def widen(value, dtype=DType.f32):
    return layer("Convert", value, destination_type=dtype)


def halves(rng, rows, width):
    return widen(constant("weight", rng.standard_normal((rows, width), np.float32) / width**0.5, DType.f16))


def grouped(rng, rows, width):
    codes = constant("codes", rng.integers(0, 16, (rows, 2, width // 2)), DType.u4)
    zeros = constant("zeros", rng.integers(0, 16, (rows, 2, 1)), DType.u4)
    scales = constant("scales", rng.random((rows, 2, 1)), DType.f16)
    scaled = layer("Multiply", layer("Subtract", widen(codes, DType.f16), widen(zeros, DType.f16)), scales)
    return widen(layer("Reshape", scaled, [rows, width]))


def by_columns(rng, rows, width):
    codes = constant("codes", rng.integers(-8, 8, (rows, width)), DType.i4)
    return layer("Multiply", widen(codes), constant("scales", rng.random(width), DType.f32))


def tied(weight):
    """The weight is an embedding, a head, a product's untransposed operand and an output."""
    ids = parameter("ids", DType.i64, (ANY,))
    logits = layer("MatMul", layer("Gather", weight, ids, 0), weight, transpose_b=True)
    return model([ids], logits, layer("MatMul", logits, weight), weight)


def measure_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rounding", [None, Rounding("bf16", seed=1)])
@pytest.mark.parametrize("ids", [[], [3, -1, 96, 97, -98], range(40)])
@pytest.mark.parametrize(("make", "width"), [(halves, 10), (grouped, 10), (by_columns, 10), (by_columns, 97)])
def test_a_weight_read_by_rows_gives_what_the_whole_one_does(monkeypatch, make, width, ids, rounding):
    graph = tied(make(np.random.default_rng(0), 97, width))
    run = ReferenceDevice().compile(rounding.apply(graph) if rounding else graph).run
    whole = run([np.array(ids, np.int64)]).outputs
    monkeypatch.setattr(deferred_weights, "LARGE", 50)
    for actual, expected in zip(run([np.array(ids, np.int64)]).outputs, whole, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-7, strict=True)


def test_products_side_by_side_leave_blas_its_threads(monkeypatch):
    monkeypatch.setattr(deferred_weights, "LARGE", 50)
    run = ReferenceDevice().compile(tied(halves(np.random.default_rng(0), 97, 10))).run
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as callers:
        list(callers.map(run, [[np.arange(3)]] * 40))
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {2}


@pytest.mark.parametrize("op", ["Maximum", "Abs"])
def test_a_long_chain_of_layers_on_a_weight_is_computed_once(monkeypatch, op):
    monkeypatch.setattr(deferred_weights, "LARGE", 50)
    y = constant("weight", np.ones((8, 8)), DType.f32)
    for _ in range(600):
        y = layer(op, y, y) if op == "Maximum" else layer(op, y)
    assert (ReferenceDevice().compile(model([], y)).run([]).outputs[0] == 1).all()


def test_a_product_with_a_deferred_weight_names_the_layer_that_refuses(monkeypatch):
    monkeypatch.setattr(deferred_weights, "LARGE", 50)
    x = parameter("x", DType.f32, (1, ANY))
    graph = model([x], layer("MatMul", x, halves(np.random.default_rng(0), 97, 10), transpose_b=True, name="head"))
    with pytest.raises(InputError, match=r"'head'.*inner sizes"):
        ReferenceDevice().compile(graph).run([np.ones((1, 9), np.float32)])


def test_a_cut_is_made_without_holding_the_weights_or_the_other_layers_values(monkeypatch):
    monkeypatch.setattr(deferred_weights, "LARGE", 1 << 15)
    monkeypatch.setattr(deferred_weights, "count_usable_cores", lambda: 2)  # each thread holds a block
    monkeypatch.setattr(recording, "IN_MEMORY", 1 << 16)
    x = y = parameter("x", DType.f32, (16, 1024))
    weight = halves(np.random.default_rng(0), 1024, 1024)
    for _ in range(4):
        y = layer("MatMul", y, weight, transpose_b=True)
        for _ in range(8):
            y = layer("Tanh", y)
    graph, inputs = model([x], y), [np.ones((16, 1024), np.float32)]

    def cut():
        extractor = SubgraphExtractor(graph, [inputs] * 2)
        return extractor.cut(extractor.with_weights(extractor.layers()[-9:]))[0]

    case, peak = measure_peak(cut)
    np.testing.assert_array_equal(case.calls[1].expected[0], ReferenceDevice().compile(graph).run(inputs).outputs[0])
    assert peak < 2 << 20  # the weight takes 4 MB in f32, and the values 4.5 MB


def test_values_that_are_not_stored_are_computed_again(monkeypatch):
    monkeypatch.setattr(recording, "_WORTH_RECOMPUTING", 0)
    graph, state = decoder(), {}
    calls = [[np.array([[n + 5]]), np.ones((1, n + 1), int), np.array([[n]]), np.zeros(1, np.int32)] for n in range(3)]
    for inputs, recorded in zip(calls, SubgraphExtractor(graph, calls).values, strict=True):
        for value, expected in evaluate(graph, inputs, state=state).items():
            np.testing.assert_array_equal(recorded[value], expected, strict=True)
