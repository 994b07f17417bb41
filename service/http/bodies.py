"""HTTP bodies: bounded, perhaps compressed, and perhaps JSON followed by tensors' bytes.

Content-Type is never consulted, because stock clients send none or a wrong one.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import numpy as np
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import Arena
from twinfer.service import documents
from twinfer.service.errors import EncodingError, TooLargeError
from twinfer.service.wire.tensors import Payload

HEADERS = "twinfer.headers"
"""Under this key a request's scope has its headers as a dict, which is quicker to search than Starlette's list."""
PLACED_BODY = "twinfer.placed_body"
"""Under this key a scope may have a buffer from `allocate`, into which the connection reads the body."""
WRITE_REPLY = "twinfer.write_reply"
"""This is the type of a message that holds a whole reply. A scope that takes one has its writer under this key."""
_WORTH_PLACING = 64 << 10
_JSON_LENGTH = b"inference-header-content-length"
ENCODINGS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
"""Each content encoding maps to zlib's `wbits` for it."""
_PIECE = 1 << 20
_MOST_DIGITS = 18

Headers = Mapping[bytes, bytes]
Body = bytes | memoryview


async def chunks(request: Request, limit: int, flag: str) -> AsyncIterator[bytes]:
    """Yield the body, decompressed as it comes. `flag` is the option that sets the limit."""
    _check(int(request.headers.get("content-length", 0)), limit, flag)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", *ENCODINGS):
        raise EncodingError(f"Content-Encoding {encoding[:40]!r} is not supported; use gzip or deflate")
    inflater = zlib.decompressobj(ENCODINGS[encoding]) if encoding in ENCODINGS else None
    received = inflated = 0
    async for chunk in request.stream():
        _check(received := received + len(chunk), limit, flag)
        if inflater is None:
            yield chunk
        while inflater and (piece := _inflate(inflater, chunk, encoding)):
            _check(inflated := inflated + len(piece), limit, flag, "the decompressed request body")
            yield piece
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
    if inflater and received and not inflater.eof:
        raise InputError(f"the request's {encoding} stream is cut short")


def _check(size: int, limit: int, flag: str, what: str = "the request body") -> None:
    if size > limit:
        raise TooLargeError(f"{what} is larger than the limit of {limit} bytes ({flag})")


def _inflate(inflater: Any, chunk: bytes, encoding: str) -> bytes:
    try:
        piece: bytes = inflater.decompress(chunk, _PIECE)
    except zlib.error as error:
        raise InputError(f"the request body is not valid {encoding}: {error}") from None
    if inflater.unused_data:
        raise InputError(f"the request body goes on after the end of its {encoding} stream")
    return piece


def allocate(arena: Arena | None, limit: int, scope: Scope) -> memoryview | None:
    """Return a buffer for a large inference request's body. One with binary tensors is in the arena, if it has room."""
    headers: Headers = dict(scope["headers"])
    length = int(headers.get(b"content-length", 0))
    is_inference = scope["path"].startswith("/v2/models/") and scope["path"].endswith("/infer")
    if not _WORTH_PLACING <= length <= limit or b"content-encoding" in headers or not is_inference:
        return None
    tensors_at = headers.get(_JSON_LENGTH, b"")[:_MOST_DIGITS]
    if arena and tensors_at.isdigit() and (body := arena.allocate(length, int(tensors_at))):
        return body
    try:
        return np.empty(length, np.uint8).data  # its pages are claimed only as the bytes come
    except MemoryError:
        return None


async def read(request: Request, limit: int) -> Body:
    """Return the whole body."""
    scope, receive = request.scope, request.receive
    headers: Headers = scope[HEADERS]
    if b"content-encoding" in headers:
        return b"".join([chunk async for chunk in chunks(request, limit, "--max-body")])
    _check(int(headers.get(b"content-length", 0)), limit, "--max-body")
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        if part := message.get("body"):
            body += part
            _check(len(body), limit, "--max-body")
        if not message.get("more_body"):
            return scope.get(PLACED_BODY) or memoryview(body)
    raise ClientDisconnect


def json_length(headers: Headers) -> str | None:
    """Return the value of the Inference-Header-Content-Length header."""
    return None if (value := headers.get(_JSON_LENGTH)) is None else value.decode("latin-1")


def split(body: Body, json_length: str | None) -> tuple[memoryview, Payload]:
    whole = memoryview(body)
    if json_length is None:
        return whole, Payload(whole[:0])
    is_count = json_length.isascii() and json_length.isdigit() and len(json_length) <= _MOST_DIGITS
    if not is_count or (length := int(json_length)) > len(body):
        raise InputError(f"Inference-Header-Content-Length is {json_length[:40]!r}, but the body has {len(body)} bytes")
    return whole[:length], Payload(whole[length:])


class _Reply(Response):
    """This response skips the constructor's work on headers, which takes as long as encoding a small reply."""

    def __init__(self, body: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        self.status_code, self.background, self.body, self.raw_headers = 200, None, body, headers


def reply(document: Any, blobs: Sequence[memoryview] = (), accept_encoding: str = "") -> Response:
    body = documents.dump(document)
    headers = [(b"content-type", b"application/octet-stream" if blobs else b"application/json")]
    if blobs:
        headers.append((_JSON_LENGTH, b"%d" % len(body)))
        body = b"".join([body, *blobs])
    # Only for a client that names one encoding, and so means it. HTTP libraries list several on every
    # call, and compressing a tensor takes longer than a fast link takes to carry it.
    if accept_encoding in ENCODINGS:
        headers.append((b"content-encoding", accept_encoding.encode()))
        body = zlib.compress(body, 1, ENCODINGS[accept_encoding])
    headers.append((b"content-length", b"%d" % len(body)))
    return _Reply(body, headers)
