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
        """A complex value enters and leaves as pairs, unless the whole program has it as an input or an output."""
        members = [node for node in self._graph.nodes if _find_operator(node).name in names]
        inside, writes = set(members), any(map(mutates, members))
        graph, attributes = torch.fx.Graph(), dict[str, Any]()
        inputs: list[torch.Tensor] = []
        outputs: list[torch.fx.Node] = []
        paired: list[torch.fx.Node] = []
        copied: dict[torch.fx.Node, Any] = {}
        for reader, producer in ((node, other) for node in members for other in node.all_input_nodes):
            if producer in inside or producer in copied:
                continue
            value = copied[producer] = self._reads[reader, producer]
            if isinstance(value, torch.Tensor):
                value = to_tensor(alter(to_array(value)), value.dtype)
            if isinstance(value, torch.Tensor) and (producer in self._varying or self._is_written_to(producer)):
                copied[producer] = graph.placeholder(f"x{len(inputs)}")
                if value.is_complex() and producer.op != "placeholder":
                    value = torch.view_as_real(value)
                    paired.append(producer)
                inputs.append(value)
            elif isinstance(value, torch.Tensor | torch.nn.Module):
                copied[producer] = graph.get_attr(name := f"w{len(attributes)}")
                attributes[name] = value
        for producer in paired:
            copied[producer] = graph.call_function(torch.ops.aten.view_as_complex.default, (copied[producer],))
        for producer in [n for n in copied if writes and self._is_written_to(n) and n.op != "placeholder"]:
            copied[producer] = graph.call_function(torch.ops.aten.clone.default, (copied[producer],))
            outputs.append(producer)
        for node in members:
            copied[node] = graph.node_copy(node, copied.__getitem__)
            copied[node].meta = {}
            is_wanted = mutates(node) or any(user not in inside and _is_live(user) for user in node.users)
            if is_wanted and node in self._results:
                outputs.append(node)
        for node in outputs:
            if self._results[node][0].is_complex() and all(user.op != "output" for user in node.users):
                plain = copied[node]
                if self._results[node][0].is_conj():
                    plain = graph.call_function(torch.ops.aten.resolve_conj.default, (plain,))
                copied[node] = graph.call_function(torch.ops.aten.view_as_real.default, (plain,))
        graph.output(tuple(copied[node] for node in outputs))
        return torch.fx.GraphModule(attributes, graph), inputs

    def _is_written_to(self, node: torch.fx.Node) -> bool:
        return node in self._results and self._results[node][0]._version != self._results[node][1]


def mutates(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_live(node: torch.fx.Node) -> bool:
    return bool(node.users) or node.op == "output" or mutates(node)


def is_operator(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem and _is_live(node)


def _find_operator(node: torch.fx.Node) -> torch.fx.Node:
    """Return the node itself, or the operator of whose several results it picks one."""
    return _find_operator(node.all_input_nodes[0]) if node.target is operator.getitem else node
