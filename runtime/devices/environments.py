"""Other Python environments of this machine, by name. They are kept in a variable, which workers inherit."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Mapping

from twinfer.runtime.errors import InputError

VARIABLE = "TWINFER_ENVIRONMENTS"
"""It holds NAME=PYTHON for each environment, with commas between."""
NAME_PATTERN = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
"""This is the form of an environment's name, and of a node's."""

_SEPARATOR = re.compile(r",(?=[^,/=]*=)")
"""A comma that no NAME= follows is part of a path."""


def parse(texts: Iterable[str]) -> dict[str, str]:
    """Return the interpreters by name, from texts that each hold one NAME=PYTHON or several."""
    found: dict[str, str] = {}
    for entry in (entry for text in texts if text.strip() for entry in _SEPARATOR.split(text)):
        name, equals, python = (part.strip() for part in entry.partition("="))
        if not equals:
            raise InputError(f"--environment and {VARIABLE} take NAME=PYTHON, not {entry!r}")
        if found.setdefault(name.lower(), python) != python:
            raise InputError(f"the environment {name!r} is given twice")
    return found


def read() -> dict[str, str]:
    return parse([os.environ.get(VARIABLE, "")])


def add(pythons: Mapping[str, str]) -> None:
    """Add these environments to the variable's, or replace those of the same names, and check them all."""
    merged = read() | {name.lower(): python for name, python in pythons.items()}
    entries = [f"{name}={_check(name, python)}" for name, python in merged.items()]
    if entries:
        os.environ[VARIABLE] = ",".join(entries)


def find_interpreter(name: str) -> str:
    if name not in (known := read()):
        present = f"the environments are {', '.join(known)}" if known else f"give it with --environment {name}=PYTHON"
        raise InputError(f"there is no environment {name!r}; {present}")
    return known[name]


def _check(name: str, python: str) -> str:
    """Return the interpreter's absolute path. A virtual environment's folder stands for its interpreter."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"{name!r} cannot name an environment: use a-z, 0-9 and inner hyphens")
    path = os.path.expanduser(python)
    if (found := shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)) is None:
        raise InputError(f"{python!r} is not a Python interpreter that can be run")
    return os.path.abspath(found)  # not resolved: a virtual environment's interpreter is a link
