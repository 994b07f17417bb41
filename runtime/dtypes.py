"""IR's element types, and how their values are held in NumPy arrays."""

from __future__ import annotations

import enum
from typing import Any, Literal

import ml_dtypes
import numpy as np

from twinfer.kernels.ir.formats import NF4_LEVELS

Kind = Literal["boolean", "signed", "unsigned", "float", "string"]


class DType(enum.Enum):
    """A DType is an element type, named as IR spells it.

    In an array every element holds its numeric value and takes at least a byte. So integers
    below 8 bits sit in int8 or uint8, nf4 sits in float32, and strings are `bytes` objects.
    """

    boolean = ("boolean", 8, np.bool_)
    i4 = ("signed", 4, np.int8)
    i8 = ("signed", 8, np.int8)
    i16 = ("signed", 16, np.int16)
    i32 = ("signed", 32, np.int32)
    i64 = ("signed", 64, np.int64)
    u1 = ("unsigned", 1, np.uint8)
    u2 = ("unsigned", 2, np.uint8)
    u3 = ("unsigned", 3, np.uint8)
    u4 = ("unsigned", 4, np.uint8)
    u6 = ("unsigned", 6, np.uint8)
    u8 = ("unsigned", 8, np.uint8)
    u16 = ("unsigned", 16, np.uint16)
    u32 = ("unsigned", 32, np.uint32)
    u64 = ("unsigned", 64, np.uint64)
    nf4 = ("float", 4, np.float32)
    f4e2m1 = ("float", 4, ml_dtypes.float4_e2m1fn)
    f8e4m3 = ("float", 8, ml_dtypes.float8_e4m3fn)
    f8e5m2 = ("float", 8, ml_dtypes.float8_e5m2)
    f8e8m0 = ("float", 8, ml_dtypes.float8_e8m0fnu)
    bf16 = ("float", 16, ml_dtypes.bfloat16)
    f16 = ("float", 16, np.float16)
    f32 = ("float", 32, np.float32)
    f64 = ("float", 64, np.float64)
    string = ("string", 0, np.object_)

    def __init__(self, kind: Kind, bits: int, holder: Any) -> None:
        self.kind = kind
        self.bits = bits
        self.numpy: np.dtype[Any] = np.dtype(holder)
        self.is_float = kind == "float"
        self.is_integer = kind in ("signed", "unsigned")
        self.is_number = self.is_float or self.is_integer
        self.is_packed = 0 < bits < 8

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own is written in Python, and many keys hold a type

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (DType, self.name)

    @property
    def limits(self) -> tuple[int, int]:
        """Return the least and the greatest value of an integer or boolean type."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self is DType.boolean else (1 << self.bits) - 1

    def cast(self, values: Any) -> np.ndarray:
        """Convert values to this type as the Convert op does.

        Floats round to nearest, ties to even. Integers wrap. A float becomes an integer by
        dropping its fraction, saturating at the type's limits, with NaN as 0.
        """
        array = np.asarray(values, object if self is DType.string else None)
        if array.dtype == self.numpy and not self.is_packed:
            return array
        with np.errstate(all="ignore"):
            if array.dtype.kind not in "biu" and array.dtype not in (np.float32, np.float64):
                array = array.astype(np.float64)
            if self is DType.boolean:
                return np.asarray(array != 0)
            return np.asarray(self._round(array) if self.is_float else self._narrow(array))

    def _narrow(self, array: np.ndarray) -> np.ndarray:
        low, high = self.limits
        if array.dtype.kind == "f":
            whole = np.trunc(array.astype(np.float64))
            inside = np.where((whole >= low) & (whole < float(high + 1)), whole, 0).astype(self.numpy)
            return np.where(whole >= float(high + 1), high, np.where(whole < low, low, inside))
        narrowed = array.astype(self.numpy)
        spare = max(8 - self.bits, 0)
        return narrowed << spare >> spare if spare else narrowed

    def _round(self, array: np.ndarray) -> np.ndarray:
        if self in (DType.f16, DType.f32, DType.f64):
            return array.astype(self.numpy)
        single = _round_to_odd_single(array)
        if self is DType.nf4:
            return np.array(NF4_LEVELS, np.float32)[nf4_codes(single)]
        if self is DType.f8e8m0:
            single = _round_to_power_of_two(single)
        if self is DType.f4e2m1:  # it has no NaN
            single = np.where(np.isnan(single), np.float32(0), single)
        return single.astype(self.numpy)

    @staticmethod
    def of(array: np.ndarray) -> DType:
        """Return the widest element type that is held in this array's NumPy type."""
        if array.dtype.kind in "OSUT":
            return DType.string
        return next(dtype for dtype in reversed(DType) if dtype.numpy == array.dtype)


def nf4_codes(values: np.ndarray) -> np.ndarray:
    """Return the number of the nf4 level nearest to each value. A tie goes down, and NaN goes to 0.0's level."""
    levels = np.array(NF4_LEVELS, np.float32)
    borders = (levels[:-1] + levels[1:]) / np.float32(2)
    return np.asarray(np.searchsorted(borders, np.where(np.isnan(values), 0, values)), np.uint8)


def _round_to_odd_single(array: np.ndarray) -> np.ndarray:
    """Round to f32 so that a second rounding, to a narrower float, gives what one rounding would."""
    single = array.astype(np.float32)
    if array.dtype == np.float32 or array.itemsize <= 2:
        return single
    back = DType.of(array).cast(single)
    inexact = (back != array) & np.isfinite(single) & (single.view(np.uint32) & 1 == 0)
    towards = np.where(array > back, np.float32(np.inf), np.float32(-np.inf))
    return np.where(inexact, np.nextafter(single, towards), single)


def _round_to_power_of_two(single: np.ndarray) -> np.ndarray:
    """Round to the powers of two of f8e8m0, which has no zero, sign or infinity. A tie goes to the even code."""
    fraction, exponent = np.frexp(np.clip(single, 2.0**-127, 2.0**127))
    goes_up = (fraction > 0.75) | (fraction == 0.75) & (exponent % 2 == 1)
    return np.where(np.isnan(single), single, np.ldexp(np.float32(0.5), exponent + goes_up))


FLOATS = (DType.f32, DType.f16, DType.bf16, DType.f64)
SIGNED = (DType.i32, DType.i64, DType.i8, DType.i16)
UNSIGNED = (DType.u8, DType.u16, DType.u32, DType.u64)
INTEGERS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTEGERS
PLAIN = (*NUMBERS, DType.boolean)
NARROW = tuple(dtype for dtype in DType if dtype not in PLAIN and dtype is not DType.string)
