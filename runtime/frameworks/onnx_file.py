"""Reads an ONNX file without its external data, and finds its nodes and the files that hold that data."""

from __future__ import annotations

import itertools
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from twinfer.runtime.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


def read_onnx(path: Path) -> onnx.ModelProto:
    """Parse the file. Its external data is neither read nor looked for."""
    content = path.read_bytes()
    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{path.name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if _is_archive(path):  # OpenVINO's converter goes by content, and would unpickle a PyTorch archive
        raise ModelError(f"{path.name} is a zip archive, as PyTorch's files are, and not an ONNX model")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise ModelError(f"{path.name} is not an ONNX model, or is cut short: it does not parse") from None
    if not model.graph.output:
        raise ModelError(f"{path.name} is not an ONNX model, or is cut short: it has no graph with outputs")
    if not model.opset_import:
        raise ModelError(f"{path.name} names no opset, so it may be cut short")
    return model


def _is_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return False


def walk_messages(message: Any, kind: type) -> Iterator[Any]:
    """Yield every message of one kind at any depth: in subgraphs, attributes, functions and sparse tensors too."""
    pending = [message]
    while pending:
        if isinstance(current := pending.pop(), kind):
            yield current
        for field in current.DESCRIPTOR.fields:
            if field.message_type is None:
                continue
            if not isinstance(value := getattr(current, field.name), Message):
                pending.extend(value)
            elif current.HasField(field.name):
                pending.append(value)


def list_external_data(model: onnx.ModelProto) -> list[str]:
    """Return the files that the model's tensors name, and refuse any that is not below the model's own folder."""
    locations: dict[str, None] = {}
    for tensor in walk_messages(model, onnx.TensorProto):
        named = [entry.value for entry in tensor.external_data if entry.key == "location"]
        if tensor.data_location == onnx.TensorProto.EXTERNAL and not named:
            raise ModelError(f"tensor {tensor.name[:80]!r} has external data, but names no file")
        for location in named:
            if not _stays_inside(location):
                raise ModelError(
                    f"tensor {tensor.name[:80]!r} has its data in {location[:200]!r}; "
                    "external data must be a file in the model's folder or below it"
                )
            locations[str(PurePosixPath(location))] = None
    return list(locations)


def check_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Refuse a model whose external data is missing or cut short."""
    for location in list_external_data(model):
        if not (path.parent / location).is_file():
            raise ModelError(f"{path.name} keeps weights in {location!r}, which is not there")
    for tensor in walk_messages(model, onnx.TensorProto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            numbers = [entries.get(key, "0") for key in ("offset", "length")]
            size = (path.parent / entries["location"]).stat().st_size
            if not all(re.fullmatch(r"[0-9]{1,19}", str(number)) for number in numbers):
                raise ModelError(f"tensor {tensor.name[:80]!r} has an offset or a length that is not a number")
            if (end := sum(map(int, numbers))) > size:
                raise ModelError(f"{entries['location']!r} is cut short: it has {size} bytes, and needs at least {end}")


def follow_links(path: Path, scratch: Path) -> Path:
    """Return the model, or a copy with its external data if that lies behind links, which neither runtime follows.

    A link may leave the model's folder only for the folder that the model's own link leads to, as in a hub's cache.
    """
    check_external_data(model := read_onnx(path), path)
    files = {location: (path.parent / location).resolve() for location in list_external_data(model)}
    outside = {name: file for name, file in files.items() if not file.is_relative_to(path.parent.resolve())}
    for location, file in outside.items():
        if file.parent != path.resolve().parent:
            raise ModelError(f"{location!r} is a link out of the model's folder; put the file itself there")
    for location, file in (files | {path.name: path}).items() if outside else ():
        (scratch / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, scratch / location)
    return scratch / path.name if outside else path


def _stays_inside(location: str | bytes) -> bool:
    """Tell whether a location is a plain relative path. Protobuf gives bytes for a string that is not UTF-8."""
    if not isinstance(location, str) or not location.isprintable() or set(location) & set("\\:*"):
        return False
    path = PurePosixPath(location)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def list_reads(node: Any) -> Iterator[str]:
    """Yield the names that a node reads, with those that its subgraphs take from the scopes around them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(result for inner in graph.node for result in inner.output)
            read = itertools.chain(*map(list_reads, graph.node), (value.name for value in graph.output))
            yield from (name for name in read if name not in own)


def _sort_nodes(nodes: Sequence[Any]) -> list[Any]:
    """Put producers first. The format asks for that, but tools that edit graphs often leave it undone."""
    unmade = {result for node in nodes for result in node.output}
    ordered: list[Any] = []
    pending = list(nodes)
    while pending:
        waiting = []
        for node in pending:
            if unmade.isdisjoint(list_reads(node)):
                ordered.append(node)
                unmade.difference_update(node.output)
            else:
                waiting.append(node)
        if len(waiting) == len(pending):
            raise ModelError(f"the ONNX graph has a cycle, which {waiting[0].name or waiting[0].op_type!r} depends on")
        pending = waiting
    return ordered


def name_nodes(graph: Any) -> dict[str, Any]:
    """Return the nodes by unique names, producers first. One with no name goes by its type and its position."""
    named: dict[str, Any] = {}
    for position, node in enumerate(_sort_nodes(graph.node)):
        name = node.name or f"{node.op_type}_{position}"
        while name in named:
            name = f"{name}_{position}"
        named[name] = node
    return named
