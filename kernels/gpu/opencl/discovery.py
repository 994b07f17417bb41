"""Finds the OpenCL devices to offer. It can be imported where OpenCL is missing."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from twinfer.kernels.backend import Backend
from twinfer.kernels.gpu.hardware import Hardware

ADVICE = (
    "No OpenCL device was found. Install your GPU's OpenCL driver (NVIDIA's comes with its display driver; "
    "Intel: intel-opencl-icd; AMD: rocm-opencl-runtime). To run the GPU kernels on the CPU instead, install "
    "PoCL: pip install 'pyopencl[pocl]', or your system's pocl-opencl-icd package."
)
_POCL, _SIMULATOR = "Portable Computing Language", "Oclgrind"
_FIRST_WITH_MMA = 8  # NVIDIA's compute capability
_INTEL = 0x8086
_EUS_IN_A_SUBSLICE = 16
"""Intel's driver counts execution units, but a work-group runs on a subslice, which has this many from Xe on."""


@dataclass(frozen=True)
class OpenCLDevice:
    name: str
    driver: str
    details: dict[str, Any]
    hardware: Hardware
    device: Any

    @property
    def emulated(self) -> bool:
        return self.hardware.emulated

    def open(self) -> Backend:
        from twinfer.kernels.gpu.opencl.backend import OpenCLBackend

        return OpenCLBackend(self.device, self.hardware)


def find_devices() -> list[OpenCLDevice]:
    """Every real GPU, the largest first. Failing that one emulated device, and failing that none."""
    # Otherwise PoCL compiles each kernel twice: once for the binary that is cached, and again to launch it.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    found = [_describe(device) for device in _devices()]
    real = [each for each in found if not each.emulated]
    # A driver that is registered twice lists the same handles twice, and PoCL can wrap another driver's card.
    native = [each for each in real if each.details["platform"] != _POCL] or real
    if native:
        distinct = {each.device.int_ptr: each for each in native}.values()
        return sorted(distinct, key=lambda each: -each.hardware.compute_units)
    return sorted(found, key=lambda each: [each.details["platform"] != name for name in (_SIMULATOR, _POCL)])[:1]


def _devices() -> list[Any]:
    try:
        import pyopencl as cl
    except (ImportError, OSError):
        return []

    def listed(getter: Any) -> list[Any]:
        try:
            return list(getter())
        except cl.Error:  # how both the loader and a driver say that they have none
            return []

    devices = [device for platform in listed(cl.get_platforms) for device in listed(platform.get_devices)]
    return [device for device in devices if device.available and device.compiler_available and device.endian_little]


def _describe(device: Any) -> OpenCLDevice:
    import pyopencl as cl

    platform, extensions = device.platform.name.strip(), device.extensions.split()
    is_nvidia = "cl_nv_device_attribute_query" in extensions and platform.startswith("NVIDIA")
    is_gpu = bool(device.type & cl.device_type.GPU) and platform != _SIMULATOR
    is_intel_gpu = is_gpu and device.vendor_id == _INTEL
    hardware = Hardware(
        emulated=not is_gpu,
        compute_units=max(device.max_compute_units // (_EUS_IN_A_SUBSLICE if is_intel_gpu else 1), 1),
        local_bytes=device.local_mem_size,
        largest_group=device.max_work_group_size,
        parameter_bytes=device.max_parameter_size,
        has_f64="cl_khr_fp64" in extensions,
        has_tensor_cores=is_nvidia and device.compute_capability_major_nv >= _FIRST_WITH_MMA,
        has_few_registers=is_intel_gpu,
    )
    details = {
        "platform": platform,
        "version": device.version.strip(),
        "compute_units": device.max_compute_units,
        "memory_bytes": device.global_mem_size,
        "f64": hardware.has_f64,
        "tensor_cores": hardware.has_tensor_cores,
    }
    return OpenCLDevice(device.name.strip(), f"{platform} {device.driver_version.strip()}", details, hardware, device)
