"""What is done in the worker that has the framework loaded. It may die at any time, so all state is only a cache."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np

from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.frameworks import open_source
from twinfer.runtime.frameworks.base import Outline, Recording
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.machine import State
from twinfer.runtime.triage.anonymise import draw_like

Arrays = list[np.ndarray]

_NUDGE_ULPS = 4

_open = lru_cache(maxsize=2)(open_source)


@lru_cache(maxsize=1)
def _record(source: Path, inputs: Path) -> Recording:
    return _open(source).record(pickle.loads(inputs.read_bytes()))


def forget() -> None:
    _open.cache_clear()
    _record.cache_clear()


def read_outline(source: Path) -> Outline:
    return _open(source).outline


def list_external_data(source: Path) -> list[str]:
    from twinfer.runtime.frameworks import onnx_file

    return onnx_file.list_external_data(onnx_file.read_onnx(source))


def follow_links(source: Path, scratch: Path) -> Path:
    from twinfer.runtime.frameworks import onnx_file

    return onnx_file.follow_links(source, scratch)


def print_graph(source: Path) -> str:
    return _open(source).print_graph()


def convert(source: Path, converter: Converter, xml: Path) -> None:
    converter.convert(source, read_outline(source).signature, xml)


def write_cut(
    source: Path, inputs: Path, operators: Sequence[str], cut: Path, is_dynamic: bool, seed: int | None
) -> Arrays:
    """Save a cut, and return its inputs. With a seed, its values are made up and its names are not the model's."""
    rng = np.random.default_rng(seed)
    disguise = None if seed is None else lambda array: draw_like(array, DType.of(array), rng)
    return _record(source, inputs).write_cut(operators, cut, is_dynamic, disguise)


def run_source(source: Path, inputs: Arrays, calls: int = 1) -> Arrays:
    """Return the outputs of the last of so many calls, which share one state."""
    state: State = {}
    return [_open(source).run(inputs, state) for _ in range(calls)][-1]


def run_nudged(source: Path, inputs: Arrays, seed: int) -> Arrays:
    """Run the source model with each float moved a few ULP on its way, as another honest implementation might."""
    return _open(source).run_altered(inputs, partial(_nudge, np.random.default_rng(seed)))


def run_independently(source: Path, inputs: Arrays) -> Arrays | None:
    return _open(source).run_independently(inputs)


def run_on_plugin(converter: Converter, xml: Path, inputs: Arrays) -> Arrays:
    return converter.open_plugin().compile(read_model(xml)).run(inputs).outputs


def evaluate(converter: Converter, xml: Path, inputs: Arrays) -> Arrays:
    return converter.open_plugin().evaluate(xml, inputs)


def _nudge(rng: np.random.Generator, array: np.ndarray) -> np.ndarray:
    """Move floats by a few ULP. A tensor of whole numbers stays, since every implementation has those exactly."""
    if not (dtype := DType.of(array)).is_float or dtype.bits < 16:
        return array
    values = array.astype(np.float64)
    with np.errstate(all="ignore"):
        moved = values * (1 + rng.uniform(-1, 1, array.shape) * _NUDGE_ULPS * float(ml_dtypes.finfo(array.dtype).eps))
        is_whole = np.array_equal(values, np.round(values))
        return array if is_whole else np.asarray(moved).astype(array.dtype)
