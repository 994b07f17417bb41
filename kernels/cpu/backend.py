"""Runs kernels on this machine's processor."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from twinfer.kernels import cache
from twinfer.kernels.backend import Backend, BackendError, CommandList, CompiledKernel, Launch, Stream
from twinfer.kernels.container import count_usable_cores
from twinfer.kernels.cpu.command_list import CpuCommandList, CpuStream
from twinfer.kernels.cpu.compiled import CpuKernel
from twinfer.kernels.cpu.memory import HostMemory
from twinfer.kernels.cpu.target import Target, host
from twinfer.kernels.cpu.thread_pool import ThreadPool
from twinfer.kernels.ir.kernel import Kernel

_CACHED_KERNELS = 2048


class CpuBackend(Backend):
    source_suffix = ".ll"
    attention_precisions = ("f32", "f16", "bf16")
    has_lockstep = True
    prefers_narrow_weights = True

    def __init__(self, threads: int | None = None, checked: bool = False, target: Target | None = None) -> None:
        """With `checked`, code tests every load and store against its buffer's size, as does TWINFER_BOUNDS_CHECK=1."""
        self.threads = _check_threads(_read_default_threads() if threads is None else threads)
        cache.read_limit()  # a bad setting is refused now, and not at some later compile
        self._checked = checked or os.environ.get("TWINFER_BOUNDS_CHECK") == "1"
        self._target = target or host()
        self._pool = ThreadPool(self.threads)
        self.default_stream = self.open_stream()
        self.multiplies_bytes = self._target.is_x86

    def describe(self) -> dict[str, Any]:
        return {
            "name": _read_processor_name() or self._target.cpu,
            "driver": f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, llvmlite {llvmlite.__version__}",
            "instruction_set": self._target.instruction_set,
            "threads": self.threads,
        }

    def open_stream(self, threads: int | None = None) -> Stream:
        most = self.threads if threads is None else min(_check_threads(threads), self.threads)
        return CpuStream(self._pool, most)

    def allocate(self, size: int, stream: Stream | None = None) -> HostMemory:
        return HostMemory.allocate(size)

    def upload(self, data: np.ndarray, stream: Stream | None = None) -> HostMemory:
        return HostMemory(data.reshape(-1).view(np.uint8))

    def download(self, memory: HostMemory, size: int, stream: Stream | None = None) -> np.ndarray:
        return memory.bytes[:size]

    def schedule(self, kernel: Kernel) -> CompiledKernel:
        return _schedule(kernel, self._target, self._checked)

    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> CommandList:
        kernels = dict.fromkeys(launch.compiled for launch in launches)
        unbuilt = [kernel for kernel in kernels if isinstance(kernel, CpuKernel) and not kernel.functions]
        for done, kernel in enumerate(unbuilt, 1):
            kernel.build()
            self.builds += 1
            if progress is not None:
                progress(done, len(unbuilt))
        return CpuCommandList(launches, self.default_stream)


_schedule = lru_cache(_CACHED_KERNELS)(CpuKernel)


def _check_threads(threads: int) -> int:
    if threads < 1:
        raise BackendError(f"the number of threads must be at least 1, not {threads}")
    return threads


def _read_default_threads() -> int:
    if chosen := os.environ.get("TWINFER_THREADS"):
        if not chosen.isdecimal():
            raise BackendError(f"TWINFER_THREADS must be a whole number, not {chosen!r}")
        return int(chosen)
    return count_usable_cores()


def _read_processor_name() -> str | None:
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    except OSError:
        return None
