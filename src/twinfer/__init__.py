"""Serve OpenVINO IR models from generated CPU and GPU kernels, and see where devices disagree."""

import importlib
from typing import TYPE_CHECKING, Any

from twinfer.runtime.errors import (
    DeadlineError,
    DeviceError,
    InputError,
    LimitError,
    ModelError,
    TwinferError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from twinfer._api import Model, add_environment, convert, devices, load
    from twinfer._faults import diff, triage

__all__ = [
    "DeadlineError",
    "DeviceError",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "TwinferError",
    "UnsupportedError",
    "add_environment",
    "convert",
    "devices",
    "diff",
    "load",
    "triage",
]


def __getattr__(name: str) -> Any:
    """Every module of the project is inside this package, so importing it must cost next to nothing."""
    if name in __all__:
        return getattr(
            importlib.import_module("twinfer._faults" if name in ("diff", "triage") else "twinfer._api"), name
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
