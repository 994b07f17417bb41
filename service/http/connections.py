"""uvicorn's HTTP protocol, with fewer copies of a large request and fewer system calls for a small reply.

A large inference body goes from the socket straight into one buffer. The head and the body of a small
reply are sent together: apart, they are two system calls and two packets, and the client is woken for each.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from twinfer.service.http.bodies import PLACED_BODY

_SMALL = 16 << 10
_FIRST_READ = 2 << 10
"""This much of a request is read at first, so that most of a large body can be redirected."""
_LATER_READ = 256 << 10


class _Gathering:
    """This transport holds small writes while the reply's Content-Length promises more."""

    def __init__(self, transport: asyncio.Transport, http: HttpToolsProtocol) -> None:
        self._transport, self._http = transport, http
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(data) > _SMALL:
            self._flush()
            self._transport.write(data)
            return
        self._held += data
        cycle = self._http.cycle  # it is the latest request's, which has promised nothing if it waits its turn
        is_more_due = cycle and cycle.expected_content_length and cycle.scope["method"] != "HEAD"
        if not is_more_due or len(self._held) > _SMALL:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)


@functools.cache
def _get_parse_buffer() -> memoryview:
    """Return the buffer that all connections read into. Its bytes are parsed before the event loop reads again."""
    return memoryview(bytearray(_LATER_READ))


class Connection(asyncio.BufferedProtocol):
    """It wraps uvicorn's protocol, as uvloop would give a subclass of that no choice of buffer."""

    def __init__(self, allocate_body: Callable[[Scope], memoryview | None], **settings: Any) -> None:
        """`allocate_body` returns a buffer for a request's whole body, or None to have it handed over in parts."""
        self._http = HttpToolsProtocol(**settings)
        self._allocate_body = allocate_body
        self._buffer = _get_parse_buffer()
        self._head_buffer = self._buffer[:_FIRST_READ]
        self._rest_of_body: memoryview | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        gathering = _Gathering(cast(asyncio.Transport, transport), self._http)
        self._http.connection_made(cast(asyncio.Transport, gathering))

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
            earlier = http.cycle
            http.data_received(self._buffer[:nbytes])  # type: ignore[arg-type]  # any buffer serves
            if http.cycle is not earlier and http.cycle.more_body and not http.pipeline:
                self._redirect_body()
        elif nbytes < len(self._rest_of_body):
            self._rest_of_body = self._rest_of_body[nbytes:]
        else:
            self._rest_of_body = None
            http.on_message_complete()
            http.parser = httptools.HttpRequestParser(http)  # the old one still waits for the body
            http.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _redirect_body(self) -> None:
        """Have the body read past the parser, if it gets a buffer. The request's task has not run yet."""
        cycle: Any = self._http.cycle
        if body := self._allocate_body(cycle.scope):
            cycle.scope[PLACED_BODY] = body
            parsed = len(cycle.body)
            body[:parsed], self._rest_of_body = cycle.body, body[parsed:]
            cycle.body.clear()
            cycle.message_event.clear()
