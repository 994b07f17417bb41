"""Models on disk, as <root>/<name>/<version>/. Any number of processes may share the folder.

A version is written and synced under <root>/.staging, then renamed into place. A rename onto a folder
that has files in it fails, so two writers never get the same number, and no lock is needed.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from twinfer.runtime.errors import InputError, ModelError
from twinfer.service.errors import ConflictError

XML, BIN, CONFIG, LABELS, MAPPING = "model.xml", "model.bin", "config.json", "labels.txt", "mapping_config.json"
VERSION_PATTERN = r"[1-9][0-9]{0,17}"
_RESERVED = ("stats", CONFIG)
"""/v2/models/stats is a route, and config.json lies beside the models."""
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class VersionFiles:
    xml: Path
    weights: Path | None
    stamp: str
    """Differs once any file of the version has been replaced or has grown."""

    @staticmethod
    def at(place: Path) -> "VersionFiles":
        """`place` is a version's folder, holding one .xml and at most one .bin under any names, or an .xml itself."""
        if place.is_file():
            files = [file for file in place.parent.iterdir() if file.stem == place.stem and file.is_file()]
        else:
            files = [file for file in place.iterdir() if not file.name.startswith(".") and file.is_file()]
        xml, weights = pick_pair(sorted(files))
        facts = [(fact.st_ino, fact.st_size, fact.st_mtime_ns) for fact in map(os.stat, sorted(files))]
        return VersionFiles(xml, weights, hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest())


def pick_pair(files: list[Path]) -> tuple[Path, Path | None]:
    """The model and its weights among these files. Of several .bin files, the one named like the .xml."""
    xmls, bins = ([file for file in files if file.suffix.lower() == suffix] for suffix in (".xml", ".bin"))
    if len(xmls) != 1:
        raise ModelError(f"expected one .xml file, found {[file.name for file in xmls or files][:10]}")
    matching = bins if len(bins) < 2 else [file for file in bins if file.stem == xmls[0].stem]
    if bins and len(matching) != 1:
        raise ModelError(f"cannot tell which of {[file.name for file in bins][:10]} belongs to {xmls[0].name!r}")
    return xmls[0], matching[0] if matching else None


def versions_in(folder: Path) -> dict[int, Path]:
    """Where each version of a model lies, oldest first."""
    try:
        numbers = [int(entry) for entry in os.listdir(folder) if re.fullmatch(VERSION_PATTERN, entry)]
    except OSError:
        return {}
    return {number: folder / str(number) for number in sorted(numbers)}


def is_name(name: str) -> bool:
    """Whether this can be one plain folder inside the store."""
    plain = name.isprintable() and name == name.strip() and not name.startswith(".") and not set(name) & set("/\\")
    return plain and 0 < len(name.encode()) <= _MAX_NAME_BYTES and name.lower() not in _RESERVED


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._staging = self.root / ".staging"

    def names(self) -> list[str]:
        return sorted(filter(is_name, os.listdir(self.root))) if self.root.is_dir() else []

    def folder(self, name: str) -> Path:
        if not is_name(name):
            raise InputError(
                f"{name[:_MAX_NAME_BYTES]!r} cannot name a model: a name has up to {_MAX_NAME_BYTES} bytes of printable"
                f" text, no slash, no leading dot, no space at either end, and is not {' or '.join(_RESERVED)}"
            )
        return self.root / name

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder to build a version in. Whatever has not been committed is removed afterwards."""
        self._staging.mkdir(parents=True, exist_ok=True)
        with _locked(self._staging, fcntl.LOCK_SH):  # or a sweep could come between making and locking
            scratch = Path(tempfile.mkdtemp(dir=self._staging))
            claim = os.open(scratch, os.O_RDONLY)
            fcntl.flock(claim, fcntl.LOCK_EX)
        folder = scratch / "version"
        try:
            folder.mkdir()
            yield folder
        finally:
            with suppress(OSError):  # a commit may still be running in a thread, and must not get half a folder
                folder.rename(scratch / "discarded")
            shutil.rmtree(scratch, ignore_errors=True)
            os.close(claim)

    def commit(self, name: str, staged: Path, at_least: int = 1) -> int:
        """Make a staged folder the model's newest version. On return it survives a power cut."""
        folder = self.folder(name)
        for path in (*staged.iterdir(), staged):
            _sync(path)
        version = None
        while version is None:
            version = _claim(folder, staged, at_least)
        with suppress(FileNotFoundError):  # deleted already
            _sync(folder)
        _sync(self.root)
        return version

    def delete(self, name: str) -> bool:
        """Take all versions away at once. False if there were none."""
        folder = self.folder(name)
        if not versions_in(folder):
            return False
        self._staging.mkdir(exist_ok=True)
        doomed = self._staging / os.urandom(8).hex()
        try:
            folder.rename(doomed)
        except FileNotFoundError:
            return False
        _sync(self.root)
        _remove(doomed)
        return True

    def sweep(self) -> None:
        """Remove what killed processes left half done. A live upload holds a lock on its folder."""
        with suppress(OSError), _locked(self._staging, fcntl.LOCK_EX):
            for scratch in self._staging.iterdir():
                with suppress(OSError), _locked(scratch, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    _remove(scratch)


def _claim(folder: Path, staged: Path, at_least: int) -> int | None:
    """None if another writer took the number, or deleted the model, in the meantime."""
    version = max(at_least, max(versions_in(folder), default=0) + 1)
    if not re.fullmatch(VERSION_PATTERN, str(version)):
        raise ConflictError(f"model {folder.name!r} has used up its version numbers")
    if folder.is_file() or (folder.is_symlink() and not folder.exists()):
        raise ConflictError(f"the model folder holds a file called {folder.name!r}, so no model can have that name")
    try:
        with suppress(FileExistsError):
            folder.mkdir()
        staged.rename(folder / str(version))
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT) or not staged.exists():
            raise
        return None
    return version


def _remove(path: Path) -> None:
    """A link is removed, and never what it points to."""
    if path.is_symlink() or path.is_file():
        path.unlink(missing_ok=True)
    else:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, mode)
        yield


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
