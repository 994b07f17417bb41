"""Turns uploaded files, loose, zipped or in base64, into model.xml and model.bin in a staged folder.

An ONNX model is converted on the way.
"""

import base64
import errno
import io
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.generation.export_files import TOKENIZER
from twinfer.service.errors import TooLargeError
from twinfer.service.models import side_files
from twinfer.service.models.folders import BIN, CONFIG, LABELS, MAPPING, ORIGINAL, VERSION_PATTERN, XML, pick_pair
from twinfer.service.models.onnx_import import import_onnx

ZIP = "model.zip"
USAGE = (
    "send multipart/form-data with the parts `xml` and `bin`, or with one part `zip` that holds both, "
    "or with the part `onnx` and a part `data` for each file of its external data"
)
DATA = "sent"
"""A form's files of external data wait in this folder, until the model has said which it needs."""
NO_PT2 = (
    "a .pt2 can run code when it is loaded, so a server takes none: "
    "convert it with `twinfer convert PROGRAM.pt2 -o MODEL.xml`, and upload that"
)
_NO_TOKENIZER = f"{TOKENIZER} is not kept, so the model takes only tensors; for text, copy its folder among the models"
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

    def decode(path: Path) -> IO[bytes]:
        given = files[path]
        try:
            return io.BytesIO(given if isinstance(given, bytes) else base64.b64decode(given))
        except ValueError as error:
            raise InputError(f"file {path.name[:80]!r} is not valid base64: {error}") from None

    return _extract(_select(files, folder), files, decode, folder, sum(map(len, files.values())))


class _Selection(NamedTuple):
    model: Path
    sources: dict[str, Path]
    """The files to keep, by the names that they are stored under."""
    warnings: list[str]


def _select(files: Iterable[Path], folder: Path) -> _Selection:
    """Choose the files to keep. A side file that was sent on its own, and so is in the folder, outranks one here."""
    paths = list(files)
    if original := _pick_onnx(paths):
        model, sources, warnings = original, {ORIGINAL: original}, tuple[str, ...]()
    else:
        model, weights, warnings = pick_pair(paths)
        sources = {XML: model} | ({BIN: weights} if weights else {})
    for name in (CONFIG, LABELS, MAPPING):
        candidates = [path for path in paths if path.name.lower() == name and not (folder / name).exists()]
        beside = [path for path in candidates if path.parent == model.parent]
        if found := beside if name == CONFIG else beside or candidates:
            sources[name] = found[-1]
    has_tokenizer = model.with_name(TOKENIZER) in paths
    return _Selection(model, sources, [*warnings, _NO_TOKENIZER] if has_tokenizer else list(warnings))


def _pick_onnx(paths: list[Path]) -> Path | None:
    """Return the ONNX model among files that hold no IR. A PyTorch program, whole or unzipped, is refused."""
    if any(path.suffix.lower() == ".xml" for path in paths):
        return None
    found = [path for path in paths if path.suffix.lower() == ".onnx"]
    if len(found) > 1:
        raise ModelError(f"expected one .onnx file, found {[path.name for path in found][:10]}")
    if not found and any(path.suffix.lower() == ".pt2" or path.name == "archive_format" for path in paths):
        raise InputError(NO_PT2)
    return found[0] if found else None


def _extract(
    selection: _Selection, paths: Iterable[Path], open_file: Callable[[Path], IO[bytes]], folder: Path, limit: int
) -> list[str]:
    """Write the chosen files to the folder, convert an ONNX model among them, and return warnings."""
    for target, path in selection.sources.items():
        (folder / target).parent.mkdir(exist_ok=True)
        with open_file(path) as source, (folder / target).open("wb") as sink:
            shutil.copyfileobj(source, sink, 1 << 20)
    if ORIGINAL in selection.sources:
        home = selection.model.parent
        beside = {path.relative_to(home): partial(open_file, path) for path in paths if path.is_relative_to(home)}
        import_onnx(folder, beside, limit)
    return _review(selection, folder)


def _review(selection: _Selection, folder: Path) -> list[str]:
    """Return the selection's warnings, after dropping an exporter's config.json, which could pass for ours later."""
    if CONFIG in selection.sources and side_files.is_foreign(folder / CONFIG, selection.model.name):
        (folder / CONFIG).unlink()
        return [*selection.warnings, side_files.FOREIGN_CONFIG]
    return selection.warnings


def unpack(folder: Path, limit: int, data: Mapping[Path, Path]) -> list[str]:
    """Turn a form's files into a version, and return warnings. `data` may be external data, by the client's names."""
    (waiting := folder / DATA).mkdir(exist_ok=True)
    original = folder / ORIGINAL
    if original.exists() and _starts_like_zip(original) and not (folder / ZIP).exists():
        original.rename(folder / ZIP)
    if original.exists():
        warnings = _unpack_onnx(folder, limit, data)
    elif any(waiting.iterdir()):
        raise InputError(f"the upload has external data, but no `onnx` part: {USAGE}")
    else:
        warnings = _unpack_zip_or_ir(folder, limit)
    shutil.rmtree(waiting)
    if original.parent.exists() and not original.exists():
        original.parent.rmdir()
    return warnings


def _starts_like_zip(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"


def _unpack_onnx(folder: Path, limit: int, data: Mapping[Path, Path]) -> list[str]:
    if (folder / XML).exists() or (folder / ZIP).exists():
        raise InputError(f"the upload has both an ONNX model and an IR or a zip: {USAGE}")
    if (weights := folder / BIN).exists():  # the IR's weights will take this name
        moved = weights.rename(folder / DATA / BIN)
        data = {name: moved if file == weights else file for name, file in data.items()}
    used = import_onnx(folder, {name: partial(io.FileIO, file) for name, file in data.items()}, limit)
    return [f"{name.name[:80]!r} is not kept, as the model does not name it" for name in data if name not in used]


def _unpack_zip_or_ir(folder: Path, limit: int) -> list[str]:
    """Replace a zip in the folder by the model in it, and check that there is a model."""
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
        return _extract(selection, members, lambda path: zipped.open(members[path]), folder, limit)


def _is_clutter(member: zipfile.ZipInfo) -> bool:
    """Tell whether a member is a folder, or one of the ._ twins that macOS adds."""
    return member.filename.endswith("/") or PurePosixPath(member.filename).name.startswith(".")
