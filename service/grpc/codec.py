"""A ModelInferRequest's bytes to arrays, and arrays to a ModelInferResponse's bytes."""

from functools import lru_cache
from typing import Any, NamedTuple

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import Run
from twinfer.service.dataplane.headers import Binding, RequestHeader, check_header
from twinfer.service.dataplane.inference import CallOptions, NamedArrays
from twinfer.service.dataplane.offload import BINARY_SPEEDUP, INLINE_EFFORT, offload_if_large
from twinfer.service.errors import TooLargeError
from twinfer.service.grpc.contents import decode_inputs
from twinfer.service.grpc.fields import encode_field_head, split_message
from twinfer.service.grpc.protocol import Message, find_message_class, parse_message, read_parameters
from twinfer.service.models.model import Model
from twinfer.service.wire import tensors

MAX_MESSAGE_BYTES = (1 << 31) - 1
"""protobuf reads no larger message."""

_Request = find_message_class("inference.ModelInferRequest")
_Response = find_message_class("inference.ModelInferResponse")
_StreamResponse = find_message_class("inference.ModelStreamInferResponse")
_REQUEST_ID = _Request.ID_FIELD_NUMBER
_RAW_INPUT = _Request.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RESPONSE_ID = _Response.ID_FIELD_NUMBER
_RAW_OUTPUT = _Response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_STREAMED_RESPONSE = _StreamResponse.INFER_RESPONSE_FIELD_NUMBER

_CACHED_HEADERS = 512
_LARGEST_CACHED = 4096
_EFFORT_PER_TYPED_BYTE = 4
_EFFORT_PER_ELEMENT = 16
_STREAM_MARKS = {"triton_final_response": {"bool_param": True}}
"""Triton's clients learn from this that a request gets no further response."""


class _Header:
    """A header is what a client sends again and again: all of a request but its id and its raw contents."""

    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self._message = message = parse_message(_Request, data)
        self._checked: RequestHeader | None = None
        self.model_name: str = message.model_name
        self.model_version: str | None = message.model_version or None
        self.parameters = read_parameters(message.parameters)
        self.typed = [tensor.contents if tensor.contents.ListFields() else None for tensor in message.inputs]
        # The scan that cuts out these two may have stopped short of them.
        self.id: bytes = message.id.encode()
        self.raw: list[bytes] = list(message.raw_input_contents)

    def check(self) -> RequestHeader:
        if self._checked is None:
            inputs = [_describe(x) | {"datatype": x.datatype, "shape": list(x.shape)} for x in self._message.inputs]
            outputs = list(map(_describe, self._message.outputs))
            parameters = self.parameters | {"binary_data_output": True}
            self._checked = check_header({"inputs": inputs, "outputs": outputs, "parameters": parameters})
        return self._checked


def _describe(tensor: Message) -> dict[str, Any]:
    parameters = read_parameters(tensor.parameters)
    for framing in ("binary_data", "binary_data_size"):  # these are HTTP's, but kserve's client sends them here too
        parameters.pop(framing, None)
    return {"name": tensor.name, "parameters": parameters}


_parse_cached_header = lru_cache(_CACHED_HEADERS)(_Header)


class ParsedRequest(NamedTuple):
    header: _Header
    id: bytes
    raw: list[bytes | memoryview]
    size: int


async def parse_request(data: bytes) -> ParsedRequest:
    cut, rest = split_message(data, (_REQUEST_ID, _RAW_INPUT))
    if len(rest) <= _LARGEST_CACHED:
        header = _parse_cached_header(rest)
    else:
        header = await offload_if_large(len(rest), _Header, rest)
    identity = b""
    raw: list[bytes | memoryview] = []
    for number, content in cut:
        if number == _RAW_INPUT:
            raw.append(content)
        else:
            identity = bytes(content)
    try:
        identity.decode()
    except UnicodeDecodeError:
        raise InputError("the request's id is not UTF-8") from None
    return ParsedRequest(header, header.id or identity, raw + header.raw, len(data))


