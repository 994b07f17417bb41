"""Cuts of an exported program, each of which is exported as a program of its own."""

from __future__ import annotations

import operator
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twinfer.runtime.frameworks.base import Alter, Recording
from twinfer.runtime.pytorch.elements import to_array, to_tensor

_READS_SHAPE = ("aten.sym_size", "aten.sym_numel", "aten.sym_stride")


class TorchRecording(Recording):
    """An operator may write to a tensor in place, so a value is kept as each of its readers found it."""

    def __init__(self, graph: torch.fx.Graph, inputs: Collection[torch.fx.Node]) -> None:
        self._graph = graph
        self._has_writes = any(map(mutates, graph.nodes))
        self._reads: dict[tuple[torch.fx.Node, torch.fx.Node], Any] = {}
        """The keys are the reader and the producer."""
        self._copies: dict[tuple[torch.fx.Node, int], torch.Tensor] = {}
        self._results: dict[torch.fx.Node, tuple[torch.Tensor, int]] = {}
        """Each tensor is here with the count of writes to it when it was made."""
        self._varying = set(inputs)

    def note_reads(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> None:
        for producer in node.all_input_nodes:
            value = values[producer]
            if self._has_writes and isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                if (key := (producer, value._version)) not in self._copies:
                    self._copies[key] = value.clone()
                value = self._copies[key]
            self._reads[node, producer] = value
            is_varying = producer in self._varying or self._is_written_to(producer)
            if is_varying and not str(node.target).startswith(_READS_SHAPE):
                self._varying.add(node)

    def note_result(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> None:
        if isinstance(result := values[node], torch.Tensor):
            self._results[node] = result, result._version

    def write_cut(
        self, operators: Collection[str], path: Path, is_dynamic: bool = False, disguise: Alter | None = None
    ) -> list[np.ndarray]:
        module, inputs = self._build(set(operators), disguise or (lambda array: array))
        shapes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in inputs] if is_dynamic else None
        program = torch.export.export(module, tuple(x.clone() for x in inputs), dynamic_shapes=shapes, strict=False)
        for part in program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it names folders and quotes code
        torch.export.save(program, path)
        return [*map(to_array, inputs)]

    def _build(self, names: set[str], alter: Alter) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
        members = [node for node in self._graph.nodes if _find_operator(node).name in names]
        inside, writes, cut = set(members), any(map(mutates, members)), _CutBuilder()
        outputs = []
        for reader, producer in ((node, other) for node in members for other in node.all_input_nodes):
            if producer in inside or producer in cut.values:
                continue
            if not isinstance(value := self._reads[reader, producer], torch.Tensor):
                cut.add_constant(producer, value)
                continue
            value = to_tensor(alter(to_array(value)), value.dtype)
            is_written_to = self._is_written_to(producer)
            (cut.add_input if producer in self._varying or is_written_to else cut.add_constant)(producer, value)
            if writes and is_written_to and producer.op != "placeholder":  # it was no input in the whole program
                cut.apply(producer, torch.ops.aten.clone.default)
                outputs.append(producer)
        for node in members:
            cut.copy(node)
        outputs += [node for node in members if any(user not in inside and _is_live(user) for user in node.users)]
        tensors = [node for node in outputs if node in self._results] or [*filter(mutates, members)]
        return cut.finish({node: self._results[node][0] for node in tensors if node in self._results}), cut.inputs

    def _is_written_to(self, node: torch.fx.Node) -> bool:
        return node in self._results and self._results[node][0]._version != self._results[node][1]


class _CutBuilder:
    """A complex value enters and leaves as pairs, unless the whole program has it as an input or an output."""

    def __init__(self) -> None:
        self._graph = torch.fx.Graph()
        self._attributes: dict[str, Any] = {}
        self.inputs: list[torch.Tensor] = []
        self.values: dict[torch.fx.Node, Any] = {}
        """These stand in the cut for the whole program's nodes."""

    def add_input(self, node: torch.fx.Node, value: torch.Tensor) -> None:
        self.values[node] = self._graph.placeholder(f"x{len(self.inputs)}")
        is_paired = value.is_complex() and node.op != "placeholder"
        self.inputs.append(torch.view_as_real(value) if is_paired else value)
        if is_paired:
            self.apply(node, torch.ops.aten.view_as_complex.default)

    def add_constant(self, node: torch.fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor | torch.nn.Module):
            self._attributes[name := f"w{len(self._attributes)}"] = value
            value = self._graph.get_attr(name)
        self.values[node] = value

    def apply(self, node: torch.fx.Node, function: Any) -> None:
        self.values[node] = self._graph.call_function(function, (self.values[node],))

    def copy(self, node: torch.fx.Node) -> None:
        self.values[node] = self._graph.node_copy(node, self.values.__getitem__)
        self.values[node].meta = {}

    def finish(self, outputs: dict[torch.fx.Node, torch.Tensor]) -> torch.fx.GraphModule:
        for node, value in outputs.items():
            if value.is_complex() and all(user.op != "output" for user in node.users):
                if value.is_conj():
                    self.apply(node, torch.ops.aten.resolve_conj.default)
                self.apply(node, torch.ops.aten.view_as_real.default)
        self._graph.output(tuple(self.values[node] for node in outputs))
        return torch.fx.GraphModule(self._attributes, self._graph)


def mutates(node: torch.fx.Node) -> bool:
    """Tell whether a node writes to a tensor in place, itself or in a body such as that of `torch.no_grad`."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable
    attributes = (other.target for other in node.all_input_nodes if other.op == "get_attr")
    bodies = (getattr(node.graph.owning_module, name, None) for name in attributes)
    return any(mutates(n) for body in bodies if isinstance(body, torch.fx.GraphModule) for n in body.graph.nodes)


def _is_live(node: torch.fx.Node) -> bool:
    return bool(node.users) or node.op == "output" or mutates(node)


def is_operator(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem and _is_live(node)


def _find_operator(node: torch.fx.Node) -> torch.fx.Node:
    """Return the node itself, or the operator of whose several results it picks one."""
    return _find_operator(node.all_input_nodes[0]) if node.target is operator.getitem else node
