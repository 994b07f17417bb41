"""What every RPC passes through: an id, the check of its key, a status for each error, a count and a log line."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import grpc
from grpc import StatusCode
from grpc.aio import ServicerContext

from twinfer.runtime.errors import TwinferError
from twinfer.service import logs
from twinfer.service.dataplane.keys import Metadata
from twinfer.service.errors import ErrorCode, code_of, message_of
from twinfer.service.metrics import Metrics

STATUSES = {
    ErrorCode.INVALID_ARGUMENT: StatusCode.INVALID_ARGUMENT,
    ErrorCode.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    ErrorCode.PERMISSION_DENIED: StatusCode.PERMISSION_DENIED,
    ErrorCode.NOT_FOUND: StatusCode.NOT_FOUND,
    ErrorCode.CALLER_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    ErrorCode.CONFLICT: StatusCode.FAILED_PRECONDITION,
    ErrorCode.TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.UNKNOWN_ENCODING: StatusCode.UNIMPLEMENTED,
    ErrorCode.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.INTERNAL: StatusCode.INTERNAL,
    ErrorCode.UNAVAILABLE: StatusCode.UNAVAILABLE,
    ErrorCode.SERVER_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    ErrorCode.DISK_FULL: StatusCode.RESOURCE_EXHAUSTED,
}
_OUR_FAULTS = (ErrorCode.INTERNAL, ErrorCode.UNAVAILABLE, ErrorCode.SERVER_TIMEOUT, ErrorCode.DISK_FULL)
_CHANGES = ("RepositoryModelLoad", "RepositoryModelUnload")
_METADATA = ("authorization", "x-api-key", "x-request-id")
_MAX_MESSAGE_BYTES = 2000
"""A status's message is percent-encoded into the trailers, and clients refuse trailers of more than 8 KiB."""
_DEADLINE_SLACK = 0.05
"""A client cancels when its deadline passes, which is a little before our copy of that deadline does."""

Handler = Callable[[ServicerContext], Awaitable[bytes | None]]
Admission = Callable[[Metadata], None]

logger = logging.getLogger(__name__)


class Failure(NamedTuple):
    status: StatusCode
    message: str
    log_level: int = logging.INFO


_DRAIN_IS_OVER = Failure(
    StatusCode.UNAVAILABLE, "the server is stopping, and the call did not finish within --drain-timeout", logging.ERROR
)


def describe_failure(error: Exception) -> Failure:
    """Return what the caller is told of an error. One that we did not expect is also logged."""
    if not isinstance(error, TwinferError):
        logger.error("a request failed", exc_info=error)
    code = code_of(error)
    message = message_of(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    return Failure(STATUSES[code], message, logging.ERROR if code in _OUR_FAULTS else logging.INFO)


class Edge:
    def __init__(self, metrics: Metrics) -> None:
        self._requests = metrics.add_counter("twinfer_grpc_requests", "gRPC requests", ["method", "status"])
        self._in_flight: set[asyncio.Task[object]] = set()
        self._is_giving_up = False

    def wrap(self, method: str, admit: Admission | None, handler: Handler) -> Callable[..., Awaitable[bytes | None]]:
        """Return grpcio's behaviour for a method. The handler reads the request, so none is buffered without a key."""

        async def behaviour(_: object, context: ServicerContext) -> bytes | None:
            started = time.perf_counter()
            metadata = {
                key.encode(): value.encode() for key, value in context.invocation_metadata() if key in _METADATA
            }
            context.set_trailing_metadata((("x-request-id", logs.set_request_id(metadata.get(b"x-request-id"))),))
            task = asyncio.current_task()
            assert task is not None
            self._in_flight.add(task)
            try:
                if admit:
                    admit(metadata)
                reply = await handler(context)
            except asyncio.CancelledError:
                if not self._is_giving_up:
                    self.record(method, started, _explain_cancellation(context))
                    raise
                failure = _DRAIN_IS_OVER
            except Exception as error:
                failure = describe_failure(error)
            else:
                self.record(method, started, None)
                return reply
            finally:
                self._in_flight.discard(task)
            self.record(method, started, failure)
            return await context.abort(failure.status, failure.message)

        return behaviour

    def record(self, method: str, started: float, failure: Failure | None) -> None:
        status = failure.status.name if failure else "OK"
        self._requests[method, status] += 1
        level = failure.log_level if failure else logging.INFO if method in _CHANGES else logging.DEBUG
        if logger.isEnabledFor(level):
            milliseconds = round((time.perf_counter() - started) * 1000, 2)
            fields = {"method": method, "status": status, "error": failure and failure.message, "ms": milliseconds}
            logger.log(level, "request", extra={"fields": fields})

    def give_up(self) -> None:
        """Cancel the calls in flight, and tell their callers that the server is stopping."""
        self._is_giving_up = True
        for task in self._in_flight:
            task.cancel()


async def read_request(context: ServicerContext) -> bytes:
    """Return the one message of a unary call."""
    data = await context.read()
    if data is grpc.aio.EOF:  # the caller left, or grpcio has already refused the message for its size
        raise asyncio.CancelledError
    return data


def _explain_cancellation(context: ServicerContext) -> Failure:
    left = context.time_remaining()
    if left is not None and left < _DEADLINE_SLACK:
        return Failure(StatusCode.DEADLINE_EXCEEDED, "the call's deadline has passed")
    return Failure(StatusCode.CANCELLED, "the caller left, or its message was over --max-body")
