"""Where values enter a graph. Results are not nodes: they are the graph's output ports."""

from __future__ import annotations

import math
from dataclasses import field
from typing import Any

import numpy as np

from twinfer.runtime import packing
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import DeclaredShape, Extent, Node, Value
from twinfer.runtime.op import Op, op


@op(1)
class Parameter(Op):
    element_type: DType
    shape: DeclaredShape
    layout: str | None = None
    """The layout, such as "[N,C,H,W]", says which axis is which. It moves no data."""

    def dtypes(self) -> DType:
        return self.element_type

    def shapes(self) -> tuple[int | None, ...] | None:
        return None if self.shape is None else tuple(None if isinstance(d, Extent) else d for d in self.shape)


@op(1)
class Constant(Op):
    element_type: DType
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)
    """The data is read-only bytes in today's IR layout, often mapped from the bin. Strings are held as their array."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    @staticmethod
    def of(values: Any, dtype: DType) -> Constant:
        array = dtype.cast(values)
        data = array.view() if dtype is DType.string else packing.pack(dtype, array)
        data.flags.writeable = False
        return Constant(element_type=dtype, shape=array.shape, data=data)

    def dtypes(self) -> DType:
        return self.element_type

    def shapes(self) -> tuple[int, ...]:
        return self.shape

    def reference(self) -> np.ndarray:
        if self.element_type is DType.string:
            return self.data.reshape(self.shape)
        values = packing.unpack(self.element_type, self.data, math.prod(self.shape)).reshape(self.shape)
        # A file may hold any byte for true, while NumPy expects 1.
        return np.asarray(values.view(np.uint8) != 0) if self.element_type is DType.boolean else values


def parameter(name: str, dtype: DType, shape: DeclaredShape) -> Value:
    return Value(Node(name, Parameter(element_type=dtype, shape=shape)))


def constant(name: str, values: Any, dtype: DType = DType.i64) -> Value:
    return Value(Node(name, Constant.of(values, dtype)))
