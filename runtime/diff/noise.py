"""Fixed levels of rounding error, from the types that a value was computed through."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import numpy as np

from twinfer.runtime.boundary import Parameter
from twinfer.runtime.diff.bounds import Noise
from twinfer.runtime.diff.deviation import rms
from twinfer.runtime.diff.variables import variable_of
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.traits import Trait

QUANTISED = 0.1
"""One value that lands on the other side of a step moves everything after it, by a few percent in all."""

HALVES = (DType.f16, DType.bf16)

_LEVELS = {DType.f64: 1e-9, DType.f32: 1e-4, DType.f16: 1e-2, DType.bf16: 5e-2}
_PRECISIONS = {"f16": DType.f16, "bf16": DType.bf16, "default": DType.bf16}
_SMALLEST_NORMAL = {DType.f64: 2.3e-308, DType.f16: 6.2e-5}
_CANCELLED = 1e-2


def level_of(dtype: DType) -> float:
    return _LEVELS.get(dtype, QUANTISED) if dtype.is_float else 0.0


def precision_level(precision: str | None) -> float:
    """Return the level of a device id's suffix."""
    return level_of(_PRECISIONS[precision]) if precision in _PRECISIONS else 0.0


def narrow_precision(precision: str | None) -> str | None:
    """Return "f16" or "bf16" for a precision that is below f32, and None for any other."""
    return _PRECISIONS[precision].name if precision in _PRECISIONS else None


def narrow_type(level: float) -> DType | None:
    """Return f16 or bf16 if this is its level. There the noise depends so much on the model that it is measured."""
    return next((dtype for dtype in HALVES if level == _LEVELS[dtype]), None)


def varying(graph: Graph) -> set[Node]:
    """Return the nodes whose values depend on an input's values or on state, and not just on constants and shapes."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_source = isinstance(node.op, Parameter) or Trait.STATEFUL in node.op.traits
        if is_source or (Trait.READS_SHAPE not in node.op.traits and any(v.node in found for v in node.inputs)):
            found.add(node)
    return found


def levels(graph: Graph, exact: Container[Node] = ()) -> dict[Value, float]:
    """Return for each value the level of the coarsest step on the way to it. Compressed weights add nothing.

    `exact` are quantisers whose inputs already lie on their steps.
    """
    live, found, stored = varying(graph), dict[Value, float](), dict[str, float]()
    for node in graph.nodes * (2 if graph.sinks else 1):  # a second call reads what the first has stored
        before = [found[value] for value in node.inputs if value.node in live]
        if (variable := variable_of(node)) is not None:
            stored[variable] = max([stored.get(variable, 0.0), *before])
            before.append(stored[variable])
        if node in live and node not in exact and (Trait.QUANTISES in node.op.traits or _rounds_to_integers(node)):
            before.append(QUANTISED)
        for value in node.outputs:
            own = 0.0 if isinstance(node.op, Parameter) else level_of(value.dtype)
            found[value] = max([own, *before])
    return found


def _rounds_to_integers(node: Node) -> bool:
    """Return whether the layer is quantisation spelled out as a conversion to a byte."""
    narrow = isinstance(node.op, Convert) and node.dtypes[0].is_integer and node.dtypes[0].bits <= 8
    return narrow and node.inputs[0].dtype.is_float


def scale_of(arrays: Iterable[np.ndarray]) -> float:
    """Return the largest RMS among the floats."""
    floats = (array.astype(np.float64) for array in arrays if DType.of(array).is_float)
    return max((rms(values[np.isfinite(values)]) for values in floats), default=0.0)


def floor_of(dtype: DType) -> float:
    """Return the size below which a device may flush values to zero."""
    return _SMALLEST_NORMAL.get(dtype, 1.2e-38)


def noise_for(expected: np.ndarray, level: float, sources: Sequence[np.ndarray]) -> Noise:
    """Return an output's bound. If the `sources` that it came from cancel out, what is left is only rounding."""
    dtype = DType.of(expected)
    level = max(level, level_of(dtype))
    floor = floor_of(dtype)
    residue = _CANCELLED * min(level, _LEVELS[DType.f16])
    if dtype.is_float and (own := scale_of([expected])) < residue:
        residue *= min(scale_of(sources), 1.0)
        floor = max(floor, residue) if own < residue else floor
    return Noise(level, floor)
