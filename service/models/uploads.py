"""Turns uploaded files, loose, zipped or in base64, into model.xml and model.bin in a staged folder."""

import base64
import errno
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from twinfer.runtime.errors import InputError, ModelError
from twinfer.service.errors import TooLargeError
from twinfer.service.models import side_files
from twinfer.service.models.folders import BIN, CONFIG, LABELS, MAPPING, VERSION_PATTERN, XML, pick_pair

ZIP = "model.zip"
USAGE = "send multipart/form-data with the parts `xml` and `bin`, or with one part `zip` that holds both"
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)
_INLINE_FILE = re.compile(rf"file:({VERSION_PATTERN})/(.+)")
_MAX_INLINE_VERSIONS = 32

InlineVersions = dict[int, dict[Path, str | bytes]]
"""The files of each version are bytes, or text in base64."""


def inline_versions(parameters: Mapping[str, Any]) -> InlineVersions:
    """Return the files among the parameters of Triton's `load`, oldest version first."""
    versions: InlineVersions = {}
    for key, content in parameters.items():
        if key.startswith("file:"):
            if not (match := _INLINE_FILE.fullmatch(key)) or not isinstance(content, str | bytes):
                raise InputError(f"parameter {key[:80]!r} must be named file:<version>/<file name>, and hold a file")
            versions.setdefault(int(match[1]), {})[Path(match[2])] = content
    if len(versions) > _MAX_INLINE_VERSIONS:
        raise InputError(f"one load takes at most {_MAX_INLINE_VERSIONS} versions")
    return dict(sorted(versions.items()))


def write_inline(files: Mapping[Path, str | bytes], config: bytes | None, folder: Path) -> list[str]:
    """Write one version's files to the folder, and return warnings about them."""
    if config:
        (folder / CONFIG).write_bytes(config)
    selection = _select(files, folder)
    for target, path in selection.sources.items():
        given = files[path]
        try:
            content = given if isinstance(given, bytes) else base64.b64decode(given)
        except ValueError as error:
            raise InputError(f"file {path.name[:80]!r} is not valid base64: {error}") from None
        (folder / target).write_bytes(content)
    return _review(selection, folder)


class _Selection(NamedTuple):
    sources: dict[str, Path]
    """The files to keep, by the names that they are stored under."""
    warnings: list[str]


def _select(files: Iterable[Path], folder: Path) -> _Selection:
    """Choose the files to keep. A side file that was sent on its own, and so is in the folder, outranks one here."""
    paths = list(files)
    xml, weights, warnings = pick_pair(paths)
    sources = {XML: xml} | ({BIN: weights} if weights else {})
    for name in (CONFIG, LABELS, MAPPING):
        candidates = [path for path in paths if path.name.lower() == name and not (folder / name).exists()]
        beside = [path for path in candidates if path.parent == xml.parent]
        if found := beside if name == CONFIG else beside or candidates:
            sources[name] = found[-1]
    return _Selection(sources, list(warnings))


def _review(selection: _Selection, folder: Path) -> list[str]:
    """Return the selection's warnings, after dropping an exporter's config.json, which could pass for ours later."""
    if CONFIG in selection.sources and side_files.is_foreign(folder / CONFIG, selection.sources[XML].name):
        (folder / CONFIG).unlink()
        return [*selection.warnings, side_files.FOREIGN_CONFIG]
    return selection.warnings


def unpack(folder: Path, limit: int) -> list[str]:
    """Replace a zip in the folder by the model in it, check that there is a model, and return warnings."""
    warnings: list[str] = []
    xml, weights, archive = folder / XML, folder / BIN, folder / ZIP
    if weights.exists() and not weights.stat().st_size:  # a form's file field that was left blank
        weights.unlink()
    if not (archive.exists() or weights.exists()) and zipfile.is_zipfile(xml):
        xml.rename(archive)
    if archive.exists():
        if xml.exists() or weights.exists():
            raise InputError(f"the upload has both a zip and loose files: {USAGE}")
        try:
            warnings = _unzip(archive, folder, limit)
        except (*_ZIP_FAULTS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # the disk's fault, not the zip's
            raise ModelError(f"the zip cannot be read: {error}") from None
        archive.unlink()
    if not xml.exists():
        raise InputError(f"the upload has no `xml` part: {USAGE}")
    return warnings


def _unzip(archive: Path, folder: Path, limit: int) -> list[str]:
    with zipfile.ZipFile(archive) as zipped:
        members = {Path(member.filename): member for member in zipped.infolist() if not _is_clutter(member)}
        selection = _select(members, folder)
        chosen = {target: members[path] for target, path in selection.sources.items()}
        # zipfile never yields more than a member's stated size.
        if (size := sum(member.file_size for member in chosen.values())) > limit:
            raise TooLargeError(f"the zip unpacks to {size} bytes, over the limit of {limit} (--max-upload)")
        for target, member in chosen.items():
            with zipped.open(member) as source, (folder / target).open("wb") as sink:
                shutil.copyfileobj(source, sink, 1 << 20)
    return _review(selection, folder)


def _is_clutter(member: zipfile.ZipInfo) -> bool:
    """Tell whether a member is a folder, or one of the ._ twins that macOS adds."""
    return member.filename.endswith("/") or PurePosixPath(member.filename).name.startswith(".")
