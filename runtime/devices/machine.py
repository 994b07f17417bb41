"""What a device's answers depend on, besides its driver."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np

_LIBRARIES = ("NumPy", "llvmlite", "Numba", "PyOpenCL", "OpenVINO", "twinfer")


def machine_facts() -> dict[str, str]:
    """Of the machine and the Python environment that this process runs in."""
    simd: Mapping[str, Any] = np.show_config(mode="dicts")["SIMD Extensions"]
    facts = {
        "system": platform.platform(),
        "instruction set": " ".join([platform.machine(), *simd.get("baseline", ()), *simd.get("found", ())]),
        "threads": str(os.cpu_count()),
        "Python": platform.python_version(),
    }
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library)
    return facts
