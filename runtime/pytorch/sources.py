"""Where in a PyTorch program a layer comes from."""

from __future__ import annotations

import importlib.util
import re
from pathlib import PurePath
from typing import Any, NamedTuple

from twinfer.runtime.errors import InputError, UnsupportedError

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PYTORCH_FILE = re.compile(r"[/\\](site|dist)-packages[/\\]torch[/\\]")


class Source(NamedTuple):
    """A Source is one node of a program's graph, such as ("log1p", "aten.log1p.default", "/src/model.py:12")."""

    node: str
    operator: str
    line: str | None = None

    @staticmethod
    def of(node: Any) -> Source:
        """Describe an FX node. Its line is the innermost one outside PyTorch, if there is such a line."""
        frames = [f"{file}:{number}" for file, number in _FRAME.findall(node.meta.get("stack_trace") or "")]
        lines = [frame for frame in frames if not _PYTORCH_FILE.search(frame)] or frames
        is_overload = hasattr(node.target, "overloadpacket")
        operator = str(node.target) if is_overload else getattr(node.target, "__name__", str(node.target))
        return Source(node.name, operator, lines[-1] if lines else None)

    @property
    def prefix(self) -> str:
        """Return what the names of this node's layers begin with, such as "log1p/aten.log1p/model.py:12"."""
        line = [PurePath(self.line).name] if self.line else []
        return "/".join([self.node, self.operator.removesuffix(".default"), *line])

    def __str__(self) -> str:
        return f"{self.operator} ({f'at {self.line}' if self.line else f'node {self.node}'})"


class MissingOperatorError(UnsupportedError):
    """The front end has no translation of an operator, or none for these arguments."""

    source: Source
    """The program calls the operator here, or calls one that decomposes to it."""

    @staticmethod
    def of(source: Source, reason: str) -> MissingOperatorError:
        error = MissingOperatorError(f"cannot convert {source}: {reason}")
        error.source = source
        return error


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError("PyTorch is not installed: pip install '.[torch]' in a checkout")
