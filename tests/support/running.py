"""Runs graphs in this process, and compares what devices give."""

import functools

import numpy as np

from twinfer.runtime.devices.native import cpu_device, gpu_devices
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.dtypes import DType

# A few last places of each type, plus the same share of the tensor's scale for sums that cancel.
TOLERANCES = {DType.f64: 1e-11, DType.f32: 2e-5, DType.f16: 2e-3, DType.bf16: 1.6e-2}


@functools.cache
def device(name):
    return {"REF": ReferenceDevice, "CPU": cpu_device, "GPU": lambda: gpu_devices()[0]}[name]()


def run(name, graph, inputs):
    return device(name).compile(graph).run(inputs)


def assert_agree(graph, actual, expected, tolerance=None):
    """Integers, strings and the narrowest floats must be equal."""
    for port, got, wanted in zip(graph.outputs, actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), port.name
        if not port.value.dtype.is_float:
            np.testing.assert_array_equal(got, wanted, err_msg=port.name)
            continue
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        rtol = tolerance or TOLERANCES.get(port.value.dtype, 0)
        finite = np.abs(wanted[np.isfinite(wanted)])
        scale = np.median(finite[finite > 0]) if finite.any() else 0
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol * scale, err_msg=port.name)
