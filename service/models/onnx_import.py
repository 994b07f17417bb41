"""Converts an uploaded ONNX model in its staged folder, where the original stays beside the IR."""

import errno
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from twinfer.runtime.conversion import tasks
from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.source_file import CONVERTER_FAILURES
from twinfer.runtime.conversion.worker import FrameworkWorker
from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.frameworks import ONNX
from twinfer.service.errors import TooLargeError
from twinfer.service.models.folders import ORIGINAL, XML

SentFiles = Mapping[Path, Callable[[], IO[bytes]]]
"""These functions open the files that came with the model, by their paths from its folder."""

_CONVERSIONS = threading.Semaphore(2)
"""A conversion takes several times the model's size in memory, so few run at once."""
_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)
_CHUNK_BYTES = 1 << 20


def import_onnx(folder: Path, sent: SentFiles, limit: int) -> list[Path]:
    """Write the IR of the folder's original, and return those of the sent files that hold its external data.

    Only a disposable worker parses the model, and the converter runs only once every file that the model names has
    been found in the upload.
    """
    if not ONNX.is_installed:
        raise InputError("this server takes no ONNX: it needs twinfer's onnx extra; or upload an IR")
    original = folder / ORIGINAL
    with _CONVERSIONS, FrameworkWorker() as worker:
        try:
            found = _match_files([*map(Path, worker.call(tasks.list_external_data, original))], sent)
            room = limit - original.stat().st_size
            for location, name in found.items():
                room -= _store(sent[name], original.parent, location, room)
            worker.call(tasks.convert, original, Converter.of_openvino(), folder / XML)
        except CONVERTER_FAILURES as error:
            raise ModelError(
                f"OpenVINO does not convert the model: {_hide(original.parent, error)}\n"
                "`twinfer triage MODEL.onnx -d CPU` finds the operator, and writes a reproducer"
            ) from None
        except ModelError as error:
            raise ModelError(_hide(original.parent, error)) from None
    return list(found.values())


def _match_files(locations: list[Path], sent: SentFiles) -> dict[Path, Path]:
    """Return the sent file for each location. A form has no folders, so a name alone will do if it is unambiguous."""
    names = Counter(location.name for location in locations)
    found = {}
    for location in locations:
        choices = [location, *([Path(location.name)] if names[location.name] == 1 else [])]
        if (name := next(filter(sent.__contains__, choices), None)) is None:
            raise ModelError(
                f"the model keeps weights in {str(location)[:200]!r}, which is not in the upload: "
                "send that file as a part `data`, or send everything in one zip"
            )
        found[location] = name
    return found


def _store(open_sent: Callable[[], IO[bytes]], folder: Path, location: Path, room: int) -> int:
    """Copy a file of external data to its place, and return its size."""
    try:
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        sink = (folder / location).open("xb")
    except OSError as error:
        if error.errno not in _BAD_NAME:
            raise
        raise ModelError(f"external data cannot be kept as {str(location)[:200]!r}: {error.strerror}") from None
    with sink, open_sent() as source:
        while chunk := source.read(_CHUNK_BYTES):
            if sink.tell() + len(chunk) > room:
                raise TooLargeError("the model and its external data unpack to more than --max-upload")
            sink.write(chunk)
        return sink.tell()


def _hide(folder: Path, error: Exception) -> str:
    return str(error).replace(f"{folder}/", "").replace(str(folder.parent), ".")
