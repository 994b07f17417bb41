"""What can be checked of the CUDA driver with no card: that NVRTC takes the kernels, and which driver is chosen."""

from dataclasses import replace

import numpy as np
import pytest
from building import layer, model
from gpus import TIGER_LAKE, SourceOnlyBackend, as_device, list_cases

from twinfer.kernels.backend import BackendError
from twinfer.kernels.gpu import discovery
from twinfer.kernels.gpu.cuda.discovery import describe_hardware
from twinfer.kernels.gpu.cuda.nvrtc import list_options, load_nvrtc
from twinfer.kernels.gpu.driver import GpuDevice
from twinfer.kernels.gpu.function import write_program
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent
from twinfer.runtime.ops.registry import definitions

SHARED_BYTES = {75: 64 << 10, 86: 99 << 10, 90: 227 << 10}


def compile_for(architecture, cases, precision=None):
    """Return the names of the cases' functions, once NVRTC has compiled them."""
    try:
        nvrtc = load_nvrtc()
    except BackendError as error:
        pytest.skip(str(error))
    backend = SourceOnlyBackend(describe_hardware(architecture, 100, SHARED_BYTES[architecture]))
    for graph, inputs in cases:
        as_device(backend).compile(graph, precision).run(inputs)
    functions = list(backend.functions.values())
    assert all(function.shared_bytes <= SHARED_BYTES[architecture] for function in functions)
    nvrtc.compile(write_program(functions, backend.hardware, wide=False), list_options(architecture))
    return {function.name.rpartition("_")[0] for function in functions}


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        (90, {"product_1x64x256_2", "product_128x128x64_3", "tensor_attention", "rows"}),
        pytest.param(86, {"product_128x128x32_4", "tensor_attention"}, marks=pytest.mark.sweep),
        pytest.param(75, {"product_128x64x16_2"}, marks=pytest.mark.sweep),
    ],
)
def test_every_template_compiles(architecture, expected):
    x, q = parameter("x", DType.f32, (Extent(), 512)), parameter("q", DType.f32, (1, 2, Extent(), 32))
    product = layer("MatMul", x, constant("w", np.ones((512, 128), np.float32), DType.f32))
    graph = model([x, q], layer("SoftMax", product, axis=1), layer("ScaledDotProductAttention", q, q, q))
    inputs = [np.ones((3, 512), np.float32), np.ones((1, 2, 3, 32), np.float32)]
    assert compile_for(architecture, [(graph, inputs)], "f16") >= expected


@pytest.mark.parametrize(("architecture", "heights"), [(90, 3), pytest.param(86, 2, marks=pytest.mark.sweep)])
def test_attention_in_f32_has_the_tiles_that_fit(architecture, heights):
    q = parameter("q", DType.f32, (1, 2, Extent(), 128))
    case = model([q], layer("ScaledDotProductAttention", q, q, q)), [np.ones((1, 2, 3, 128), np.float32)]
    assert sum(name.startswith("fma_attention") for name in compile_for(architecture, [case])) == heights


@pytest.mark.parametrize(("precision", "overlapping"), [("f32", {"1", "4"}), ("f16", {"1", "4", "32", "64", "128"})])
def test_only_tiles_of_f32_arithmetic_keep_apart_from_their_neighbours(precision, overlapping):
    x = parameter("x", DType.f32, (Extent(), 512))
    graph = model([x], layer("MatMul", x, constant("w", np.ones((512, 128), np.float32), DType.f32)))
    backend = SourceOnlyBackend(describe_hardware(90, 100, SHARED_BYTES[90]))
    as_device(backend).compile(graph, precision).run([np.ones((3, 512), np.float32)])
    names = [name for name, function in backend.functions.items() if function.may_overlap and "product" in name]
    assert {name.removeprefix("product_").partition("x")[0] for name in names} == overlapping


@pytest.mark.sweep
@pytest.mark.parametrize("definition", [each for each in definitions() if each.lower], ids=lambda each: each.__name__)
def test_an_ops_samples_compile(definition):
    compile_for(90, [case for _, case in list_cases(definition)])


@pytest.mark.parametrize(
    ("wanted", "has_cuda", "expected"),
    [
        ("", True, ["A by CUDA", "B by OpenCL"]),
        ("", False, ["A by OpenCL", "B by OpenCL"]),
        ("OpenCL", True, ["A by OpenCL", "B by OpenCL"]),
        ("cuda", True, ["A by CUDA"]),
        ("cuda", False, "asks for CUDA, but there is no NVRTC"),
        ("vulkan", True, "must be cuda or opencl, not 'vulkan'"),
    ],
)
def test_a_card_is_listed_once_under_the_best_driver_or_the_one_asked_for(monkeypatch, wanted, has_cuda, expected):
    def describe(name, driver, units):
        return GpuDevice(name, driver, {}, replace(TIGER_LAKE, compute_units=units), None, None)

    def find_with_cuda():
        if not has_cuda:
            raise BackendError("there is no NVRTC")
        return [describe("A", "CUDA", 100)]

    monkeypatch.setenv(discovery.DRIVER_VARIABLE, wanted)
    monkeypatch.setattr(discovery.cuda, "find_devices", find_with_cuda)
    monkeypatch.setattr(
        discovery.opencl, "find_devices", lambda: [describe("A", "OpenCL", 100), describe("B", "OpenCL", 6)]
    )
    if isinstance(expected, str):
        with pytest.raises(BackendError, match=expected):
            discovery.find_devices()
    else:
        assert [f"{each.name} by {each.driver}" for each in discovery.find_devices()] == expected
