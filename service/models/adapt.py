"""Applies a model's options to its graph: new names, layouts, shapes and batch sizes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from twinfer.runtime.boundary import Parameter, constant, parameter
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.registry import versions_of
from twinfer.service.models.options import NameMapping, Options

_DIMENSION = re.compile(r"([0-9]{1,15})(?:(?::|\.\.)([0-9]{1,15}))?")


def adapt(graph: Graph, options: Options, mapping: NameMapping) -> Graph:
    graph = replace(
        graph, inputs=_renamed(graph.inputs, mapping.inputs), outputs=_renamed(graph.outputs, mapping.outputs)
    )
    if not (options.shape or options.layout or options.max_batch_size or options.batch_size is not None):
        return graph
    shapes = _by_port(options.shape, "shape", graph.inputs, graph.inputs)
    layouts = _by_port(options.layout, "layout", graph.inputs, (*graph.inputs, *graph.outputs))
    entries, fed = [], {}
    for port in graph.inputs:
        entry, fed[port.value.node] = _entry(port, shapes.get(port), layouts.get(port), options)
        entries.append(replace(port, value=entry))

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        return [fed[node]] if node in fed else replace(node, inputs=inputs, hints=()).outputs

    outputs = (rebuilt := graph.rewritten(rule)).outputs
    exits = [_exit(new, layouts.get(old)) for old, new in zip(graph.outputs, outputs, strict=True)]
    return replace(rebuilt, inputs=tuple(entries), outputs=tuple(exits))


def _renamed(ports: Sequence[Port], names: Mapping[str, str]) -> tuple[Port, ...]:
    new = {_find(ports, old, "mapping_config.json"): name for old, name in names.items()}
    renamed = tuple(
        replace(port, name=new[port], aliases=(port.name, *port.aliases)) if port in new else port for port in ports
    )
    if len({port.name for port in renamed}) < len(ports):
        raise ModelError("mapping_config.json gives one name to two tensors")
    return renamed


def _find(ports: Sequence[Port], name: str, source: str) -> Port:
    named = [port for port in ports if port.name == name] or [port for port in ports if name in port.aliases]
    if not named:
        raise ModelError(f"{source} names {name!r}, but the model has only {[port.name for port in ports]}")
    return named[0]


def _by_port(
    option: str | Mapping[str, str] | None, key: str, inputs: Sequence[Port], ports: Sequence[Port]
) -> dict[Port, str]:
    if not option:
        return {}
    if not isinstance(option, str):
        return {_find(ports, name, f"option {key!r}"): text for name, text in option.items()}
    if len(inputs) > 1 and option != "auto":
        raise ModelError(f"option {key!r} must be a map by name, as the model has {len(inputs)} inputs")
    return dict.fromkeys(inputs, option)


def _entry(port: Port, shape_text: str | None, layout: str | None, options: Options) -> tuple[Value, Value]:
    """The parameter that callers feed, and the value that takes the old one's place. Shapes are the caller's."""
    shape = cast(Parameter, port.value.node.op).shape
    theirs, ours = _layouts(layout, port)
    if theirs != ours and shape is not None:
        if len(shape) != len(ours):
            raise ModelError(f"option 'layout' is {layout!r}, but input {port.name!r} has rank {len(shape)}")
        shape = tuple(shape[ours.index(axis)] for axis in theirs)
    if shape_text:
        shape = _shape(shape_text, shape)
    batch = _batch(options)
    if batch is not None:
        if not shape:
            raise ModelError(f"input {port.name!r} has no batch dimension for the batch size to set")
        axis = 0 if options.max_batch_size else max(theirs.replace("...", "").find("N"), 0)
        shape = (*shape[:axis], batch, *shape[axis + 1 :])
    entry = parameter(port.value.node.name, port.value.dtype, shape)
    return entry, _transposed(entry, theirs, ours)


def _exit(port: Port, layout: str | None) -> Port:
    theirs, ours = _layouts(layout, port)
    return replace(port, value=_transposed(port.value, ours, theirs))


def _layouts(text: str | None, port: Port) -> tuple[str, str]:
    """The caller's and the model's. One alone says which axis is which, and moves nothing."""
    theirs, _, ours = (text or "").upper().replace(" ", "").partition(":")
    if ours and ours != theirs and not (theirs.isalpha() and sorted(set(theirs)) == sorted(theirs) == sorted(ours)):
        raise ModelError(f"option 'layout' is {text!r} for {port.name!r}; expected two orders such as NHWC:NCHW")
    return theirs, ours or theirs


def _transposed(value: Value, source: str, target: str) -> Value:
    if source == target:
        return value
    name = f"{value.node.name}/layout"
    order = constant(f"{name}/order", [source.index(axis) for axis in target])
    return Value(Node(name, versions_of("Transpose")[1](), (value, order)))


def _shape(text: str, declared: DeclaredShape) -> DeclaredShape:
    if text == "auto":
        return None if declared is None else (Extent(),) * len(declared)
    inner = text.strip().strip("()[]").strip().removesuffix(",")
    return tuple(_dimension(part, "shape") for part in inner.split(",")) if inner else ()


def _batch(options: Options) -> int | Extent | None:
    if options.max_batch_size:
        return Extent(0, options.max_batch_size)
    if options.shape or options.batch_size in (None, 0, "0"):
        return None
    return _dimension(str(options.batch_size), "batch_size")


def _dimension(text: str, key: str) -> int | Extent:
    if text.strip() in ("-1", "?", "auto"):
        return Extent()
    match = _DIMENSION.fullmatch(text.strip())
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ModelError(f"option {key!r} holds {text!r}; a dimension is a size, -1, or a range such as 16:64")
    return Extent(int(match[1]), int(match[2])) if match[2] else int(match[1])
