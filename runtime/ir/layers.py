"""The <layers> and <edges> of one graph: what feeds what, and in which order to build it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree.ElementTree import Element

from twinfer.runtime.errors import LimitError, ModelError, OperandError
from twinfer.runtime.ir.attributes import integer, required


class Source(NamedTuple):
    """A Source is one output of a layer, given by its position among that layer's outputs."""

    layer: Layer
    position: int


@dataclass(eq=False)
class Layer:
    element: Element
    id: int
    name: str
    type: str
    sources: dict[int, Source] = field(default_factory=dict)
    """This maps the id of each input port to the output that feeds it."""

    def __repr__(self) -> str:
        return f"layer {self.name!r} ({self.type})"

    def is_a(self, type_name: str) -> bool:
        return self.type.lower() == type_name.lower()

    @property
    def data(self) -> dict[str, str]:
        data = self.element.find("data")
        return {} if data is None else data.attrib

    def ports(self, side: str) -> list[Element]:
        group = self.element.find(side)
        return [] if group is None else group.findall("port")

    def positions(self, side: str) -> dict[int, int]:
        """Return the position of each port by its id. An edge names the id, while an op goes by the position."""
        with blame_layer(f"{self}, an {side} port"):
            ports = self.ports(side)
            found = {required(port.attrib, "id", integer): position for position, port in enumerate(ports)}
        if len(found) < len(ports):
            raise ModelError(f"{self}: two {side} ports have the same id")
        return found


@contextmanager
def blame_layer(culprit: object) -> Iterator[None]:
    """Put the name of the culprit before the message of any refusal that is raised inside."""
    try:
        yield
    except (OperandError, ModelError) as error:
        raise ModelError(f"{culprit}: {error}") from None
    except LimitError as error:
        raise LimitError(f"{culprit}: {error}") from None


def read_layers(graph: Element) -> dict[int, Layer]:
    """Return a graph's layers by id, in file order, each connected to its sources."""
    if graph.find("layers") is None:
        raise ModelError(f"<{graph.tag}> has no <layers>")
    layers: dict[int, Layer] = {}
    for element in graph.iterfind("layers/layer"):
        name = element.get("name", "")
        with blame_layer(f"layer {name!r}"):
            number, type_name = required(element.attrib, "id", integer), required(element.attrib, "type", str)
        layer = Layer(element, number, name or f"{type_name}_{number}", type_name)
        if layers.setdefault(number, layer) is not layer:
            raise ModelError(f"{layers[number]} and {layer} have the same id, {number}")
    _connect(layers, graph)
    return layers


def build_order(roots: list[Layer]) -> dict[Layer, list[Source]]:
    """Return the roots and all that they depend on, in topological order, each with its operands."""
    ordered: dict[Layer, list[Source]] = {}
    path: dict[Layer, tuple[list[Source], Iterator[Source]]] = {}

    def enter(layer: Layer) -> None:
        if layer in path:
            ring = list(path)[list(path).index(layer) :]
            raise ModelError(f"{layer} depends on itself, through a cycle of {len(ring)}: {ring[:5]}")
        operands = _list_operands(layer)
        path[layer] = operands, iter(operands)

    for root in roots:
        if root not in ordered:
            enter(root)
        while path:
            layer = next(reversed(path))
            operands, pending = path[layer]
            if source := next((source for source in pending if source.layer not in ordered), None):
                enter(source.layer)
            else:
                ordered[layer] = operands
                path.popitem()
    return ordered


def _connect(layers: dict[int, Layer], graph: Element) -> None:
    outputs: dict[Layer, dict[int, int]] = {}
    for edge in graph.iterfind("edges/edge"):
        with blame_layer("an edge"):
            start, start_port, end, end_port = (
                required(edge.attrib, name, integer) for name in ("from-layer", "from-port", "to-layer", "to-port")
            )
        producer, consumer = layers.get(start), layers.get(end)
        if producer is None or consumer is None:
            raise ModelError(
                f"an edge runs from {producer or f'layer id {start}'} to {consumer or f'layer id {end}'}, "
                f"but layer id {start if producer is None else end} does not exist"
            )
        if producer not in outputs:
            outputs[producer] = producer.positions("output")
        if start_port not in outputs[producer]:
            raise ModelError(
                f"an edge to {consumer} starts at port {start_port} of {producer}, which has no such output"
            )
        source = Source(producer, outputs[producer][start_port])
        if consumer.sources.setdefault(end_port, source) != source:
            raise ModelError(f"{consumer}: two edges end at its port {end_port}")


def _list_operands(layer: Layer) -> list[Source]:
    ports = layer.positions("input")
    if stray := layer.sources.keys() - ports.keys():
        raise ModelError(f"{layer}: an edge ends at port {min(stray)}, but the layer has no such input")
    if unfed := ports.keys() - layer.sources.keys():
        raise ModelError(f"{layer}: no edge leads to its input port {min(unfed)}")
    return [layer.sources[port] for port in ports]
