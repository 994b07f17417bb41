"""Intel's OpenCL runtime for CPUs runs the samples, with the kernels that a Tiger Lake GPU would get."""

from dataclasses import replace

import pytest
from gpus import TIGER_LAKE, as_device, list_cases
from running import assert_agree, run

from twinfer.kernels.gpu.backend import GpuBackend
from twinfer.kernels.gpu.opencl.discovery import list_devices
from twinfer.runtime.dtypes import DType
from twinfer.runtime.executor.partitioning import has_type
from twinfer.runtime.ops.registry import definitions

COMPILED = [definition for definition in definitions() if definition.samples and (definition.lower or definition.drive)]


@pytest.fixture(scope="module")
def devices():
    """Give the runtime as it is, and as an integrated GPU, by whether they have doubles."""
    found = [each for each in list_devices() if each.platform == "Intel(R) OpenCL"]
    if not found:
        pytest.fail("Intel's OpenCL runtime for CPUs was not found; `make test-intel` installs it")
    return {True: as_device(GpuBackend(found[0])), False: as_device(GpuBackend(replace(found[0], hardware=TIGER_LAKE)))}


@pytest.mark.parametrize("definition", COMPILED, ids=lambda definition: definition.__name__)
def test_the_samples_agree_with_the_reference(devices, definition):
    for variant, (graph, inputs) in list_cases(definition):
        has_f64 = any(has_type(node, DType.f64) for node in graph.nodes)
        outcome = devices[has_f64].compile(graph).run(inputs)
        try:
            assert_agree(graph, outcome.outputs, run("REF", graph, inputs).outputs)
            assert outcome.fallback_layers == 0 or any(has_type(node, DType.string) for node in graph.nodes)
        except AssertionError as error:
            error.add_note(f"in {variant}")
            raise
