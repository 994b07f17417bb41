"""Computes one layer on the host: for REF, for constant folding, and for counted fallbacks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from twinfer.runtime import limits
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import (
    DeviceError,
    InputError,
    LimitError,
    NoRoomError,
    OperandError,
    TwinferError,
)
from twinfer.runtime.graph import Node
from twinfer.runtime.op import Held, Op, Operand, as_list
from twinfer.runtime.shapes import require


class HostTensor(Operand):
    shape: tuple[int, ...]

    def __init__(self, values: np.ndarray, dtype: DType) -> None:
        self._values, self.dtype, self.shape = values, dtype, values.shape

    def array(self) -> np.ndarray:
        return self._values


def run_reference(op: Op, inputs: Sequence[Held]) -> list[HostTensor]:
    """Check the operands with the shape rule, compute in f64, and round to the declared types."""
    given = [held.dtype for held in inputs]
    dtypes = op.checked_dtypes(given)
    operands = [
        HostTensor(held.array() if dtype is held.dtype else dtype.cast(held.array()), dtype)
        for held, dtype in zip(inputs, op.choose_operand_types(given), strict=True)
    ]
    shapes = as_list(op.shapes(*operands))
    for shape, dtype in zip(shapes, dtypes, strict=True):
        if None not in shape:
            check_size(shape, dtype)
    if operands and all(0 in shape and None not in shape for shape in shapes):
        return [HostTensor(np.empty(shape, dtype.numpy), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    with np.errstate(all="ignore"):
        arrays = [x.array().astype(np.float64) if op.widens and x.dtype.is_float else x.array() for x in operands]
        results = as_list(op.reference(*arrays))
    if any(given[n].is_integer and operands[n].dtype.is_float for n in op.promoted_inputs[:1]):
        pairs = zip(results, dtypes, strict=True)
        results = [np.rint(y) if dtype.is_integer and np.asarray(y).dtype.kind == "f" else y for y, dtype in pairs]
    outputs = [HostTensor(dtype.cast(result), dtype) for result, dtype in zip(results, dtypes, strict=True)]
    for output, shape in zip(outputs, shapes, strict=True):
        if output.rank != len(shape) or any(b not in (a, None) for a, b in zip(output.shape, shape, strict=True)):
            raise DeviceError(f"{op.type_name}'s reference gave shape {output.shape}, but its rule gives {shape}")
    return outputs


def check_size(shape: Sequence[int], dtype: DType) -> int:
    """Return the bytes in an array of this shape, if there may be one."""
    require(all(dim >= 0 for dim in shape), f"the output would have the shape {list(shape)}")
    limits.check_tensor([int(dim) for dim in shape], dtype)
    return math.prod(shape) * dtype.numpy.itemsize


@contextlib.contextmanager
def blame_layer(node: Node | str, kind: type[TwinferError] = InputError) -> Iterator[None]:
    """Name the layer in whatever its op refuses."""
    try:
        yield
    except OperandError as error:
        raise kind(f"{node}: {error}") from error
    except LimitError as error:
        raise type(error)(f"{node}: {error}") from error
    except MemoryError as error:
        raise NoRoomError(f"{node}: there is not enough memory to compute it") from error


def copy_array(array: np.ndarray) -> np.ndarray:
    """Return a row-major copy that shares nothing with the model, its inputs or its state."""
    return np.array(array, order="C")
