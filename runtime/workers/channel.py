"""Messages between two processes: a socket for small ones, and shared memory for tensors.

The memory has no name, so it goes with the last process that holds it, however that process ends.
"""

from __future__ import annotations

import os
import pickle
import select
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

_INLINE_BYTES = 16 << 10
"""Well below a socket's buffer, so that sending never waits for a peer that hangs."""
_KEPT_BYTES = 64 << 20
_LONGEST_POLL = 86400.0


def shared_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("twinfer-tensors")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """One end. It owns both descriptors. The ends take turns, so one region serves both ways."""

    def __init__(self, socket: int, memory: int) -> None:
        self._connection, self._memory = Connection(socket), memory
        self._poller = select.poll()
        self._poller.register(socket, select.POLLIN)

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
        offset = 0
        for part in large:
            rest = part
            while rest.nbytes:
                written = os.pwrite(self._memory, rest, offset)
                rest, offset = rest[written:], offset + written
        self._connection.send_bytes(pickle.dumps((body, [part.nbytes for part in large])))

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the peer's end, came in time."""
        while seconds > _LONGEST_POLL:
            if self._poller.poll(_LONGEST_POLL * 1000):
                return True
            seconds -= _LONGEST_POLL
        return bool(self._poller.poll(max(seconds, 0) * 1000))

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError if the peer has gone."""
        body, sizes = pickle.loads(self._connection.recv_bytes())
        parts, offset = [np.empty(size, np.uint8).data for size in sizes], 0
        for part in parts:
            rest = part
            while rest.nbytes:
                if not (read := os.preadv(self._memory, [rest], offset)):
                    raise EOFError
                rest, offset = rest[read:], offset + read
        if offset > _KEPT_BYTES:
            os.ftruncate(self._memory, 0)
        return pickle.loads(body or parts.pop(), buffers=parts)

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            os.close(self._memory)
