"""Turns an upload into model.xml and model.bin in a staged folder, without holding it in memory."""

import asyncio
import base64
import errno
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from twinfer.runtime.errors import InputError, ModelError
from twinfer.service.errors import TooLargeError
from twinfer.service.models.store import BIN, CONFIG, LABELS, MAPPING, VERSION_PATTERN, XML, pick_pair

_ZIP = "model.zip"
_TARGETS = {"xml": XML, "bin": BIN, "zip": _ZIP, "config": CONFIG, "labels": LABELS}
_USAGE = "send multipart/form-data with the parts `xml` and `bin`, or with one part `zip` that holds both"
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)
_INLINE_FILE = re.compile(rf"file:({VERSION_PATTERN})/(.+)")
_MAX_INLINE_VERSIONS = 32

InlineVersions = dict[int, dict[Path, str]]
"""By version, its files in base64."""


async def receive(chunks: AsyncIterator[bytes], content_type: str, folder: Path, limit: int) -> None:
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"the upload is not a form: {_USAGE}")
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
    await asyncio.to_thread(_settle, folder, limit)


def inline_versions(parameters: Mapping[str, Any]) -> InlineVersions:
    """The files among the parameters of Triton's `load`, oldest version first."""
    versions: InlineVersions = {}
    for key, content in parameters.items():
        if key.startswith("file:"):
            if not (match := _INLINE_FILE.fullmatch(key)) or not isinstance(content, str):
                raise InputError(f"parameter {key[:80]!r} must be named file:<version>/<file name>, and hold base64")
            versions.setdefault(int(match[1]), {})[Path(match[2])] = content
    if len(versions) > _MAX_INLINE_VERSIONS:
        raise InputError(f"one load takes at most {_MAX_INLINE_VERSIONS} versions")
    return dict(sorted(versions.items()))


def write_inline(files: Mapping[Path, str], config: bytes | None, folder: Path) -> None:
    for path, target in _targets(files).items():
        try:
            content = base64.b64decode(files[path])
        except ValueError as error:
            raise InputError(f"file {path.name[:80]!r} is not valid base64: {error}") from None
        (folder / target).write_bytes(content)
    if config:
        (folder / CONFIG).write_bytes(config)


def _targets(files: Iterable[Path]) -> dict[Path, str]:
    """Which of the files to keep, and under what name."""
    paths = list(files)
    pair = {path: target for path, target in zip(pick_pair(paths), (XML, BIN), strict=True) if path}
    beside = {path.name.lower(): path for path in paths}
    return pair | {beside[name]: name for name in (LABELS, MAPPING) if name in beside}


class _Form:
    """Writes each part to a file of our own naming. The client's file names only say which part is which."""

    def __init__(self, folder: Path) -> None:
        self.ended = False
        self._folder = folder
        self._headers = bytearray()
        self._file: IO[bytes] | None = None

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
            file.close()

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _open_part(self) -> None:
        lines, self._headers = self._headers.split(b"\n"), bytearray()
        disposition = next((line for line in lines if line.lower().startswith(b"content-disposition")), b"")
        _, options = parse_options_header(bytes(disposition))
        part, filename = (options.get(key, b"").decode(errors="replace").lower() for key in (b"name", b"filename"))
        target = _TARGETS.get(part) or _TARGETS.get(filename.rpartition(".")[2])
        if target is None:
            raise InputError(f"the upload has an unknown part {part[:80]!r}: {_USAGE}")
        if (self._folder / target).exists():
            raise InputError(f"the upload has more than one {Path(target).suffix} file")
        self._file = (self._folder / target).open("xb")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(memoryview(data)[start:end])

    def _end(self) -> None:
        self.ended = True


def _settle(folder: Path, limit: int) -> None:
    xml, weights, archive = folder / XML, folder / BIN, folder / _ZIP
    if weights.exists() and not weights.stat().st_size:  # a form's file field that was left blank
        weights.unlink()
    if not (archive.exists() or weights.exists()) and zipfile.is_zipfile(xml):
        xml.rename(archive)
    if archive.exists():
        if xml.exists() or weights.exists():
            raise InputError(f"the upload has both a zip and loose files: {_USAGE}")
        try:
            _unzip(archive, folder, limit)
        except (*_ZIP_FAULTS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (
                None,
                errno.EINVAL,
            ):  # the disk's fault, not the zip's
                raise
            raise ModelError(f"the zip cannot be read: {error}") from None
        archive.unlink()
    if not xml.exists():
        raise InputError(f"the upload has no `xml` part: {_USAGE}")


def _unzip(archive: Path, folder: Path, limit: int) -> None:
    with zipfile.ZipFile(archive) as zipped:
        members = {Path(member.filename): member for member in zipped.infolist() if not _is_clutter(member)}
        chosen = {target: members[path] for path, target in _targets(members).items()}
        # zipfile never yields more than a member's stated size.
        if (size := sum(member.file_size for member in chosen.values())) > limit:
            raise TooLargeError(f"the zip unpacks to {size} bytes, over the limit of {limit} (--max-upload)")
        for target, member in chosen.items():
            with zipped.open(member) as source, (folder / target).open("wb") as sink:
                shutil.copyfileobj(source, sink, 1 << 20)


def _is_clutter(member: zipfile.ZipInfo) -> bool:
    """Folders, and the ._ twins that macOS adds."""
    return member.filename.endswith("/") or PurePosixPath(member.filename).name.startswith(".")
