"""The quick path for inference, where FastAPI's routing and its handling of parameters would be half of a call."""

from collections.abc import Awaitable, Mapping
from functools import lru_cache

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from twinfer.service.http import tracing
from twinfer.service.http.bodies import WRITE_REPLY

_CACHED_PATHS = 256


class Shortcut:
    """This middleware calls a router's endpoints directly. Each must take only the request, and return a Response.

    It is the innermost middleware, so keys, logs and traces apply as they do to any route. It cannot solve
    dependencies, and so refuses a route that has some, of its own or from `parent`, rather than skip them.
    """

    def __init__(self, app: ASGIApp, router: APIRouter, parent: APIRouter, is_traced: bool) -> None:
        self._app = app
        self._is_traced = is_traced
        self._find_route = lru_cache(_CACHED_PATHS)(self._match)
        self._routes = [route for route in router.routes if isinstance(route, APIRoute)]
        for route in self._routes:
            if parent.dependencies or route.dependant.dependencies:
                raise TypeError(f"route {route.path} has dependencies, which the shortcut would skip")

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if not (found := self._find_route(scope.get("method"), scope.get("path"))):
            return self._app(scope, receive, send)
        scope["route"], scope["path_params"] = found
        if self._is_traced:
            tracing.name_span(scope["method"], found[0].path_format)
        return self._call_endpoint(scope, receive, send)

    def _match(self, method: str | None, path: str) -> tuple[APIRoute, Mapping[str, str]] | None:
        for route in self._routes:
            if method in (route.methods or ()) and (match := route.path_regex.fullmatch(path)):
                return route, match.groupdict()
        return None

    async def _call_endpoint(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply: Response = await scope["route"].endpoint(Request(scope, receive))
        if WRITE_REPLY in scope and not self._is_traced:  # a trace takes its status from the usual messages
            await send(
                {"type": WRITE_REPLY, "status": reply.status_code, "headers": reply.raw_headers, "body": reply.body}
            )
        else:
            await reply(scope, receive, send)
