"""The bin: constants are mapped from it when a model is read, and appended to it when one is written."""

import hashlib
import math
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO
from xml.etree.ElementTree import Element

import numpy as np

from twinfer.runtime import limits, packing
from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import LimitError, OperandError
from twinfer.runtime.ir import attributes, document
from twinfer.runtime.ir.mapping import map_file
from twinfer.runtime.shapes import require

_CURRENT_LAYOUT_SINCE = {DType.u2: (2025, 3), DType.u3: (2026, 5), DType.u6: (2026, 5)}
_IR_TEXT = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<net\s")
_STRING_OVERHEAD = 64
"""A string takes about this many bytes of memory beside its text."""
_LEAST_SLACK, _MOST_SLACK = 64, 4096
"""A bin may end in padding: an eighth of its constants' length, held between these numbers of bytes."""


class Weights:
    """This is a model's bin.

    It is opened when the first constant needs it, as a model without constants may have none.
    """

    def __init__(self, xml: Path, path: Path | None, release: tuple[int, int] | None) -> None:
        self._xml, self._path, self._release = xml, path, release
        self._copied = 0
        self._is_used = False

    def constant(self, data: Mapping[str, str]) -> Constant:
        """Return the op for a Const layer's <data>."""
        dtype = attributes.required(data, "element_type", attributes.element_type)
        declared = attributes.required(data, "shape", attributes.declared_shape)
        shape = tuple(dim for dim in declared or () if isinstance(dim, int))
        require(shape == declared, f"a constant's shape must be fixed, not [{attributes.shape_text(declared)}]")
        return self.stored(dtype, shape, data)

    def stored(self, dtype: DType, shape: tuple[int, ...], place: Mapping[str, str]) -> Constant:
        """Return the tensor at the `offset` and `size` that an element gives."""
        limits.check_shape(shape)
        count = math.prod(shape)
        if not count:
            return Constant.of(np.empty(shape, dtype.numpy), dtype)
        offset, size = (attributes.required(place, name, attributes.integer) for name in ("offset", "size"))
        is_old = self._release is not None and self._release < _CURRENT_LAYOUT_SINCE.get(dtype, (0, 0))
        needed = _count_bytes(dtype, count, is_old)
        require(offset >= 0, f"its offset into the bin, {offset}, is negative")
        require(size >= needed, f"its size is {size} bytes, but {count} values of type {dtype} need {needed}")
        require(
            offset + size <= self._bytes.size,
            f"its data (offset {offset}, size {size}) ends past the end of the bin ({self._bytes.size} bytes): "
            "the bin is truncated, or belongs to another model",
        )
        self._is_used = True
        if dtype is DType.string:
            self._count_copy(size + count * _STRING_OVERHEAD)
            data = _decode_strings(self._bytes[offset : offset + size], count).reshape(shape)
        elif is_old:
            self._count_copy(needed * 8)
            data = _repack(dtype, self._bytes[offset : offset + needed])[: packing.byte_size(dtype, count)]
        else:
            data = self._bytes[offset : offset + needed]
        data.flags.writeable = False
        return Constant(element_type=dtype, shape=shape, data=data)

    def list_warnings(self, net: Element) -> tuple[str, ...]:
        """Return a warning if the bin was read and is much longer than all the constants in the XML reach."""
        if not self._is_used:
            return ()
        # Layers that nothing depends on are not read, but their constants are in the bin too.
        places = ((element.get("offset", "").strip(), element.get("size", "").strip()) for element in net.iter())
        reach = max(
            (int(offset) + int(size) for offset, size in places if _is_count(offset) and _is_count(size)), default=0
        )
        if self._bytes.size - reach <= min(max(reach // 8, _LEAST_SLACK), _MOST_SLACK):
            return ()
        return (
            f"the bin has {self._bytes.size:,} bytes, but the XML's constants end at byte {reach:,}: "
            "it may belong to another model or precision, and the results would then be wrong",
        )

    def _count_copy(self, size: int) -> None:
        """Hold the copies to a limit.

        Any number of constants may share bytes, so the bin's size does not bound them.
        """
        self._copied += size
        if self._copied > limits.tensor_bytes():
            raise LimitError(
                f"decoding the constants needs more memory than the limit of {limits.tensor_bytes():,} bytes"
            )

    @cached_property
    def _bytes(self) -> np.ndarray:
        path = self._path or bin_beside(self._xml)
        try:
            with path.open("rb") as file:
                head = file.read(document.HEAD_BYTES)
                mapped = map_file(file)
        except FileNotFoundError:
            raise OperandError(f"it needs weights, but the bin file {path.name!r} is missing") from None
        except (OSError, ValueError) as error:
            raise OperandError(f"cannot map the bin file {path.name!r}: {getattr(error, 'strerror', error)}") from None
        if what := document.impostor(head):
            raise OperandError(f"the bin file is {what}")
        require(not _IR_TEXT.match(head), "the bin file holds an IR's XML, not its weights")
        return mapped


class WeightsWriter:
    """This writer appends constants to a bin, and stores equal bytes once."""

    _ALIGNMENT = 8
    _SAMPLED = 1 << 14
    """About this many bytes of a large constant are hashed, as hashing them all takes longer than writing them."""
    _COMPARED = 8

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written: dict[tuple[int, bytes], list[tuple[np.ndarray, int]]] = {}
        """These are the bytes so far with their offsets, by their length and a digest of a sample of them."""

    def add(self, constant: Constant) -> dict[str, str]:
        """Append a constant, and return the attributes of its <data>."""
        is_text = constant.element_type is DType.string
        data = np.frombuffer(
            _encode_strings(constant.data) if is_text else np.ascontiguousarray(constant.data), np.uint8
        )
        sample = data[:: len(data) // self._SAMPLED | 1].tobytes()
        alike = self._written.setdefault((len(data), hashlib.sha256(sample).digest()), [])
        offset = next((at for other, at in alike[-self._COMPARED :] if np.array_equal(other, data)), None)
        if offset is None:
            self._file.write(bytes(-self._file.tell() % self._ALIGNMENT))
            alike.append((data, offset := self._file.tell()))
            # OpenVINO cannot read even an empty constant from an empty bin.
            self._file.write(data.data if len(data) or offset else bytes(1))
        return {
            "element_type": str(constant.element_type),
            "shape": attributes.shape_text(constant.shape),
            "offset": str(offset),
            "size": str(len(data)),
        }


def bin_beside(xml: Path) -> Path:
    exact = xml.with_suffix(".bin")
    if exact.exists():
        return exact
    alike = [path for path in sorted(xml.parent.glob("*.[bB][iI][nN]")) if path.name.lower() == exact.name.lower()]
    return min(alike, key=lambda path: path.stem != xml.stem, default=exact)


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) <= 20


def _count_bytes(dtype: DType, count: int, is_old: bool) -> int:
    if dtype is DType.string:
        return 4 * (count + 2)
    size = packing.byte_size(dtype, count)
    return size + -size % 3 if is_old and dtype is not DType.u2 else size


def _repack(dtype: DType, data: np.ndarray) -> np.ndarray:
    """Repack values from the layout of older releases, in which the first value and its highest bit come first."""
    bits = np.unpackbits(data)
    if dtype is not DType.u2:  # two bytes hold the low bits of a group of values, and a third their high bits
        groups, per_group = bits.reshape(-1, 24), 24 // dtype.bits
        high, low = (part.reshape(len(groups), per_group, -1) for part in (groups[:, 16:], groups[:, :16]))
        bits = np.concatenate([high, low], axis=2)
    return np.packbits(bits.reshape(-1, dtype.bits)[:, ::-1], bitorder="little")


def _decode_strings(data: np.ndarray, count: int) -> np.ndarray:
    """Decode strings that are stored as a count, an offset for each string and one for the end, and then the text."""
    header = 4 * (count + 2)
    stored, *offsets = data[:header].view("<i4").tolist()
    text = data[header:].tobytes()
    require(stored == count, f"the bin holds {stored} strings for it, but its shape has {count}")
    require(
        all(start <= end for start, end in pairwise([0, *offsets, len(text)])),
        "the offsets of its strings run backwards, or past its size",
    )
    return np.array([text[start:end] for start, end in pairwise(offsets)], object)


def _encode_strings(strings: np.ndarray) -> bytes:
    texts = [text.encode() if isinstance(text, str) else text for text in strings.flat]
    return np.array([len(texts), 0, *np.cumsum([len(text) for text in texts])], "<i4").tobytes() + b"".join(texts)
