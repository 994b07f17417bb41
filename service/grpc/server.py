"""The gRPC server: its port, its methods and its drain. It runs on the event loop of the HTTP server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc
from google.protobuf import json_format
from google.protobuf.descriptor import MethodDescriptor
from grpc.aio import ServicerContext

from twinfer.runtime import heap
from twinfer.runtime.errors import InputError
from twinfer.service.core import Core
from twinfer.service.dataplane.offload import BINARY_SPEEDUP, offload_if_large
from twinfer.service.grpc import management
from twinfer.service.grpc.codec import MAX_MESSAGE_BYTES, GrpcCodec, parse_request
from twinfer.service.grpc.edge import Admission, Edge, Handler, read_request
from twinfer.service.grpc.protocol import HEALTH, INFERENCE, Message, find_message_class, parse_message
from twinfer.service.grpc.streaming import MAX_UNANSWERED, InferenceStream
from twinfer.service.settings import Settings

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server on the port would silently take half of the connections
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,  # a client that pings often, to outlast a load balancer, is not dropped
}
_FAREWELL_SECONDS = 2.0
"""The calls that outlast the drain get this long to send their status."""
_TRIM_SECONDS = 30.0

Method = Callable[[Core, Message], Awaitable[management.Document]]


class GrpcServer:
    """Making one binds the port, and needs the event loop that it will run on."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._edge = Edge(core.metrics)
        self._streams: set[InferenceStream] = set()
        self._drain: asyncio.Task[None] | None = None
        limit = {"grpc.max_receive_message_length": min(int(core.settings.max_body), MAX_MESSAGE_BYTES)}
        self._server = grpc.aio.server(options=list((_OPTIONS | limit).items()))
        self._add_methods()
        self.address = _bind(self._server, core.settings)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Answer calls while the block runs, and drain them at its end. The core must be running."""
        # grpcio copies a message twice while it holds the GIL, which takes five times as long into new pages.
        heap.reuse_large_blocks()
        trimmer = asyncio.create_task(_trim_regularly())
        await self._server.start()
        try:
            yield
        finally:
            trimmer.cancel()
            await self.start_drain()

    def start_drain(self) -> asyncio.Task[None]:
        """Refuse new calls, and give those in flight until the drain's timeout."""
        self._drain = self._drain or asyncio.create_task(self._stop())
        return self._drain

    async def _stop(self) -> None:
        for stream in self._streams:
            stream.stop_reading()
        timeout = self._core.settings.drain_timeout
        timer = asyncio.get_running_loop().call_later(timeout, self._edge.give_up)
        await self._server.stop(timeout + _FAREWELL_SECONDS)
        timer.cancel()

    def _add_methods(self) -> None:
        caller, admin = self._core.keys.require_caller, self._core.keys.require_admin
        inference: dict[str, tuple[Admission | None, Method]] = {
            "ServerLive": (None, management.check_server_live),
            "ServerReady": (None, management.check_server_ready),
            "ServerMetadata": (caller, management.get_server_metadata),
            "ModelReady": (caller, management.check_model_ready),
            "ModelMetadata": (caller, management.get_model_metadata),
            "ModelConfig": (caller, management.get_model_config),
            "ModelStatistics": (caller, management.get_statistics),
            "RepositoryIndex": (caller, management.list_repository),
            "RepositoryModelLoad": (admin, management.load),
            "RepositoryModelUnload": (admin, management.unload),
        }
        methods = INFERENCE.methods_by_name
        for name, (admit, method) in inference.items():
            self._add(methods[name], admit, partial(self._manage, methods[name], method))
        self._add(methods["ModelInfer"], caller, self._infer)
        self._add(methods["ModelStreamInfer"], caller, self._stream)
        check = HEALTH.methods_by_name["Check"]
        self._add(check, None, partial(self._manage, check, management.check_health))

    def _add(self, method: MethodDescriptor, admit: Admission | None, handler: Handler) -> None:
        # On the wire a unary request is a stream of one message. Taken as a stream, it is read only once admitted.
        kind = (
            grpc.stream_stream_rpc_method_handler if method.server_streaming else grpc.stream_unary_rpc_method_handler
        )
        handlers = {method.name: kind(self._edge.wrap(method.name, admit, handler))}
        service = grpc.method_handlers_generic_handler(method.containing_service.full_name, handlers)
        self._server.add_generic_rpc_handlers([service])

    async def _infer(self, context: ServicerContext) -> bytes:
        request = await parse_request(await read_request(context))
        codec = GrpcCodec(request, context.time_remaining())
        return await self._core.dataplane.infer(request.header.model_name, request.header.model_version, codec)

    async def _stream(self, context: ServicerContext) -> None:
        window = min(MAX_UNANSWERED, self._core.settings.max_queue)
        stream = InferenceStream(context, self._core.dataplane, self._edge, window)
        self._streams.add(stream)
        if self._drain:
            stream.stop_reading()
        try:
            await stream.serve()
        finally:
            self._streams.discard(stream)

    async def _manage(self, descriptor: MethodDescriptor, method: Method, context: ServicerContext) -> bytes:
        data = await read_request(context)
        kind = find_message_class(descriptor.input_type.full_name)
        request = await offload_if_large(len(data) // BINARY_SPEEDUP, parse_message, kind, data)
        response = find_message_class(descriptor.output_type.full_name)()
        json_format.ParseDict(await method(self._core, request), response, ignore_unknown_fields=True)
        return response.SerializeToString()


async def _trim_regularly() -> None:
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        heap.trim_heap()


def _bind(server: grpc.aio.Server, settings: Settings) -> str:
    """Bind the server to its port, and return the address that it got."""
    assert settings.grpc_port is not None
    address = settings.address(settings.grpc_port)
    try:
        if settings.tls_cert:
            pair = (settings.tls_key or settings.tls_cert).read_bytes(), settings.tls_cert.read_bytes()
            authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair], authority, bool(authority)))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:  # grpcio keeps the reason to its own log
        causes = "it is taken or not allowed" + (", or gRPC cannot use the TLS key" if settings.tls_cert else "")
        raise InputError(f"cannot listen for gRPC on {settings.host}, port {settings.grpc_port}: {causes}") from None
    return settings.address(port)
