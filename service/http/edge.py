"""What every request passes through: an id, the gate, one shape for every error, and a line in the log."""

import asyncio
import logging
import time
from collections.abc import Awaitable

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twinfer.runtime.errors import InputError, TwinferError
from twinfer.service import documents, logs
from twinfer.service.errors import ErrorCode, code_of, message_of
from twinfer.service.http import bodies, openai_errors
from twinfer.service.http.access import Gate
from twinfer.service.metrics import Metrics

CLIENT_LEFT = 499
STATUSES = {
    ErrorCode.INVALID_ARGUMENT: 400,
    ErrorCode.UNAUTHENTICATED: 401,
    ErrorCode.PERMISSION_DENIED: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.CALLER_TIMEOUT: 408,
    ErrorCode.CONFLICT: 409,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.UNKNOWN_ENCODING: 415,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.SERVER_TIMEOUT: 504,
    ErrorCode.DISK_FULL: 507,
}
_INFERENCE_ROUTES = {"infer", "chat", "complete", "embed", "rerank"}
_NO_SNIFFING = b"x-content-type-options", b"nosniff"
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}

logger = logging.getLogger(__name__)


def problem(scope: Scope, status: int, message: str, error: Exception | None = None) -> Response:
    """Return an error reply. It is exactly application/json and never compressed, or stock clients lose the message."""
    message = message.encode(errors="backslashreplace").decode()
    is_openai = openai_errors.applies_to(scope["path"].removeprefix(scope.get("root_path", "")))
    body = documents.dump(openai_errors.describe(status, message, error) if is_openai else {"error": message})
    return Response(body, status, _ADVICE.get(status), "application/json")


def _refuse_body_after_upgrade(headers: bodies.Headers) -> None:
    """Our connections take this header out. A server that leaves it in, as Ray's does, may have dropped the body."""
    if b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0":
        raise InputError("a request with a body cannot have an Upgrade header here; set the client to HTTP/1.1")


class Edge:
    """This middleware is plain ASGI, as Starlette's BaseHTTPMiddleware costs more than a small inference."""

    def __init__(self, app: ASGIApp, gate: Gate, metrics: Metrics, sends_id: bool) -> None:
        """Behind a proxy that adds the request's id to each reply, `sends_id` is off."""
        self._app = app
        self._sends_id = sends_id
        self._gate = gate
        self._requests = metrics.add_counter("twinfer_http_requests", "HTTP requests", ["route", "status"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        status = 0
        cause = None
        headers = scope[bodies.HEADERS] = dict(scope["headers"])
        identity = logs.set_request_id(headers.get(b"x-request-id"))

        def send_marked(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                marks = ((b"x-request-id", identity), _NO_SNIFFING) if self._sends_id else (_NO_SNIFFING,)
                message["headers"] = [*message.get("headers", ()), *marks]
            write: Send = scope[bodies.WRITE_REPLY] if message["type"] == bodies.WRITE_REPLY else send
            return write(message)

        try:
            self._gate.admit(scope["path"].removeprefix(scope.get("root_path", "")), headers)
            if b"upgrade" in headers:
                _refuse_body_after_upgrade(headers)
            await self._app(scope, receive, send_marked)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except asyncio.CancelledError:  # the server does this to the requests that outlast its drain
            if not status:
                cause = "the server is stopping, and the call did not finish within --drain-timeout"
                await problem(scope, 503, cause)(scope, receive, send_marked)
            raise
        except Exception as error:
            if not isinstance(error, TwinferError):
                logger.exception("a request failed")
            if status:
                raise
            cause = message_of(error)
            await problem(scope, STATUSES[code_of(error)], cause, error)(scope, receive, send_marked)
        finally:
            scope.pop(bodies.PLACED_BODY, None)  # an idle connection keeps its last scope
            scope.pop(bodies.WRITE_REPLY, None)  # it refers to the scope, which would wait for the garbage collector
            self._record(scope, status, cause, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, cause: str | None, seconds: float) -> None:
        route = getattr(scope.get("route"), "name", "none")
        self._requests[route, status] += 1
        is_routine = status < 400 and (scope["method"] == "GET" or route in _INFERENCE_ROUTES)
        level = logging.DEBUG if is_routine else logging.ERROR if status >= 500 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {"method": scope["method"], "path": scope["path"], "status": status, "error": cause}
            logger.log(level, "request", extra={"fields": {**fields, "ms": round(seconds * 1000, 2)}})
