"""Builds functions into programs, and keeps their binaries on disk."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence

import pyopencl as cl

from twinfer.kernels import cache
from twinfer.kernels.backend import BackendError
from twinfer.kernels.gpu.function import GpuFunction, write_program
from twinfer.kernels.gpu.hardware import Hardware

_BUNDLE = 8
"""A program holds this many functions. Starting a build costs as much as a few small ones, and drivers build one
program at a time."""


class ProgramCache:
    def __init__(self, context: cl.Context, hardware: Hardware) -> None:
        self.count = 0
        self._context = context
        self._hardware = hardware
        self._device = device = context.devices[0]
        self._options = ["-cl-std=CL1.2"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._identity = (device.platform.version, device.name, device.driver_version, *self._options)
        self._by_function: dict[tuple[str, bool], cl.Program] = {}
        self._by_key: dict[str, cl.Program] = {}
        self._building = threading.Lock()

    def create_kernel(self, function: GpuFunction, wide: bool) -> cl.Kernel:
        """Return a new kernel object, with arguments of its own. If the function is built, this waits for no build."""
        if (function.name, wide) not in self._by_function:
            self.build([function], wide)
        return cl.Kernel(self._by_function[function.name, wide], function.name)

    def build(
        self, functions: Iterable[GpuFunction], wide: bool, progress: Callable[[int, int], None] | None = None
    ) -> None:
        with self._building:
            new = list({f.name: f for f in functions if (f.name, wide) not in self._by_function}.values())
            missing = [function for function in new if not self._restore(function, wide)]
            self.count += len(new)
            for first in range(0, len(missing), _BUNDLE):
                self._compile(missing[first : first + _BUNDLE], wide)
                if progress:
                    progress(min(first + _BUNDLE, len(missing)), len(missing))

    def _build_program(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # NVIDIA's always logs something
            return program.build(self._options, cache_dir=False)

    def _make_key(self, functions: Sequence[GpuFunction], wide: bool) -> str:
        return cache.key(*self._identity, write_program(functions, self._hardware, wide))

    def _restore(self, function: GpuFunction, wide: bool) -> bool:
        """Load a function from disk, where its entry names the binary that holds it. Return whether it was there."""
        key = (cache.fetch("opencl-index", self._make_key([function], wide)) or b"").decode()
        if key not in self._by_key:
            if not key or (binary := cache.fetch("opencl", key)) is None:
                return False
            try:
                self._by_key[key] = self._build_program(cl.Program(self._context, [self._device], [binary]))
            except cl.Error:
                return False
        self._by_function[function.name, wide] = self._by_key[key]
        return True

    def _compile(self, bundle: Sequence[GpuFunction], wide: bool) -> None:
        try:
            program = self._build_program(cl.Program(self._context, write_program(bundle, self._hardware, wide)))
        except cl.Error as error:
            raise BackendError(f"{self._device.name} could not build a kernel: {error}") from error
        key = self._make_key(bundle, wide)
        cache.keep("opencl", key, bytes(program.binaries[0]))
        for function in bundle:
            cache.keep("opencl-index", self._make_key([function], wide), key.encode())
            self._by_function[function.name, wide] = program
