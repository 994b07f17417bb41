"""A request's tensors to arrays, and arrays to a reply's tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twinfer.runtime.analysis.signature import Signature, TensorSpec
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError
from twinfer.service.datatypes import Datatype, datatype_named, datatype_of
from twinfer.service.schemas.tensors import OutputParameters, RequestedOutput, Tensor
from twinfer.service.wire import binary_data, classification, images, json_data

_PLAINLY = OutputParameters()
_MAX_OUTPUT_REPEATS = 8


class Payload:
    """A payload holds the bytes after a request's JSON, which its binary tensors take in turn."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data
        self.size = len(data)

    def take(self, tensor: Tensor, datatype: Datatype) -> memoryview:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:  # OpenVINO Model Server lets the shape imply it
            size = len(self._rest) if datatype.element is DType.string else binary_data.size_of(datatype, tensor.shape)
            if size and not self._rest:
                raise InputError("it has neither `data` nor `binary_data_size`")
        if size > len(self._rest):
            raise InputError(
                f"it takes {size} bytes, but only {len(self._rest)} follow the JSON"
                " (whose length is the Inference-Header-Content-Length header)"
            )
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def take_all(self) -> memoryview:
        taken, self._rest = self._rest, self._rest[:0]
        return taken

    def finish(self) -> None:
        if self._rest:
            raise InputError(f"{len(self._rest)} bytes at the end of the request belong to no tensor")


def decode(tensor: Tensor, payload: Payload) -> tuple[DType, np.ndarray]:
    datatype = _datatype(tensor)
    return datatype.element, _array(tensor, datatype, tensor.data, payload)


def _datatype(tensor: Tensor) -> Datatype:
    try:
        return datatype_named(tensor.datatype)
    except InputError as error:
        raise InputError(f"tensor {tensor.name!r}: {error}") from None


def _array(tensor: Tensor, datatype: Datatype, data: Any, payload: Payload) -> np.ndarray:
    """Decode a tensor from its JSON `data`, or from the payload if that is None."""
    try:
        if data is not None:
            if tensor.parameters and tensor.parameters.binary_data_size:
                raise InputError("it has both `data` and `binary_data_size`")
            return json_data.decode(data, datatype, tensor.shape)
        octets = payload.take(tensor, datatype)
        if datatype.element is DType.string and tensor.shape == [1] and images.is_image(octets):
            return np.array([bytes(octets)], object)  # one image may come without its length
        return binary_data.decode(octets, datatype, tensor.shape)
    except InputError as error:
        raise InputError(f"tensor {tensor.name!r}: {error}") from None


class BoundInput(NamedTuple):
    """This tensor's name and type suit an input of the model. Its shape is checked by whoever takes the array."""

    tensor: Tensor
    datatype: Datatype
    pixels: TensorSpec | None
    """This is the input, if the tensor holds images to be decoded for it."""

    def read(self, data: Any, payload: Payload) -> tuple[str, np.ndarray]:
        array = _array(self.tensor, self.datatype, data, payload)
        return self.tensor.name, images.decode(array, self.pixels) if self.pixels else array


def bind_input(tensor: Tensor, signature: Signature) -> BoundInput:
    spec, datatype = signature.inputs[signature.input_index(tensor.name)], _datatype(tensor)
    if datatype.element is DType.string and images.suit(spec):
        return BoundInput(tensor, datatype, spec)
    if datatype.element is not spec.dtype:
        wanted = f"{datatype_of(spec.dtype).name} ({spec.dtype})"
        raise InputError(f"input {tensor.name!r} has datatype {tensor.datatype}, but the model takes {wanted}")
    return BoundInput(tensor, datatype, None)


class RawLayout(NamedTuple):
    """It says where tensors lie in a payload of this size, if their bytes need neither checks nor unpacking."""

    size: int
    tensors: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]
    """Each has its name, shape, type and offset."""

    @staticmethod
    def of(inputs: Sequence[BoundInput]) -> "RawLayout | None":
        offset, tensors = 0, []
        for tensor, datatype, _ in inputs:
            element = datatype.element
            if element.is_packed or not element.is_number or not (size := binary_data.size_of(datatype, tensor.shape)):
                return None
            if tensor.parameters and tensor.parameters.binary_data_size not in (None, size):
                return None
            tensors.append((tensor.name, datatype.held_shape(tensor.shape), element.numpy, offset))
            offset += size
        return RawLayout(offset, tensors) if tensors else None

    def read(self, payload: Payload) -> list[tuple[str, np.ndarray]]:
        data = payload.take_all()
        return [(name, np.ndarray(shape, dtype, data, offset)) for name, shape, dtype, offset in self.tensors]


