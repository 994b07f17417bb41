"""Merging linear layers that read one tensor."""

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.boundary import Constant, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent
from twinfer.runtime.passes.pipeline import run_passes
from twinfer.runtime.passes.projections import merge_projections

DEPTH, WIDTHS = 256, (256, 144, 144)  # too large to be folded, and as in grouped-query attention
rng = np.random.default_rng(0)


def widen(x, dtype=DType.f32):
    return layer("Convert", x, destination_type=dtype)


def plain(columns, dtype):
    weights = constant("w", rng.standard_normal((columns, DEPTH)), dtype)
    return weights if dtype is DType.f32 else widen(weights)


def compressed(dtype, *shape):
    """Weights as NNCF writes them."""
    codes, zeros = (constant("q", rng.integers(0, 15, each), dtype) for each in (shape, (*shape[:-1], 1)))
    scale = constant("scale", rng.uniform(0.01, 0.02, (*shape[:-1], 1)), DType.f16)
    scaled = layer("Multiply", layer("Subtract", widen(codes, DType.f16), widen(zeros, DType.f16)), scale)
    return widen(scaled if len(shape) == 2 else layer("Reshape", scaled, [shape[0], DEPTH], special_zero=False))


WEIGHTS = {
    "f32": lambda columns: plain(columns, DType.f32),
    "f16": lambda columns: plain(columns, DType.f16),
    "bf16": lambda columns: plain(columns, DType.bf16),
    "int8": lambda columns: compressed(DType.u8, columns, DEPTH),
    "int4": lambda columns: compressed(DType.u4, columns, 4, DEPTH // 4),
}


def projections(kind, biases):
    x, outputs = parameter("x", DType.f32, (Extent(), Extent(), DEPTH)), []
    for columns, has_bias in zip(WIDTHS, biases, strict=True):
        y = layer("MatMul", x, WEIGHTS[kind](columns), transpose_b=True)
        bias = widen(constant("b", rng.standard_normal((1, 1, columns)), DType.f16))
        outputs.append(layer("Negative", layer("Add", y, bias) if has_bias else y))
    return model([x], *outputs), [rng.standard_normal((2, 3, DEPTH)).astype(np.float32)]


def count(graph, type_name):
    return sum(node.op.type_name == type_name for node in graph.nodes)


def weight_bytes(graph):
    return sum(node.op.data.nbytes for node in graph.nodes if isinstance(node.op, Constant))


@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize("biases", [(1, 1, 1), (0, 0, 0), (1, 0, 1)], ids=["BERT", "Llama", "Whisper"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_GPU_merges_Q_K_and_V_however_they_are_stored(kind, biases, precision):
    graph, inputs = projections(kind, biases)
    merged, apart = (run_passes(graph, device("GPU").capabilities, precision, skipped) for skipped in ((), ["merge"]))
    assert (count(apart, "MatMul"), count(merged, "MatMul"), count(merged, "Add")) == (3, 1, any(biases))
    assert weight_bytes(merged) < 1.05 * weight_bytes(apart)
    assert_agree(graph, run("REF", merged, inputs).outputs, run("REF", apart, inputs).outputs, 1e-6)


@pytest.mark.parametrize("kind", ["f16", "int4"])
def test_merged_weights_give_the_right_values_on_the_GPU(kind):
    graph, inputs = projections(kind, (1, 0, 1))
    assert_agree(graph, run("GPU", graph, inputs).outputs, run("REF", graph, inputs).outputs)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_bias_that_is_not_one_value_for_each_column_stays_apart(transposed):
    x = parameter("x", DType.f32, (Extent(), 5, 8))

    def linear(source, columns, *bias_shape):
        weights = constant("w", rng.integers(-9, 9, (columns, 8) if transposed else (8, columns)), DType.f32)
        product = layer("MatMul", source, weights, transpose_b=transposed)
        return layer("Add", product, constant("b", rng.integers(-9, 9, bias_shape), DType.f32))

    first = linear(x, 8, 1, 8)
    siblings, odd_biases = [linear(x, 3, 1, 3), linear(x, 6, 1, 6)], [linear(x, 4, 5, 4), linear(x, 4, 1, 1)]
    graph = model([x], first, *siblings, *odd_biases, linear(first, 2, 2), linear(first, 7, 7))
    merged, inputs = merge_projections(graph), [rng.integers(-9, 9, (2, 5, 8)).astype(np.float32)]
    assert (count(merged, "MatMul"), count(merged, "Add")) == (2, 4)
    for actual, expected in zip(*(run("REF", each, inputs).outputs for each in (merged, graph)), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
