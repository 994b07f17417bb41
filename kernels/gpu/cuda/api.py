"""The calls into libcuda, which comes with NVIDIA's display driver."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

from twinfer.kernels.backend import BackendError

_OUT_OF_MEMORY = 2
# A parameter is an `i`nt, or is as wide as a `p`ointer, as handles, device addresses and sizes are.
_SIGNATURES = {
    "cuInit": "i",
    "cuDriverGetVersion": "p",
    "cuDeviceGetCount": "p",
    "cuDeviceGet": "pi",
    "cuDeviceGetName": "pii",
    "cuDeviceGetAttribute": "pii",
    "cuDeviceTotalMem_v2": "pi",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuCtxPushCurrent_v2": "p",
    "cuCtxPopCurrent_v2": "p",
    "cuMemAlloc_v2": "pp",
    "cuMemFree_v2": "p",
    "cuMemAllocHost_v2": "pp",
    "cuMemFreeHost": "p",
    "cuMemcpyHtoDAsync_v2": "pppp",
    "cuMemcpyDtoHAsync_v2": "pppp",
    "cuStreamCreate": "pi",
    "cuStreamSynchronize": "p",
    "cuStreamDestroy_v2": "p",
    "cuEventCreate": "pi",
    "cuEventElapsedTime": "ppp",
    "cuEventDestroy_v2": "p",
    "cuModuleLoadData": "pp",
    "cuModuleGetFunction": "ppp",
    "cuModuleUnload": "p",
    "cuFuncSetAttribute": "pii",
    "cuLaunchKernel": "piiiiiiippp",
    "cuGraphCreate": "pi",
    "cuGraphAddKernelNode_v2": "ppppp",
    "cuGraphAddEventRecordNode": "ppppp",
    "cuGraphAddDependencies_v2": "ppppp",
    "cuGraphInstantiateWithFlags": "ppp",
    "cuGraphExecKernelNodeSetParams_v2": "ppp",
    "cuGraphLaunch": "pp",
    "cuGraphExecDestroy": "p",
    "cuGraphDestroy": "p",
}


class KernelNodeParams(ctypes.Structure):
    """This is CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class Api:
    """Each call is an attribute, less its version. One that fails raises BackendError or MemoryError."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
            for name, signature in _SIGNATURES.items():
                function: Any = self._library[name]
                function.argtypes = [c_int if letter == "i" else c_void_p for letter in signature]
                function.errcheck = self._check
                setattr(self, name.removesuffix("_v2"), function)
        except OSError as error:
            raise BackendError("NVIDIA's driver is not installed") from error
        except AttributeError as error:
            raise BackendError("NVIDIA's driver is older than CUDA 12.3") from error
        self.cuInit(0)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def _check(self, status: int, function: Any, arguments: object) -> int:
        if status == _OUT_OF_MEMORY:
            raise MemoryError("the CUDA device is out of memory")
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise BackendError(
                f"the CUDA driver failed in {function.__name__}: {(text.value or b'').decode()} ({status})"
            )
        return status


load_api = cache(Api)


def fetch(function: Callable[..., object], *arguments: object, kind: Any = c_void_p) -> Any:
    """Make a call whose first parameter points to its result, and return that."""
    result = kind()
    function(byref(result), *arguments)
    return result.value


class Context:
    """A device's primary context, which PyTorch shares. A thread enters it for its calls, and leaves its own intact."""

    def __init__(self, device: int) -> None:
        self._api = load_api()
        self._handle = fetch(self._api.cuDevicePrimaryCtxRetain, device)

    def __enter__(self) -> Api:
        self._api.cuCtxPushCurrent(self._handle)
        return self._api

    def __exit__(self, *error: object) -> None:
        self._api.cuCtxPopCurrent(None)

    def release_with(self, owner: object, destructor: Callable[[int], object], handle: int) -> None:
        """Destroy a handle when its owner is dropped."""

        def release() -> None:
            with contextlib.suppress(BackendError), self:  # after a fault, every call in a context fails
                destructor(handle)

        weakref.finalize(owner, release).atexit = False
