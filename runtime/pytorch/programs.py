"""Exports, loads and translates PyTorch programs."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.pytorch.assumptions import list_unchecked, require_general
from twinfer.runtime.pytorch.containers import register_stand_ins
from twinfer.runtime.pytorch.interpreter import Interpreter, Translation
from twinfer.runtime.pytorch.sizes import SYMBOLIC, is_fixed
from twinfer.runtime.pytorch.sources import Source
from twinfer.runtime.pytorch.tracer import Tracer


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """Load what `torch.export.save` wrote. That can run code, so the file must be trusted."""
    with Path(path).open("rb") as file:
        try:
            register_stand_ins(file)
            return torch.export.load(file)
        except Exception as error:
            cause = _summarise(error)
            raise ModelError(f"{path} is not a program that torch.export.save wrote, or is damaged: {cause}") from error


def export_module(module: Any, example_inputs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    """Export a module. Its examples are one tensor, a sequence of arguments, or a mapping of keyword arguments."""
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an exported program has its dynamic shapes already, so dynamic_shapes cannot apply")
        return module
    if not isinstance(module, torch.nn.Module):
        raise ModelError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    else:
        args, kwargs = tuple(example_inputs) if isinstance(example_inputs, Sequence) else (example_inputs,), {}
    # Export would take one tensor that is given twice for one input.
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise ModelError(f"torch.export cannot export {type(module).__name__}: {_summarise(error)}") from error


def write_program(program: ExportedProgram, xml: Path) -> Graph:
    if xml.suffix.lower() != ".xml":
        raise InputError(f"the model's file must end in .xml, which {xml} does not")
    graph = translate_program(program).graph
    xml.parent.mkdir(parents=True, exist_ok=True)
    write_model(graph, xml)
    return graph


def translate_program(program: ExportedProgram) -> Translation:
    """Translate a program. A buffer that it changes becomes a variable, and a change to an input stays inside it."""
    translation, changed = _translate(program, ())
    return _translate(program, changed)[0] if changed else translation


def translate_cut(
    program: ExportedProgram, nodes: Collection[Any], outputs: Sequence[Any] | None = None
) -> Translation:
    """Translate some nodes of a program's graph. The ports are named as the nodes that they stand for.

    Weights are constants, and whatever else the nodes read is an input. By default the outputs are the nodes that are
    read outside the cut.
    """
    inside, weights = set(nodes), _list_weights(program)
    ordered = [node for node in program.graph.nodes if node in inside and node.op != "placeholder"]
    if outputs is None:
        outputs = [node for node in ordered if any(user not in inside for user in node.users)]
    read = {source for node in ordered for source in node.all_input_nodes}.difference(ordered)
    tracer = _open_tracer(program)
    interpreter, values = Interpreter(tracer), {}

    def enter(name: str, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [enter(f"{name}.{n}", part) for n, part in enumerate(example)]
        return interpreter.add_input(name, example) if _varies(example) else example

    with tracer.tracing():
        for node in filter(read.__contains__, program.graph.nodes):
            if node.op == "get_attr":
                ordered.insert(0, node)
            elif node.name in weights:
                values[node] = _adopt(tracer, node, weights[node.name])
            else:
                values[node] = enter(node.name, node.meta.get("val"))
        interpreter.run(program.graph_module, ordered, values)
        named = dict(item for node in outputs for item in _name_parts(node.name, values[node]))
        return interpreter.finish(named, "cut")


def _translate(program: ExportedProgram, variables: Collection[str]) -> tuple[Translation, list[str]]:
    """Return the translation in which these weights are variables, and the weights that the program changes."""
    tracer, signature = _open_tracer(program), program.graph_signature
    interpreter, b, weights = Interpreter(tracer), tracer.builder, _list_weights(program)
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    values: dict[str, Any] = {}
    with tracer.tracing():
        for node in program.graph.find_nodes(op="placeholder"):
            example = node.meta.get("val")
            if node.name not in weights:
                values[node.name] = interpreter.add_input(node.name, example) if _varies(example) else example
                continue
            values[node.name] = weight = _adopt(tracer, node, weights[node.name])
            if node.name in variables:
                first = b.pack(weight)
                shape = (*weight.shape, *[2] * weight.is_complex())
                declared = {"variable_id": targets[node.name], "variable_type": first.dtype, "variable_shape": shape}
                values[node.name] = tracer.enter(b.layer("ReadValue", first, **declared), weight)
        results = list(
            zip(signature.output_specs, interpreter.call(program.graph_module, *values.values()), strict=True)
        )
        for spec, result in results:
            if spec.kind is OutputKind.BUFFER_MUTATION:
                next(values[name] for name in weights if targets[name] == spec.target).copy_(result)
        returned = [result for spec, result in results if spec.kind is OutputKind.USER_OUTPUT]
        outputs = name_outputs(program, returned, [name for name in values if name not in weights])
        sinks = [b.layers.make("Assign", b.pack(values[n]), variable_id=targets[n]) for n in variables]
        translation = interpreter.finish(outputs, "model", sinks)
    require_general(tracer)
    changed = {name for name, x in values.items() if isinstance(x, Tensor) and b.aliases[x].root.version}
    written = [spec.target for spec, _ in results if spec.kind is OutputKind.USER_INPUT_MUTATION]
    warnings = [
        f"the program changes its input {name!r}, but the model leaves the caller's tensor as it is"
        for name in sorted(changed.difference(weights).union(written))
    ]
    if unchecked := list_unchecked(program):
        warnings.append(f"the program is right only if {' and '.join(unchecked)}, which the model does not check")
    graph = replace(translation.graph, warnings=tuple(warnings))
    return replace(translation, graph=graph), [name for name in weights if name in changed]


def _open_tracer(program: ExportedProgram) -> Tracer:
    """Return a tracer that knows what the export knew of the program's sizes."""
    examples = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    environments = (
        x.node.shape_env if isinstance(x, SYMBOLIC) else x.fake_mode.shape_env
        for x in examples
        if isinstance(x, (*SYMBOLIC, FakeTensor))
    )
    return Tracer(FakeTensorMode(shape_env=next(filter(None, environments), None) or ShapeEnv()))


