"""Finds the OpenCL devices to offer. It can be imported where OpenCL is missing."""

from __future__ import annotations

import os
from typing import Any

from twinfer.kernels.gpu.driver import Driver, GpuDevice
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.opencl import pocl

_DRIVER_ADVICE = (
    "No OpenCL device was found. Install your GPU's OpenCL driver (NVIDIA's comes with its display driver; "
    "Intel: intel-opencl-icd, with access to /dev/dri; AMD: rocm-opencl-runtime). To run the GPU kernels on the CPU "
    "instead, install PoCL: your system's pocl-opencl-icd package, or gcc and pip install 'pyopencl[pocl]'."
)
_SIMULATOR = "Oclgrind"
_FIRST_WITH_MMA = 8  # NVIDIA's compute capability
_INTEL = 0x8086
_EUS_IN_A_SUBSLICE = 16
"""Intel's driver counts execution units, but a work-group runs on a subslice, which has this many from Xe on."""


def find_devices() -> list[GpuDevice]:
    """Return every real GPU, the largest first. Failing that return one emulated device, and failing that none."""
    found = list_devices()
    real = [each for each in found if not each.emulated]
    # A driver that is registered twice lists the same handles twice, and PoCL can wrap another driver's card.
    native = [each for each in real if each.platform != pocl.PLATFORM] or real
    if native:
        distinct = {each.handle.int_ptr: each for each in native}.values()
        return sorted(distinct, key=lambda each: -each.hardware.compute_units)
    usable = [each for each in found if each.platform != pocl.PLATFORM or pocl.can_link()]
    return sorted(usable, key=lambda each: [each.platform != name for name in (_SIMULATOR, pocl.PLATFORM)])[:1]


def explain_absence() -> str:
    """Return what to install, for when `find_devices` gives none."""
    has_pocl = any(each.platform == pocl.PLATFORM for each in list_devices())
    return pocl.LINKER_ADVICE if has_pocl else _DRIVER_ADVICE


def list_devices() -> list[GpuDevice]:
    """Return every device of every platform that has a compiler."""
    # Otherwise PoCL compiles each kernel twice: once for the binary that is cached, and again to launch it.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    try:
        import pyopencl as cl
    except (ImportError, OSError):
        return []

    def list_or_empty(getter: Any) -> list[Any]:
        try:
            return list(getter())
        except cl.Error:  # how both the loader and a driver say that they have none
            return []

    devices = [device for platform in list_or_empty(cl.get_platforms) for device in list_or_empty(platform.get_devices)]
    return [_describe(d) for d in devices if d.available and d.compiler_available and d.endian_little]


def _describe(device: Any) -> GpuDevice:
    import pyopencl as cl

    platform = device.platform.name.strip()
    extensions = device.extensions.split()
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
        has_ptx=is_nvidia and device.compute_capability_major_nv >= _FIRST_WITH_MMA,
        has_few_registers=is_intel_gpu,
    )
    details = {
        "platform": platform,
        "version": device.version.strip(),
        "compute_units": device.max_compute_units,
        "memory_bytes": device.global_mem_size,
        "f64": hardware.has_f64,
        "tensor_cores": hardware.has_ptx,
    }
    driver = f"{platform} {device.driver_version.strip()}"
    return GpuDevice(device.name.strip(), driver, details, hardware, device, _open_driver)


def _open_driver(device: Any, hardware: Hardware) -> Driver:
    from twinfer.kernels.gpu.opencl.driver import OpenCLDriver

    return OpenCLDriver(device, hardware)
