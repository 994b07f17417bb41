"""Seeded random graphs, in which ops meet in ways that no single op's samples do: views, layouts and fusions.

Float graphs use only continuous, well-conditioned ops, so that a healthy device matches within rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.dtypes import INTEGERS, DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.registry import newest
from twinfer.runtime.ops.samples import Case, normal, wide

_LENGTHS = (1, 2, 3, 4, 5, 8, 16, 19, 32)
_MOST_ELEMENTS = 20_000


def random_case(seed: int, layers: int = 8) -> Case:
    """Build about this many layers, in f32 or in one integer type, with some dimensions dynamic."""
    rng = np.random.default_rng(seed)
    builder = _GraphBuilder(rng, DType.f32 if rng.random() < 0.7 else INTEGERS[rng.integers(len(INTEGERS))])
    steps = _ANY_TYPE + (_FLOAT if builder.dtype.is_float else _INTEGER)
    values = [builder.input(builder.shape_of_rank(int(rng.integers(2, 5))))]
    while len(values) <= layers:
        x = values[-1] if rng.random() < 0.8 else builder.choice(values)
        y = builder.choice(steps)(builder, x, values)
        if y is not None and builder.array(y).size <= _MOST_ELEMENTS and not builder.cancels(x, y):
            values.append(y)
    outputs = dict.fromkeys([values[-1], builder.choice(values[1:])])
    graph = Graph((), tuple(Port(f"y{n}", value) for n, value in enumerate(outputs)))
    used = [value for value in builder.arrays if value.node in graph.nodes]
    ports = tuple(Port(value.node.name, value) for value in used)
    return Case(Graph(ports, graph.outputs, name=f"random{seed}"), [builder.arrays[value] for value in used])


class _GraphBuilder:
    def __init__(self, rng: np.random.Generator, dtype: DType) -> None:
        self.rng, self.dtype = rng, dtype
        self.arrays: dict[Value, np.ndarray] = {}
        self._results: dict[Value, np.ndarray] = {}

    def choice(self, options: Sequence[Any]) -> Any:
        return options[int(self.rng.integers(len(options)))]

    def array(self, value: Value) -> np.ndarray:
        if value not in self._results:
            graph = Graph(tuple(Port(v.node.name, v) for v in self.arrays), (Port("y", value),))
            self._results[value] = ReferenceDevice().compile(graph).run(list(self.arrays.values())).outputs[0]
        return self._results[value]

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.array(value).shape

    def cancels(self, x: Value, y: Value) -> bool:
        """Return whether little of x is left in y but rounding noise, as in the mean of centred values."""
        return self.dtype.is_float and bool(np.abs(self.array(y)).mean() < 0.02 * np.abs(self.array(x)).mean())

    def shape_of_rank(self, rank: int) -> tuple[int, ...]:
        while math.prod(shape := tuple(self.choice(_LENGTHS) for _ in range(rank))) > _MOST_ELEMENTS // 4:
            pass
        return shape

    def axis(self, x: Value) -> int:
        return int(self.rng.integers(len(self.shape(x))))

    def draw(self, shape: Sequence[int], scale: float = 1.0) -> np.ndarray:
        feed = normal(*shape, scale=scale) if self.dtype.is_float else wide(*shape)
        return self.dtype.cast(feed.draw(self.rng, self.dtype))

    def input(self, shape: Sequence[int]) -> Value:
        declared = tuple(Extent() if self.rng.random() < 0.4 else dim for dim in shape)
        value = parameter(f"x{len(self.arrays)}", self.dtype, declared)
        self.arrays[value] = self.draw(shape)
        return value

    def weight(self, shape: Sequence[int], scale: float = 1.0) -> Value:
        return constant(self._name("weight"), self.draw(shape, scale), self.dtype)

    def partner(self, x: Value, values: Sequence[Value]) -> Value:
        """Return something that broadcasts against x: an earlier value, a new input or a constant."""
        alike = [value for value in values if self.shape(value) == self.shape(x)]
        shape = [dim if self.rng.random() < 0.6 else 1 for dim in self.shape(x)]
        return self.choice([lambda: self.choice(alike), lambda: self.input(shape), lambda: self.weight(shape)])()

    def layer(self, type_name: str, *operands: Any, **attributes: Any) -> Value:
        """Add a layer. Operands that are not values become i64 constants."""
        inputs = tuple(x if isinstance(x, Value) else constant(self._name("const"), x) for x in operands)
        return Value(Node(self._name(type_name.lower()), newest(type_name)(**attributes), inputs))

    def _name(self, stem: str) -> str:
        return f"{stem}_{self.rng.integers(1 << 32):08x}"


_Step = Callable[[_GraphBuilder, Value, Sequence[Value]], Value | None]


def _unary(*names: str) -> _Step:
    return lambda g, x, _: g.layer(g.choice(names), x)


def _binary(*names: str) -> _Step:
    return lambda g, x, values: g.layer(g.choice(names), x, g.partner(x, values))


def _reduction(*names: str) -> _Step:
    def step(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
        keeps = len(g.shape(x)) == 1 or bool(g.rng.random() < 0.7)
        reduced = g.layer(g.choice(names), x, [g.axis(x)], keep_dims=keeps)
        return g.layer("Subtract", x, reduced) if keeps and g.rng.random() < 0.5 else reduced

    return step


def _transpose(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    return g.layer("Transpose", x, g.rng.permutation(len(g.shape(x))))


def _reshape(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    rest, target = math.prod(g.shape(x)), []
    for _axis in range(g.rng.integers(1, 4)):
        target.append(g.choice([n for n in range(1, 33) if rest % n == 0]))
        rest //= target[-1]
    return g.layer("Reshape", x, g.rng.permutation([*target, -1]), special_zero=False)


def _slice(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    axis, step = g.axis(x), g.choice([1, 1, 2, -1])
    return g.layer("Slice", x, [g.rng.integers(g.shape(x)[axis])], [step * 2**31 // 4], [step], [axis])


def _concat(g: _GraphBuilder, x: Value, values: Sequence[Value]) -> Value:
    return g.layer("Concat", x, g.choice([v for v in values if g.shape(v) == g.shape(x)]), axis=g.axis(x))


def _pad(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    before, after = g.rng.integers(0, 2, (2, len(g.shape(x))))
    return g.layer("Pad", x, before, after, pad_mode=g.choice(["constant", "edge"]))


def _gather(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    axis = g.axis(x)
    return g.layer("Gather", x, g.rng.integers(-g.shape(x)[axis], g.shape(x)[axis], g.choice(_LENGTHS)), axis)


def _running_sum(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    return g.layer("CumSum", x, g.axis(x))


def _shift(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    count = constant(f"count_{g.rng.integers(1 << 32):08x}", g.rng.integers(g.dtype.bits), g.dtype)
    return g.layer(g.choice(["BitwiseLeftShift", "BitwiseRightShift"]), x, count)


def _select(g: _GraphBuilder, x: Value, values: Sequence[Value]) -> Value:
    other = g.partner(x, values)
    return g.layer("Select", g.layer(g.choice(["Less", "GreaterEqual"]), x, other), g.partner(x, values), other)


def _softmax(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    return g.layer("Softmax", x, axis=g.axis(x))


def _norm(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value:
    return g.layer("MVN", x, [g.axis(x)], normalize_variance=True, eps=0.1, eps_mode="inside_sqrt")


def _product(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value | None:
    shape = g.shape(x)
    if len(shape) < 2:
        return None
    if g.rng.random() < 0.3:
        return g.layer("Tanh", g.layer("MatMul", x, g.layer("Tanh", x), transpose_b=True))
    return g.layer("MatMul", x, g.weight([shape[-1], g.choice(_LENGTHS)], shape[-1] ** -0.5))


def _convolution(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value | None:
    if len(shape := g.shape(x)) != 4:
        return None
    size, groups = g.choice([1, 3]), g.choice([n for n in (1, 1, 2, shape[1]) if shape[1] % n == 0])
    filters = [groups, g.choice([1, 4, 19] if groups < 3 else [1]), shape[1] // groups, size, size]
    weight = g.weight(filters[groups == 1 :], math.prod(filters[2:]) ** -0.5)
    return g.layer("Convolution" if groups == 1 else "GroupConvolution", x, weight, **_window(g, size))


def _pool(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value | None:
    return g.layer("MaxPool", x, kernel=(3, 3), **_window(g, 3)) if len(g.shape(x)) == 4 else None


def _window(g: _GraphBuilder, size: int) -> dict[str, tuple[int, int]]:
    pads = (size // 2, size // 2)
    return {"strides": (g.choice([1, 2]), g.choice([1, 2])), "dilations": (1, 1), "pads_begin": pads, "pads_end": pads}


def _resize(g: _GraphBuilder, x: Value, _: Sequence[Value]) -> Value | None:
    if len(shape := g.shape(x)) != 4:
        return None
    mode = g.choice(["nearest", "linear_onnx"])
    return g.layer("Interpolate", x, [2 * shape[2], 2 * shape[3]], [2, 3], mode=mode, shape_calculation_mode="sizes")


_ANY_TYPE: list[_Step] = [
    *(_transpose, _reshape, _slice, _concat, _pad, _gather, _running_sum),
    *[_binary("Add", "Subtract", "Multiply", "Maximum", "Minimum")] * 3,
    _reduction("ReduceSum", "ReduceMax"),
]
_FLOAT: list[_Step] = [
    *(_softmax, _norm, _pool, _resize, _reduction("ReduceMean")),
    *[_unary("Relu", "Tanh", "Sigmoid", "Abs", "Negative", "Gelu"), _product, _convolution] * 3,
]
_INTEGER: list[_Step] = [
    _shift,
    _shift,
    _select,
    _unary("BitwiseNot"),
    _binary("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
]
