"""The types that kernels compute in."""

import enum
from typing import Any

import numpy as np


class Scalar(enum.Enum):
    """A scalar is a type that kernels compute in. Narrow floats are storage only: see `formats`."""

    BOOL = ("b", 1)
    I8 = ("i", 8)
    I16 = ("i", 16)
    I32 = ("i", 32)
    I64 = ("i", 64)
    U8 = ("u", 8)
    U16 = ("u", 16)
    U32 = ("u", 32)
    U64 = ("u", 64)
    F32 = ("f", 32)
    F64 = ("f", 64)
    INDEX = ("x", 64)
    """An INDEX is a position or a size. It never wraps, so a back end may hold it in any width that is enough."""

    def __init__(self, kind: str, bits: int) -> None:
        self.bits = bits
        self.is_float = kind == "f"
        self.is_signed = kind in "ix"
        self.is_integer = kind in "iux"
        self.numpy: np.dtype[Any] = np.dtype("?" if kind == "b" else f"{kind.replace('x', 'i')}{bits // 8}")
        self.code = ord(kind) * 128 + bits
        self.least = -(1 << bits - 1) if self.is_signed else 0
        self.greatest = (1 << (bits - 1 if self.is_signed else bits)) - 1

    __hash__ = object.__hash__


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64, INDEX = Scalar
