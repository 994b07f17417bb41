"""Compiled kernels on disk, each in a file named by the hash of all that went into it."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("TWINFER_CACHE") or platformdirs.user_cache_dir("twinfer"))


def key(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def fetch(kind: str, name: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    try:
        stored = (folder() / kind / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return content if hashlib.sha256(name.encode() + content).digest() == digest else None


def keep(kind: str, name: str, content: bytes) -> None:
    """A full or read-only disk costs only the next compile, so failures are ignored."""
    with contextlib.suppress(OSError):
        (parent := folder() / kind).mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=parent, suffix=".part")
        try:
            with open(handle, "wb") as file:
                file.write(hashlib.sha256(name.encode() + content).digest() + content)
            os.replace(partial, parent / name)
        finally:
            Path(partial).unlink(missing_ok=True)
