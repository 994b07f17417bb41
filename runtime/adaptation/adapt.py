"""Applies a model's serving options to its graph: new names, layouts, preprocessing, shapes and batch sizes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from twinfer.runtime.adaptation.layouts import Conversion, Layout
from twinfer.runtime.adaptation.options import GraphOptions
from twinfer.runtime.adaptation.preprocessing import InputPipeline, parse_colours, parse_types
from twinfer.runtime.adaptation.relaxation import relax_fixed_sizes
from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Parameter
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import DeclaredShape, Extent, Graph, Node, Port, Value

_DIMENSION = re.compile(r"([0-9]{1,15})(?:(?::|\.\.)([0-9]{1,15}))?")


def adapt(graph: Graph, options: GraphOptions) -> Graph:
    """Return the graph as its callers are to see it, or raise a ModelError that names the option at fault."""
    inputs, outputs = _rename(graph.inputs, options.input_names), _rename(graph.outputs, options.output_names)
    graph = replace(graph, inputs=inputs, outputs=outputs)
    batch = _parse_batch(options)
    if not (options.shape or options.layout or options.preprocesses or batch is not None):
        return graph
    if options.preprocesses and len(inputs) != 1:
        raise ModelError(
            "options 'mean', 'scale', 'color_format' and 'precision' need a model with one input, "
            f"but this one has {len(inputs)}"
        )
    shapes = _by_port(options.shape, "shape", inputs, inputs)
    layouts = _by_port(options.layout, "layout", inputs, (*inputs, *outputs))
    pipelines = [_input_pipeline(port, layouts.get(port), options) for port in inputs]
    before = [pipeline.sent_shape(_parameter(pipeline.port).shape) for pipeline in pipelines]
    after = [_parse_shape(shapes.get(port), shape) for port, shape in zip(inputs, before, strict=True)]
    if batch is not None:
        after = _set_batch(pipelines, after, batch, bool(options.max_batch_size))
    graph = _connect(relax_fixed_sizes(graph) if after != before else graph, pipelines, after)
    return _convert_outputs(graph, [layouts.get(port) for port in outputs])


def check_notation(options: GraphOptions) -> None:
    """Raise a ModelError for an option that is written in a way that could suit no model."""
    _parse_batch(options)
    parse_colours(options.color_format)
    parse_types(options.precision)
    for text in _texts(options.shape):
        _parse_shape(text, None)
    for text in _texts(options.layout):
        try:
            _parse_layouts(text)
        except ModelError as error:
            raise ModelError(f"option 'layout' cannot be read: {error}") from None


def _texts(option: str | Mapping[str, str] | None) -> list[str]:
    return [text for text in (option.values() if isinstance(option, Mapping) else [option]) if text]


def _parameter(port: Port) -> Parameter:
    return cast(Parameter, port.value.node.op)


def _rename(ports: Sequence[Port], names: Mapping[str, str]) -> tuple[Port, ...]:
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
    """Return an option's text for each of the `ports` that it names. One text alone is for the inputs."""
    if not option:
        return {}
    if not isinstance(option, str):
        return {_find(ports, name, f"option {key!r}"): text for name, text in option.items()}
    if len(inputs) > 1 and option != "auto":
        raise ModelError(f"option {key!r} must be a map by name, as the model has {len(inputs)} inputs")
    return dict.fromkeys(inputs, option)


def _input_pipeline(port: Port, layout: str | None, options: GraphOptions) -> InputPipeline:
    parameter = _parameter(port)
    rank = None if parameter.shape is None else len(parameter.shape)
    if not layout:
        stated = Layout.stated(parameter.layout)
        return InputPipeline.of(port, stated, stated, rank, options)
    with _blaming_layout(port):
        sent, taken = _parse_layouts(layout)
        Conversion.between(sent, taken, rank)
    return InputPipeline.of(port, sent, taken, rank, options)


def _parse_layouts(text: str) -> tuple[Layout, Layout]:
    """Return the caller's layout and the model's. One alone says which axis is which, and moves nothing."""
    callers, _, models = text.partition(":")
    return Layout.parse(callers.strip() or models), Layout.parse(models.strip() or callers)


@contextmanager
def _blaming_layout(port: Port) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"option 'layout' does not suit {port.name!r}: {error}") from None


def _set_batch(
    pipelines: Sequence[InputPipeline], shapes: Sequence[DeclaredShape], batch: int | Extent, leading: bool
) -> list[DeclaredShape]:
    """Return the shapes with this batch size, on the first axis of each or else on the N of each layout with one."""
    changed, found = [], False
    for pipeline, shape in zip(pipelines, shapes, strict=True):
        if shape is None or (leading and not shape):
            raise ModelError(f"input {pipeline.port.name!r} has no batch dimension for the batch size to set")
        axis = 0 if leading else pipeline.layout.find("N", len(shape))
        changed.append(shape if axis is None else (*shape[:axis], batch, *shape[axis + 1 :]))
        found |= axis is not None
    if pipelines and not found:
        raise ModelError("option 'batch_size' is set, but no input has a batch dimension, an N in its layout")
    return list(changed)


def _connect(graph: Graph, pipelines: Sequence[InputPipeline], shapes: Sequence[DeclaredShape]) -> Graph:
    """Put the pipelines, fed with these shapes, in the place of the graph's inputs."""
    entries: list[Port] = []
    fed: dict[Node, Value] = {}
    for port, pipeline, shape in zip(graph.inputs, pipelines, shapes, strict=True):
        ports, fed[port.value.node] = pipeline.build(shape)
        entries += ports

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        return [fed[node]] if node in fed else replace(node, inputs=inputs, hints=()).outputs

    return replace(graph.rewritten(rule), inputs=tuple(entries))


def _convert_outputs(graph: Graph, layouts: Sequence[str | None]) -> Graph:
    if not any(layouts):
        return graph
    inferred, outputs = infer(graph), list(graph.outputs)
    for position, (port, layout) in enumerate(zip(graph.outputs, layouts, strict=True)):
        if layout:
            shape = inferred.shape(port.value)
            with _blaming_layout(port):
                wanted, given = _parse_layouts(layout)
                if shape is not None and given != wanted:
                    given = Layout(given.expand(len(shape)))
                conversion = Conversion.between(given, wanted, wanted.rank or given.rank)
            outputs[position] = replace(port, value=conversion.apply(port.value, f"{port.value.node.name}/layout"))
    return replace(graph, outputs=tuple(outputs))


def _parse_shape(text: str | None, declared: DeclaredShape) -> DeclaredShape:
    if not text:
        return declared
    if text == "auto":
        return None if declared is None else (Extent(),) * len(declared)
    inner = text.strip().strip("()[]").strip().removesuffix(",")
    return tuple(_parse_dimension(part, "shape") for part in inner.split(",")) if inner else ()


def _parse_batch(options: GraphOptions) -> int | Extent | None:
    if options.max_batch_size:
        return Extent(0, options.max_batch_size)
    if options.shape or options.batch_size in (None, 0, "0", ""):
        return None
    return _parse_dimension(str(options.batch_size), "batch_size")


def _parse_dimension(text: str, key: str) -> int | Extent:
    if text.strip() in ("-1", "?", "auto"):
        return Extent()
    match = _DIMENSION.fullmatch(text.strip())
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ModelError(f"option {key!r} holds {text!r}; a dimension is a size, -1, or a range such as 16:64")
    return Extent(int(match[1]), int(match[2])) if match[2] else int(match[1])
