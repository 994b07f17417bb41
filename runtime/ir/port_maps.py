"""The XML of If, Loop and TensorIterator: their bodies, and the maps from the op's ports to a body's layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.graph import Graph, Node
from twinfer.runtime.ir.attributes import integer, required
from twinfer.runtime.op import Op
from twinfer.runtime.ops.control.bodies import Body
from twinfer.runtime.ops.control.conditional import Branch, If
from twinfer.runtime.ops.control.loops import BodyInput, BodyOutput, Iteration, Loop, Span
from twinfer.runtime.shapes import require


class Numbered(NamedTuple):
    """This pairs a graph with the ids that its file gives to its Parameters and its Results."""

    graph: Graph
    input_ids: list[int]
    output_ids: list[int]

    def result(self, attributes: Mapping[str, str], name: str) -> int:
        """Return the position of the Result that an attribute names."""
        number = required(attributes, name, integer)
        require(number in self.output_ids, f"{name}={number} is not a Result of its body")
        return self.output_ids.index(number)


ReadBody = Callable[[Element, Mapping[int, DType]], Numbered]
"""A ReadBody function reads a body, given the types of its Parameters by id."""
WriteBody = Callable[[Graph, Element], Numbered]


def read_bodies(definition: type[Op], layer: Element, dtypes: Sequence[DType], read: ReadBody) -> dict[str, Any]:
    """Return the fields of a control flow op that lie outside its <data>."""
    if issubclass(definition, If):
        return {f"{side}_branch": _read_branch(_Map(layer, f"{side}_", dtypes, read)) for side in ("then", "else")}
    if issubclass(definition, Iteration):
        return _read_iteration(layer, _Map(layer, "", dtypes, read), is_loop=definition is Loop)
    return {}


def write_bodies(node: Node, layer: Element, write: WriteBody) -> None:
    op = node.op
    if isinstance(op, If):
        for side, branch in (("then", op.then_branch), ("else", op.else_branch)):
            # OpenVINO wants a Result of its own for each output of an If.
            results = tuple(branch.body.graph.outputs[result] for result in branch.results)
            body = write(replace(branch.body.graph, outputs=results), SubElement(layer, f"{side}_body"))
            inputs, outputs = [*map(BodyInput, branch.operands)], [*map(BodyOutput, range(len(results)))]
            _write_map(SubElement(layer, f"{side}_port_map"), body, inputs, outputs, len(node.inputs))
    elif isinstance(op, Iteration):
        port_map, back_edges = SubElement(layer, "port_map"), SubElement(layer, "back_edges")
        body = write(op.body.graph, SubElement(layer, "body"))
        _write_map(port_map, body, op.inputs, op.outputs, len(node.inputs))
        if op.condition is not None:
            _add_entry(port_map, "output", -1, body.output_ids[op.condition]).set("purpose", "execution_condition")
        for number, entry in zip(body.input_ids, op.inputs, strict=True):
            if entry.carried is not None:
                ends = {"from-layer": str(body.output_ids[entry.carried]), "to-layer": str(number)}
                SubElement(back_edges, "edge", ends)


class _Map:
    """This holds a body and its port map.

    A Parameter takes the type of the operand that it is given, as in OpenVINO.
    """

    def __init__(self, layer: Element, prefix: str, dtypes: Sequence[DType], read: ReadBody) -> None:
        self.element = _find_child(layer, f"{prefix}port_map")
        self.inputs: dict[int, Element] = {}
        """These entries of the port map each give an operand to a Parameter, and are keyed by the Parameter's id."""
        for entry in self.element.findall("input"):
            if (operand := _read_port(entry)) >= 0:
                require(operand < len(dtypes), f"its port map takes input {operand}, but it has {len(dtypes)} inputs")
                number = required(entry.attrib, "internal_layer_id", integer)
                require(self.inputs.setdefault(number, entry) is entry, f"its port map feeds layer id {number} twice")
        self.body = read(
            _find_child(layer, f"{prefix}body"), {n: dtypes[_read_port(e)] for n, e in self.inputs.items()}
        )
        self.check_parameters(self.inputs, "its port map")

    def check_parameters(self, numbers: Mapping[int, Any], source: str) -> None:
        if stray := numbers.keys() - set(self.body.input_ids):
            raise OperandError(f"{source} feeds layer id {min(stray)}, which is not a Parameter of its body")

    def input(self, position: int) -> Element:
        entry = self.inputs.get(self.body.input_ids[position])
        if entry is None:
            raise OperandError(f"its port map gives nothing to {self.body.graph.inputs[position].value.node}")
        return entry

    def outputs(self) -> list[BodyOutput]:
        """Return the op's outputs in order.

        Some files number them by port id and others from 0, so only order counts.
        """
        entries = sorted((entry for entry in self.element.findall("output") if _read_port(entry) >= 0), key=_read_port)
        require(len(set(map(_read_port, entries))) == len(entries), "its port map fills one output twice")
        return [BodyOutput(self.body.result(entry.attrib, "internal_layer_id"), _read_span(entry)) for entry in entries]

    def special(self, side: str, purpose: str) -> Element | None:
        return self.element.find(f"{side}[@purpose='{purpose}']")


