"""Finds an op's definition by its type and version."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from twinfer.runtime import ops
from twinfer.runtime.op import DEFINITIONS, Op, op

__all__ = ["definitions", "newest", "op", "versions_of"]


@cache
def _all() -> dict[str, dict[int, type[Op]]]:
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)
    return DEFINITIONS


def versions_of(type_name: str) -> dict[int, type[Op]]:
    """Return the definitions of a type by version, or nothing if it is unknown. Letter case is ignored."""
    return _all().get(type_name.lower(), {})


def definitions() -> list[type[Op]]:
    """Return every definition once, in order of type and version."""
    return list(dict.fromkeys(found[v] for _, found in sorted(_all().items()) for v in sorted(found)))


def newest(type_name: str) -> type[Op]:
    """Return the newest definition of a type, for graphs that are built in code."""
    versions = versions_of(type_name)
    return versions[max(versions)]
