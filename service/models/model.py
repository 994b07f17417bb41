"""One version of a model, read and checked. The graph itself lives only in the workers that run it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from twinfer.runtime.analysis.signature import Signature, shape_text
from twinfer.runtime.errors import ModelError
from twinfer.service.models.options import Options
from twinfer.service.models.source import Source
from twinfer.service.models.store import CONFIG, LABELS, VersionFiles
from twinfer.service.statistics import Statistics
from twinfer.service.wire import documents

_GRAPH_OPTIONS = {"shape", "batch_size", "layout", "max_batch_size"}
_SIDE_FILE_BYTES = 16 << 20


@dataclass(eq=False)
class Model:
    name: str
    version: int
    source: Source
    options: Options
    signature: Signature
    ops: Mapping[str, int]
    rt_info: Mapping[str, Any]
    labels: list[str]
    warnings: list[str]
    statistics: Statistics = field(default_factory=Statistics)
    retired: bool = False
    """It has been deleted or replaced. Calls that already hold it may still finish."""

    @staticmethod
    def read(name: str, version: int, place: Path, configured: Options) -> "Model":
        """`configured` overrides the options that were uploaded with the version."""
        stamp = VersionFiles.at(place).stamp
        uploaded = documents.parse(_side_file(place / CONFIG), Options, "the config")
        options = uploaded.overridden_by(configured)
        warnings = options.warnings() + [
            f"option {key!r} is not honoured in the config of one version; put it in the server's config.json"
            for key in ("version_policy", "base_path")
            if getattr(uploaded, key)
        ]
        changes = options.model_dump_json(include=_GRAPH_OPTIONS, exclude_defaults=True)
        source = Source(name, str(place), stamp, "" if changes == "{}" else changes)
        graph = source.read()
        signature = Signature.of(graph)
        if options.max_batch_size:
            _require_batchable(signature)
        ops = dict(sorted(Counter(node.op.type_name for node in graph.nodes).items()))
        labels = _side_file(place / LABELS).decode("utf-8-sig", "replace").splitlines()
        return Model(name, version, source, options, signature, ops, graph.metadata, labels, warnings)

    @cached_property
    def default_device(self) -> str | None:
        return self.options.device()

    def moved(self, version: int, place: Path) -> "Model":
        """The same model, once its staged folder has been committed."""
        return replace(self, version=version, source=replace(self.source, place=str(place)))


def _side_file(path: Path) -> bytes:
    if not path.is_file():
        return b""
    if path.stat().st_size > _SIDE_FILE_BYTES:
        raise ModelError(f"{path.name} is larger than the limit of {_SIDE_FILE_BYTES} bytes")
    return path.read_bytes()


def _require_batchable(signature: Signature) -> None:
    if signature.stateful or not signature.inputs:
        raise ModelError("option 'max_batch_size' needs a model that has inputs and no state")
    for spec in signature.outputs:
        if spec.shape is not None and (not spec.shape or isinstance(spec.shape[0], int)):
            raise ModelError(
                f"option 'max_batch_size' is set, but output {spec.name!r} has shape {shape_text(spec.shape)}, "
                "whose first dimension does not follow the batch"
            )
