"""uvicorn's HTTP protocol, with fewer copies of a large request and fewer system calls for a small reply.

A large body goes from the socket straight into a buffer that the application names. The head and the body of a small
reply are sent together: apart, they are two system calls and two packets, and the client is woken for each.
"""

import asyncio
import functools
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from twinfer.service.http.bodies import REDIRECT_BODY

_SMALL = 16 << 10
_FIRST_READ = 16 << 10
"""Reading pauses after this much of a request, so that the rest of a large body can be redirected."""
_LATER_READ = 256 << 10


class _Gathering:
    """This transport holds a small write until the next one, or until the event loop's next round."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(data) > _SMALL:
            self._flush()
            self._transport.write(data)
        elif self._held:
            self._held += data
            self._flush()
        else:
            self._held = bytes(data)
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if held := self._held:
            self._held = b""
            if not self.is_closing():
                self._transport.write(held)


@functools.cache
def _get_parse_buffer() -> memoryview:
    """Return the buffer that all connections read into. Its bytes are parsed before the event loop reads again."""
    return memoryview(bytearray(_LATER_READ))


class Connection(asyncio.BufferedProtocol):
    """It wraps uvicorn's protocol, as uvloop would give a subclass of that no choice of buffer."""

    def __init__(self, app_state: dict[str, Any], **settings: Any) -> None:
        self._http = HttpToolsProtocol(app_state=app_state | {REDIRECT_BODY: self._redirect_body}, **settings)
        self._buffer = _get_parse_buffer()
        self._rest_of_body: memoryview | None = None
        self._has_paused = False
        """It is true from the pause in a request's body until the end of that body."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(cast(asyncio.Transport, _Gathering(cast(asyncio.Transport, transport))))

    def connection_lost(self, exc: Exception | None) -> None:
        self._rest_of_body = None
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest_of_body or (self._buffer if self._has_paused else self._buffer[:_FIRST_READ])

    def buffer_updated(self, nbytes: int) -> None:
        if not self._rest_of_body:
            self._http.data_received(cast(bytes, self._buffer[:nbytes]))
            if (cycle := self._http.cycle) is None or not cycle.more_body:
                self._has_paused = False
            elif nbytes == _FIRST_READ and cycle.body and not (self._has_paused or cycle.response_complete):
                self._has_paused = True
                self._http.flow.pause_reading()  # the application's next `receive` resumes it, as does its reply
        elif nbytes < len(self._rest_of_body):
            self._rest_of_body = self._rest_of_body[nbytes:]
        else:
            self._rest_of_body, self._has_paused = None, False
            self._http.on_message_complete()
            self._http.parser = httptools.HttpRequestParser(self._http)  # the old one still waits for the body
            self._http.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _redirect_body(self, rest: memoryview) -> bool:
        """Have the rest of the body read into this buffer, unless some has been parsed since the last `receive`."""
        cycle = self._http.cycle
        if is_possible := cycle.more_body and not cycle.body and not self._http.pipeline:
            self._rest_of_body = rest
        return is_possible
