"""Prepares PoCL, the OpenCL driver that runs kernels on the CPU."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import cache
from glob import glob

PLATFORM = "Portable Computing Language"
LINKER_ADVICE = (
    "No GPU was found, and PoCL, which runs the GPU kernels on the CPU instead, cannot build them here: it needs a "
    "linker, libgcc and the C library's development files. Install them (Debian, Ubuntu: apt install gcc libc6-dev; "
    "Fedora, RHEL: dnf install gcc glibc-devel), or install your GPU's OpenCL driver."
)

_SETTINGS = {
    # Otherwise it compiles each kernel twice: once for the binary that is cached, and again to launch it.
    "POCL_WORK_GROUP_SPECIALIZATION": "0",
    # Its default, which vectorises across work items, gives zeros for some f16 products that Oclgrind finds sound.
    "POCL_WORK_GROUP_METHOD": "loops",
}
_USUAL_PLACES = (
    ("/usr/bin/ld",),
    ("/usr/lib*/gcc/*/*/libgcc.a",),
    ("/usr/lib*/libc.so", "/usr/lib/*-linux-gnu/libc.so"),
)
_TRIAL = f"""
import pyopencl as cl
platform = next(each for each in cl.get_platforms() if each.name.strip() == {PLATFORM!r})
context = cl.Context(platform.get_devices()[:1])
cl.Program(context, "__kernel void trial(__global int *x) {{ *x = 1; }}").build(cache_dir=False).binaries
"""


def configure() -> list[str]:
    """Set what the user has not, before PoCL is loaded. Return the settings, on which its binaries depend."""
    return [os.environ.setdefault(name, value) for name, value in _SETTINGS.items()]


@cache
def can_link() -> bool:
    """Return whether PoCL can link. Its wheel runs the system's `ld -lgcc -lc`, and aborts the process if that fails.

    Unless the tools are in their usual places, a child process finds out by trying.
    """
    if all(any(map(glob, patterns)) for patterns in _USUAL_PLACES):
        return True
    environment = os.environ | {"POCL_KERNEL_CACHE": "0"}
    return subprocess.run([sys.executable, "-P", "-c", _TRIAL], env=environment, capture_output=True).returncode == 0
