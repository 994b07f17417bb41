"""A tensor's `data` in JSON. Every pass over the elements runs in C, except to find the one to complain of."""

import math
import reprlib
import struct
from collections.abc import Callable
from itertools import chain
from types import NoneType
from typing import Any, NoReturn

import numpy as np
import orjson

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError
from twinfer.service import documents
from twinfer.service.datatypes import Datatype, datatype_of

_SPECIALS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf, None: math.nan}
"""kserve's client writes null for NaN."""

_EXACT_FLOATS = 2.0**53
"""From here on a float no longer says which integer was written."""

_PACKED = {DType.f32: "f", DType.f64: "d"}
"""These are `struct`'s codes. It refuses a number that is too large for the type, and is quicker than NumPy."""

_SATURATION = {DType.nf4: 1.0, DType.f4e2m1: 6.0}
"""These types have no infinity or NaN for an overflow to show as."""


def decode(data: Any, datatype: Datatype, shape: list[int]) -> np.ndarray:
    held = datatype.held_shape(shape)
    values, kinds = _flatten(data, held if shape else (1, *held))  # a scalar comes as a list of one
    if len(values) != math.prod(held):
        wanted = f"{math.prod(shape)} [re, im] pairs" if datatype.paired else math.prod(shape)
        raise InputError(f"data has {len(values)} elements, but shape {shape} takes {wanted}")
    dtype = datatype.element
    read = _strings if dtype is DType.string else _floats if dtype.is_float else _integers
    return read(values, kinds, dtype).reshape(held)


def encode(array: np.ndarray, datatype: Datatype) -> np.ndarray | list[Any]:
    """Return flat data for `documents.dump`. FP32 gets the fewest digits that identify it, and other floats f64's."""
    if array.size > documents.MAX_VALUES:
        raise LimitError(f"its {array.size} values are over JSON's limit of {documents.MAX_VALUES}: ask for binary")
    flat = np.ascontiguousarray(array).reshape((-1, 2) if datatype.paired else -1)
    if datatype.element is DType.string:
        try:
            return list(map(bytes.decode, flat.tolist()))
        except UnicodeDecodeError:
            raise InputError("it holds bytes that are not UTF-8, which JSON cannot carry: ask for binary") from None
    if not datatype.element.is_float:
        return flat
    wide = flat
    if datatype.name != "FP32":
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            wide = flat.astype(np.float64)
    if np.count_nonzero(np.isfinite(wide)) == wide.size:
        return wide
    spelled = np.array(orjson.loads(documents.dump(wide)), object)  # the same digits, and None for the rest
    spelled[np.isnan(wide)], spelled[wide == np.inf], spelled[wide == -np.inf] = "NaN", "Infinity", "-Infinity"
    return list(spelled.tolist())


def _flatten(data: Any, shape: tuple[int, ...]) -> tuple[list[Any], set[type]]:
    """Return the elements and their Python types. Nested lists must follow the shape, and not its transpose."""
    values = data if isinstance(data, list) else [data]
    nesting = [len(values)]
    while list in (kinds := set(map(type, values))):
        if len(nesting) >= len(shape):
            raise InputError(f"data is nested deeper than shape {list(shape)}")
        if kinds != {list} or len(lengths := set(map(len, values))) > 1:
            raise InputError("data is ragged: its lists differ in length or depth")
        nesting.append(lengths.pop())
        values = list(chain.from_iterable(values))
    if len(nesting) > 1 and values and not _groups(nesting, shape):
        raise InputError(f"data is nested as {nesting}, which does not follow shape {list(shape)}")
    return values, kinds


def _groups(nesting: list[int], shape: tuple[int, ...]) -> bool:
    """Tell whether each level of lists spans whole axes."""
    spans = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    return all(math.prod(nesting[level:]) in spans for level in range(1, len(nesting)))


def _refuse(values: list[Any], index: Any, dtype: DType, why: str) -> NoReturn:
    shown = reprlib.repr(values[index])
    raise InputError(f"element {index} is {shown}, which {datatype_of(dtype).name} cannot hold: {why}")


