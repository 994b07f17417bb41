"""A version of a served model, in the form that crosses to a worker."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from twinfer.runtime.adaptation.adapt import adapt
from twinfer.runtime.adaptation.options import GraphOptions
from twinfer.runtime.errors import FilesUnavailableError, ModelError
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.reader import read_model

_XML, _BIN = "model.xml", "model.bin"
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
_OBSTACLES = (errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EBUSY)
_MACHINE_FAULTS = tuple(map(os.strerror, _SHORTAGES + _OBSTACLES))


def is_machine_fault(error: BaseException) -> bool:
    """Tell whether an error comes of the machine's state, such as a lack of descriptors, and so may pass.

    The system's own words are looked for, as they are all that is left of an OSError that has crossed from a worker.
    """
    return isinstance(error, MemoryError) or any(words in str(error) for words in _MACHINE_FAULTS)


def stamp_files(files: Iterable[Path]) -> str:
    """Return a text that differs once any of the files has been replaced or written to."""
    facts = [(fact.st_ino, fact.st_size, fact.st_mtime_ns) for fact in map(os.stat, files)]
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class ServedFiles:
    """The source of a served model's graph. It is made of plain strings, as it crosses to a worker on every call."""

    name: str
    xml: str
    weights: str
    """The path of the bin, which is empty if there is none."""
    stamp: str
    """The stamp of those two files. A model that is deleted and uploaded again has the same paths."""
    options: str = ""
    """The fields of its GraphOptions in JSON, which is empty if the graph is served as it is."""

    @staticmethod
    def of(name: str, xml: Path, weights: Path | None, options: str = "") -> "ServedFiles":
        return ServedFiles(name, str(xml), str(weights or ""), stamp_files(filter(None, (xml, weights))), options)

    def read(self) -> Graph:
        """Read the graph, and apply the options to it."""
        try:
            graph = read_model(Path(self.xml), Path(self.weights) if self.weights else None)
            self.files()
        except (OSError, ModelError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            if is_machine_fault(error):
                raise FilesUnavailableError(f"the files of model {self.name!r} cannot be read now: {cause}") from None
            if isinstance(error, ModelError):
                raise
            raise ModelError(f"the files of model {self.name!r} cannot be read: {cause}") from None
        return adapt(graph, GraphOptions(**json.loads(self.options))) if self.options else graph

    def files(self) -> dict[str, Path]:
        """Return the files that another machine needs, by their names there. Raise if they have changed."""
        files = {name: Path(path) for name, path in ((_XML, self.xml), (_BIN, self.weights)) if path}
        if stamp_files(files.values()) != self.stamp:
            raise ModelError(f"the files of model {self.name!r} changed while it was being read")
        return files

    def copied_to(self, folder: Path) -> "ServedFiles":
        """Return the source for a copy of `files` in this folder."""
        return ServedFiles.of(self.name, folder / _XML, folder / _BIN if self.weights else None, self.options)

    def moved_to(self, folder: Path) -> "ServedFiles":
        """Return the source for the same files, once the folder that holds them has been renamed to this."""
        weights = self.weights and str(folder / Path(self.weights).name)
        return replace(self, xml=str(folder / Path(self.xml).name), weights=weights)
