"""Callers that keep an engine busy: each sends one request again as soon as it is answered.

A server's caller is a process of its own, which sends bytes that were encoded beforehand and decodes nothing.
"""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier

import httptools
import numpy as np

_MOST_DISTINCT_REPLIES = 64
_PATIENCE = 600
_barrier: Barrier


@dataclass
class Record:
    """This is what one caller saw."""

    latencies: list[float] = field(default_factory=list)
    replies: list[bytes] = field(default_factory=list)
    """Each distinct reply is kept, so that all can be checked once the clock has stopped."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def add(self, latency: float, reply: bytes) -> None:
        self.latencies.append(latency)
        if reply not in self.replies:
            if len(self.replies) == _MOST_DISTINCT_REPLIES:
                raise RuntimeError(f"one request has had over {_MOST_DISTINCT_REPLIES} different replies")
            self.replies.append(reply)


def count_calls_a_second(records: Sequence[Record]) -> float:
    return sum(len(record.latencies) for record in records) / max(record.seconds for record in records)


def find_percentile_ms(records: Sequence[Record], percent: float) -> float:
    return 1e3 * float(np.percentile(np.concatenate([record.latencies for record in records]), percent))


def repeat(call: Callable[[], bytes], seconds: float) -> Record:
    """Call until the seconds have passed, and at least once."""
    record = Record()
    cpu_before = time.process_time()
    started = time.perf_counter()
    while not record.latencies or record.seconds < seconds:
        sent = time.perf_counter()
        reply = call()
        answered = time.perf_counter()
        record.add(answered - sent, reply)
        record.seconds = answered - started
    record.cpu_seconds = time.process_time() - cpu_before
    return record


@dataclass(frozen=True)
class GrpcRequest:
    address: str
    message: bytes

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[[], bytes]]:
        import grpc

        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(self.address, options) as channel:
            channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"")
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            yield lambda: infer(self.message)


class _HttpReply:
    """It takes the callbacks of llhttp, which load generators use too. `http.client` parses headers in Python."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.is_complete = False
        self.on_body = self.parts.append

    def on_message_complete(self) -> None:
        self.is_complete = True


@dataclass(frozen=True)
class HttpRequest:
    address: str
    path: str
    json_length: int
    body: bytes

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[[], bytes]]:
        lengths = f"Content-Length: {len(self.body)}\r\nInference-Header-Content-Length: {self.json_length}"
        message = f"POST {self.path} HTTP/1.1\r\nHost: {self.address}\r\n{lengths}\r\n\r\n".encode() + self.body

        def call() -> bytes:
            connection.sendall(message)
            parser = httptools.HttpResponseParser(reply := _HttpReply())
            while not reply.is_complete:
                if not (received := connection.recv(1 << 16)):
                    raise RuntimeError("the server closed the connection")
                parser.feed_data(received)
            if parser.get_status_code() != 200:
                raise RuntimeError(b"".join(reply.parts).decode())
            return b"".join(reply.parts)

        host, port = self.address.split(":")
        with socket.create_connection((host, int(port)), _PATIENCE) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield call


def join_pool(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier


def send_repeatedly(request: GrpcRequest | HttpRequest | None, seconds: float) -> Record | None:
    """Start together with the pool's other processes. One that has no request sits the round out."""
    with request.connect() if request else contextlib.nullcontext() as call:
        _barrier.wait(_PATIENCE)
        try:
            return repeat(call, seconds) if call else None
        except Exception as error:
            raise RuntimeError(str(error)) from None  # gRPC's own errors cannot be pickled
