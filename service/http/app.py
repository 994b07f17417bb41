"""The ASGI application."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from twinfer.service import documents
from twinfer.service.core import Core
from twinfer.service.http import tracing
from twinfer.service.http.access import Gate
from twinfer.service.http.diffing import Diffing
from twinfer.service.http.edge import Edge, problem
from twinfer.service.http.routes import (
    console,
    diff,
    follow_ups,
    inference,
    jobs,
    models,
    previews,
    probes,
    repository,
    server,
    stored_diffs,
    text,
)
from twinfer.service.http.shortcut import Shortcut
from twinfer.service.schemas.models import Problem

_ROUTERS = [
    *(part.router for part in (inference, previews, text, diff, stored_diffs, jobs, follow_ups, probes)),
    *(part.router for part in (models, repository, server, console)),
]

_SUMMARY = "Serves OpenVINO IR models from generated CPU and GPU kernels, and shows where devices disagree."
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is at fault. 429 comes with Retry-After."},
    "5XX": {"model": Problem, "description": "The server or a device is at fault. 503 comes with Retry-After."},
}


class _App(FastAPI):
    core: Core
    diffing: Diffing
    edge: ASGIApp | None = None
    """Requests may enter here. The middleware outside serves only traces, as the edge answers every error itself."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.edge is None or scope["type"] != "http" or self.root_path:
            await super().__call__(scope, receive, send)
        else:
            scope["app"] = self
            await self.edge(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        layer = stack = super().build_middleware_stack()
        if self.core.settings.otlp_endpoint is None:
            while not isinstance(layer, Edge):
                layer = layer.app  # type: ignore[attr-defined]
            self.edge = layer
        return stack

    def openapi(self) -> dict[str, Any]:
        """Add the API key, and the definitions behind the bodies that routes read for themselves."""
        document = super().openapi()
        components = document["components"]
        for operation in (operation for path in document["paths"].values() for operation in path.values()):
            for content in operation.get("requestBody", {}).get("content", {}).values():
                components["schemas"] = content["schema"].pop("$defs", {}) | components["schemas"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{}, {"key": []}]
        return document


def create_app(core: Core, beside: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext) -> FastAPI:
    """Return the application. Its lifespan runs the core, and within that the server of another protocol."""
    traces = tracing.provider(core.settings)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with core.running(), beside():
            yield
        if traces:
            traces.shutdown()

    app = _App(
        title="twinfer",
        version=version("twinfer"),
        summary=_SUMMARY,
        lifespan=lifespan,
        responses=_ERRORS,
        docs_url=None,  # FastAPI's own pages load their scripts from the internet
        redoc_url=None,
        redirect_slashes=False,  # a redirect would put a model's name in a header
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _no_such_route, RequestValidationError: _malformed},
        telemetry=tracing.telemetry(traces),
    )
    app.core = core
    app.diffing = Diffing(core.settings, core.disposable)
    gate = Gate(core.keys, core.settings.allowed_hosts)
    # Each middleware wraps those added before it.
    app.add_middleware(Shortcut, inference.router, app.router, is_traced=traces is not None)
    app.add_middleware(Edge, gate, core.metrics, sends_id=not core.settings.replicas)  # Ray Serve's proxy sends it
    for router in _ROUTERS:
        app.include_router(router)
    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    reply = problem(request.scope, error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    reply.headers.update(error.headers or {})
    return reply


async def _malformed(request: Request, error: RequestValidationError) -> Response:
    return problem(request.scope, 400, documents.describe(error.errors()))
