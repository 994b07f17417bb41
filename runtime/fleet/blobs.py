"""A node's copies of model files, each under the SHA-256 of its content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from twinfer.runtime.errors import ModelError

KEPT_BYTES = 64 << 30

Manifest = Mapping[str, str]
"""A manifest gives the digest of each of a model's files, by file name."""


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Blobs:
    """Any number of processes may share the folder."""

    def __init__(self, folder: Path, kept_bytes: int = KEPT_BYTES) -> None:
        self._folder, self._kept_bytes = folder, kept_bytes
        folder.mkdir(parents=True, exist_ok=True)

    def missing(self, digests: Collection[str]) -> set[str]:
        return {digest for digest in digests if not (self._folder / digest).exists()}

    def append(self, transfer: str, chunk: bytes) -> None:
        with self._partial(transfer).open("ab") as file:
            file.write(chunk)

    def finish(self, transfer: str, digest: str) -> None:
        partial = self._partial(transfer)
        try:
            with partial.open("ab") as file:
                os.fsync(file.fileno())
            if digest_of(partial) != digest:
                raise ModelError("a file of the model changed while it was being sent to the node")
            with contextlib.suppress(FileExistsError):  # never replaced, as a worker may be reading it
                os.link(partial, self._folder / digest)
        finally:
            partial.unlink(missing_ok=True)

    def link(self, manifest: Manifest, folder: Path) -> None:
        """Make the files appear in a folder under their own names."""
        for name, digest in manifest.items():
            (folder / name).symlink_to(blob := self._folder / digest)
            os.utime(blob, ns=(time.time_ns(), blob.stat().st_mtime_ns))

    def trim(self, in_use: Collection[str]) -> None:
        """Remove files in LRU order until the rest are within the limit."""
        with contextlib.suppress(FileNotFoundError):  # another process is trimming
            facts = {path: path.stat() for path in self._folder.iterdir()}
            excess = sum(fact.st_size for fact in facts.values()) - self._kept_bytes
            for path in sorted(facts, key=lambda path: facts[path].st_atime_ns):
                if excess > 0 and path.name not in in_use:
                    path.unlink()
                    excess -= facts[path].st_size

    def _partial(self, transfer: str) -> Path:
        return self._folder / f"{transfer}.partial"
