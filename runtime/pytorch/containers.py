"""Stand-ins for the classes that a saved program's arguments and results are held in.

PyTorch does not load a program unless those classes are registered, and `transformers` returns one from every model.
Only the tensors inside matter here, so the library that defines them need not be installed.
"""

from __future__ import annotations

import contextlib
import json
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from torch.utils import _pytree as pytree


def register_stand_ins(file: IO[bytes]) -> None:
    """Register a class for each one that the program names and this process lacks. A bad file is left to the loader."""
    with contextlib.suppress(zipfile.BadZipFile, ValueError, LookupError, TypeError), zipfile.ZipFile(file) as archive:
        for member in (name for name in archive.namelist() if name.endswith("/models/model.json")):
            for call in json.loads(archive.read(member))["graph_module"]["module_call_graph"]:
                for side in ("in_spec", "out_spec") if call["signature"] else ():
                    for name in _list_types(json.loads(call["signature"][side])[1]):
                        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                            _register(name)
    file.seek(0)


def _list_types(spec: dict[str, Any]) -> Iterator[str]:
    if spec["type"]:
        yield spec["type"]
    for child in spec["children_spec"]:
        yield from _list_types(child)


def _register(name: str) -> None:
    """The stand-in is a dict. Its keys are the context, if that names each child, and otherwise their positions."""
    kind = type(name.rpartition(".")[2], (dict,), {})

    def unflatten(children: Any, context: Any) -> Any:
        values = list(children)
        is_named = isinstance(context, list) and len(context) == len(values) and all(type(k) is str for k in context)
        container = kind(zip(context if is_named else range(len(values)), values, strict=True))
        container.context = context
        return container

    pytree.register_pytree_node(
        kind,
        lambda container: (list(container.values()), container.context),
        unflatten,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda held: ([(pytree.MappingKey(k), v) for k, v in held.items()], held.context),
    )
