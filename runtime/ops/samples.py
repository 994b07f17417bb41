"""Samples are the examples that each op carries. Tests and `twinfer probe` run them in every type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Node, Port
from twinfer.runtime.op import Op

F32_ONLY = (DType.f32,)
"""These are the `types` of a sample about geometry, which other types would only repeat."""


@dataclass(frozen=True)
class Feed:
    """A feed draws the values of one input of a sample."""

    draw: Callable[[np.random.Generator, DType], Any]
    dtype: DType | None = None
    """A dtype of None takes the type that the sample is being run in."""
    is_constant: bool = False
    is_fixed: bool = False
    """If this is set, the input's shape stays static even when the sample is run with dynamic dimensions."""

    def const(self) -> Feed:
        """Return this feed as a Const layer, like a weight."""
        return replace(self, is_constant=True)

    def typed(self, dtype: DType) -> Feed:
        return replace(self, dtype=dtype)


def normal(*shape: int, scale: float = 1.0) -> Feed:
    """Draw normally distributed floats or, for integers, small values that no op overflows by accident."""

    def draw(rng: np.random.Generator, dtype: DType) -> Any:
        if dtype.is_float:
            drawn = rng.standard_normal(shape) * scale
            return np.abs(drawn) if dtype is DType.f8e8m0 else drawn
        if dtype is DType.string:
            return np.array([b"w" * n + b"%d" % n for n in rng.integers(0, 9, shape).flat], object).reshape(shape)
        low, high = dtype.limits
        return rng.integers(max(low, -5), min(high, 5), shape, endpoint=True)

    return Feed(draw)


def wide(*shape: int) -> Feed:
    """Draw integers from the type's whole range, its limits among them, or floats with NaN, infinities and zeros."""

    def draw(rng: np.random.Generator, dtype: DType) -> Any:
        if dtype.is_integer:
            low, high = dtype.limits
            drawn = rng.integers(low, high, shape, dtype.numpy, endpoint=True)
            edges = [low, high, 0, max(low, -1), 1]
        elif dtype.is_float:
            drawn = np.asarray(rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 3, shape))
            edges = [np.nan, np.inf, -np.inf, 0.0, -0.0]  # type: ignore[list-item]
        else:
            return normal(*shape).draw(rng, dtype)
        for position, edge in zip(rng.permutation(drawn.size)[: drawn.size // 2], edges, strict=False):
            drawn.flat[position] = edge
        return drawn

    return Feed(draw)


def uniform(low: float, high: float, *shape: int) -> Feed:
    """Draw values from `low` up to, but not including, `high`."""
    return Feed(
        lambda rng, dtype: rng.uniform(low, high, shape) if dtype.is_float else rng.integers(int(low), int(high), shape)
    )


def integers(low: int, high: int, *shape: int, dtype: DType = DType.i64) -> Feed:
    """Draw indices from `low` up to, but not including, `high`, in a type of their own."""
    return uniform(low, high, *shape).typed(dtype)


def given(values: Any, dtype: DType | None = None) -> Feed:
    """Feed these values as an input of the model with a static shape."""
    return Feed(lambda rng, _: values, dtype, is_fixed=True)


def fixed(values: Any, dtype: DType | None = DType.i64) -> Feed:
    """Feed these values as a Const layer, as suits axes, target shapes and the like."""
    return given(values, dtype).const()


class Case(NamedTuple):
    graph: Graph
    inputs: list[np.ndarray]


class Sample:
    """A sample takes an op's inputs, and its attributes as keywords.

    `types` narrows the definition's types, and `versions` its versions. `differs` says why OpenVINO's CPU
    plugin does not give REF's answer here. That must be a fault of the plugin, or a point on which OpenVINO's
    implementations disagree: where its reference and its plugins agree, the op follows them and says so in `choices`.
    """

    def __init__(
        self,
        *feeds: Feed,
        types: Sequence[DType] | None = None,
        versions: Sequence[int] | None = None,
        differs: str = "",
        **attributes: Any,
    ) -> None:
        self.feeds, self.attributes = feeds, attributes
        self.types, self.versions, self.differs = types, versions, differs

    def case(self, definition: type[Op], version: int, dtype: DType, dynamic: bool = False, seed: int = 0) -> Case:
        """Build a graph of this one op, and its inputs. An attribute given as a function is called with the type."""
        rng = np.random.default_rng(seed)
        operands, ports, arrays = [], [], []
        for n, feed in enumerate(self.feeds):
            own = feed.dtype or dtype
            name = f"x{n}"
            array = own.cast(feed.draw(rng, own))
            if feed.is_constant:
                operands.append(constant(name, array, own))
                continue
            shape = (Extent(),) * array.ndim if dynamic and not feed.is_fixed else array.shape
            operands.append(parameter(name, own, shape))
            ports.append(Port(name, operands[-1]))
            arrays.append(array)
        attributes = {key: value(dtype) if callable(value) else value for key, value in self.attributes.items()}
        node = Node(definition.type_name, definition(version=version, **attributes), tuple(operands))
        outputs = tuple(Port(f"y{n}", value) for n, value in enumerate(node.outputs))
        return Case(Graph(tuple(ports), outputs, name=definition.type_name), arrays)


class Variant(NamedTuple):
    """A variant is one sample of one version of an op, in one type."""

    definition: type[Op]
    version: int
    number: int
    dtype: DType

    def __str__(self) -> str:
        return f"{self.definition.type_name}-{self.version}-sample{self.number}-{self.dtype}"

    @property
    def sample(self) -> Sample:
        return self.definition.samples[self.number]

    def case(self, dynamic: bool = False, seed: int = 0) -> Case:
        return self.sample.case(self.definition, self.version, self.dtype, dynamic, seed)


def variants(definition: type[Op]) -> list[Variant]:
    """Return each sample in every type on its newest version, and in its first type on the older ones."""
    found = []
    for number, sample in enumerate(definition.samples):
        *older, newest = sample.versions or definition.versions
        types = sample.types or definition.types
        found += [Variant(definition, newest, number, dtype) for dtype in types]
        found += [Variant(definition, version, number, types[0]) for version in older]
    return found
