"""Finds the GPUs to offer, and chooses each one's driver."""

from __future__ import annotations

import os

from twinfer.kernels.backend import BackendError
from twinfer.kernels.gpu.cuda import discovery as cuda
from twinfer.kernels.gpu.driver import GpuDevice
from twinfer.kernels.gpu.opencl import discovery as opencl

DRIVER_VARIABLE = "TWINFER_GPU_DRIVER"


def find_devices() -> list[GpuDevice]:
    """Return every real GPU, the largest first, through CUDA where that can be used. Failing any, return an emulator.

    Raise BackendError, with what to install, if there is none.
    """
    wanted = os.environ.get(DRIVER_VARIABLE, "").strip().lower()
    if wanted not in ("", "cuda", "opencl"):
        raise BackendError(f"{DRIVER_VARIABLE} must be cuda or opencl, not {wanted!r}")
    try:
        found = [] if wanted == "opencl" else cuda.find_devices()
    except BackendError as error:
        if wanted:
            raise BackendError(f"{DRIVER_VARIABLE} asks for CUDA, but {error}") from error
        found = []
    if wanted != "cuda":
        names = {each.name for each in found}  # CUDA takes all the cards of one model, or none
        found += [each for each in opencl.find_devices() if each.name not in names and not (names and each.emulated)]
    if not found:
        raise BackendError(opencl.explain_absence())
    return sorted(found, key=lambda each: -each.hardware.compute_units)
