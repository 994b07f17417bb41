"""Checks that PoCL can link. Its wheel runs the system's `ld -lgcc -lc`, and aborts the process if that fails."""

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


@cache
def can_link() -> bool:
    """Return whether PoCL can link. Unless the tools are in their usual places, a child process finds out by trying."""
    if all(any(map(glob, patterns)) for patterns in _USUAL_PLACES):
        return True
    environment = os.environ | {"POCL_KERNEL_CACHE": "0"}
    return subprocess.run([sys.executable, "-P", "-c", _TRIAL], env=environment, capture_output=True).returncode == 0
