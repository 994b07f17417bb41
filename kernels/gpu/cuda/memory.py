"""Memory on the card, from a pool, and pinned memory on the host."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from operator import attrgetter

import numpy as np

from twinfer.kernels.gpu.cuda.api import Context, fetch

_GRAIN = 512
_MOST_IDLE_BYTES = 512 << 20
_get_address = attrgetter("address")


class Block:
    """A block is one allocation. Freeing it waits for all the work on the card, so none can still be using it."""

    def __init__(self, context: Context, size: int) -> None:
        with context as api:
            self.address: int = fetch(api.cuMemAlloc, size)
        context.release_with(self, api.cuMemFree, self.address)
        self.size = size
        self.identity = object()


class DeviceMemory:
    """It borrows a block, which goes back to its pool when this is dropped."""

    __slots__ = ("_block", "_pool", "address", "identity", "size")

    def __init__(self, block: Block, pool: MemoryPool) -> None:
        self._block, self._pool = block, pool
        self.address, self.identity, self.size = block.address, block.identity, block.size

    def __del__(self) -> None:
        self._pool.take_back(self._block)


class MemoryPool:
    """It hands out the first of the blocks that fit, so that a repeated call finds its graph's addresses unchanged."""

    def __init__(self, context: Context, device_bytes: int, keeps: bool) -> None:
        self._context = context
        self._device_bytes = device_bytes
        self._keeps = keeps
        self._idle: dict[int, list[Block]] = defaultdict(list)

    def allocate(self, size: int) -> DeviceMemory:
        """One thread at a time may call this, while any other gives blocks back."""
        if size > self._device_bytes:
            raise MemoryError(f"{size} bytes are more than the CUDA device has")
        grain = max(_GRAIN, 1 << size.bit_length() >> 4) if self._keeps else _GRAIN
        size = max(size + -size % grain, grain)
        if idle := self._idle.get(size):
            idle.remove(block := min(idle, key=_get_address))
            return DeviceMemory(block, self)
        if sum(size * len(blocks) for size, blocks in list(self._idle.items())) > _MOST_IDLE_BYTES:
            self._idle.clear()
        try:
            return DeviceMemory(Block(self._context, size), self)
        except MemoryError:
            self._idle.clear()
            return DeviceMemory(Block(self._context, size), self)

    def take_back(self, block: Block) -> None:
        if self._keeps and block.size <= _MOST_IDLE_BYTES:
            self._idle[block.size].append(block)


def pin(context: Context, size: int) -> np.ndarray:
    """Return new pinned bytes, which are freed with the last view of them."""
    with context as api:
        address = fetch(api.cuMemAllocHost, size)
    owner = (ctypes.c_uint8 * size).from_address(address)
    context.release_with(owner, api.cuMemFreeHost, address)
    return np.ctypeslib.as_array(owner)
