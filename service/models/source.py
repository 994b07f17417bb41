"""A version as a worker reads it."""

from dataclasses import dataclass, replace
from pathlib import Path

from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.reader import read_model
from twinfer.service.models.store import BIN, MAPPING, XML, VersionFiles


@dataclass(frozen=True)
class Source:
    """Made of plain strings, as it crosses to a worker on every call."""

    name: str
    place: str
    stamp: str
    options: str
    """In JSON, those that change the graph. Empty if there are none."""

    def read(self) -> Graph:
        try:
            files = VersionFiles.at(Path(self.place))
            graph = self._adapted(read_model(files.xml, files.weights))
            # A model that is deleted and uploaded again has the same path.
            unchanged = VersionFiles.at(Path(self.place)).stamp == self.stamp
        except OSError as error:
            raise ModelError(f"the files of model {self.name!r} cannot be read: {error.strerror}") from None
        if not unchanged:
            raise ModelError(f"the files of model {self.name!r} changed while it was being read")
        return graph

    def files(self) -> dict[str, Path]:
        """What another machine needs of it."""
        files, mapping = VersionFiles.at(Path(self.place)), Path(self.place, MAPPING)
        if files.stamp != self.stamp:
            raise ModelError(f"the files of model {self.name!r} changed while it was being read")
        named = {XML: files.xml, BIN: files.weights, MAPPING: mapping}
        return {name: path for name, path in named.items() if path and path.exists()}

    def copied_to(self, folder: Path) -> "Source":
        return replace(self, place=str(folder), stamp=VersionFiles.at(folder).stamp)

    def _adapted(self, graph: Graph) -> Graph:
        mapping = Path(self.place, MAPPING)
        if not (self.options or mapping.exists()):
            return graph
        # Imported late, so that a worker seldom has to load pydantic.
        from twinfer.service.models.adapt import adapt
        from twinfer.service.models.options import NameMapping, Options
        from twinfer.service.wire.documents import parse

        names = parse(mapping.read_bytes(), NameMapping, MAPPING) if mapping.exists() else NameMapping()
        return adapt(graph, parse(self.options.encode(), Options), names)
