"""Compiles functions on all the host's cores, keeps their machine code on disk, and loads it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from twinfer.kernels import cache
from twinfer.kernels.gpu.cuda.api import Context, fetch
from twinfer.kernels.gpu.cuda.nvrtc import list_options, load_nvrtc
from twinfer.kernels.gpu.function import GpuFunction, write_program
from twinfer.kernels.gpu.hardware import Hardware

_MOST_COMPILERS = 16
_MAX_DYNAMIC_SHARED_BYTES = 8  # of CUfunction_attribute


class ModuleCache:
    def __init__(self, context: Context, hardware: Hardware, architecture: int) -> None:
        self._context = context
        self._hardware = hardware
        self._options = list_options(architecture)
        self._compilers = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS), "twinfer-nvrtc")
        self._requests: dict[tuple[str, bool], Future[int]] = {}
        self._compiled: set[str] = set()
        """These were not on disk, and have yet to be counted in a report of progress."""
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return len(self._requests)

    def request(self, function: GpuFunction, wide: bool) -> Future[int]:
        """Return the function's handle, once it is loaded. One that failed to load is tried again."""
        with self._lock:
            request = self._requests.get((function.name, wide))
            if request is None or (request.done() and request.exception()):
                source = write_program([function], self._hardware, wide)
                key = cache.key(load_nvrtc().version, *self._options, source)
                if (cubin := cache.fetch("cuda", key)) is None:
                    self._compiled.add(function.name)
                request = self._compilers.submit(self._load, function, source, key, cubin)
                self._requests[function.name, wide] = request
            return request

    def build(self, functions: Iterable[GpuFunction], progress: Callable[[int, int], None] | None) -> None:
        requests = {function.name: self.request(function, False) for function in functions}
        new = [name for name in requests if name in self._compiled]
        for done, name in enumerate(new, 1):
            requests[name].result()
            self._compiled.discard(name)
            if progress:
                progress(done, len(new))
        for request in requests.values():
            request.result()

    def _load(self, function: GpuFunction, source: str, key: str, cubin: bytes | None) -> int:
        if cubin is None:
            cubin = load_nvrtc().compile(source, self._options)
            cache.keep("cuda", key, cubin)
        with self._context as api:
            module = fetch(api.cuModuleLoadData, cubin)
            self._context.release_with(self, api.cuModuleUnload, module)
            handle = fetch(api.cuModuleGetFunction, module, function.name.encode())
            if function.shared_bytes:
                api.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, function.shared_bytes)
        return handle
