"""Models on disk, as <root>/<name>/<version>/. Any number of processes may share the folder.

A version is written and synced under <root>/.staging, then renamed into place. A rename onto a folder
that has files in it fails, so two writers never get the same number, and no lock is needed. A model's
folder that lies on another mount has a .staging of its own, as a rename cannot cross mounts.
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from twinfer.runtime.errors import InputError
from twinfer.service.errors import ConflictError
from twinfer.service.models.folders import CONFIG, VERSION_PATTERN, find_versions, list_folder, versions_in

_RESERVED = ("stats", CONFIG)
"""The names that no model can have: /v2/models/stats is a route, and config.json lies beside the models."""
_MAX_NAME_BYTES = 200
_STAGING = ".staging"
NAME_RULE = (
    f"a name has up to {_MAX_NAME_BYTES} bytes of printable text, no slash, no leading dot, no space at either end, "
    f"and is not {' or '.join(_RESERVED)}"
)


def is_name(name: str) -> bool:
    """Tell whether this can be one plain folder inside the store."""
    plain = name.isprintable() and name == name.strip() and not name.startswith(".") and not set(name) & set("/\\")
    return plain and 0 < len(name.encode()) <= _MAX_NAME_BYTES and name.lower() not in _RESERVED


class ModelStore:
    def __init__(self, root: Path) -> None:
        self._given_root = root.absolute()

    @property
    def root(self) -> Path:
        """Return where the store lies now. It may have been given by a link that is switched from time to time."""
        return self._given_root.resolve()

    def folder(self, name: str) -> Path:
        if not is_name(name):
            raise InputError(f"{name[:_MAX_NAME_BYTES]!r} cannot name a model: {NAME_RULE}")
        return self.root / name

    def staged(self) -> AbstractContextManager[Path]:
        """Lend an empty folder to build a version in. Whatever has not been committed is removed afterwards."""
        return _stage_in(self.root)

    def commit(self, name: str, staged: Path, at_least: int = 1) -> int:
        """Make a staged folder the model's newest version, and return its number. It then survives a power cut."""
        folder = self.folder(name)
        try:
            version = _commit(folder, staged, at_least)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with _stage_in(folder) as copy:
                shutil.copytree(staged, copy, dirs_exist_ok=True)
                version = _commit(folder, copy, at_least)
        _sync(self.root)
        return version

    def delete(self, name: str) -> bool:
        """Take all of a model's versions away, and tell whether there were any."""
        folder = self.folder(name)
        if not find_versions(folder):
            return False
        try:
            return _discard(folder)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EXDEV):
                raise
        # A mount point cannot be moved, so it is emptied. The newest version goes last, lest an old one take over.
        for entry in list(versions_in(folder).values()) or list_folder(folder):
            _discard(entry)
        return True

    def delete_version(self, name: str, version: int) -> None:
        """Take one version away. The model's folder goes too, once nothing else is in it."""
        folder = self.folder(name)
        if numbered := versions_in(folder):
            _discard(folder / str(version))
        elif version in find_versions(folder):  # the folder itself is the only version
            self.delete(name)
        if list(numbered) == [version]:
            with suppress(OSError):
                (folder / _STAGING).rmdir()
                folder.rmdir()

    def sweep(self) -> None:
        """Remove what killed processes left half done. A live upload holds a lock on its folder."""
        for folder in (self.root, *list_folder(self.root)):
            with suppress(OSError), _locked(folder / _STAGING, fcntl.LOCK_EX):
                for scratch in (folder / _STAGING).iterdir():
                    with suppress(OSError), _locked(scratch, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        _remove(scratch)


@contextmanager
def _stage_in(parent: Path) -> Iterator[Path]:
    staging = parent / _STAGING
    staging.mkdir(parents=True, exist_ok=True)
    with _locked(staging, fcntl.LOCK_SH):  # or a sweep could come between making and locking
        scratch = Path(tempfile.mkdtemp(dir=staging))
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


def _commit(folder: Path, staged: Path, at_least: int) -> int:
    for path in (*staged.rglob("*"), staged):
        _sync(path)
    version = None
    while version is None:
        version = _claim(folder, staged, at_least)
    with suppress(FileNotFoundError):  # deleted already
        _sync(folder)
    return version


def _discard(path: Path) -> bool:
    """Take a path away in one step and then remove it. Tell whether it was still there."""
    (staging := path.parent / _STAGING).mkdir(exist_ok=True)
    doomed = staging / os.urandom(8).hex()
    try:
        path.rename(doomed)
    except FileNotFoundError:
        return False
    _sync(path.parent)
    _remove(doomed)
    return True


def _claim(folder: Path, staged: Path, at_least: int) -> int | None:
    """Rename a folder to the next version and return that, or None if another writer got in the way."""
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
    """Remove a file, a folder or a link, but never what a link points to."""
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
