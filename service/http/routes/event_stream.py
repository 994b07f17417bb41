"""A reply of server-sent events, which stops its work as soon as the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from twinfer.runtime.errors import TwinferError
from twinfer.service import documents
from twinfer.service.errors import code_of, message_of
from twinfer.service.http import openai_errors
from twinfer.service.http.edge import STATUSES, logger
from twinfer.service.http.routes.common import WhileConnected

_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_GRACE_SECONDS = 5.0


class EventStream(Response):
    """The headers wait for the first event. A failure before it has a status, and a later one is the last event."""

    def __init__(self, request: Request, events: AsyncGenerator[Any], timeout: float) -> None:
        """A client that has stopped reading is dropped soon after `timeout` seconds."""
        super().__init__()
        self._request = request
        self._events = events
        self._timeout = timeout
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b"[DONE]"
        try:
            with WhileConnected(self._request):
                await self._send_events(send)
        except TimeoutError:
            raise ClientDisconnect from None
        except TwinferError as error:
            if not self._has_started:
                raise
            logger.warning("a stream failed: %s", message_of(error))
            last = documents.dump(openai_errors.describe(STATUSES[code_of(error)], message_of(error), error))
        await send({"type": "http.response.body", "body": _frame(last)})

    async def _send_events(self, send: Send) -> None:
        async with asyncio.timeout(self._timeout + _GRACE_SECONDS), contextlib.aclosing(self._events):
            async for event in self._events:
                if not self._has_started:
                    await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                    self._has_started = True
                await send({"type": "http.response.body", "body": _frame(documents.dump(event)), "more_body": True})


def _frame(data: bytes) -> bytes:
    """Return one event. JSON may hold characters that some clients take for the end of a line, so they are escaped."""
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"
