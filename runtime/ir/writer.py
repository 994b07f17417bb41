"""Writes a graph as an IR of version 11."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, Parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ir import attributes, opsets, rt_info
from twinfer.runtime.ir.names import join_names
from twinfer.runtime.ir.port_maps import Numbered, write_bodies
from twinfer.runtime.ir.weights import WeightsWriter

_PRECISIONS = {DType.f16: "FP16", DType.f32: "FP32", DType.f64: "FP64", DType.boolean: "BOOL", DType.u1: "BIN"}


def write_model(graph: Graph, xml: Path) -> None:
    """Write the XML, and the bin beside it.

    Both are written under other names first: the graph's constants may be mapped from the very bin
    that is being replaced, and a failure must leave the old model whole.
    """
    weights = xml.with_suffix(".bin")
    drafts = {path: path.with_name(f".{path.name}.partial") for path in (weights, xml)}
    net = Element("net", name=graph.name, version="11")
    try:
        with drafts[weights].open("wb") as file:
            _GraphWriter(graph, WeightsWriter(file)).write(net)
        rt_info.write_metadata(net, graph.metadata)
        indent(net, "\t")
        ElementTree(net).write(drafts[xml], encoding="utf-8", xml_declaration=True)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


class _GraphWriter:
    """This writer numbers the layers in the order of `graph.nodes`, which begins with the inputs. Results follow."""

    def __init__(self, graph: Graph, weights: WeightsWriter) -> None:
        self._graph, self._weights = graph, weights
        self._inferred = infer(graph)
        self._ids = {node: number for number, node in enumerate(graph.nodes)}
        self._layers, self._edges = Element("layers"), Element("edges")
        self._names: dict[Value, list[str]] = {}
        for port in graph.outputs:
            self._names.setdefault(port.value, []).extend(_names(port))
        self._names.update((port.value, _names(port)) for port in graph.inputs)

    def write(self, parent: Element) -> Numbered:
        for node in self._graph.nodes:
            self._write_node(node)
        for port in self._graph.outputs:
            layer = self._add_layer(f"{port.name}/sink_port_0", "Result", "opset1")
            layer.set("output_names", join_names(_names(port)))
            self._write_inputs(layer, [port.value])
        parent.extend([self._layers, self._edges])
        input_ids = [self._ids[port.value.node] for port in self._graph.inputs]
        return Numbered(self._graph, input_ids, list(range(len(self._ids), len(self._layers))))

    def _add_layer(self, name: str, type_name: str, opset: str) -> Element:
        return SubElement(self._layers, "layer", id=str(len(self._layers)), name=name, type=type_name, version=opset)

    def _write_node(self, node: Node) -> None:
        op = node.op
        layer = self._add_layer(node.name, *opsets.spelling(type(op), op.version))
        data = self._weights.add(op) if isinstance(op, Constant) else attributes.write_attributes(op)
        layout = data.pop("layout", None) if isinstance(op, Parameter) else None
        if data:
            SubElement(layer, "data", data)
        if node.precise:
            rt_info.add_mark(layer, "precise")
        if _decompresses(node):
            rt_info.add_mark(layer, "decompression")
        if node.inputs:
            self._write_inputs(layer, node.inputs)
        outputs = SubElement(layer, "output")
        for value in node.outputs:
            port = self._add_port(outputs, len(node.inputs) + value.port, value)
            if value in self._names:
                port.set("names", join_names(self._names[value]))
            if layout:
                rt_info.add_mark(port, "layout", layout=layout)
        write_bodies(node, layer, lambda body, parent: _GraphWriter(body, self._weights).write(parent))

    def _write_inputs(self, layer: Element, values: Iterable[Value]) -> None:
        group = SubElement(layer, "input")
        for position, value in enumerate(values):
            self._add_port(group, position, value)
            ends = {
                "from-layer": self._ids[value.node],
                "from-port": len(value.node.inputs) + value.port,
                "to-layer": layer.get("id"),
                "to-port": position,
            }
            SubElement(self._edges, "edge", {name: str(end) for name, end in ends.items()})

    def _add_port(self, group: Element, number: int, value: Value) -> Element:
        port = SubElement(
            group, "port", id=str(number), precision=_PRECISIONS.get(value.dtype, value.dtype.name.upper())
        )
        for dim in self._inferred.declared(value) or ():
            SubElement(port, "dim").text = "-1" if isinstance(dim, Extent) else str(dim)
        return port


def _names(port: Port) -> list[str]:
    return [port.name, *port.aliases]


def _decompresses(node: Node) -> bool:
    """Tell whether a layer widens weights that were saved as halves. OpenVINO fuses differently without the mark."""
    if node.op.type_name != "Convert" or node.dtypes != (DType.f32,):
        return False
    return isinstance(node.inputs[0].node.op, Constant) and node.inputs[0].dtype in (DType.f16, DType.bf16)
