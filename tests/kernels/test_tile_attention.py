"""Attention at `@bf16` on AMX: on the processor's own tiles if it has them, and otherwise on an emulation."""

import numpy as np
import pytest
from building import layer, model
from emulation import provide_processor
from running import device

from twinfer.kernels.cpu.backend import CpuBackend
from twinfer.runtime.boundary import parameter
from twinfer.runtime.devices.native import NativeDevice
from twinfer.runtime.dtypes import DType


@pytest.fixture
def compile_for_tiles(monkeypatch):
    target = provide_processor(monkeypatch, "sapphirerapids")
    return lambda graph, threads: NativeDevice(device("CPU").info, lambda: CpuBackend(threads, True, target)).compile(
        graph, "bf16"
    )


def attention(width, causal):
    inputs = [parameter(name, DType.f32, (None, 2, None, width)) for name in "qkv"]
    inputs += [] if causal else [parameter("mask", DType.f32, (None, 1, 1, None))]
    return model(inputs, layer("ScaledDotProductAttention", *inputs, causal=causal))


def draw(width, causal, rows, keys):
    rng = np.random.default_rng(rows)
    arrays = [rng.standard_normal((2, 2, length, width), np.float32) for length in (rows, keys, keys)]
    mask = np.where(rng.random((2, 1, 1, keys)) < 0.3, np.float32([[[[-np.inf]]], [[[-1e9]]]]), np.float32(0))
    mask[..., 0] = 0.5
    return arrays if causal else [*arrays, mask]


@pytest.mark.parametrize(("width", "causal"), [(64, False), (24, True)])
def test_only_the_weights_are_rounded(compile_for_tiles, width, causal):
    graph = attention(width, causal)
    executable, reference = compile_for_tiles(graph, 3), device("REF").compile(graph, "bf16")
    for rows, keys in [(2, 3), (20, 64), (75, 75)]:
        q, k, v, *mask = inputs = draw(width, causal, rows, keys)
        (whole,) = executable.run(inputs).outputs
        # Each weight is off by at most 2⁻⁸ of itself, with the exponential's own error.
        (bound,) = reference.run([q, k, np.abs(v), *mask]).outputs
        assert (np.abs(whole - reference.run(inputs).outputs[0]) <= bound * 2.0**-8 * 1.05).all()
    counts = [source.count("call void @llvm.x86.tdpbf16ps") for source in executable.sources().values()]
    assert max(counts) == 2 * (4 + 2), "one kernel has both products, each for 32 rows and for 16"
    (alone,) = compile_for_tiles(graph, 1).run([q[:, :, :5], k, v, *mask]).outputs
    np.testing.assert_array_equal(alone, whole[:, :, :5])


def test_values_that_are_not_finite_give_the_references_results(compile_for_tiles):
    graph = attention(64, False)
    q, k, v, mask = inputs = draw(64, False, 20, 40)
    q[0, 0, 3, 5], k[0, 1, 0, 0], v[0, 0, 0, 7], mask[1] = np.nan, np.inf, np.inf, -np.inf
    (actual,) = compile_for_tiles(graph, 1).run(inputs).outputs
    np.testing.assert_allclose(actual, device("REF").compile(graph, "bf16").run(inputs).outputs[0], atol=0.02)
