"""What a folder on disk holds: the versions of a model, and the files of a version.

Only a path that is not there counts as absent. Any other OSError is a fault of the machine, and is raised.
"""

import errno
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from twinfer.runtime.adaptation.source import stamp_files
from twinfer.runtime.errors import ModelError

XML, BIN, CONFIG, LABELS, MAPPING = "model.xml", "model.bin", "config.json", "labels.txt", "mapping_config.json"
ORIGINAL = "source/model.onnx"
"""A version that was uploaded as ONNX keeps that file here, with its external data."""
VERSION_PATTERN = r"[1-9][0-9]{0,17}"

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_EXPORTED_MODEL = "openvino_model"
_OTHER_BINS = re.compile(r"(pytorch|adapter)_model.*|training_args|.*tokenizer", re.IGNORECASE)
"""The stems of the .bin files that exporters leave beside a model, and that are not its weights."""
_OTHER_FORMATS = {".pb", ".pdmodel", ".tflite", ".gguf", ".safetensors", ".pt", ".pt2", ".zip", ".pbtxt"}


def _mode(path: Path) -> int:
    try:
        return os.stat(path).st_mode
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return 0


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def list_folder(folder: Path) -> list[Path]:
    """Return a folder's entries in order, without the hidden ones. What is not a folder has none."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return []
    return [folder / name for name in names if not name.startswith(".") and name != "lost+found"]


def versions_in(folder: Path) -> dict[int, Path]:
    """Return a model's numbered version folders, oldest first."""
    return dict(sorted((int(p.name), p) for p in list_folder(folder) if re.fullmatch(VERSION_PATTERN, p.name)))


def find_versions(folder: Path) -> dict[int, Path]:
    """Return where each version of a model lies. Without numbered folders, it may have one version, the first."""
    if numbered := versions_in(folder):
        return numbered
    if any(map(_is_xml, list_folder(folder))):
        return {1: folder}
    if is_file(revision := folder / "refs" / "main"):  # a repository in Hugging Face's cache
        current = os.fsdecode(revision.read_bytes().strip())
        for snapshot in list_folder(folder / "snapshots"):
            if snapshot.name == current:
                return {1: snapshot}
    return {}


def explain_skip(path: Path) -> str | None:
    """Say why an entry that is not served is passed over, unless nobody could take it for a model."""
    if not exists(path):
        return "it is a link to nothing" if path.is_symlink() else None
    if is_folder(path):
        return "a version's folder is named by a number from 1, with no leading zero"
    if _is_xml(path):
        return "an .xml file is served from a model's version folder, or from a model's folder that has no versions"
    if path.suffix.lower() == ".onnx":
        return "a model in this folder is an OpenVINO IR; upload an .onnx file, and it is converted to one"
    if path.suffix.lower() in _OTHER_FORMATS:
        return f"{path.suffix} files are not read; a model is an OpenVINO IR, and its options are in config.json"
    return None


def _is_xml(path: Path) -> bool:
    return path.suffix.lower() == ".xml"


class IrPair(NamedTuple):
    xml: Path
    weights: Path | None
    warnings: tuple[str, ...] = ()
    """Notes on what was passed over or guessed in choosing the two."""


def pick_pair(files: Sequence[Path]) -> IrPair:
    """Choose the model and its weights among these files, which may be a whole export with its tokenizers."""
    xmls = list(filter(_is_xml, files))
    models = [file for file in xmls if not file.stem.lower().endswith("tokenizer")] or xmls
    chosen = [file for file in models if file.stem == _EXPORTED_MODEL] or models
    if len(chosen) != 1:
        found = [file.name for file in models or files][:10]
        advice = "; give each its own folder, or name one in a base_path of config.json" if chosen else ""
        raise ModelError(f"expected one .xml file, found {found}{advice}")
    (xml,) = chosen
    others = [file for file in xmls if file != xml]
    warnings = [f"{file.name!r} is not served, as {xml.name!r} is the model" for file in others]
    bins = [file for file in files if file.suffix.lower() == ".bin"]
    if named := _named_like(xml, bins):
        return IrPair(xml, named, tuple(warnings))
    free = [file for file in bins if not _OTHER_BINS.fullmatch(file.stem) and not _named_like(file, others)]
    matching = [file for file in free if file.stem == xml.stem] or free
    if len(matching) > 1:
        raise ModelError(f"cannot tell which of {[file.name for file in free][:10]} belongs to {xml.name!r}")
    for file in matching:
        bin_name, xml_name = (str(path) if file.parent != xml.parent else path.name for path in (file, xml))
        warnings.append(f"{bin_name!r} is taken as the weights of {xml_name!r}, although it is not named like it")
    return IrPair(xml, matching[0] if matching else None, tuple(warnings))


def _named_like(file: Path, others: Sequence[Path]) -> Path | None:
    """Return the one of `others` that lies beside a file under the same stem, preferring the same letter case."""
    alike = [other for other in others if other.parent == file.parent and other.stem.lower() == file.stem.lower()]
    return min(alike, key=lambda other: other.stem != file.stem, default=None)


@dataclass(frozen=True)
class VersionFiles:
    """The files that make up a version. Any others in its folder, such as a README, are no part of it."""

    pair: IrPair
    side_files: dict[str, Path]
    """Those of config.json, labels.txt and mapping_config.json that are there."""
    stamp: str
    """A text that differs once any of these files has been added, removed, replaced or written to."""

    @staticmethod
    def at(place: Path) -> "VersionFiles":
        """Find the files of the version whose folder, or whose .xml file, is `place`."""
        if is_file(place):
            files, pair = [], IrPair(place, _bin_beside(place))
        else:
            files = [entry for entry in list_folder(place) if not _is_unusable(entry)]
            pair = pick_pair(files)
        if not pair.weights:  # only the .xml may have been linked here
            pair = pair._replace(weights=_bin_beside(pair.xml.resolve()) if pair.xml.is_symlink() else None)
        side_files = {file.name: file for file in files if file.name in (CONFIG, LABELS, MAPPING)}
        parts = [pair.xml, *filter(None, [pair.weights]), *side_files.values()]
        return VersionFiles(pair, side_files, stamp_files(sorted(parts)))


def _is_unusable(entry: Path) -> bool:
    """Tell whether an entry is named like one of a version's files, and is no file. Others are not even looked at."""
    if entry.suffix.lower() not in (".xml", ".bin") and entry.name not in (CONFIG, LABELS, MAPPING):
        return False
    if entry.is_symlink() and not exists(entry):
        raise ModelError(f"{entry.name!r} is a link to nothing")
    return not is_file(entry)


def _bin_beside(xml: Path) -> Path | None:
    return _named_like(xml, [file for file in list_folder(xml.parent) if file.suffix.lower() == ".bin"])
