"""Finds an op's definition by its type and version."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar, dataclass_transform

from twinfer.runtime import ops
from twinfer.runtime.ops.base import Op

T = TypeVar("T", bound=type[Op])

_definitions: dict[str, dict[int, type[Op]]] = {}


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def op(*versions: int, name: str | None = None) -> Callable[[T], T]:
    """Make a class the definition of these versions of the op type that it is named after.

    Without versions it is a base or an internal op: a dataclass that no file can name.
    """

    def define(definition: T) -> T:
        dataclass(frozen=True, kw_only=True)(definition)
        definition.type_name = name or definition.__name__
        if versions:
            definition.versions = versions
            _definitions.setdefault(definition.type_name.lower(), {}).update(dict.fromkeys(versions, definition))
        return definition

    return define


@cache
def _all() -> dict[str, dict[int, type[Op]]]:
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return _definitions


def versions_of(type_name: str) -> dict[int, type[Op]]:
    """The definitions of a type by version; empty if it is unknown. Letter case is ignored."""
    return _all().get(type_name.lower(), {})


def definitions() -> list[type[Op]]:
    """Every definition once, in order of type and version."""
    return list(dict.fromkeys(found[v] for _, found in sorted(_all().items()) for v in sorted(found)))


def newest(type_name: str) -> type[Op]:
    """For graphs that are built in code."""
    versions = versions_of(type_name)
    return versions[max(versions)]
