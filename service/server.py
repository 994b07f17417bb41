"""Runs the application on a socket until it is told to stop."""

import contextlib
import gc
import logging
import resource
import signal
import socket
import ssl
from functools import partial
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI

from twinfer.runtime import heap
from twinfer.runtime.devices import environments
from twinfer.runtime.devices.catalog import DeviceId, add_environments
from twinfer.runtime.errors import InputError
from twinfer.service import logs
from twinfer.service.core import Core
from twinfer.service.http import bodies
from twinfer.service.http.app import create_app
from twinfer.service.http.connections import Connection
from twinfer.service.settings import Settings

if TYPE_CHECKING:
    from twinfer.service.grpc.server import GrpcServer

_DESCRIPTORS = 65536
_KEEP_ALIVE_SECONDS = 75
"""This is longer than a load balancer's usual 60, or it would send on a connection that is just being closed."""

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, and then stop listening, finish the calls in flight, and end the workers."""
    add_environments(environments.parse([settings.environments]))
    DeviceId.parse(settings.device)
    if settings.models.exists() and not settings.models.is_dir():
        raise InputError(f"--models must be a folder that holds <name>/<version>/, and {settings.models} is a file")
    logs.configure(settings.log_level)
    _raise_descriptor_limit()
    if not settings.ray:
        _serve(settings, Core(settings))
    elif settings.replicas:
        from twinfer.service.fleet import replicas

        if settings.grpc_port is not None:  # no refusal, as the image sets it
            logger.warning("--grpc-port has no effect with --replicas, which serve only HTTP")
        replicas.run(settings.ray, settings)
    else:
        from twinfer.service.fleet.core import cluster_core

        with cluster_core(settings.ray, settings) as core:
            _serve(settings, core)


def _raise_descriptor_limit() -> None:
    """Take the open files that the system allows. The usual soft limit of 1,024 is soon filled by connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Server(uvicorn.Server):
    """This is uvicorn's server, with the gRPC server on its event loop if the settings ask for one."""

    _grpc: "GrpcServer | None" = None

    def __init__(self, core: Core) -> None:
        self._core = core
        super().__init__(_configure(core, create_app(core, self._run_grpc)))

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        settings = self._core.settings
        if settings.grpc_port is not None:
            from twinfer.service.grpc.server import GrpcServer

            self._grpc = GrpcServer(self._core)
        fields = {"url": settings.url(sockets[0].getsockname()[1]), "grpc": self._grpc and self._grpc.address}
        logger.info("listening", extra={"fields": fields | {"models": str(settings.models)}})
        gc.freeze()  # or each collection that a large JSON body sets off would walk every imported module
        await super().serve(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc:  # both protocols drain at once, and the lifespan ends after both
            self._grpc.start_drain()
        await super().shutdown(sockets)

    def _run_grpc(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._grpc.running() if self._grpc else contextlib.nullcontext()


def _serve(settings: Settings, core: Core) -> None:
    server = _Server(core)
    with _listen(settings) as listener:
        heap.reuse_freed_memory()
        for stop in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises it again once drained, which must not kill us
            signal.signal(stop, server.handle_exit)
        server.run([listener])


def _configure(core: Core, app: FastAPI) -> uvicorn.Config:
    settings = core.settings
    allocate_body = partial(bodies.allocate, core.arena, settings.max_body)
    config = uvicorn.Config(
        app,
        http=partial(Connection, allocate_body),  # type: ignore[arg-type]  # a BufferedProtocol serves as well
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        lifespan="on",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ssl_ca_certs=settings.tls_client_ca,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise InputError(f"the TLS certificate or key cannot be used: {error}") from None
    return config


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
