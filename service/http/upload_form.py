"""Streams an upload's multipart form into a staged folder, without holding it in memory."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from twinfer.runtime.errors import InputError
from twinfer.service.models import uploads
from twinfer.service.models.folders import BIN, CONFIG, LABELS, ORIGINAL, XML

_TARGETS = {"xml": XML, "bin": BIN, "zip": uploads.ZIP, "config": CONFIG, "labels": LABELS, "onnx": ORIGINAL}
_DATA_SUFFIXES = ("data", "onnx_data")


async def receive(chunks: AsyncIterator[bytes], content_type: str, folder: Path, limit: int) -> list[str]:
    """Write the form's files to the folder under the store's names, and return warnings about them."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"the upload is not a form: {uploads.USAGE}")
    form = _Form(folder)
    try:
        parser = form.parser(options[b"boundary"])
        async for chunk in chunks:
            await asyncio.to_thread(parser.write, chunk)
    except FormParserError as error:
        raise InputError(f"the multipart form is malformed: {error}") from None
    finally:
        form.close_part()
    if not form.ended:
        raise InputError("the upload stops before its closing boundary")
    return await asyncio.to_thread(uploads.unpack, folder, limit, form.data)


class _Form:
    """A parser's callbacks, which write each part to a file of our own naming, whatever the client calls it."""

    def __init__(self, folder: Path) -> None:
        self.ended = False
        self.data: dict[Path, Path] = {}
        """These parts may be an ONNX model's external data. They go by the client's names for them."""
        self._folder = folder
        self._numbers = itertools.count()
        self._headers = bytearray()
        self._file: IO[bytes] | None = None
        self._has_filename = False

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_headers,
                "on_header_value": self._add_to_headers,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._open_part,
                "on_part_data": self._write,
                "on_part_end": self.close_part,
                "on_end": self._end,
            },
        )

    def close_part(self) -> None:
        file, self._file = self._file, None
        if file:
            is_blank = not self._has_filename and not file.tell()
            file.close()
            if is_blank:  # a form's field that was left empty
                Path(file.name).unlink()

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _open_part(self) -> None:
        lines, self._headers = self._headers.split(b"\n"), bytearray()
        disposition = next((line for line in lines if line.lower().startswith(b"content-disposition")), b"")
        _, options = parse_options_header(bytes(disposition))
        part, filename = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        part, suffix = part.lower(), filename.lower().rpartition(".")[2]
        if "pt2" in (part, suffix):
            raise InputError(uploads.NO_PT2)
        target = _TARGETS.get("onnx" if suffix == "onnx" and part != "data" else part)
        if not target and (part == "data" or suffix in _DATA_SUFFIXES):
            target = f"{uploads.DATA}/{next(self._numbers)}"
        target = target or _TARGETS.get(suffix)
        if target is None:
            raise InputError(f"the upload has an unknown part {part[:80]!r}: {uploads.USAGE}")
        if (self._folder / target).exists():
            raise InputError(f"the upload has more than one {Path(target).suffix} file")
        if filename and (target == BIN or target.startswith(uploads.DATA)):
            if Path(filename) in self.data:
                raise InputError(f"the upload has more than one file {filename[:80]!r}")
            self.data[Path(filename)] = self._folder / target
        (self._folder / target).parent.mkdir(exist_ok=True)
        self._has_filename = bool(filename)
        self._file = (self._folder / target).open("xb")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(memoryview(data)[start:end])

    def _end(self) -> None:
        self.ended = True
