"""Messages between two processes: a socket for small ones, and shared memory for tensors."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfer.runtime.workers.arena import create_shared_memory
from twinfer.runtime.workers.messages import MAX_CALLS

_INLINE_BYTES = 16 << 10
"""This is well below a socket's buffer, so that sending never waits for a peer that hangs."""
_KEPT_BYTES = 64 << 20
_LONGEST_POLL = 86400.0
_ALIGNMENT = 64
_FLAG_BYTES = 8 * MAX_CALLS
_MAPPED_BYTES = 8 << 20
"""The start of the memory holds the cancellations and the parts that are lent. Parts that are copied come after."""
_HEAD = struct.Struct("II?")
"""The head holds the number of inline bytes and of parts, and whether those are lent.

The bytes follow, and then each part's size.
"""
_Message = tuple[bytes, tuple[int, ...], bool]
"""It has the inline bytes, the parts' sizes, and whether those are lent."""


class Channel:
    """This is one end of a channel. The ends send alternately, so one region of memory serves both ways."""

    def __init__(self, connection: int, memory: int) -> None:
        """It owns both descriptors once it has been made."""
        self._mapped = memoryview(mmap.mmap(memory, _MAPPED_BYTES))
        self._cancelled = self._mapped[:_FLAG_BYTES].cast("Q")
        self._memory = memory
        self._socket = socket.socket(fileno=connection)
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._next: _Message | None = None
        """This message has been taken from the socket, but not yet received."""
        self._unread = b""
        """These bytes came with those that were asked for, so that a message takes one system call."""

    @staticmethod
    def connect(control: socket.socket) -> Channel:
        """Open a channel, and send its other end to the process that calls `accept` on the control socket's peer."""
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.ExitStack() as undo:
            undo.callback(os.close, memory := create_shared_memory(_MAPPED_BYTES))
            channel = Channel(ours.fileno(), memory)
            ours.detach()
            undo.pop_all()
            undo.callback(channel.close)
            with contextlib.suppress(ConnectionError):  # the first wait then finds that the peer has gone
                socket.send_fds(control, [b"c"], [theirs.fileno(), memory])
            undo.pop_all()
            return channel

    @staticmethod
    def accept(control: socket.socket) -> Channel | None:
        """Wait for the next channel, or return None if the peer has gone."""
        _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return Channel(descriptors[0], descriptors[1]) if descriptors else None

    def cancel(self, serial: int, position: int) -> None:
        """Mark a call of the request with this serial number. A mark that comes late means nothing to the next one."""
        self._cancelled[position] = serial

    def is_cancelled(self, serial: int, position: int) -> bool:
        return self._cancelled[position] == serial

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, lend: bool = False) -> None:
        """With `lend`, the peer's arrays may lie in shared memory, and so last only until the next message."""
        large: list[memoryview] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes > _INLINE_BYTES:
                large.append(raw)
            return raw.nbytes <= _INLINE_BYTES

        body = pickle.dumps(message, 5, buffer_callback=stays_inline)
        if len(body) > 2 * _INLINE_BYTES:
            large.append(memoryview(body))
            body = b""
        tail = b""
        if large:
            sizes = [part.nbytes for part in large]
            tail = struct.pack(f"{len(sizes)}q", *sizes)
            if lend := lend and _FLAG_BYTES + sum(sizes) + _ALIGNMENT * len(sizes) <= _MAPPED_BYTES:
                for place, part in zip(self._locate_lent(sizes), large, strict=True):
                    place[:] = part
            else:
                self._write_parts(large)
        self._socket.sendall(_HEAD.pack(len(body), len(large), lend) + body + tail)

    def wait(self, seconds: float) -> bool:
        """Tell whether a message, or the peer's end, came in time."""
        if self._next or self._unread:
            return True
        while seconds > _LONGEST_POLL:
            if self._poller.poll(_LONGEST_POLL * 1000):
                return True
            seconds -= _LONGEST_POLL
        return bool(self._poller.poll(max(seconds, 0) * 1000))

    def has_message(self, most_bytes: int) -> bool:
        """Tell whether `receive` would neither wait nor copy more than this from the memory."""
        try:
            if not (self._next or self._unread):
                self._unread = self._socket.recv(_INLINE_BYTES, socket.MSG_DONTWAIT)
            _, sizes, _ = self._peek()
            return not sizes or sum(sizes) <= most_bytes
        except (BlockingIOError, EOFError, ConnectionError):
            return False

    def receive(self) -> Any:
        """Return the next message, or raise EOFError or ConnectionError if the peer has gone."""
        body, sizes, is_lent = self._peek()
        self._next = None
        if not sizes:
            return pickle.loads(body)
        parts = self._locate_lent(sizes) if is_lent else self._read_parts(sizes)
        return pickle.loads(body or parts.pop(), buffers=parts)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._socket.close()
            os.close(self._memory)
            self._mapped = memoryview(bytearray(_FLAG_BYTES))  # the mapping goes with its last view
            self._cancelled = self._mapped.cast("Q")

    def _locate_lent(self, sizes: Sequence[int]) -> list[memoryview]:
        places = []
        offset = _FLAG_BYTES
        for size in sizes:
            places.append(self._mapped[offset : offset + size])
            offset += size + -size % _ALIGNMENT
        return places

    def _write_parts(self, parts: Sequence[memoryview]) -> None:
        offset = _MAPPED_BYTES
        for rest in parts:
            while rest.nbytes:
                written = os.pwrite(self._memory, rest, offset)
                rest, offset = rest[written:], offset + written

    def _read_parts(self, sizes: Sequence[int]) -> list[memoryview]:
        parts = [np.empty(size, np.uint8).data for size in sizes]
        offset = _MAPPED_BYTES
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
            body = self._read(inline)
            self._next = body, struct.unpack(f"{parts}q", self._read(8 * parts)) if parts else (), is_lent
        return self._next

    def _read(self, size: int) -> bytes:
        data = self._unread
        while len(data) < size:
            if not (piece := self._socket.recv(max(size - len(data), _INLINE_BYTES))):
                raise EOFError
            data += piece
        self._unread = data[size:]
        return data[:size]
