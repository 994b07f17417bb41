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
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_INLINE_BYTES = 16 << 10
"""Well below a socket's buffer, so that sending never waits for a peer that hangs."""
_KEPT_BYTES = 64 << 20
_LONGEST_POLL = 86400.0
_ALIGNMENT = 64
_MAPPED_BYTES = 8 << 20
"""The start of the memory holds the flag and the parts that are lent. Parts that are copied come after."""
_HEAD = struct.Struct("II?")
"""A message's number of inline bytes and of parts, and whether those are lent. The bytes and the sizes follow."""


class _Message(NamedTuple):
    inline: bytes
    sizes: tuple[int, ...]
    is_lent: bool


def shared_memory() -> int:
    if hasattr(os, "memfd_create"):
        memory = os.memfd_create("twinfer-tensors")
    else:
        with tempfile.TemporaryFile() as file:
            memory = os.dup(file.fileno())
    os.ftruncate(memory, _MAPPED_BYTES)
    return memory


class Channel:
    """One end. It owns both descriptors. The ends take turns, so one region serves both ways."""

    def __init__(self, connection: int, memory: int) -> None:
        self._socket, self._memory = socket.socket(fileno=connection), memory
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._next: _Message | None = None
        """A message that has been taken from the socket."""
        self._mapped = memoryview(mmap.mmap(memory, _MAPPED_BYTES))
        self.flag = self._mapped[:1]
        """A byte that either end may write at any time."""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, lend: bool = False) -> None:
        """With `lend`, the peer's arrays may lie in the shared memory, and so last only until the next message."""
        large: list[memoryview] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes > _INLINE_BYTES:
                large.append(raw)
            return raw.nbytes <= _INLINE_BYTES

        body = pickle.dumps(message, 5, buffer_callback=stays_inline)
        if len(body) > 2 * _INLINE_BYTES:
            large.append(memoryview(body))
            body = b""
        sizes = [part.nbytes for part in large]
        if lend := lend and sum(sizes) + _ALIGNMENT * (len(sizes) + 1) <= _MAPPED_BYTES:
            for place, part in zip(self._lent(sizes), large, strict=True):
                place[:] = part
        else:
            self._write(large)
        self._socket.sendall(_HEAD.pack(len(body), len(sizes), lend) + body + struct.pack(f"{len(sizes)}Q", *sizes))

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
        return sum(self._peek().sizes)

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError if the peer has gone."""
        (body, sizes, is_lent), self._next = self._peek(), None
        parts = self._lent(sizes) if is_lent else self._copied(sizes)
        return pickle.loads(body or parts.pop(), buffers=parts)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._socket.close()
            os.close(self._memory)
            self.flag = self._mapped = memoryview(bytearray(1))  # the mapping goes with its last view

    def _lent(self, sizes: Sequence[int]) -> list[memoryview]:
        places, offset = [], _ALIGNMENT
        for size in sizes:
            places.append(self._mapped[offset : offset + size])
            offset += size + -size % _ALIGNMENT
        return places

    def _write(self, parts: Sequence[memoryview]) -> None:
        offset = _MAPPED_BYTES
        for rest in parts:
            while rest.nbytes:
                written = os.pwrite(self._memory, rest, offset)
                rest, offset = rest[written:], offset + written

    def _copied(self, sizes: Sequence[int]) -> list[memoryview]:
        parts, offset = [np.empty(size, np.uint8).data for size in sizes], _MAPPED_BYTES
        for rest in parts:
            while rest.nbytes:
                if not (read := os.preadv(self._memory, [rest], offset)):
                    raise EOFError
                rest, offset = rest[read:], offset + read
        if offset > _KEPT_BYTES:
            os.ftruncate(self._memory, _MAPPED_BYTES)
        return parts

    def _peek(self) -> _Message:
        if self._next is None:
            inline, parts, is_lent = _HEAD.unpack(self._read(_HEAD.size))
            rest = self._read(inline + 8 * parts)
            self._next = _Message(rest[:inline], struct.unpack_from(f"{parts}Q", rest, inline), is_lent)
        return self._next

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data))):
                raise EOFError
            data += piece
        return data