class GrpcCodec:
    """This is the data plane's Codec for one ModelInferRequest."""

    _checked: RequestHeader
    _binding: Binding

    def __init__(self, request: ParsedRequest, seconds_left: float | None, is_streamed: bool = False) -> None:
        self._request = request
        self._seconds_left = seconds_left
        self._is_streamed = is_streamed

    async def read_options(self) -> CallOptions:
        """Return the request's options, with the gRPC deadline as the timeout unless that is shorter."""
        header = self._request.header
        self._checked = await offload_if_large(header.size, header.check)
        options = self._checked.options
        if self._seconds_left is None:
            return options
        left = max(round(self._seconds_left * 1e6), 1)
        return options._replace(timeout_microseconds=min(left, options.timeout_microseconds or left))

    async def read_inputs(self, model: Model) -> NamedArrays:
        request = self._request
        self._binding = binding = self._checked.bind(model)
        effort = request.header.size * _EFFORT_PER_TYPED_BYTE + request.size // BINARY_SPEEDUP
        if binding.has_strings:  # they may be images, which are slow whatever their size
            effort = INLINE_EFFORT
        return await offload_if_large(effort, decode_inputs, binding.inputs, request.header.typed, request.raw)

    async def write_reply(self, model: Model, run: Run) -> bytes:
        effort = 0
        for output in self._binding.outputs:
            array = run.outputs[output.position]
            is_by_element = output.classes or output.datatype.element is DType.string
            effort += array.size * _EFFORT_PER_ELEMENT if is_by_element else array.nbytes // BINARY_SPEEDUP
        return await offload_if_large(effort, self._encode, model, run)

    def _encode(self, model: Model, run: Run) -> bytes:
        blobs: list[memoryview] = []
        outputs = [tensors.encode(x, run.outputs[x.position], blobs, model.labels) for x in self._binding.outputs]
        described = tuple([(output["name"], output["datatype"], output["shape"]) for output in outputs])
        head = _encode_head(model.name, model.version, run.device, run.fallback_layers, described, self._is_streamed)
        parts: list[bytes | memoryview] = [head]
        if identity := self._request.id:
            parts += encode_field_head(_RESPONSE_ID, len(identity)), identity
        for blob in blobs:
            parts += encode_field_head(_RAW_OUTPUT, len(blob)), blob
        if self._is_streamed:
            parts.insert(0, encode_field_head(_STREAMED_RESPONSE, sum(map(len, parts))))
        if (size := sum(map(len, parts))) > MAX_MESSAGE_BYTES:
            raise TooLargeError(f"the reply has {size} bytes, but a gRPC message holds under 2 GiB: use HTTP")
        return b"".join(parts)


@lru_cache(_CACHED_HEADERS)
def _encode_head(
    name: str,
    version: int,
    device: str,
    fallback_layers: int,
    outputs: tuple[tuple[str, str, tuple[int, ...]], ...],
    is_streamed: bool,
) -> bytes:
    parameters = {"device": {"string_param": device}, "fallback_layers": {"int64_param": fallback_layers}}
    return _Response(
        model_name=name,
        model_version=str(version),
        parameters=parameters | (_STREAM_MARKS if is_streamed else {}),
        outputs=[{"name": output, "datatype": datatype, "shape": shape} for output, datatype, shape in outputs],
    ).SerializeToString()


def encode_stream_error(request: ParsedRequest | None, status: str, message: str) -> bytes:
    """Return the response of a stream to a request that failed, which is None if it could not be parsed."""
    response: dict[str, Any] = {"parameters": {"status": {"string_param": status}} | _STREAM_MARKS}
    if request is not None:
        response |= {"model_name": request.header.model_name, "id": request.id.decode()}
    return _StreamResponse(error_message=message, infer_response=response).SerializeToString()
