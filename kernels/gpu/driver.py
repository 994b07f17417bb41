"""What the GPU back end asks of a driver: streams with their memory, a compiler, and recorded launches."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinfer.kernels.backend import Memory, Stream
from twinfer.kernels.gpu.function import GpuFunction
from twinfer.kernels.gpu.hardware import Hardware


class Call(NamedTuple):
    """A call is a function with its grid and its operands, which its buffers' and symbols' ids index."""

    function: GpuFunction
    wide: bool
    groups: int
    memories: Sequence[Memory]
    numbers: Sequence[int]


class Recording(ABC):
    """A recording has numbered slots, each of which holds calls that are ready to launch on one stream.

    It keeps neither the stream nor the calls' memories alive. Its user holds the stream's lock.
    """

    @abstractmethod
    def bind(self, slot: int, calls: Sequence[Call], stream: Any) -> None:
        """Replace a slot's calls."""

    @abstractmethod
    def launch(self, stream: Any, slot: int | None = None) -> None:
        """Start one slot's calls, or all of them in order."""

    @abstractmethod
    def measure(self, stream: Any) -> float:
        """Run all the calls, and return the seconds that the device took, give or take a constant."""

    @abstractmethod
    def profile(self, stream: Any) -> list[float]:
        """Run all the calls, and return the seconds that each slot took."""


class GpuStream(Stream, ABC):
    """Each stream has its own pool. Freed memory may be handed out again at once, since a stream keeps its order."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Threads hold this whenever they use the stream. NVIDIA's OpenCL crashes if two copy on one queue at once."""

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Return memory whose attribute `size` is at least this."""

    @abstractmethod
    def upload(self, data: np.ndarray) -> Memory: ...

    @abstractmethod
    def download(self, memory: Memory, size: int) -> np.ndarray: ...

    @abstractmethod
    def identify(self, memories: Sequence[Memory]) -> list[object]:
        """Return an object for each memory, which is the same one for as long as a call that is bound to it holds."""


class Driver(ABC):
    source_suffix: str
    builds = 0
    """This many functions were compiled or fetched from the disk cache."""

    @abstractmethod
    def open_stream(self, is_for_weights: bool) -> GpuStream:
        """Return a new stream. One for weights pools no memory."""

    @abstractmethod
    def anticipate(self, functions: Iterable[GpuFunction]) -> None:
        """Start to compile these functions, if that can be done in the background."""

    @abstractmethod
    def build(self, functions: Iterable[GpuFunction], progress: Callable[[int, int], None] | None) -> None:
        """Compile those that are new, with narrow positions, reporting (done, total)."""

    @abstractmethod
    def record(self, slots: int) -> Recording:
        """Return a recording with this many empty slots."""


@dataclass(frozen=True)
class GpuDevice:
    name: str
    driver: str
    details: dict[str, Any]
    hardware: Hardware
    handle: Any
    """This is the driver's own name for the device."""
    open_driver: Callable[[Any, Hardware], Driver]
    """It takes the handle and the hardware."""

    @property
    def emulated(self) -> bool:
        return self.hardware.emulated

    @property
    def platform(self) -> str:
        return self.details["platform"]