def _find_child(layer: Element, tag: str) -> Element:
    if (child := layer.find(tag)) is None:
        raise OperandError(f"it has no <{tag}>")
    return child


def _read_port(entry: Element) -> int:
    return required(entry.attrib, "external_port_id", integer)


def _read_span(entry: Element) -> Span | None:
    if "axis" not in entry.attrib:
        return None
    names = [field.name for field in fields(Span) if field.name in entry.attrib]
    return Span(**{name: required(entry.attrib, name, integer) for name in names})


def _read_branch(found: _Map) -> Branch:
    operands = tuple(_read_port(found.input(position)) for position in range(len(found.body.input_ids)))
    return Branch(Body(found.body.graph), operands, tuple(entry.result for entry in found.outputs()))


def _read_iteration(layer: Element, found: _Map, is_loop: bool) -> dict[str, Any]:
    body = found.body
    carried = {
        required(edge.attrib, "to-layer", integer): body.result(edge.attrib, "from-layer")
        for edge in layer.iterfind("back_edges/edge")
    }
    found.check_parameters(carried, "a back edge")
    counter = found.special("input", "current_iteration") if is_loop else None
    counter_id = None if counter is None else required(counter.attrib, "internal_layer_id", integer)
    condition = found.special("output", "execution_condition") if is_loop else None

    def body_input(position: int, number: int) -> BodyInput:
        if number == counter_id:
            return BodyInput(None)
        entry = found.input(position)
        return BodyInput(_read_port(entry), _read_span(entry), carried.get(number))

    return {
        "body": Body(body.graph),
        "inputs": tuple(body_input(position, number) for position, number in enumerate(body.input_ids)),
        "outputs": tuple(found.outputs()),
        "condition": None if condition is None else body.result(condition.attrib, "internal_layer_id"),
    }


def _write_map(
    port_map: Element, body: Numbered, inputs: Sequence[BodyInput], outputs: Sequence[BodyOutput], first_port: int
) -> None:
    for number, entry in zip(body.input_ids, inputs, strict=True):
        if entry.operand is None:
            _add_entry(port_map, "input", -1, number).set("purpose", "current_iteration")
        else:
            _add_entry(port_map, "input", entry.operand, number, entry.span)
    for port, output in enumerate(outputs, first_port):
        _add_entry(port_map, "output", port, body.output_ids[output.result], output.span)


def _add_entry(port_map: Element, side: str, port: int, number: int, span: Span | None = None) -> Element:
    values = {"external_port_id": port, "internal_layer_id": number, **(asdict(span) if span else {})}
    return SubElement(port_map, side, {name: str(value) for name, value in values.items()})