def _first(values: list[Any], is_wrong: Callable[[Any], bool]) -> int:
    return next(index for index, value in enumerate(values) if is_wrong(value))


def _require_kinds(values: list[Any], kinds: set[type], allowed: set[type], dtype: DType, why: str) -> None:
    if not kinds <= allowed:
        _refuse(values, _first(values, lambda value: type(value) not in allowed), dtype, why)


def _strings(values: list[Any], kinds: set[type], dtype: DType) -> np.ndarray:
    _require_kinds(values, kinds, {str}, dtype, "it takes strings")
    try:
        return np.fromiter(map(str.encode, values), object, len(values))
    except UnicodeEncodeError as error:
        _refuse(values, values.index(error.object), dtype, "it has half of a surrogate pair")


def _integers(values: list[Any], kinds: set[type], dtype: DType) -> np.ndarray:
    low, high = dtype.limits
    allowed: set[type] = {int, float, bool} if dtype is DType.boolean else {int, float}
    takes = "it takes true or false" if dtype is DType.boolean else f"it takes whole numbers from {low} to {high}"
    _require_kinds(values, kinds, allowed, dtype, takes)
    if values and (min(values) < low or max(values) > high):
        _refuse(values, _first(values, lambda value: not low <= value <= high), dtype, takes)
    if float in kinds:
        wide = np.fromiter(values, np.float64, len(values))
        if (fractional := wide != np.trunc(wide)).any():
            _refuse(values, fractional.argmax(), dtype, takes)
        for index in np.flatnonzero(np.abs(wide) >= _EXACT_FLOATS):
            if isinstance(values[index], float):
                _refuse(values, index, dtype, "a float this large is not exact, so write it as an integer")
    return np.fromiter(values, dtype.numpy, len(values))


def _floats(values: list[Any], kinds: set[type], dtype: DType) -> np.ndarray:
    if kinds <= {int, float} and (code := _PACKED.get(dtype)):
        try:
            if math.isfinite(sum(values)):
                return np.frombuffer(struct.Struct(f"={len(values)}{code}").pack(*values), dtype.numpy)
        except (OverflowError, struct.error):
            pass  # the element is found below
    takes = 'it takes numbers, "NaN", "Infinity" and "-Infinity"'
    _require_kinds(values, kinds, {int, float, str, NoneType}, dtype, takes)
    numbers, spelled_infinities = values, 0
    if kinds & {str, NoneType}:
        numbers = list(map(_SPECIALS.get, values, values))
        if str in set(map(type, numbers)):
            _refuse(values, _first(numbers, lambda number: isinstance(number, str)), dtype, takes)
        spelled_infinities = values.count("Infinity") + values.count("-Infinity")
    try:
        wide = np.fromiter(numbers, np.float64, len(numbers))
        overflowed = int(np.isinf(wide).sum()) > spelled_infinities
    except OverflowError:
        overflowed = True
    if overflowed:
        largest = float(np.finfo(np.float64).max)
        index = _first(values, lambda value: isinstance(value, int | float) and abs(value) > largest)
        _refuse(values, index, dtype, "it is out of range")
    narrow = dtype.cast(wide)
    if (lost := _lost(wide, narrow, dtype)).any():
        _refuse(values, lost.argmax(), dtype, "it is out of range")
    return narrow


def _lost(wide: np.ndarray, narrow: np.ndarray, dtype: DType) -> np.ndarray:
    """Return where narrowing did more than round."""
    if dtype in _SATURATION:
        return ~(np.abs(wide) <= _SATURATION[dtype])
    if dtype is DType.f8e8m0:  # only powers of two, with no sign and no zero
        return (wide < 2.0**-127) | (wide > 2.0**127)
    finite = np.isfinite(narrow)
    if finite.all():
        return ~finite
    return np.asarray(~finite & ~np.isnan(wide) & (narrow.astype(np.float64) != wide))
