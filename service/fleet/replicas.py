"""The HTTP layer as a Ray Serve application. Its replicas share the model folder and the devices' workers."""

import logging
import signal
import threading
import uuid
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError

from twinfer.runtime.errors import DeviceError, InputError
from twinfer.runtime.fleet.cluster import Cluster, connected
from twinfer.service import logs
from twinfer.service.fleet.core import core_on
from twinfer.service.http.app import create_app
from twinfer.service.settings import Settings, is_loopback

_NAME = "twinfer"
_SERVE_LOGS = {"enable_access_log": False, "log_level": "WARNING"}

logger = logging.getLogger(__name__)


class Replica:
    def __init__(self, settings: Settings, scope: str) -> None:
        if not settings.models.is_dir():  # or this replica would keep its uploads to itself
            raise InputError(f"{settings.models} is not on this node: every node needs the shared model folder")
        logs.configure(settings.log_level)
        self._core = core_on(Cluster(scope), settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._core)


def application(settings: Settings) -> Any:
    paths = {"models": settings.models.resolve(), "config": settings.config and settings.config.resolve()}
    settings = settings.model_copy(update=paths)  # a replica has its own working directory
    settings.models.mkdir(parents=True, exist_ok=True)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=settings.replicas,
        max_ongoing_requests=4 * settings.max_queue,  # so that it is our queues that fill, and answer 429
        graceful_shutdown_timeout_s=settings.drain_timeout,
        ray_actor_options={"num_cpus": 0},
        logging_config=_SERVE_LOGS,
    )
    return deployment.bind(settings, uuid.uuid4().hex)


def run(address: str, settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, which take the application down."""
    http = {
        "host": settings.host,
        "port": settings.port,
        "ssl_certfile": settings.tls_cert and str(settings.tls_cert.resolve()),
        "ssl_keyfile": settings.tls_cert and str((settings.tls_key or settings.tls_cert).resolve()),
    }
    with connected(address):
        stopped = threading.Event()
        try:
            serve.start("HeadOnly" if is_loopback(settings.host) else "EveryNode", http, logging_config=_SERVE_LOGS)
        except RayError as error:
            raise DeviceError(f"Ray Serve's proxy did not start at {settings.url(settings.port)}: {error}") from None
        if serve.status().applications:
            raise InputError("the cluster already runs a Ray Serve application")
        try:
            serve.run(application(settings), name=_NAME)
            for stop in (signal.SIGTERM, signal.SIGINT):
                signal.signal(stop, lambda *_: stopped.set())
            logger.info(
                "listening", extra={"fields": {"url": settings.url(settings.port), "replicas": settings.replicas}}
            )
            stopped.wait()
        finally:
            serve.shutdown()
