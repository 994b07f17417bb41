"""Reads an IR of version 10 or 11. Types are checked here, and shapes by `analysis.shape_inference`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from xml.etree.ElementTree import Element

from twinfer.runtime import limits
from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import LimitError, ModelError
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Value
from twinfer.runtime.ir import attributes, document, opsets, rt_info
from twinfer.runtime.ir.layers import Layer, Source, blame_layer, build_order, read_layers
from twinfer.runtime.ir.means import subtract_means
from twinfer.runtime.ir.names import Claim, settle, split_names
from twinfer.runtime.ir.port_maps import Numbered, read_bodies
from twinfer.runtime.ir.weights import Weights
from twinfer.runtime.op import Op
from twinfer.runtime.shapes import require

_MOST_UNLISTED_OUTPUTS = 16
"""Files leave out the ports of unused outputs, but a short layer must not stand for a huge number of them."""


def read_model(xml: Path, weights: Path | None = None) -> Graph:
    """Read the graph in an XML file. Its constants are mapped from the bin, which by default lies beside it."""
    net = document.parse(xml)
    is_v10 = _read_version(net) == 10
    metadata = rt_info.read_metadata(net)
    reader = _Reader(Weights(xml, weights, rt_info.release(metadata)), is_v10)
    graph = replace(reader.read(net).graph, name=net.get("name") or "model", metadata=metadata)
    if not graph.outputs:
        raise ModelError("the model has no Result layer, so it has no output")
    for block in net.findall("pre-process")[:1]:
        graph = subtract_means(graph, block, reader.weights)
    return replace(graph, warnings=reader.weights.list_warnings(net))


def _read_version(net: Element) -> int:
    if net.tag.lower() != "net":
        raise ModelError(f"the XML is not an OpenVINO IR: its root is <{net.tag}>, not <net>")
    with blame_layer("<net>"):
        version = attributes.required(net.attrib, "version", attributes.integer)
    if version not in (10, 11):
        advice = "; convert the original model again with a current OpenVINO" if version < 10 else ""
        raise ModelError(f"IR version {version} is not supported, only 10 and 11 are{advice}")
    return version


@dataclass(frozen=True)
class _Reader:
    weights: Weights
    is_v10: bool
    depth: int = 0
    given: Mapping[int, DType] = field(default_factory=dict)
    """In a body, this maps the layer id of each Parameter to the type that it is given."""

    def read(self, element: Element) -> Numbered:
        layers = read_layers(element).values()
        parameters, results, sinks = (
            [layer for layer in layers if layer.is_a(kind)] for kind in ("Parameter", "Result", "Assign")
        )
        order = build_order([*parameters, *results, *sinks])
        _require_supported(order)
        nodes: dict[Layer, Node] = {}
        for layer, sources in order.items():
            if not layer.is_a("Result"):
                nodes[layer] = self._read_node(layer, tuple(_find_value(nodes, source, layer) for source in sources))
        graph = Graph(
            settle([self._name_input(layer, nodes[layer]) for layer in parameters]),
            settle([self._name_output(layer, order[layer], nodes) for layer in results]),
            tuple(nodes[layer] for layer in sinks),
        )
        return Numbered(graph, [layer.id for layer in parameters], [layer.id for layer in results])

    def _read_body(self, element: Element, given: Mapping[int, DType]) -> Numbered:
        if self.depth >= limits.BODY_NESTING:
            raise LimitError(f"bodies are nested deeper than the limit of {limits.BODY_NESTING} levels")
        return replace(self, depth=self.depth + 1, given=given).read(element)

    def _read_node(self, layer: Layer, inputs: tuple[Value, ...]) -> Node:
        with blame_layer(layer):
            op = self._read_op(layer, [value.dtype for value in inputs])
        precise = not self.is_v10 and rt_info.is_precise(layer.element)
        node = Node(layer.name, op, inputs, precise, tuple(map(_read_hint, layer.ports("output"))))
        count = len(node.dtypes)
        if count > len(node.hints) + _MOST_UNLISTED_OUTPUTS:
            raise ModelError(f"{layer}: its attributes call for {count} outputs, but it has {len(node.hints)} ports")
        return node if len(node.hints) == count else replace(node, hints=(node.hints + (None,) * count)[:count])

    def _read_op(self, layer: Layer, dtypes: list[DType]) -> Op:
        definition, version = _resolve(layer)
        if definition is Constant:
            return self.weights.constant(layer.data)
        if definition is Parameter:
            return self._read_parameter(layer)
        values = definition.list_file_defaults(version, len(dtypes))
        values |= attributes.read_attributes(definition, layer.data)
        values |= read_bodies(definition, layer.element, dtypes, self._read_body)
        if any(attribute.name == "output_count" for attribute in fields(definition)):
            values["output_count"] = len(layer.ports("output"))
        if any(attribute.name == "scalar_inputs" for attribute in fields(definition)):
            values["scalar_inputs"] = tuple(port.find("dim") is None for port in layer.ports("input"))
        return definition(version=version, **values)

    def _read_parameter(self, layer: Layer) -> Parameter:
        dtype = self.given.get(layer.id) or attributes.required(layer.data, "element_type", attributes.element_type)
        shape = attributes.required(layer.data, "shape", attributes.declared_shape)
        limits.check_shape([dim.low if isinstance(dim, Extent) else dim for dim in shape or ()])
        ports = [] if self.is_v10 else layer.ports("output")
        return Parameter(element_type=dtype, shape=shape, layout=rt_info.layout(ports[0]) if ports else None)

    def _name_input(self, layer: Layer, node: Node) -> Claim:
        names = [name for port in layer.ports("output")[:1] for name in split_names(port.get("names", ""))]
        return Claim(Value(node), [*names, layer.name] if self.is_v10 else names, layer.name)

    def _name_output(self, result: Layer, sources: list[Source], nodes: dict[Layer, Node]) -> Claim:
        with blame_layer(result):
            require(len(sources) == 1, f"takes 1 input, not {len(sources)}")
        producer, position = sources[0]
        value = _find_value(nodes, sources[0], result)
        by_layer = f"{producer.name}.{position}" if len(value.node.dtypes) > 1 else producer.name
        names = split_names(producer.ports("output")[position].get("names", ""))
        if self.is_v10:
            return Claim(value, [*names, by_layer], by_layer)
        return Claim(value, split_names(result.element.get("output_names", "")) or names, by_layer)


def _require_supported(layers: Iterable[Layer]) -> None:
    """Refuse an unsupported layer before its inputs are read: an extension's constants may mean nothing without it."""
    for layer in layers:
        if not layer.is_a("Result"):
            with blame_layer(layer):
                _resolve(layer)


def _resolve(layer: Layer) -> tuple[type[Op], int]:
    return opsets.resolve(layer.type, attributes.required(layer.element.attrib, "version", str))


def _find_value(nodes: dict[Layer, Node], source: Source, consumer: Layer) -> Value:
    node = nodes.get(source.layer)
    if node is None or source.position >= len(node.dtypes):
        raise ModelError(f"{consumer} reads output {source.position} of {source.layer}, which gives no such output")
    return Value(node, source.position)


def _read_hint(port: Element) -> DeclaredShape:
    """Return the shape that a port states, or None: a port without dimensions may be a scalar or of unknown rank."""
    texts = [(dim.text or "").strip() for dim in port.findall("dim")]
    if not 0 < len(texts) <= limits.RANK:
        return None
    return tuple(int(text) if text.isdecimal() and len(text) < 19 else Extent() for text in texts)
