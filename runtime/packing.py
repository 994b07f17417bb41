"""The byte layout of element types below 8 bits, as a current IR's bin has it."""

import numpy as np

from twinfer.kernels.ir.formats import NF4_LEVELS
from twinfer.runtime.dtypes import DType, nf4_codes


def byte_size(dtype: DType, count: int) -> int:
    return (count * dtype.bits + 7) // 8


def codes(dtype: DType, values: np.ndarray) -> np.ndarray:
    """The bit pattern of each value of a packed type, one to a byte."""
    if dtype is DType.nf4:
        return nf4_codes(values)
    return np.asarray(values.view(np.uint8) & ((1 << dtype.bits) - 1))


def from_codes(dtype: DType, patterns: np.ndarray) -> np.ndarray:
    """The inverse of `codes`."""
    if dtype is DType.nf4:
        return np.asarray(np.array(NF4_LEVELS, np.float32)[patterns])
    if dtype is DType.i4:
        return np.asarray(patterns.view(np.int8) << 4 >> 4)
    return patterns.view(dtype.numpy)


def pack(dtype: DType, values: np.ndarray) -> np.ndarray:
    """The bytes of a tensor of any type but string. Rows are not padded."""
    flat = np.ascontiguousarray(values, dtype.numpy).reshape(-1)
    if not dtype.is_packed:
        return flat.view(np.uint8)
    if dtype is DType.u1:  # alone in having its first value in the top bit
        return np.packbits(flat)
    bits = np.unpackbits(codes(dtype, flat)[:, None], axis=1, count=dtype.bits, bitorder="little")
    return np.packbits(bits, bitorder="little")


def unpack(dtype: DType, data: np.ndarray, count: int) -> np.ndarray:
    """The first `count` values in an array of bytes. Shares its memory unless the type is packed."""
    data = data[: byte_size(dtype, count)]
    if not dtype.is_packed:
        return data.view(dtype.numpy)
    if dtype is DType.u1:
        return np.unpackbits(data, count=count)
    if dtype.bits == 4:
        return from_codes(dtype, np.stack([data & 15, data >> 4], axis=1).reshape(-1)[:count])
    bits = np.unpackbits(data, count=count * dtype.bits, bitorder="little").reshape(count, dtype.bits)
    return from_codes(dtype, np.packbits(bits, axis=1, bitorder="little").reshape(count))
