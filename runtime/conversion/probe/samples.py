"""The samples of a converter's probe, and the edge values that are tried on them."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from twinfer.runtime.conversion.tasks import Arrays
from twinfer.runtime.dtypes import DType
from twinfer.runtime.frameworks import TORCH, Framework

SPECIAL = "special"
TINY = "tiny"

_SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0, -1.0, 1.0)
_WIDE = 2**26 + 1
"""A multiple of this is not exact in f32."""


class Sample(NamedTuple):
    """A sample is one small model, which calls an operator in one or several ways."""

    name: str
    op: str
    type: str
    calls: tuple[int, ...] = ()
    """If there are any, the model makes only these of the calls."""


class WrittenSample(NamedTuple):
    inputs: Arrays
    calls: tuple[int, ...]
    takes_any_values: bool
    """No input is an index or a size, so the values may be changed."""


def _import_samples(framework: Framework) -> ModuleType:
    return importlib.import_module(f"{__package__}.{'torch' if framework == TORCH else 'onnx'}_samples")


def list_samples(framework: Framework) -> list[Sample]:
    """Return all of a framework's samples. This loads the framework, so it is for a worker, as `write_sample` is."""
    return _import_samples(framework).list_samples()


def write_sample(framework: Framework, sample: Sample, seed: int, path: Path) -> WrittenSample:
    """Save a sample's model. An InputError says why the framework cannot."""
    return _import_samples(framework).write_sample(sample, seed, path)


def vary_inputs(inputs: Arrays, gives_floats: bool) -> Iterator[tuple[str, Arrays]]:
    """Yield a name and the inputs for each kind of edge value. A float that is to become an integer stays in range."""
    if all(x.dtype == np.int64 for x in inputs):
        yield "wide", [np.asarray(x * _WIDE + 1) if n % 2 == 0 else x for n, x in enumerate(inputs)]
    if not any(x.dtype == np.float32 for x in inputs):
        return
    changes = {"ties": lambda x, n: np.round(x * 2) / 2}
    if gives_floats:
        changes |= {TINY: lambda x, n: x * 1e-8, "large": lambda x, n: x * 100, SPECIAL: _add_special_values}
    for name, change in changes.items():
        yield name, [DType.f32.cast(change(x, n)) if x.dtype == np.float32 else x for n, x in enumerate(inputs)]


def _add_special_values(array: np.ndarray, position: int) -> np.ndarray:
    """Each input has them in other places, so that they meet ordinary values and each other."""
    changed = array.copy()
    places = np.arange(position % 2, min(array.size, 2 * len(_SPECIAL_VALUES)), 1 + position % 2)
    changed.flat[places] = np.resize(_SPECIAL_VALUES, len(places))
    return changed
