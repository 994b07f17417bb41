"""Attention at reduced precision, which NVIDIA's cards fuse into one kernel on their tensor cores."""

import numpy as np
import pytest
from building import layer, model
from gpus import find_gpus
from running import device, run

from twinfer.kernels.gpu.cuda import graphs
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent

pytestmark = pytest.mark.skipif(not any(gpu.hardware.has_ptx for gpu in find_gpus()), reason="no tensor cores")


@pytest.mark.parametrize(
    ("precision", "tolerance", "widths", "mask_type"),
    [("f16", 2e-3, (64, 64), DType.boolean), ("f16", 2e-3, (48, 16), None), ("bf16", 1.6e-2, (32, 80), DType.f32)],
)
def test_ragged_lengths_with_a_mask_or_causally(monkeypatch, precision, tolerance, widths, mask_type):
    depth, width = widths
    shapes = {"q": (2, 3, Extent(), depth), "k": (2, 3, Extent(), depth), "v": (2, 3, Extent(), width)}
    inputs = [parameter(name, DType.f32, shape) for name, shape in shapes.items()]
    inputs += [parameter("mask", mask_type, (2, 1, Extent(), Extent()))] if mask_type else []
    graph = model(inputs, layer("ScaledDotProductAttention", *inputs, causal=mask_type is None))
    executable, rng = device("GPU").compile(graph, precision), np.random.default_rng(0)
    instantiated, instantiate = [], graphs._Graph.instantiate
    monkeypatch.setattr(graphs._Graph, "instantiate", lambda *given: instantiated.append(instantiate(*given)))
    builds = set()
    for rows, keys in ((64, 64), (33, 5), (150, 201), (3, 70), (2, 700), (4, 1300)):
        sizes = (rows, depth), (keys, depth), (keys, width)
        arrays = [rng.standard_normal((2, 3, *size)).astype(DType[precision].numpy).astype("f4") for size in sizes]
        if mask_type:
            is_open = (rng.random((2, 1, rows, keys)) < 0.7) | (np.arange(keys) == keys - 1)
            arrays.append(is_open if mask_type is DType.boolean else np.where(is_open, 0.5, -np.inf).astype("f4"))
        (expected,) = run("REF", graph, arrays).outputs
        np.testing.assert_allclose(executable.run(arrays).outputs[0], expected, rtol=tolerance, atol=tolerance)
        builds.add(device("GPU").backend.builds)
    assert len(builds) == 1
    assert len(instantiated) == (device("GPU").backend.hardware.language == "cuda"), "a new length made a new graph"
    assert any("tensor_attention" in source for source in executable.sources().values())
