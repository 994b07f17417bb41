"""A tensor's bytes: little-endian and unpadded, with sub-byte types packed as in an IR's bin."""

import math
import struct

import numpy as np

from twinfer.runtime import packing
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.service.datatypes import Datatype

_LENGTH = struct.Struct("<I")


def size_of(datatype: Datatype, shape: list[int]) -> int:
    """Return the bytes that a tensor takes, for any type but BYTES."""
    return packing.byte_size(datatype.element, math.prod(datatype.held_shape(shape)))


def decode(data: memoryview, datatype: Datatype, shape: list[int]) -> np.ndarray:
    """The array may share `data`'s memory, and so be read-only and unaligned."""
    held = datatype.held_shape(shape)
    if datatype.element is DType.string:
        strings = _split(data)
        if len(strings) != math.prod(shape):
            raise InputError(f"its bytes hold {len(strings)} elements, but shape {shape} takes {math.prod(shape)}")
        return np.fromiter(strings, object, len(strings)).reshape(held)
    if len(data) != (size := size_of(datatype, shape)):
        raise InputError(f"it has {len(data)} bytes, but {datatype.name} of shape {shape} takes {size}")
    octets = np.frombuffer(data, np.uint8)
    if datatype.element is DType.boolean and (wrong := octets > 1).any():
        raise InputError(f"element {wrong.argmax()} is byte {octets[wrong.argmax()]}, but BOOL takes 0 or 1")
    return packing.unpack(datatype.element, octets, math.prod(held)).reshape(held)


def encode(array: np.ndarray, datatype: Datatype) -> memoryview:
    if datatype.element is DType.string:
        return memoryview(b"".join(_LENGTH.pack(len(item)) + item for item in array.flat))
    return packing.pack(datatype.element, array).data


def _split(data: memoryview) -> list[bytes]:
    """Each element is a 4-byte length and then its content."""
    strings: list[bytes] = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise InputError(f"BYTES element {len(strings)} runs past the end of the tensor's {len(data)} bytes")
        strings.append(bytes(data[start:end]))
    return strings