def decode_inputs(tensors: Sequence[Tensor], payload: Payload, signature: Signature) -> list[tuple[str, np.ndarray]]:
    return [bind_input(tensor, signature).read(tensor.data, payload) for tensor in tensors]


def decode_bare(payload: Payload, signature: Signature) -> list[tuple[str, np.ndarray]]:
    """A body with no JSON is the model's only input. Its length settles the one dimension that may be dynamic."""
    if len(signature.inputs) != 1:
        raise InputError(f"a request without JSON feeds one input, but the model has {len(signature.inputs)}")
    (spec,), data = signature.inputs, payload.take_all()
    if spec.dtype is DType.string:
        return [(spec.name, np.array([bytes(data)], object).reshape([1] * len(spec.shape or ())))]
    if images.suit(spec) and images.is_image(data):
        return [(spec.name, images.decode(np.array([bytes(data)], object), spec))]
    fixed = [dim for dim in spec.shape or () if isinstance(dim, int)]
    if spec.shape is None or len(spec.shape) - len(fixed) > 1:
        raise InputError(f"input {spec.name!r} has more than one dynamic dimension, so the request needs JSON")
    free = 8 * len(data) // max(spec.dtype.bits * math.prod(fixed), 1)
    shape = [dim if isinstance(dim, int) else free for dim in spec.shape]
    try:
        return [(spec.name, binary_data.decode(data, datatype_of(spec.dtype), shape))]
    except InputError as error:
        raise InputError(f"input {spec.name!r}: {error}") from None


class BoundOutput(NamedTuple):
    """This names an output of the model, and the form in which it is to be sent."""

    name: str
    position: int
    datatype: Datatype
    binary: bool
    classes: int


def bind_outputs(asked: Sequence[RequestedOutput] | None, signature: Signature, binary: bool) -> list[BoundOutput]:
    if not asked:
        return [
            BoundOutput(spec.name, n, datatype_of(spec.dtype), binary, 0) for n, spec in enumerate(signature.outputs)
        ]
    if len(asked) > _MAX_OUTPUT_REPEATS * len(signature.outputs):
        raise LimitError(f"the request asks for {len(asked)} outputs of a model that has {len(signature.outputs)}")
    wanted = []
    for output in asked:
        position, form = signature.output_index(output.name), output.parameters or _PLAINLY
        datatype = _output_datatype(signature.outputs[position], form.datatype)
        as_bytes = binary if form.binary_data is None else form.binary_data
        wanted.append(BoundOutput(output.name, position, datatype, as_bytes, form.classification or 0))
    return wanted


def _output_datatype(spec: TensorSpec, spelling: str | None) -> Datatype:
    own = datatype_of(spec.dtype)
    datatype = datatype_named(spelling) if spelling else own
    if datatype.element is not spec.dtype:
        raise InputError(f"output {spec.name!r} is {own.name}, so it cannot be sent as {datatype.name}")
    return datatype


def encode(
    wanted: BoundOutput, array: np.ndarray, blobs: list[memoryview], labels: Sequence[str] = ()
) -> dict[str, Any]:
    """Return a reply's tensor. If it is binary, its bytes are added to `blobs`."""
    datatype = wanted.datatype
    try:
        if wanted.classes:
            array = classification.best(array, datatype, wanted.classes, labels)
            datatype = datatype_of(DType.string)
        if datatype.paired and array.shape[-1:] != (2,):
            raise InputError(f"its shape {list(array.shape)} does not end in 2, so it is not {datatype.name}")
        shape = array.shape[:-1] if datatype.paired else array.shape
        tensor: dict[str, Any] = {"name": wanted.name, "datatype": datatype.name, "shape": shape}
        if wanted.binary:
            blobs.append(binary_data.encode(array, datatype))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = json_data.encode(array, datatype)
    except InputError as error:
        raise InputError(f"output {wanted.name!r}: {error}") from None
    return tensor
