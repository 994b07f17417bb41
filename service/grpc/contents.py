"""The inputs of a ModelInferRequest to arrays, from raw or typed contents."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.service.datatypes import Datatype
from twinfer.service.grpc.protocol import Message
from twinfer.service.schemas.tensors import Tensor
from twinfer.service.wire import binary_data
from twinfer.service.wire.tensors import BoundInput, Payload

_EXACT_FIELDS = {
    DType.boolean: "bool_contents",
    DType.i32: "int_contents",
    DType.i64: "int64_contents",
    DType.u32: "uint_contents",
    DType.u64: "uint64_contents",
    DType.f32: "fp32_contents",
    DType.f64: "fp64_contents",
    DType.string: "bytes_contents",
}
_WIDER_FIELDS = {"signed": "int_contents", "unsigned": "uint_contents"}
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}
_NO_BYTES = Payload(memoryview(b""))


class _OneTensor(Payload):
    """This payload is all one tensor's, whatever size the tensor's shape implies."""

    def take(self, tensor: Tensor, datatype: Datatype) -> memoryview:
        return self.take_all()


def decode_inputs(
    inputs: Sequence[BoundInput], typed: Sequence[Message | None], raw: Sequence[bytes | memoryview]
) -> list[tuple[str, np.ndarray]]:
    """Decode each input from its entry in `typed`, or from the next of `raw` if that is None."""
    if raw and len(raw) != (untyped := sum(contents is None for contents in typed)):
        raise InputError(f"raw_input_contents has {len(raw)} entries, but {untyped} inputs have no typed contents")
    blobs = iter(raw)
    return [
        _read_raw(bound, next(blobs)) if raw and contents is None else _read_typed(bound, contents)
        for bound, contents in zip(inputs, typed, strict=True)
    ]


def _read_raw(bound: BoundInput, data: bytes | memoryview) -> tuple[str, np.ndarray]:
    return bound.read(None, _OneTensor(memoryview(data)))


def _read_typed(bound: BoundInput, contents: Message | None) -> tuple[str, np.ndarray]:
    dtype = bound.datatype.element
    values = _find_values(bound, contents)
    if dtype in _EXACT_FIELDS:
        array = np.fromiter(values, dtype.numpy, len(values))
        return _read_raw(bound, binary_data.encode(array, bound.datatype))
    # The field is wider than the type, so its values are checked as JSON's are, where an infinity is a word.
    return bound.read([_INFINITIES.get(value, value) for value in values], _NO_BYTES)


def _find_values(bound: BoundInput, contents: Message | None) -> Sequence[Any]:
    tensor, datatype = bound.tensor, bound.datatype
    field = _EXACT_FIELDS.get(datatype.element) or _WIDER_FIELDS.get(datatype.element.kind, "fp32_contents")
    filled = {} if contents is None else {descriptor.name: values for descriptor, values in contents.ListFields()}
    values = filled.pop(field, ())
    if filled:
        raise InputError(f"tensor {tensor.name!r}: {datatype.name} goes in {field}, not in {', '.join(filled)}")
    if len(values) != (count := math.prod(datatype.held_shape(tensor.shape))):
        found = f"{field} has {len(values)} elements" if values else f"it has neither {field} nor raw_input_contents"
        raise InputError(f"tensor {tensor.name!r}: {found}, but {datatype.name} of shape {tensor.shape} takes {count}")
    return values
