"""Draws an input's values to suit the layers that read it."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from twinfer.runtime.analysis.shape_inference import Inferred
from twinfer.runtime.boundary import Constant
from twinfer.runtime.diff.indices import index_limits
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.ops.generation.ranges import OneHot
from twinfer.runtime.ops.samples import normal, wide
from twinfer.runtime.traits import Trait

Use = tuple[Node, int]
"""A use is a layer, and the position of its input that reads the value."""


class Style(enum.Enum):
    """How to draw values that nothing bounds. Each style is tried if the one before gave an error or NaN."""

    VARIED = enum.auto()
    POSITIVE = enum.auto()
    ONES = enum.auto()
    ZEROS = enum.auto()


def constant_of(value: Value) -> np.ndarray | None:
    """Return the values of a Const layer, seen through conversions."""
    while isinstance(value.node.op, Convert):
        value = value.node.inputs[0]
    return value.node.op.reference() if isinstance(value.node.op, Constant) else None


class InputSampler:
    def __init__(self, graph: Graph, inferred: Inferred) -> None:
        """Prepare to draw inputs of the shapes that `inferred` was worked out for."""
        self._graph, self._inferred = graph, inferred
        self._uses: dict[Value, list[Use]] = defaultdict(list)
        for node in graph.nodes:
            for position, value in enumerate(node.inputs):
                self._uses[value].append((node, position))

    def draw(self, port: Port, shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> np.ndarray:
        return port.value.dtype.cast(self._values(port, shape, style, rng)).reshape(shape)

    def _values(self, port: Port, shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> np.ndarray:
        dtype = port.value.dtype
        if dtype is DType.string:
            return normal(*shape).draw(rng, dtype)
        if dtype.is_integer and (count := self._index_range(port.value)):
            return rng.integers(0, min(count, dtype.limits[1] + 1), shape)
        if style is Style.ONES or self.is_mask(port):
            return np.ones(shape)
        if style is Style.ZEROS:
            return np.zeros(shape)
        if dtype.is_float:
            if span := self._quantised_range(port.value):
                return rng.uniform(*span, shape)
            return normal(*shape).draw(rng, dtype) if style is Style.VARIED else rng.uniform(0.1, 0.9, shape)
        if style is Style.VARIED and (dtype is DType.boolean or self._is_unbounded(port.value)):
            return wide(*shape).draw(rng, dtype)
        return rng.integers(1, min(4, dtype.limits[1]), shape, endpoint=True)

    def _reached(self, value: Value, passes: Callable[[Node, int], bool]) -> Iterator[Use]:
        """Yield every use of the value, and of the outputs of the uses that pass it on."""
        pending, seen = [value], {value}
        while pending:
            for node, position in self._uses[pending.pop()]:
                yield node, position
                if passes(node, position):
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)

    def _index_range(self, value: Value) -> int | None:
        counts = [self._table_size(*use) for use in self._reached(value, _moves)]
        return min(filter(None, counts), default=None)

    def _table_size(self, node: Node, position: int) -> int | None:
        if Trait.SHIFTS in node.op.traits and position == 1:
            return node.dtypes[0].bits
        if isinstance(node.op, OneHot) and position == 0:
            depth = constant_of(node.inputs[1])
            return None if depth is None else int(depth.item())
        if position != 1 or Trait.INDEXES not in node.op.traits:
            return None
        table = [dim if isinstance(dim, int) else 1 for dim in self._inferred.shape(node.inputs[0]) or ()]
        return min(index_limits(node, table, constant_of), default=None)

    def is_mask(self, port: Port) -> bool:
        if any("mask" in name.lower() for name in (port.name, *port.aliases)):
            return True
        # Unnamed, it shows as integers that become truth values or floats, beside token ids of the same shape.
        shape = self._inferred.shape(port.value)
        converted = any(not node.dtypes[0].is_integer for node, _ in self._reached(port.value, _moves))
        return (
            not port.value.dtype.is_float
            and converted
            and any(
                other.value.dtype.is_integer and self._inferred.shape(other.value) == shape and self._embeds(other)
                for other in self._graph.inputs
            )
        )

    def _embeds(self, port: Port) -> bool:
        uses = self._reached(port.value, _moves)
        return any(Trait.INDEXES in node.op.traits and position == 1 for node, position in uses)

    def _quantised_range(self, value: Value) -> tuple[float, float] | None:
        for node, position in self._reached(value, _moves):
            if isinstance(node.op, FakeQuantize) and position == 0:
                ends = [end for end in map(constant_of, node.inputs[1:3]) if end is not None and end.size]
                if len(ends) == 2 and all(np.isfinite(end).all() for end in ends):
                    return min(float(end.min()) for end in ends), max(float(end.max()) for end in ends)
        return None

    def _is_unbounded(self, value: Value) -> bool:
        """Return whether any integer will do: none becomes a size or an index, and no wide one becomes a float."""

        def passes(node: Node, position: int) -> bool:
            is_arithmetic = isinstance(node.op, Elementwise) and not node.op.traits & (Trait.GROWS | Trait.CONFINES)
            return node.dtypes[0].is_integer and (_moves(node, position) or is_arithmetic)

        def takes_any(node: Node) -> bool:
            if isinstance(node.op, Convert):
                return value.dtype.bits <= 8
            is_test = isinstance(node.op, Elementwise) and node.dtypes[0] is DType.boolean
            return is_test or bool(node.op.traits & (Trait.CONFINES | Trait.READS_SHAPE))

        return all(passes(node, position) or takes_any(node) for node, position in self._reached(value, passes))


def _moves(node: Node, position: int) -> bool:
    """Return whether the layer passes this input's values on as they are, perhaps in another type."""
    if Trait.MOVES_DATA in node.op.traits:
        return position == 0 or Trait.ALL_DATA in node.op.traits
    return isinstance(node.op, Convert)
