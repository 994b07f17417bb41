"""The GPU's templates for attention with many queries: in f32, and on NVIDIA's tensor cores."""

import numpy as np
import pytest
from building import layer, model
from gpus import as_device, find_gpus, open_altered
from running import assert_agree, device, run
from transformer import feed, transformer

from twinfer.kernels.gpu import autotune
from twinfer.kernels.gpu.cuda import graphs
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent

pytestmark = pytest.mark.skipif(not find_gpus(), reason="no GPU")


def attention(widths, mask_type):
    """Without a mask it is causal."""
    depth, width = widths
    shapes = {"q": (2, 3, Extent(), depth), "k": (2, 3, Extent(), depth), "v": (2, 3, Extent(), width)}
    inputs = [parameter(name, DType.f32, shape) for name, shape in shapes.items()]
    inputs += [parameter("mask", mask_type, (2, 1, Extent(), Extent()))] if mask_type else []
    return model(inputs, layer("ScaledDotProductAttention", *inputs, causal=mask_type is None))


def draw(widths, mask_type, rows, keys, precision="f32"):
    rng, (depth, width) = np.random.default_rng([rows, keys]), widths
    sizes = (rows, depth), (keys, depth), (keys, width)
    arrays = [rng.standard_normal((2, 3, *size)).astype(DType[precision].numpy).astype("f4") for size in sizes]
    if mask_type:
        is_open = (rng.random((2, 1, rows, keys)) < 0.7) | (np.arange(keys) == keys - 1)
        arrays.append(is_open if mask_type is DType.boolean else np.where(is_open, 0.5, -np.inf).astype("f4"))
    return arrays


@pytest.fixture
def each_plan(monkeypatch):
    """Gives a function that compiles a graph again for each plan, on a card that fuses all attention in f32."""
    backend = open_altered(find_gpus()[0], emulated=False, compute_units=100, has_few_registers=False)
    backend.attention_precisions = ("f32",)

    def compile_each(graph):
        for n in range(4):  # there are three heights of tile, and the split keys
            monkeypatch.setattr(autotune.Autotuner, "recall", lambda _, c, n=n: c.plans[n % len(c.plans)])
            yield (executable := as_device(backend).compile(graph))
            assert any("fma_attention" in source for source in executable.sources().values())

    return compile_each


@pytest.mark.parametrize(
    ("widths", "mask_type"),
    [
        ((22, 40), None),
        pytest.param((64, 64), DType.boolean, marks=pytest.mark.sweep),
        pytest.param((32, 7), DType.f32, marks=pytest.mark.sweep),
    ],
)
def test_each_plan_in_f32_on_ragged_lengths(each_plan, widths, mask_type):
    graph = attention(widths, mask_type)
    for executable in each_plan(graph):
        for rows, keys in ((64, 64), (33, 5), (150, 131), (9, 300)):
            arrays = draw(widths, mask_type, rows, keys)
            assert_agree(graph, executable.run(arrays).outputs, run("REF", graph, arrays).outputs)


@pytest.mark.sweep
def test_values_that_are_not_finite_give_the_references_results(each_plan):
    graph = attention((32, 32), DType.f32)
    q, k, v, mask = arrays = draw((32, 32), DType.f32, 40, 70)
    q[0, 0, 3, 5], k[0, 1, 0, 0], v[0, 0, 69, 7] = np.nan, np.inf, np.inf
    mask[1, 0, 2], mask[1, 0, 4], mask[1, 0, 6, :64] = -np.inf, np.finfo("f4").min, -np.inf
    for executable in each_plan(graph):
        assert_agree(graph, executable.run(arrays).outputs, run("REF", graph, arrays).outputs)


@pytest.mark.sweep
def test_each_plan_in_f32_over_a_kv_cache_with_a_window_and_a_sink(each_plan):
    graph = transformer(layers=1, window=21, sink=True, slope=0.1)
    for executable in each_plan(graph):
        reference, state, expected = device("REF").compile(graph), {}, {}
        for inputs in (feed(0, 70), feed(70, 1), feed(71, 90)):
            assert_agree(graph, executable.run(inputs, state).outputs, reference.run(inputs, expected).outputs)


def test_heads_too_wide_for_the_templates_stay_two_products():
    backend = open_altered(find_gpus()[0])
    backend.attention_precisions = ("f32",)
    for width, is_fused in ((128, True), (136, False)):
        graph, arrays = attention((width, 8), None), draw((width, 8), None, 3, 5)
        executable = as_device(backend).compile(graph)
        assert_agree(graph, executable.run(arrays).outputs, run("REF", graph, arrays).outputs)
        assert any("void attention" in source for source in executable.sources().values()) == is_fused


@pytest.mark.skipif(not any(gpu.hardware.has_ptx for gpu in find_gpus()), reason="no tensor cores")
@pytest.mark.parametrize(
    ("precision", "tolerance", "widths", "mask_type"),
    [("f16", 2e-3, (64, 64), DType.boolean), ("f16", 2e-3, (48, 16), None), ("bf16", 1.6e-2, (32, 80), DType.f32)],
)
def test_ragged_lengths_with_a_mask_or_causally(monkeypatch, precision, tolerance, widths, mask_type):
    graph = attention(widths, mask_type)
    executable = device("GPU").compile(graph, precision)
    instantiated, instantiate = [], graphs._Graph.instantiate
    monkeypatch.setattr(graphs._Graph, "instantiate", lambda *given: instantiated.append(instantiate(*given)))
    builds = set()
    for rows, keys in ((64, 64), (33, 5), (150, 201), (3, 70), (2, 700), (4, 1300)):
        arrays = draw(widths, mask_type, rows, keys, precision)
        (expected,) = run("REF", graph, arrays).outputs
        np.testing.assert_allclose(executable.run(arrays).outputs[0], expected, rtol=tolerance, atol=tolerance)
        builds.add(device("GPU").backend.builds)
    assert len(builds) == 1
    assert len(instantiated) == (device("GPU").backend.hardware.language == "cuda"), "a new length made a new graph"
    assert any("tensor_attention" in source for source in executable.sources().values())
