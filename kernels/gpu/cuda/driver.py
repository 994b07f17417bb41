"""One CUDA device, opened."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from twinfer.kernels.gpu.cuda.api import Context
from twinfer.kernels.gpu.cuda.graphs import GraphRecording
from twinfer.kernels.gpu.cuda.memory import MemoryPool, pin
from twinfer.kernels.gpu.cuda.modules import ModuleCache
from twinfer.kernels.gpu.cuda.stream import CudaStream
from twinfer.kernels.gpu.driver import Driver, GpuStream, Recording
from twinfer.kernels.gpu.function import GpuFunction
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.pinned import PinnedPool


class Card(NamedTuple):
    device: int
    architecture: int
    """This is its compute capability, such as 90 for 9.0."""
    memory_bytes: int


class CudaDriver(Driver):
    source_suffix = ".cu"

    def __init__(self, card: Card, hardware: Hardware) -> None:
        self._card = card
        self._hardware = hardware
        self._context = Context(card.device)
        self._pinned = PinnedPool(partial(pin, self._context))
        self._modules = ModuleCache(self._context, hardware, card.architecture)

    def open_stream(self, is_for_weights: bool) -> GpuStream:
        pool = MemoryPool(self._context, self._card.memory_bytes, keeps=not is_for_weights)
        return CudaStream(self._context, pool, self._pinned)

    def anticipate(self, functions: Iterable[GpuFunction]) -> None:
        for function in functions:
            self._modules.request(function, False)

    def build(self, functions: Iterable[GpuFunction], progress: Callable[[int, int], None] | None) -> None:
        self._modules.build(functions, progress)
        self.builds = self._modules.count

    def record(self, slots: int) -> Recording:
        return GraphRecording(self._context, self._modules, slots, self._hardware.overlaps_launches)
