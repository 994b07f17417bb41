"""One version of a model, read and checked. The graph itself lives only in the workers that run it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from twinfer.runtime.adaptation.source import ServedFiles
from twinfer.runtime.analysis.signature import Signature, shape_text
from twinfer.runtime.errors import ModelError
from twinfer.runtime.generation.ports import needs_whole_prompt
from twinfer.runtime.graph import Graph
from twinfer.service.models import side_files
from twinfer.service.models.folders import CONFIG, LABELS, MAPPING, ORIGINAL, VersionFiles, is_file
from twinfer.service.models.options import GRAPH_KEYS, Options
from twinfer.service.statistics import Statistics

STAGED = 0
"""The version number of an upload that has not been committed yet."""


@dataclass(eq=False)
class Model:
    name: str
    version: int
    place: Path
    """The version's folder, or its .xml file."""
    stamp: str
    """The stamp of all of the version's files."""
    source: ServedFiles
    options: Options
    signature: Signature
    ops: Mapping[str, int]
    rt_info: Mapping[str, Any]
    labels: list[str]
    warnings: list[str]
    needs_whole_prompt: bool = False
    is_converted: bool = False
    statistics: Statistics = field(default_factory=Statistics)
    retired: bool = False
    """It has been deleted or replaced. Calls that already hold it may still finish."""
    checked_form: Sequence[object] | None = None
    """Inputs of these names, types and shapes have passed the checks, and are in the model's order."""

    @staticmethod
    def read(name: str, version: int, place: Path, configured: Options) -> "Model":
        """Read and check a version. `configured` overrides the options that are stored with it."""
        files = VersionFiles.at(place)
        xml, weights, guesses = files.pair
        own, remarks = side_files.read_options(files.side_files.get(CONFIG), xml.name, is_new=version == STAGED)
        options = own.overridden_by(configured)
        warnings = [*options.warnings(), *remarks, *guesses]
        try:
            labels = side_files.read_labels(files.side_files.get(LABELS))
        except ModelError as error:
            if version == STAGED:
                raise
            labels = []
            warnings.append(f"classes have no labels: {error}")
        source = ServedFiles.of(name, xml, weights, _graph_options(options, files))
        graph = source.read()
        warnings += graph.warnings
        signature = _check_shapes(graph, options)
        ops = dict(sorted(Counter(node.op.type_name for node in graph.nodes).items()))
        facts = signature, ops, graph.metadata, labels, warnings, needs_whole_prompt(graph), is_file(place / ORIGINAL)
        return Model(name, version, place, files.stamp, source, options, *facts)

    @property
    def original(self) -> Path | None:
        """Return the ONNX file that this version was converted from, if it was."""
        return self.place / ORIGINAL if self.is_converted else None

    def moved_to(self, version: int, place: Path) -> "Model":
        """Return the same model, once its staged folder has been committed."""
        return replace(self, version=version, place=place, source=self.source.moved_to(place))


def _graph_options(options: Options, files: VersionFiles) -> str:
    """Return the fields of the model's GraphOptions in JSON, or nothing if its graph is served as it is."""
    changes = options.model_dump(include=GRAPH_KEYS, exclude_defaults=True)
    mapping = side_files.read_mapping(files.side_files.get(MAPPING))
    if mapping.inputs or mapping.outputs:
        changes |= {"input_names": mapping.inputs, "output_names": mapping.outputs}
    return json.dumps(changes) if changes else ""


def _check_shapes(graph: Graph, options: Options) -> Signature:
    """Return the graph's signature. If its shapes do not fit together, name the options that set them."""
    try:
        signature = Signature.of(graph)
    except ModelError as error:
        if keys := [repr(key) for key in sorted(GRAPH_KEYS) if getattr(options, key)]:
            raise ModelError(f"with option {' and '.join(keys)} applied, {error}") from None
        raise
    if options.max_batch_size:
        _require_batchable(signature)
    return signature


def _require_batchable(signature: Signature) -> None:
    if signature.stateful or not signature.inputs:
        raise ModelError("option 'max_batch_size' needs a model that has inputs and no state")
    for spec in signature.outputs:
        if spec.shape is not None and (not spec.shape or isinstance(spec.shape[0], int)):
            raise ModelError(
                f"option 'max_batch_size' is set, but output {spec.name!r} has shape {shape_text(spec.shape)}, "
                "whose first dimension does not follow the batch"
            )
