"""Callers that keep an engine busy: each sends one request again as soon as it is answered.

A server's caller is a process of its own, which sends bytes that were encoded beforehand and decodes nothing.
"""

from __future__ import annotations

import contextlib
import http.client
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier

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


@dataclass(frozen=True)
class HttpRequest:
    address: str
    path: str
    json_length: int
    body: bytes

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[[], bytes]]:
        connection = http.client.HTTPConnection(self.address, timeout=_PATIENCE)

        def call() -> bytes:
            connection.request("POST", self.path, self.body, {"Inference-Header-Content-Length": self.json_length})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(reply.read().decode())
            return reply.read()

        with contextlib.closing(connection):
            connection.connect()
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
