"""What the compiler asks of a back end: memory, and a way to run a list of kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.kernel import Kernel

Memory = Any
"""A back end's handle to some bytes. They are freed when it is dropped."""


class BackendError(Exception):
    """The driver or the compiler failed."""


class MissingFeatureError(BackendError):
    """The hardware lacks something that the kernel needs, such as 64-bit floats."""


class Relayout(NamedTuple):
    """A relayout rearranges a constant for a compiled kernel. It writes buffer 0 from buffer 1, and has no symbols."""

    source: int
    """This is the constant's id among the compiled kernel's buffers."""
    kernel: Kernel
    size: int
    """The result takes this many bytes."""


@dataclass(eq=False)
class CompiledKernel:
    """A compiled kernel is a kernel as a back end has scheduled it."""

    relayouts: tuple[Relayout, ...]
    """The relayouts' results follow the kernel's own buffers in a launch."""
    unused: frozenset[int]
    """The code does not touch the buffers with these ids, so any small memory will do for them."""
    source: str
    """This is the generated code, for people to read."""


class Launch(NamedTuple):
    compiled: CompiledKernel
    memories: tuple[int, ...]
    """Each buffer id has a position in the command list's memories."""
    arguments: tuple[int, ...]
    """Each symbol id has a position in the command list's arguments."""


class Stream:
    """A stream runs command lists one after another. It owns whatever a run changes, such as a workspace."""

    def synchronise(self) -> None:
        """Wait for all its work, after which another stream may use the memory that it wrote."""


class CommandList(ABC):
    """A command list runs its launches in order. Several threads may run it at once, each on its own stream."""

    _kept: Sequence[Memory] = ()

    def keep(self, memories: Sequence[Memory]) -> None:
        """Before any run, take the memories that follow each run's own, such as weights."""
        self._kept = memories

    @abstractmethod
    def run(
        self,
        memories: Sequence[Memory],
        arguments: tuple[int, ...],
        stream: Stream | None = None,
        stop: Callable[[], object] | None = None,
    ) -> None:
        """Run on a stream, or on the default one. It may return before the work is done; `download` waits for it.

        A long run calls `stop` now and then between kernels, on the calling thread. If that raises, the run
        passes it on. The outputs then hold anything, but no kernel is still using the memories.
        """

    @abstractmethod
    def profile(
        self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: Stream | None = None
    ) -> list[float]:
        """Run, and return the seconds that each launch took."""


class Backend(ABC):
    source_suffix: str
    builds = 0
    """This many kernels were compiled or fetched from the disk cache."""
    has_f64 = True
    """Without 64-bit floats it emulates their arithmetic, and `schedule` raises MissingFeatureError for the rest."""
    multiplies_bytes = False
    """This says whether the back end multiplies 8-bit integers faster than floats."""
    prefers_wide_products = False
    """This says whether one wide GEMM fills the device better than several narrow ones."""
    attention_precisions: tuple[str, ...] = ()
    """At these precisions, fused attention is faster than two GEMMs, even with many queries."""
    widest_attention_head: int | None = None
    """If this is set, that holds only for heads up to this width."""
    prefers_narrow_weights = False
    """This says whether a product of a few rows is faster for weights that it must widen."""
    has_lockstep = False
    """This says whether the back end runs kernels that are `in_lockstep`."""
    default_stream = Stream()
    """This stream has the whole device, and is shared by all who open none of their own."""

    @property
    def loading_stream(self) -> Stream:
        """Return the stream for weights, which no call holds up. Any stream may read what was uploaded on it."""
        return self.default_stream

    def open_stream(self, threads: int | None = None) -> Stream:
        """Return a stream that can run beside the others, on a fair share of the device and at most `threads` threads.

        A back end with a single queue returns its default.
        """
        return self.default_stream

    @abstractmethod
    def allocate(self, size: int, stream: Stream | None = None) -> Memory:
        """Return `size` bytes, which may be none, holding anything, for use on a stream. Raise MemoryError."""

    @abstractmethod
    def upload(self, data: np.ndarray, stream: Stream | None = None) -> Memory:
        """Copy contiguous bytes for a stream to read. Kernels never write to the result, so it may share them."""

    @abstractmethod
    def download(self, memory: Memory, size: int, stream: Stream | None = None) -> np.ndarray:
        """Return a memory's first bytes once a stream has done its work. The result may share them."""

    @abstractmethod
    def schedule(self, kernel: Kernel) -> CompiledKernel:
        """Choose loops and generate code, for a kernel from `canonicalise`. Equal kernels share the result."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None = None) -> CommandList:
        """Compile whichever kernels are new, reporting (done, total)."""


def argument_values(kernel_symbols: Sequence[Expr], values: Sequence[int]) -> dict[Expr, Any]:
    """Return a launch's arguments by symbol, ready for `evaluate`."""
    return {symbol: values[symbol.value[0]] for symbol in kernel_symbols}
