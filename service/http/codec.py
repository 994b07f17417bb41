"""An inference request's HTTP body to arrays, and arrays to the reply's body."""

from functools import lru_cache
from typing import Any, NamedTuple

from fastapi import Response

from twinfer.runtime.dtypes import DType
from twinfer.runtime.workers import Run
from twinfer.service import documents
from twinfer.service.dataplane.headers import Binding, RequestHeader, check_header
from twinfer.service.dataplane.inference import CallOptions, NamedArrays
from twinfer.service.dataplane.offload import BINARY_SPEEDUP, INLINE_EFFORT, offload_if_large
from twinfer.service.http import bodies
from twinfer.service.models.model import Model
from twinfer.service.wire import tensors

_JSON_BYTES_PER_ELEMENT = 16
_CACHED_HEADS = 256
_LARGEST_CACHED = 2048


class ParsedRequest(NamedTuple):
    header: RequestHeader
    id: str | None
    data: list[Any]
    """Each input has its JSON data here, or None if its bytes follow the JSON."""


_BARE = ParsedRequest(check_header({"inputs": [], "parameters": {"binary_data_output": True}}), None, [])
"""This stands for a request that has no JSON."""


def parse_request(text: bodies.Body) -> ParsedRequest:
    document = documents.load(text)
    identity = document.get("id")
    identity = document.pop("id") if isinstance(identity, str) and identity.isascii() else None
    listed = document.get("inputs")
    data = [x.pop("data", None) for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []
    header = check_header(document)
    return ParsedRequest(header, header.request.id if identity is None else identity, data)


@lru_cache(_CACHED_HEADS)
def _parse_head(text: bytes) -> ParsedRequest:
    """Parse the JSON before binary tensors, which a client mostly repeats to the byte."""
    return parse_request(text)


class HttpCodec:
    """This is the data plane's Codec for one HTTP request."""

    _request: ParsedRequest
    _payload: tensors.Payload
    _binding: Binding

    def __init__(self, body: bodies.Body, headers: bodies.Headers) -> None:
        self._body = body
        self._headers = headers
        self._effort = 0

    async def read_options(self) -> CallOptions:
        json_length = bodies.json_length(self._headers)
        text, self._payload = bodies.split(self._body, json_length)
        if json_length is not None and not text:
            self._request = _BARE
            self._effort = len(self._body)  # it may be an image
            return _BARE.header.options
        if json_length is not None and len(text) <= _LARGEST_CACHED:
            self._request = _parse_head(bytes(text))
        else:
            self._request = await offload_if_large(len(text), parse_request, text)
        self._effort = len(text) + len(self._body) // BINARY_SPEEDUP
        return self._request.header.options

    async def read_inputs(self, model: Model) -> NamedArrays:
        self._binding = self._request.header.bind(model)
        data, layout = self._request.data, self._binding.layout
        if layout and layout.size == self._payload.size and data.count(None) == len(data):
            return layout.read(self._payload)
        # Strings may be images, which are slow whatever their size.
        effort = INLINE_EFFORT if self._binding.has_strings else self._effort
        return await offload_if_large(effort, self._decode, model)

    async def write_reply(self, model: Model, run: Run) -> Response:
        encoding = self._headers.get(b"accept-encoding", b"").decode("latin-1")
        effort = _estimate_encoding_effort(self._binding.outputs, run, encoding)
        return await offload_if_large(effort, self._encode, model, run, encoding)

    def _decode(self, model: Model) -> NamedArrays:
        if self._request is _BARE:
            named = tensors.decode_bare(self._payload, model.signature)
        else:
            pairs = zip(self._binding.inputs, self._request.data, strict=True)
            named = [bound.read(data, self._payload) for bound, data in pairs]
        self._payload.finish()
        return named

    def _encode(self, model: Model, run: Run, encoding: str) -> Response:
        blobs: list[memoryview] = []
        outputs = [tensors.encode(x, run.outputs[x.position], blobs, model.labels) for x in self._binding.outputs]
        document: dict[str, Any] = {
            "model_name": model.name,
            "model_version": str(model.version),
            "parameters": {"device": run.device, "fallback_layers": run.fallback_layers},
            "outputs": outputs,
        }
        if self._request.id is not None:
            document["id"] = self._request.id
        return bodies.reply(document, blobs, encoding)


def _estimate_encoding_effort(outputs: list[tensors.BoundOutput], run: Run, encoding: str) -> int:
    effort = 0
    for output in outputs:
        array = run.outputs[output.position]
        is_raw = output.binary and not output.classes and output.datatype.element is not DType.string
        if is_raw and encoding not in bodies.ENCODINGS:
            effort += array.nbytes // BINARY_SPEEDUP
        else:
            effort += array.size * _JSON_BYTES_PER_ELEMENT
    return effort
