"""Tensors from a file that a caller has at hand: .npy, .npz or JSON, told apart by their content."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import ConfigDict

from twinfer.runtime.analysis.signature import TensorSpec
from twinfer.runtime.errors import InputError, LimitError
from twinfer.service import documents
from twinfer.service.schemas.tensors import RequestTensors, Schema
from twinfer.service.wire import tensors

_NPY, _ZIP = b"\x93NUMPY", b"PK"


class _Named(Schema):
    """The file has nested lists by tensor name, or a request or reply of the protocol."""

    model_config = ConfigDict(extra="allow")


class _Listed(Schema):
    tensors: RequestTensors


def read(data: bytes, specs: Sequence[TensorSpec], position: int | None, key: str, limit: int) -> list[tuple[str, Any]]:
    """Return named values, not yet in the model's types. A .npy is for the tensor at `position`.

    `key` is where the protocol lists such tensors, and `limit` bounds an archive's unpacked size.
    """
    if not data:
        raise InputError("the file is empty")
    if not (named := _read_any(data, specs, position, key, limit)):
        raise InputError("the file holds no tensor")
    return named


def _read_any(
    data: bytes, specs: Sequence[TensorSpec], position: int | None, key: str, limit: int
) -> list[tuple[str, Any]]:
    if not data.startswith((_NPY, _ZIP)):
        return _from_json(data, specs, key)
    loaded = _from_numpy(data, limit)
    if isinstance(loaded, dict):
        return list(loaded.items())
    if position is None and len(specs) > 1:
        raise InputError(f"a .npy names no tensor, and the model has {len(specs)} {key}: give its position")
    if (position or 0) >= len(specs):
        raise InputError(f"the model has only {len(specs)} {key}")
    return [(specs[position or 0].name, loaded)]


def _from_numpy(data: bytes, limit: int) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        if sum(entry.file_size for entry in loaded.zip.infolist()) > limit:
            raise LimitError(f"unpacked, it is larger than the limit of {limit} bytes (--max-body)")
        return dict(loaded)
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise InputError("it is not a whole .npy or .npz file of numbers or strings") from None


def _from_json(data: bytes, specs: Sequence[TensorSpec], key: str) -> list[tuple[str, Any]]:
    document = documents.parse(data, _Named, "it is no .npy or .npz, and").model_extra or {}
    listed = document.get(key)
    if listed == [] and all(spec.name != key for spec in specs):
        return []
    if not (isinstance(listed, list) and listed and isinstance(listed[0], dict)):
        floats = {name for spec in specs if spec.dtype.is_float for name in (spec.name, *spec.aliases)}
        return [(name, _floats(name, values) if name in floats else values) for name, values in document.items()]
    nothing = tensors.Payload(memoryview(b""))
    found = documents.validate({"tensors": listed}, _Listed, "it").tensors
    return [(tensor.name, tensors.decode(tensor, nothing)[1]) for tensor in found]


def _floats(name: str, values: Any) -> np.ndarray:
    """JSON spells NaN and the infinities as strings, which NumPy reads once it is told the type."""
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"tensor {name!r} cannot be read as floats: {error}") from None