def _list_weights(program: ExportedProgram) -> dict[str, Any]:
    """Return the parameters, buffers and constants by the names of their placeholders."""
    stored = {**program.state_dict, **program.constants}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind is not InputKind.USER_INPUT]
    return {spec.arg.name: stored.get(spec.target) for spec in specs}


def _adopt(tracer: Tracer, node: Any, weight: Any) -> Tensor:
    tracer.builder.layers.source = Source(node.name, "weight")
    if not isinstance(weight, Tensor):
        raise tracer.builder.refuse("it is not a tensor")
    return tracer.adopt(weight)


def _varies(example: Any) -> bool:
    return isinstance(example, Tensor) or (isinstance(example, SYMBOLIC) and not is_fixed(example))


def _is_output(result: Any) -> bool:
    return isinstance(result, (Tensor, int, float, *SYMBOLIC))


def _name_parts(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, list | tuple):
        for n, part in enumerate(result):
            yield from _name_parts(f"{name}.{n}", part)
    elif _is_output(result):
        yield name, result


def name_outputs(program: ExportedProgram, results: Sequence[Any], inputs: Collection[str]) -> dict[str, Any]:
    """Name outputs by their keys if the program returns a mapping, and otherwise by their positions."""
    tree = program.call_spec.out_spec
    kept = [result for result in results if _is_output(result)]
    if not kept:
        raise ModelError("the program returns no tensor")
    is_mapping = tree is not None and isinstance(tree.type, type) and issubclass(tree.type, Mapping)
    keys = tree.context if is_mapping and isinstance(tree.context, list) else []
    if len(keys) == len(kept) == tree.num_leaves and all(isinstance(k, str) and k and k not in inputs for k in keys):
        return dict(zip(keys, kept, strict=True))
    stem = "output"
    while any(name.startswith(stem) for name in inputs):
        stem = f"_{stem}"
    return {stem: kept[0]} if len(kept) == 1 else {f"{stem}_{n}": result for n, result in enumerate(kept)}


def _summarise(error: Exception) -> str:
    return "\n".join(str(error).strip().split("\n\n")[0].splitlines()[:6]) or type(error).__name__
