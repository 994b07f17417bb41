"""Messages between two processes: a socket for small ones, and shared memory for tensors.

The memory has no name, so it goes with the last process that holds it, however that process ends.
"""

from __future__ import annotations

import mmap
import os
import pickle
import select
import socket
import struct
import tempfile
from typing import Any

import numpy as np

_INLINE_BYTES = 16 << 10
"""Well below a socket's buffer, so that sending never waits for a peer that hangs."""
_KEPT_BYTES = 64 << 20
_LONGEST_POLL = 86400.0
_START = mmap.PAGESIZE
"""Of tensors in the memory. The flag comes before them."""
_COUNTS = struct.Struct("II")
"""A message starts with its number of inline bytes, and of parts in the memory. Those bytes and the sizes follow."""


def shared_memory() -> int:
    if hasattr(os, "memfd_create"):
        memory = os.memfd_create("twinfer-tensors")
    else:
        with tempfile.TemporaryFile() as file:
            memory = os.dup(file.fileno())
    os.ftruncate(memory, _START)
    return memory


class Channel:
    """One end. It owns both descriptors. The ends take turns, so one region serves both ways."""

    def __init__(self, connection: int, memory: int) -> None:
        self._socket, self._memory = socket.socket(fileno=connection), memory
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._next: tuple[bytes, tuple[int, ...]] | None = None
        """A message that has been taken from the socket."""
        self.flag = mmap.mmap(memory, 1)
        """A byte that either end may write at any time."""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes > _INLINE_BYTES:
                large.append(raw)
            return raw.nbytes <= _INLINE_BYTES

        body = pickle.dumps(message, 5, buffer_callback=stays_inline)
        if len(body) > 2 * _INLINE_BYTES:
            large.append(memoryview(body))
            body = b""
        offset = _START
        for part in large:
            rest = part
            while rest.nbytes:
                written = os.pwrite(self._memory, rest, offset)
                rest, offset = rest[written:], offset + written
        sizes = struct.pack(f"{len(large)}Q", *map(len, large))
        self._socket.sendall(_COUNTS.pack(len(body), len(large)) + body + sizes)

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the peer's end, came in time."""
        if self._next:
            return True
        while seconds > _LONGEST_POLL:
            if self._poller.poll(_LONGEST_POLL * 1000):
                return True
            seconds -= _LONGEST_POLL
        return bool(self._poller.poll(max(seconds, 0) * 1000))

    def next_size(self) -> int:
        """How many bytes `receive` will copy from the memory. Waits and raises as that does."""
        return sum(self._peek()[1])

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError if the peer has gone."""
        (body, sizes), self._next = self._peek(), None
        parts, offset = [np.empty(size, np.uint8).data for size in sizes], _START
        for part in parts:
            rest = part
            while rest.nbytes:
                if not (read := os.preadv(self._memory, [rest], offset)):
                    raise EOFError
                rest, offset = rest[read:], offset + read
        if offset > _KEPT_BYTES:
            os.ftruncate(self._memory, _START)
        return pickle.loads(body or parts.pop(), buffers=parts)

    def close(self) -> None:
        if not self.flag.closed:
            self.flag.close()
            self._socket.close()
            os.close(self._memory)

    def _peek(self) -> tuple[bytes, tuple[int, ...]]:
        if self._next is None:
            inline, parts = _COUNTS.unpack(self._read(_COUNTS.size))
            rest = self._read(inline + 8 * parts)
            self._next = rest[:inline], struct.unpack_from(f"{parts}Q", rest, inline)
        return self._next

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data))):
                raise EOFError
            data += piece
        return data
