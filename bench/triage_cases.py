"""Seeded graphs, each with one planted fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from building import layer
from twinfer_fickle import Quirk
from twinfer_planted import Plant

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.diff.noise import varying
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Port, Value
from twinfer.runtime.probe.random_graphs import random_case

Rng = np.random.Generator
ROWS, WIDTH = 6, 16
_FLOAT_DAMAGES = ("zeros", "channel", "element", "scale", "nan", "layout", "saturate", "unwritten")
_INTEGER_DAMAGES = ("zeros", "channel", "layout", "saturate", "unwritten")


@dataclass
class Planted:
    graph: Graph
    inputs: list[np.ndarray]
    plant: Plant | Quirk | None
    """With None, the device is healthy."""
    device: str = "PLANTED"
    steps: int | None = None
    """The model has state, and takes this many generated steps in place of `inputs`."""
    repeat: int = 1
    first_step: int | None = None
    """The outputs first differ at this step."""
    sensitive: tuple[str, ...] = ()
    """Honest rounding ruins the model because of the first of these layers. The others feed it or read it."""


class Network:
    """A long residual network, with side branches that are added into it."""

    def __init__(self, rng: Rng) -> None:
        self.rng, self.feeds = rng, dict[Value, np.ndarray]()
        self.x = self.input(rng.standard_normal((ROWS, WIDTH)), DType.f32)

    def input(self, values: np.ndarray, dtype: DType, dynamic: tuple[int, ...] = ()) -> Value:
        shape = tuple(Extent() if axis in dynamic else size for axis, size in enumerate(values.shape))
        self.feeds[value := parameter(f"in{len(self.feeds)}", dtype, shape)] = dtype.cast(values)
        return value

    def weight(self, *shape: int) -> Value:
        return constant("weight", self.rng.standard_normal(shape) / shape[0] ** 0.5, DType.f32)

    def blocks(self) -> None:
        for _ in range(self.rng.integers(5, 25)):
            y = layer("Add", layer("MatMul", self.x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))
            y = layer("Add", self.x, layer("Tanh", y))
            self.x = layer("MVN", y, [1], normalize_variance=True, eps=1e-5, eps_mode="inside_sqrt")

    def embed(self, integers: Value) -> None:
        rows = layer("FloorMod", integers, constant("rows", 97, integers.dtype))
        self.join(layer("Gather", self.weight(97, WIDTH), layer("Convert", rows, destination_type=DType.i64), 0))

    def join(self, value: Value) -> None:
        self.x = layer("Add", self.x, value)

    def finish(self) -> tuple[Graph, list[np.ndarray]]:
        graph = Graph(tuple(Port(x.node.name, x) for x in self.feeds), (Port("y", self.x),))
        return graph, list(self.feeds.values())


def _shape_of(net: Network) -> Plant:
    shape = layer("ShapeOf", net.input(np.ones((3, 5)), DType.f32, (0, 1)), output_type=DType.i64, name="culprit")
    net.embed(layer("ReduceProd", shape, [0]))
    return Plant(shape.node.name, "zeros")


def _shift(net: Network) -> Plant:
    dtype = [DType.i16, DType.u16, DType.u64][net.rng.integers(3)]
    x = net.input(net.rng.integers(0, dtype.limits[1], ROWS, dtype.numpy), dtype)
    net.embed(layer("BitwiseLeftShift", x, constant("bits", 5, dtype), name="culprit"))
    return Plant("culprit", "narrow" if dtype is DType.u64 else "float_shift")


def _fused_resize(net: Network) -> Plant:
    image = net.input(net.rng.standard_normal((1, 3, 4, 4)), DType.f32, (0, 2, 3))
    window = {"strides": (1, 1), "dilations": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1)}
    y = layer("Convolution", image, net.weight(ROWS, 3, 3, 3), name="convolution", **window)
    y = layer("Interpolate", y, [8, 8], [2, 3], mode="nearest", shape_calculation_mode="sizes", name="resize")
    y = layer("Add", y, net.input(net.rng.standard_normal((1, ROWS, 8, 8)), DType.f32, (0, 2, 3)), name="culprit")
    net.join(layer("MatMul", layer("Reshape", y, [ROWS, 64], special_zero=False), net.weight(64, WIDTH)))
    return Plant("culprit", "operand_layout", ("resize", "convolution"), dynamic_only=True)


def _empty(net: Network) -> Plant:
    none = layer("Gather", net.x, net.input(np.zeros(0), DType.i32), 0, name="culprit")
    crashes = net.rng.random() < 0.5
    total = layer("ReduceSum", layer("Unsqueeze", none, [0]), [0, 1], name="total")
    net.join(total)
    return Plant("culprit", "crash") if crashes else Plant("total", "unwritten")


def _complex(net: Network) -> Plant:
    pairs = net.input(net.rng.standard_normal((3, ROWS, WIDTH, 2)), DType.f32)
    one = layer("Squeeze", layer("Slice", pairs, [1], [2], [1], [0]), [0], name="culprit")
    net.join(layer("ReduceL2", one, [-1]))
    return Plant("culprit", str(net.rng.choice(["gain_pair", "lose_pair"])))


def _buried(motif: Callable[[Network], Plant]) -> Callable[[Rng], Planted]:
    def make(rng: Rng) -> Planted:
        net = Network(rng)
        net.blocks()
        plant = motif(net)
        net.blocks()
        return Planted(*net.finish(), plant)

    return make


def anywhere(graph: Graph, inputs: list[np.ndarray], rng: Rng, fused: bool) -> Planted | None:
    """A fault in a random layer that carries data, if there is one. If `fused`, it needs the layer before too."""
    live = varying(graph)
    layers = [node for node in graph.nodes if node in live and node.inputs and node.dtypes[0].is_number]
    pairs = [(node, value.node) for node in layers for value in node.inputs if value.node.inputs and value.node in live]
    if not (pairs if fused else layers):
        return None
    node, before = pairs[rng.integers(len(pairs))] if fused else (layers[rng.integers(len(layers))], None)
    damage = str(rng.choice(_FLOAT_DAMAGES if node.dtypes[0].is_float else _INTEGER_DAMAGES))
    return Planted(graph, inputs, Plant(node.name, damage, (before.name,) if before else ()))


def _random(fused: bool) -> Callable[[Rng], Planted | None]:
    def make(rng: Rng) -> Planted | None:
        graph, inputs = random_case(int(rng.integers(1 << 30)), layers=40)
        return anywhere(replace(graph, outputs=graph.outputs[:1]), inputs, rng, fused)

    return make


FAMILIES: dict[str, tuple[int, Callable[[Rng], Planted | None]]] = {
    "i64 ShapeOf gives zeros": (8, _buried(_shape_of)),
    "shift as floats, or narrowed": (8, _buried(_shift)),
    "fused operand in the wrong layout": (8, _buried(_fused_resize)),
    "empty tensor: crash, or unwritten memory": (8, _buried(_empty)),
    "complex pair gained or lost": (8, _buried(_complex)),
    "random graph, one layer": (40, _random(fused=False)),
    "random graph, fusion only": (20, _random(fused=True)),
}
"""Each with its number of faults."""
