"""uvicorn's HTTP protocol, with fewer copies of a large request and fewer system calls for a small reply.

A large inference body goes from the socket straight into one buffer. The head and the body of a small
inference reply are sent together: apart, they are two system calls and two packets, and the client is woken for each.
"""

import asyncio
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from twinfer.service.http.bodies import PLACED_BODY, WRITE_REPLY

_SMALL = 16 << 10
_FIRST_READ = 2 << 10
"""This much of a request is read at first, so that most of a large body can be redirected."""
_LATER_READ = 256 << 10


async def _write_reply(cycle: RequestResponseCycle, message: Any) -> None:
    """Write a reply that states its length, and whose headers need no checks. uvicorn takes any unusual case."""
    body = message["body"]
    if len(body) > _SMALL or cycle.flow.write_paused or cycle.transport.is_closing() or not cycle.keep_alive:
        for part in ("http.response.start", "http.response.body"):
            await cycle.send(message | {"type": part})
        return
    headers = b"\r\n".join(map(b": ".join, cycle.default_headers + message["headers"]))
    cycle.transport.write(b"".join([STATUS_LINE[message["status"]], headers, b"\r\n\r\n", body]))
    cycle.response_started = cycle.response_complete = True
    cycle.message_event.set()
    cycle.on_response()


class _Http(HttpToolsProtocol):
    """It notes an offer to upgrade, such as Java's and curl's to HTTP/2, after which httptools would drop the body."""

    offer_ends_at: int | None = None
    """The head of such a request ends at this position in the latest data."""

    def renew_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def decline_offer(self, data: memoryview) -> memoryview:
        """Return the request without its offer, and the rest of the data, to be parsed afresh."""
        line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        rest, self.offer_ends_at = data[self.offer_ends_at :], None
        self.renew_parser()
        return memoryview(b"\r\n".join([line, *headers, b"", rest]))

    def _should_upgrade(self) -> bool:
        return self.parser.get_method() != b"CONNECT"

    def handle_websocket_upgrade(self) -> None:
        (self.offer_ends_at,) = cast(httptools.HttpParserUpgrade, sys.exception()).args


@functools.cache
def _get_parse_buffer() -> memoryview:
    """Return the buffer that all connections read into. Its bytes are parsed before the event loop reads again."""
    return memoryview(bytearray(_LATER_READ))


class Connection(asyncio.BufferedProtocol):
    """It wraps uvicorn's protocol, as uvloop would give a subclass of that no choice of buffer."""

    def __init__(self, allocate_body: Callable[[Scope], memoryview | None], **settings: Any) -> None:
        """`allocate_body` returns a buffer for a request's whole body, or None to have it handed over in parts."""
        self._http = _Http(**settings)
        self._allocate_body = allocate_body
        self._buffer = _get_parse_buffer()
        self._head_buffer = self._buffer[:_FIRST_READ]
        self._rest_of_body: memoryview | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(cast(asyncio.Transport, transport))

    def connection_lost(self, exc: Exception | None) -> None:
        self._rest_of_body = None
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        cycle = self._http.cycle
        if rest := self._rest_of_body:  # the body of a refused request is only counted, and so takes no memory
            return self._buffer[: len(rest)] if cycle.response_complete else rest
        return self._buffer if cycle and cycle.more_body and not cycle.response_complete else self._head_buffer

    def buffer_updated(self, nbytes: int) -> None:
        http = self._http
        if not self._rest_of_body:
            earlier, data = http.cycle, self._buffer[:nbytes]
            http.data_received(data)  # type: ignore[arg-type]  # any buffer serves
            while http.offer_ends_at is not None:
                http.data_received(data := http.decline_offer(data))  # type: ignore[arg-type]
            if (cycle := http.cycle) is not earlier and not http.pipeline:  # its task has not run yet
                scope = cast(Scope, cycle.scope)
                scope[WRITE_REPLY] = functools.partial(_write_reply, cycle)
                if cycle.more_body and (body := self._allocate_body(scope)):
                    scope[PLACED_BODY] = body
                    self._redirect(cycle, body)
        elif nbytes < len(self._rest_of_body):
            self._rest_of_body = self._rest_of_body[nbytes:]
        else:
            self._rest_of_body = None
            http.on_message_complete()
            http.renew_parser()  # the old one still waits for the body

    def _redirect(self, cycle: RequestResponseCycle, body: memoryview) -> None:
        """Move the start of a body to its buffer, and have the rest read there, past the parser."""
        parsed = len(cycle.body)
        body[:parsed], self._rest_of_body = cycle.body, body[parsed:]
        cycle.body = bytearray()
        cycle.message_event.clear()
