"""Stand-ins for GPUs that are not at hand."""

from dataclasses import replace

import numpy as np

from twinfer.kernels.backend import Backend, BackendError, CommandList
from twinfer.kernels.gpu import discovery
from twinfer.kernels.gpu.attention import list_attention_precisions
from twinfer.kernels.gpu.backend import GpuBackend
from twinfer.kernels.gpu.compiler import compile_kernel
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.opencl.discovery import find_devices
from twinfer.runtime.devices.base import DeviceInfo
from twinfer.runtime.devices.native import NativeDevice
from twinfer.runtime.ops.samples import variants

TIGER_LAKE = Hardware(
    emulated=False,
    compute_units=6,
    local_bytes=65536,
    largest_group=512,
    parameter_bytes=2048,
    has_f64=False,
    has_few_registers=True,
)
ARC_A770 = replace(TIGER_LAKE, compute_units=32, largest_group=1024)


def as_device(backend):
    return NativeDevice(DeviceInfo("GPU.0", "a stand-in", "", True, {}), lambda: backend)


def find_gpus():
    """Return the GPUs under the driver that the environment chooses, or none."""
    try:
        return discovery.find_devices()
    except BackendError:
        return []


def open_altered(found=None, **changes):
    """Open a device, or else the first that OpenCL has, as if its hardware differed in these fields."""
    found = found or find_devices()[0]
    return GpuBackend(replace(found, hardware=replace(found.hardware, **changes)))


def list_cases(definition):
    """Return each of an op's samples in its first type, and each further type in the first sample that has it."""
    chosen, numbers, dtypes = [], set(), set()
    for variant in variants(definition):
        if variant.number not in numbers or variant.dtype not in dtypes:
            chosen.append((variant, variant.case(dynamic=len(chosen) % 2 == 0)))
        numbers.add(variant.number)
        dtypes.add(variant.dtype)
    return chosen


class SourceOnlyBackend(Backend):
    """It collects the functions that some hardware would be given, and runs nothing: every result is zeros."""

    source_suffix = ".cl"
    prefers_wide_products = True

    def __init__(self, hardware):
        self.hardware, self.has_f64 = hardware, hardware.has_f64
        self.attention_precisions = list_attention_precisions(hardware)
        self.functions = {}

    def allocate(self, size, stream=None):
        return np.zeros(size, np.uint8)

    def upload(self, data, stream=None):
        return data

    def download(self, memory, size, stream=None):
        return memory[:size]

    def schedule(self, kernel):
        return compile_kernel(kernel, self.hardware)

    def prepare(self, launches, progress=None):
        self.functions |= {function.name: function for launch in launches for function in launch.compiled.functions}
        return _Idle()


class _Idle(CommandList):
    def run(self, *arguments, **options):
        pass

    profile = run
