"""The quick path for inference, where FastAPI's routing and its handling of parameters would be half of a call."""

from collections.abc import Awaitable

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from twinfer.service.http import tracing


class Shortcut:
    """This middleware calls a router's endpoints directly. Each must take only the request, and return a Response.

    It is the innermost middleware, so keys, logs and traces apply as they do to any route. It cannot solve
    dependencies, and so refuses a route that has some, of its own or from `parent`, rather than skip them.
    """

    def __init__(self, app: ASGIApp, router: APIRouter, parent: APIRouter, is_traced: bool) -> None:
        self._app = app
        self._is_traced = is_traced
        self._routes = [route for route in router.routes if isinstance(route, APIRoute)]
        for route in self._routes:
            if parent.dependencies or route.dependant.dependencies:
                raise TypeError(f"route {route.path} has dependencies, which the shortcut would skip")

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        for route in self._routes:
            if scope.get("method") in (route.methods or ()) and (match := route.path_regex.fullmatch(scope["path"])):
                scope["route"] = route
                scope["path_params"] = match.groupdict()
                if self._is_traced:
                    tracing.name_span(scope["method"], route.path_format)
                return _call_endpoint(scope, receive, send)
        return self._app(scope, receive, send)


async def _call_endpoint(scope: Scope, receive: Receive, send: Send) -> None:
    reply: Response = await scope["route"].endpoint(Request(scope, receive))
    await reply(scope, receive, send)
