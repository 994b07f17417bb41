"""Attention over more scores than are stored at once."""

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent
from twinfer.runtime.ops.attention import scaled_dot_product
from twinfer.runtime.ops.samples import variants

SAMPLES = [v for v in variants(scaled_dot_product.ScaledDotProductAttention) if v.dtype is DType.f32]


@pytest.mark.parametrize("name", ["CPU", pytest.param("GPU", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("variant", SAMPLES, ids=str)
@pytest.mark.parametrize("skipped", ["", pytest.param("attend", marks=pytest.mark.sweep)])
def test_fused_attention_and_query_chunks_give_the_whole_result(monkeypatch, skipped, variant, dynamic, name):
    monkeypatch.setenv("TWINFER_SKIP_PASSES", skipped)
    monkeypatch.setattr(scaled_dot_product, "_MOST_SCORES", 60)
    graph, inputs = variant.case(dynamic)
    assert_agree(graph, run(name, graph, inputs).outputs, run("REF", graph, inputs).outputs)


def test_query_chunks_bound_the_memory_and_serve_nearby_lengths(monkeypatch):
    monkeypatch.setenv("TWINFER_SKIP_PASSES", "attend")
    monkeypatch.setattr(scaled_dot_product, "_MOST_SCORES", most := 20_000)
    x = parameter("x", DType.f32, (2, Extent(), 8))
    graph = model([x], layer("ScaledDotProductAttention", x, x, x, causal=True))
    executable, backend, sizes, kernels = device("CPU").compile(graph), device("CPU").backend, [], []
    allocate = backend.allocate
    monkeypatch.setattr(backend, "allocate", lambda size, *rest: sizes.append(size) or allocate(size, *rest))
    for length in (301, 399, 290):
        inputs = [np.random.default_rng(0).standard_normal((2, length, 8), np.float32)]
        assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs)
        kernels.append(len(executable.sources()))
    assert max(sizes) <= 4 * most
    assert len(set(kernels)) == 1
