"""The most that a model may ask for. Each limit is far above what real models need."""

import math
import os
from collections.abc import Sequence

from twinfer.kernels.container import usable_memory
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import LimitError

XML_BYTES = 256 << 20
XML_ELEMENTS = 5_000_000
XML_DEPTH = 256
LAYERS = 200_000
"""The layers of every body count too."""
BODY_NESTING = 32
RANK = 32

TENSOR_BYTES_VARIABLE = "TWINFER_MAX_TENSOR_BYTES"

_ADDRESSABLE_ELEMENTS = 1 << 59


def tensor_bytes() -> int:
    """Return the most memory that one tensor may demand: half of what is usable, unless the environment says."""
    stated = os.environ.get(TENSOR_BYTES_VARIABLE, "").strip()
    if not stated:
        return usable_memory() // 2
    if not stated.isdecimal():
        raise LimitError(f"{TENSOR_BYTES_VARIABLE} must be a whole number of bytes, not {stated!r}")
    return int(stated)


def check_rank(rank: int) -> None:
    if rank > RANK:
        raise LimitError(f"a tensor of rank {rank} is above the limit of {RANK}")


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a shape that no array can have. Even an empty array needs strides that fit in 64 bits."""
    check_rank(len(shape))
    if math.prod(dim or 1 for dim in shape) > _ADDRESSABLE_ELEMENTS:
        raise LimitError(f"a tensor of shape {list(shape)} is too large to address")


def check_tensor(shape: Sequence[int], dtype: DType) -> None:
    """Refuse a tensor before any memory is set aside for it."""
    check_shape(shape)
    needed, allowed = math.prod(shape) * dtype.numpy.itemsize, tensor_bytes()
    if needed > allowed:
        raise LimitError(
            f"a tensor of shape {list(shape)} and type {dtype} needs {needed:,} bytes of memory, "
            f"above the limit of {allowed:,} ({TENSOR_BYTES_VARIABLE})"
        )
