"""What every request passes through: an id, the gate, one shape for every error, and a line in the log."""

import logging
import random
import re
import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twinfer.runtime.errors import TwinferError
from twinfer.service import logs
from twinfer.service.access import Gate
from twinfer.service.errors import message_of, status_of
from twinfer.service.http import bodies
from twinfer.service.metrics import Metrics
from twinfer.service.wire import documents

CLIENT_LEFT = 499
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}

logger = logging.getLogger(__name__)


def problem(status: int, message: str) -> Response:
    """Exactly application/json, and never compressed, or stock clients lose the message."""
    body = documents.dump({"error": message.encode(errors="backslashreplace").decode()})
    return Response(body, status, _ADVICE.get(status), "application/json")


class Edge:
    """Plain ASGI, as Starlette's BaseHTTPMiddleware costs more than a small inference."""

    def __init__(self, app: ASGIApp, gate: Gate, metrics: Metrics) -> None:
        self._app, self._gate, self._metrics = app, gate, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, cause = time.perf_counter(), 0, None
        headers = scope[bodies.HEADERS] = dict(scope["headers"])
        given = headers.get(b"x-request-id")
        identity = given if given and _REQUEST_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)
        logs.request_id.set(identity.decode())

        def send_marked(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                marks = (b"x-request-id", identity), (b"x-content-type-options", b"nosniff")
                message["headers"] = [*message.get("headers", ()), *marks]
            return send(message)

        try:
            scope["twinfer.admin"] = self._gate.admit(scope["path"].removeprefix(scope.get("root_path", "")), headers)
            await self._app(scope, receive, send_marked)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            if not isinstance(error, TwinferError):
                logger.exception("a request failed")
            if status:
                raise
            cause = message_of(error)
            await problem(status_of(error), cause)(scope, receive, send_marked)
        finally:
            self._record(scope, status, cause, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, cause: str | None, seconds: float) -> None:
        route = getattr(scope.get("route"), "name", "none")
        self._metrics.count_request(route, status)
        routine = status < 400 and (scope["method"] == "GET" or route == "infer")
        level = logging.DEBUG if routine else logging.ERROR if status >= 500 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {"method": scope["method"], "path": scope["path"], "status": status, "error": cause}
            logger.log(level, "request", extra={"fields": {**fields, "ms": round(seconds * 1000, 2)}})


class Shortcut:
    """Calls a router's endpoints directly, as FastAPI's middleware and routing would be half of a small call.

    Each endpoint must take only the request, and return a Response. `edge` wraps them, as it does the other routes.
    """

    def __init__(self, app: ASGIApp, router: APIRouter, edge: Callable[[ASGIApp], ASGIApp]) -> None:
        self._app, self._direct = app, edge(_call_endpoint)
        self._routes = [route for route in router.routes if isinstance(route, APIRoute)]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        for route in self._routes:
            if scope.get("method") in (route.methods or ()) and (match := route.path_regex.fullmatch(scope["path"])):
                scope["route"], scope["path_params"] = route, match.groupdict()
                return self._direct(scope, receive, send)
        return self._app(scope, receive, send)


async def _call_endpoint(scope: Scope, receive: Receive, send: Send) -> None:
    reply: Response = await scope["route"].endpoint(Request(scope, receive))
    await reply(scope, receive, send)
