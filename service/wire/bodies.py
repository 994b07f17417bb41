"""HTTP bodies: bounded, perhaps compressed, and perhaps JSON followed by tensors' bytes.

Content-Type is never consulted, because stock clients send none or a wrong one.
"""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

from fastapi import Request, Response

from twinfer.runtime.errors import InputError
from twinfer.service.errors import EncodingError, TooLargeError
from twinfer.service.wire import documents
from twinfer.service.wire.tensors import Payload

JSON_LENGTH = "inference-header-content-length"
ENCODINGS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
"""With zlib's `wbits` for each."""
_PIECE = 1 << 20
QUICK_BYTES = 1 << 16

Result = TypeVar("Result")


async def in_proportion(size: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Work on many bytes goes to a thread, so that other calls are answered. For a few, the hop costs more."""
    return work(*arguments) if size < QUICK_BYTES else await asyncio.to_thread(work, *arguments)


async def chunks(request: Request, limit: int, flag: str) -> AsyncIterator[bytes]:
    """The body, decompressed as it comes. `flag` is the option that sets the limit."""

    def check(size: int, what: str) -> None:
        if size > limit:
            raise TooLargeError(f"{what} is larger than the limit of {limit} bytes ({flag})")

    check(int(request.headers.get("content-length", 0)), "the request body")
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", *ENCODINGS):
        raise EncodingError(f"Content-Encoding {encoding[:40]!r} is not supported; use gzip or deflate")
    inflater = zlib.decompressobj(ENCODINGS[encoding]) if encoding in ENCODINGS else None
    received = inflated = 0
    async for chunk in request.stream():
        check(received := received + len(chunk), "the request body")
        if inflater is None:
            yield chunk
        while inflater and (piece := _inflate(inflater, chunk, encoding)):
            check(inflated := inflated + len(piece), "the decompressed request body")
            yield piece
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
    if inflater and received and not inflater.eof:
        raise InputError(f"the request's {encoding} stream is cut short")


def _inflate(inflater: Any, chunk: bytes, encoding: str) -> bytes:
    try:
        piece: bytes = inflater.decompress(chunk, _PIECE)
    except zlib.error as error:
        raise InputError(f"the request body is not valid {encoding}: {error}") from None
    if inflater.unused_data:
        raise InputError(f"the request body goes on after the end of its {encoding} stream")
    return piece


async def read(request: Request, limit: int) -> bytes:
    return b"".join([chunk async for chunk in chunks(request, limit, "--max-body")])


def split(body: bytes, json_length: str | None) -> tuple[memoryview, Payload]:
    """`json_length` is the value of the Inference-Header-Content-Length header."""
    whole = memoryview(body)
    if json_length is None:
        return whole, Payload(whole[:0])
    if not re.fullmatch(r"[0-9]{1,18}", json_length) or int(json_length) > len(body):
        raise InputError(f"Inference-Header-Content-Length is {json_length[:40]!r}, but the body has {len(body)} bytes")
    return whole[: int(json_length)], Payload(whole[int(json_length) :])


def reply(document: Any, blobs: Sequence[memoryview] = (), accept_encoding: str = "") -> Response:
    body, headers = documents.dump(document), {}
    if blobs:
        headers[JSON_LENGTH] = str(len(body))
        body = b"".join([body, *blobs])
    # Only for a client that names one encoding, and so means it. HTTP libraries list several on every
    # call, and compressing a tensor takes longer than a fast link takes to carry it.
    if accept_encoding in ENCODINGS:
        headers["content-encoding"] = accept_encoding
        body = zlib.compress(body, 1, ENCODINGS[accept_encoding])
    return Response(body, headers=headers, media_type="application/octet-stream" if blobs else "application/json")
