"""The kernel cache on disk: an LRU cache, bounded in size, that any number of processes may share.

Each entry is a file named by the hash of all that went into it, and its modification time is that of its last use.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import platformdirs

from twinfer.kernels.backend import BackendError

Kind = Literal["cpu", "cuda", "opencl", "opencl-index", "programs", "tuning"]
"""Each kind of entry has a subfolder. Nothing outside these is counted or evicted."""

LIMIT_VARIABLE = "TWINFER_MAX_CACHE_BYTES"

_DEFAULT_LIMIT = 2 << 30
_LEFT_AFTER_EVICTION = 0.8
"""Evicting down to this share of the limit makes the walk over all entries rare."""
_DISK_BLOCK = 4096
_DIGEST_SIZE = hashlib.sha256().digest_size
_OWN_FILE = re.compile(r"[0-9a-f]{64}|tmp\w+\.part")


def folder() -> Path:
    return Path(os.environ.get("TWINFER_CACHE") or platformdirs.user_cache_dir("twinfer"))


def key(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def read_limit() -> int:
    """Return the most bytes that the entries may take on disk."""
    stated = os.environ.get(LIMIT_VARIABLE, "").strip()
    if stated and not stated.isdecimal():
        raise BackendError(f"{LIMIT_VARIABLE} must be a whole number of bytes, not {stated!r}")
    return int(stated) if stated else _DEFAULT_LIMIT


def fetch(kind: Kind, name: str) -> bytes | None:
    """Return an entry's content, or None if it is absent or damaged."""
    path = folder() / kind / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return content if hashlib.sha256(name.encode() + content).digest() == digest else None


def keep(kind: Kind, name: str, content: bytes) -> None:
    """Store an entry. A full or read-only disk costs only the next compile, so failures are ignored."""
    limit = read_limit()
    size = _round_to_blocks(_DIGEST_SIZE + len(content))
    if size > limit * _LEFT_AFTER_EVICTION:
        return
    with contextlib.suppress(OSError):
        (parent := folder() / kind).mkdir(parents=True, exist_ok=True)
        with _reserve(size, limit):
            handle, partial = tempfile.mkstemp(dir=parent, suffix=".part")
            try:
                with open(handle, "wb") as file:
                    file.write(hashlib.sha256(name.encode() + content).digest() + content)
                os.replace(partial, parent / name)
            finally:
                Path(partial).unlink(missing_ok=True)


@contextlib.contextmanager
def _reserve(size: int, limit: int) -> Iterator[None]:
    """Make room for an entry, and keep other writers out until it is stored. Readers take no lock.

    A file holds the running total. Where it is missing, damaged or over the limit, the entries are counted again.
    """
    with open(os.open(folder() / "kernel-bytes", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        stated = ledger.read(20)
        if stated.isdigit() and int(stated) + size <= limit:
            total = int(stated)
        else:
            total = _evict(int(limit * _LEFT_AFTER_EVICTION) - size)
        os.pwrite(ledger.fileno(), b"%020d" % (total + size), 0)
        yield


def _evict(target: int) -> int:
    """Delete the least recently used entries until at most `target` bytes are left, and return how many are."""
    entries = []
    for kind in get_args(Kind):
        with contextlib.suppress(FileNotFoundError), os.scandir(folder() / kind) as files:
            for file in files:
                if _OWN_FILE.fullmatch(file.name):
                    status = file.stat(follow_symlinks=False)
                    entries.append((status.st_mtime_ns, _round_to_blocks(status.st_size), file.path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= target:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
            total -= size
    return total


def _round_to_blocks(size: int) -> int:
    return size + -size % _DISK_BLOCK
