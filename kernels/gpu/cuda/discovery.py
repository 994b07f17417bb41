"""Finds the cards that CUDA can drive. It can be imported where CUDA is missing."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t

from twinfer.kernels.backend import BackendError
from twinfer.kernels.gpu.cuda.api import Api, fetch, load_api
from twinfer.kernels.gpu.cuda.driver import Card, CudaDriver
from twinfer.kernels.gpu.cuda.nvrtc import load_nvrtc
from twinfer.kernels.gpu.driver import GpuDevice
from twinfer.kernels.gpu.hardware import Hardware

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # of CUdevice_attribute
_AMPERE, _HOPPER = 80, 90


def find_devices() -> list[GpuDevice]:
    """Return the cards that NVRTC compiles for. If there are none, raise BackendError with the reason."""
    api, nvrtc = load_api(), load_nvrtc()
    major, minor = divmod(fetch(api.cuDriverGetVersion, kind=c_int) // 10, 100)
    if nvrtc.version[0] > major:
        raise BackendError(f"NVRTC {nvrtc.version[0]} is too new for a driver of CUDA {major}.{minor}")
    driver = "CUDA {}.{}, NVRTC {}.{}".format(major, minor, *nvrtc.version)
    cards = [_describe(api, n, driver) for n in range(fetch(api.cuDeviceGetCount, kind=c_int))]
    if usable := [card for card in cards if card.handle.architecture in nvrtc.architectures]:
        return usable
    raise BackendError("there is no card that this NVRTC compiles for")


def describe_hardware(architecture: int, multiprocessors: int, shared_bytes: int) -> Hardware:
    return Hardware(
        emulated=False,
        compute_units=multiprocessors,
        local_bytes=shared_bytes,
        largest_group=1024,
        parameter_bytes=32764,
        has_f64=True,
        has_ptx=architecture >= _AMPERE,
        language="cuda",
        has_wgmma=architecture == _HOPPER,
        overlaps_launches=architecture >= _HOPPER,
    )


def _describe(api: Api, ordinal: int, driver: str) -> GpuDevice:
    device = fetch(api.cuDeviceGet, ordinal, kind=c_int)
    multiprocessors, major, minor, shared_bytes = (
        fetch(api.cuDeviceGetAttribute, attribute, device, kind=c_int)
        for attribute in (_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES)
    )
    api.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device)
    card = Card(device, major * 10 + minor, fetch(api.cuDeviceTotalMem, device, kind=c_size_t))
    hardware = describe_hardware(card.architecture, multiprocessors, shared_bytes)
    details = {
        "platform": "CUDA",
        "version": f"compute capability {major}.{minor}",
        "compute_units": multiprocessors,
        "memory_bytes": card.memory_bytes,
        "f64": True,
        "tensor_cores": hardware.has_ptx,
    }
    return GpuDevice(name.value.decode().strip(), driver, details, hardware, card, CudaDriver)
