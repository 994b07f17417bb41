"""Builds functions into programs, and keeps their binaries on disk."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence

import pyopencl as cl

from twinfer.kernels import cache
from twinfer.kernels.backend import BackendError
from twinfer.kernels.gpu.dialect import prelude
from twinfer.kernels.gpu.schedule import GpuFunction

_BUNDLE = 8
"""Functions a program. Starting a build costs as much as a few small ones, and drivers build one program at a time."""


class ProgramCache:
    def __init__(self, context: cl.Context) -> None:
        self.count = 0
        self._context = context
        self._device = device = context.devices[0]
        self._options = ["-cl-std=CL1.2"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._identity = (device.platform.version, device.name, device.driver_version, *self._options)
        self._by_function: dict[tuple[str, bool], cl.Program] = {}
        self._by_key: dict[str, cl.Program] = {}

    def kernel(self, function: GpuFunction, wide: bool) -> cl.Kernel:
        """A new one, with arguments of its own."""
        self.build([function], wide)
        return cl.Kernel(self._by_function[function.name, wide], function.name)

    def build(
        self, functions: Iterable[GpuFunction], wide: bool, progress: Callable[[int, int], None] | None = None
    ) -> None:
        new = list({f.name: f for f in functions if (f.name, wide) not in self._by_function}.values())
        missing = [function for function in new if not self._restore(function, wide)]
        self.count += len(new)
        for first in range(0, len(missing), _BUNDLE):
            self._compile(missing[first : first + _BUNDLE], wide)
            if progress:
                progress(min(first + _BUNDLE, len(missing)), len(missing))

    def _built(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # NVIDIA's always logs something
            return program.build(self._options, cache_dir=False)

    def _key(self, functions: Sequence[GpuFunction], wide: bool) -> str:
        return cache.key(*self._identity, _source(functions, wide))

    def _restore(self, function: GpuFunction, wide: bool) -> bool:
        """Each function's entry on disk names the binary that holds it."""
        key = (cache.fetch("opencl-index", self._key([function], wide)) or b"").decode()
        if key not in self._by_key:
            if not key or (binary := cache.fetch("opencl", key)) is None:
                return False
            try:
                self._by_key[key] = self._built(cl.Program(self._context, [self._device], [binary]))
            except cl.Error:
                return False
        self._by_function[function.name, wide] = self._by_key[key]
        return True

    def _compile(self, bundle: Sequence[GpuFunction], wide: bool) -> None:
        try:
            program = self._built(cl.Program(self._context, _source(bundle, wide)))
        except cl.Error as error:
            raise BackendError(f"{self._device.name} could not build a kernel: {error}") from error
        key = self._key(bundle, wide)
        cache.keep("opencl", key, bytes(program.binaries[0]))
        for function in bundle:
            cache.keep("opencl-index", self._key([function], wide), key.encode())
            self._by_function[function.name, wide] = program


def _source(functions: Sequence[GpuFunction], wide: bool) -> str:
    return "\n".join([prelude(wide), *(function.source for function in functions)])
