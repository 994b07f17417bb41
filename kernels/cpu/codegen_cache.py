"""Keeps generated code in the disk cache. Writing a listing takes longer than loading its machine code."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from twinfer.kernels import cache as disk
from twinfer.kernels.cpu.module import StageLoops
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.kernel import Kernel

T = TypeVar("T")


class KernelListing(NamedTuple):
    sources: list[str]
    stages: list[StageLoops]
    """There is one stage for each source."""
    unused: frozenset[int]
    workspace: Expr
    """The stages share this many elements of workspace."""


def fetch_listing(kernel: Kernel, settings: object, write: Callable[[], KernelListing]) -> KernelListing:
    return fetch_or_generate((settings, _describe(kernel)), write)


def fetch_or_generate(description: object, write: Callable[[], T]) -> T:
    """Return what this version of the code generator writes for the description, from the disk if it is there."""
    key = disk.key(_GENERATOR, description)
    if (stored := disk.fetch("cpu", key)) is not None:
        return pickle.loads(stored)  # the folder holds machine code, so it is trusted already
    written = write()
    disk.keep("cpu", key, pickle.dumps(written))
    return written


def _describe(kernel: Kernel) -> object:
    """Return all of a kernel as plain data, with each shared expression once."""
    numbers = {e: n for n, e in enumerate(kernel.walk())}
    expressions = [(str(e.op), e.type.name, e.value, [numbers[arg] for arg in e.args]) for e in numbers]
    parts = [[numbers[e] for e in part] for part in (kernel.axes, kernel.serial, kernel.roots)]
    return expressions, parts, [store.buffer for store in kernel.stores], kernel.in_lockstep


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
"""The hash is taken on import, so that it describes the code that is running."""
