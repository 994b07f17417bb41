"""What is kept on a device: weights, scratch space, and tensors between steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from twinfer.kernels.backend import Backend, Launch, Memory, Relayout, Stream
from twinfer.kernels.ir.kernel import Kernel
from twinfer.runtime.boundary import Constant
from twinfer.runtime.codegen.layout import stays_packed
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.mapping import drop_pages


class Resident:
    """A row-major tensor on the host, the device or both. It crosses only when the other side asks."""

    def __init__(
        self,
        backend: Backend,
        stream: Stream,
        dtype: DType,
        shape: tuple[int, ...],
        values: np.ndarray | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self.stream = stream
        """It crosses on this stream."""
        self._backend, self._values, self._memory = backend, values, memory

    def array(self) -> np.ndarray:
        if self._values is None:
            size = math.prod(self.shape) * self.dtype.numpy.itemsize
            data = self._backend.download(self._memory, size, self.stream)
            self._values = data.view(self.dtype.numpy).reshape(self.shape)
        return self._values

    def memory(self) -> Memory:
        if self._memory is None:
            self._memory = self._backend.upload(_view_bytes(self.array()), self.stream)
        return self._memory

    def detach(self, lent: Sequence[np.ndarray]) -> None:
        """Copy the values if they may lie in one of these arrays, which their owner will change."""
        if self._values is not None and any(np.may_share_memory(self._values, array) for array in lent):
            self._values, self._memory = self._values.copy(), None


class Weights:
    """It holds each constant once in each layout that some kernel reads it in."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._held: dict[tuple[Constant, Kernel | None], Memory] = {}

    def upload(self, weight: Constant) -> Memory:
        key = (weight, None)
        if key not in self._held:
            self._held[key] = self._transfer(weight)
        return self._held[key]

    def rearrange(self, weight: Constant, relayout: Relayout) -> Memory:
        key, backend = (weight, relayout.kernel), self._backend
        if key not in self._held:
            stream = backend.loading_stream
            memories = [backend.allocate(relayout.size, stream), self._transfer(weight)]
            backend.prepare([Launch(backend.schedule(relayout.kernel), (0, 1), ())]).run(memories, (), stream)
            stream.synchronise()
            drop_pages(weight.data)
            self._held[key] = memories[0]
        return self._held[key]

    def _transfer(self, weight: Constant) -> Memory:
        is_raw = stays_packed(weight.element_type) or not weight.element_type.is_packed
        data = weight.data if is_raw else _view_bytes(weight.reference())
        return self._backend.upload(data, self._backend.loading_stream)


class Scratch:
    """Numbered blocks that all programs share in one execution context, each as large as any has needed."""

    def __init__(self, backend: Backend, stream: Stream) -> None:
        self._backend = backend
        self._stream = stream
        self._sizes: list[int] = []
        self._blocks: list[Memory] = []
        self._latest: Sequence[int] = ()

    def count_bytes(self) -> int:
        return sum(self._sizes)

    def reserve(self, sizes: Sequence[int]) -> list[Memory]:
        for n, size in enumerate(() if sizes is self._latest else sizes):
            if n == len(self._sizes) or size > self._sizes[n]:
                self._blocks[n : n + 1] = [self._backend.allocate(size, self._stream)]
                self._sizes[n : n + 1] = [size]
        self._latest = sizes
        return self._blocks[: len(sizes)]


def _view_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
