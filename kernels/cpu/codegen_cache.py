"""Generated code and its schedules on disk. Writing a listing takes longer than loading its machine code."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from twinfer.kernels import cache as disk
from twinfer.kernels.cpu.module import StageLoops
from twinfer.kernels.ir.expr import Expr, node
from twinfer.kernels.ir.kernel import Kernel

T = TypeVar("T")


class Listing(NamedTuple):
    sources: list[str]
    stages: list[StageLoops]
    """One for each source."""
    unused: frozenset[int]
    workspace: Expr
    """In elements."""


def fetch_listing(kernel: Kernel, settings: object, write: Callable[[], Listing]) -> Listing:
    return fetch_or_generate((settings, _describe(kernel)), write)


def fetch_or_generate(description: object, write: Callable[[], T]) -> T:
    """What this version of the code generator writes for the description."""
    key = disk.key(_GENERATOR, description)
    if (stored := disk.fetch("cpu", key)) is not None:
        return pickle.loads(stored)  # the folder holds machine code, so it is trusted already
    written, file = write(), io.BytesIO()
    _Pickler(file).dump(written)
    disk.keep("cpu", key, file.getvalue())
    return written


class _Pickler(pickle.Pickler):
    def reducer_override(self, e: Any) -> Any:
        return (node, (e.op, e.type, e.args, e.value, e.low, e.high)) if isinstance(e, Expr) else NotImplemented


def _describe(kernel: Kernel) -> object:
    """All of a kernel, with each shared expression once."""
    numbers = {e: n for n, e in enumerate(kernel.walk())}
    expressions = [(str(e.op), e.type.name, e.value, [numbers[arg] for arg in e.args]) for e in numbers]
    parts = [[numbers[e] for e in part] for part in (kernel.axes, kernel.serial, kernel.roots)]
    return expressions, parts, [store.buffer for store in kernel.stores]


def _hash_generator() -> str:
    here = Path(__file__).parent
    return disk.key(
        *(
            path.read_text("utf-8")
            for folder in (here.parent / "ir", here.parent, here)
            for path in sorted(folder.glob("*.py"))
        )
    )


_GENERATOR = _hash_generator()
"""Taken on import, so that it is of the code that is running."""
