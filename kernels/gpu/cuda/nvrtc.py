"""Compiles CUDA C++ to machine code with NVRTC, which needs no GPU. Threads may compile side by side."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from twinfer.kernels.backend import BackendError

_OLDEST = (12, 9)


class Nvrtc:
    def __init__(self) -> None:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
        except (ImportError, OSError, RuntimeError) as error:
            raise BackendError("NVRTC is not installed: pip install '.[cuda]'") from error
        major, minor, count = c_int(), c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        self.version = (major.value, minor.value)
        if self.version < _OLDEST:
            raise BackendError("NVRTC is older than {}.{}: pip install '.[cuda]'".format(*_OLDEST))
        self._library.nvrtcGetNumSupportedArchs(byref(count))
        self._library.nvrtcGetSupportedArchs(architectures := (c_int * count.value)())
        self.architectures = frozenset(architectures)
        """It compiles for these compute capabilities, such as 90 for 9.0."""

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        """Return a cubin, or raise BackendError with the compiler's log."""
        program = c_void_p()
        if self._library.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None):
            raise BackendError("NVRTC could not start a program")
        try:
            flags = (c_char_p * len(options))(*map(str.encode, options))
            if self._library.nvrtcCompileProgram(program, len(options), flags):
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise BackendError(f"NVRTC could not build a kernel: {log}")
            return self._read(program, "CUBIN")
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _read(self, program: c_void_p, part: str) -> bytes:
        size = c_size_t()
        self._library[f"nvrtcGet{part}Size"](program, byref(size))
        self._library[f"nvrtcGet{part}"](program, content := ctypes.create_string_buffer(size.value))
        return content.raw


load_nvrtc = cache(Nvrtc)


def list_options(architecture: int) -> list[str]:
    """Return the options for a compute capability. A multiply and an add are fused only where the source says so."""
    target = "90a" if architecture == 90 else architecture  # only that target has wgmma
    return [
        f"--gpu-architecture=sm_{target}",
        "--fmad=false",
        "--device-as-default-execution-space",
        "--minimal",
        "--no-cache",
        "-w",
    ]
