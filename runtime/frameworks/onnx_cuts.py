"""Cuts of an ONNX model, each of which is a model of its own."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinfer.runtime.frameworks.base import Alter, Recording
from twinfer.runtime.frameworks.onnx_file import list_reads, name_nodes, walk_messages

_READS_SHAPE = ("Shape", "Size")
_INITIALISERS_APART = 4
"""Before this IR version, every initialiser had to be an input too."""


class OnnxRecording(Recording):
    def __init__(self, model: onnx.ModelProto, folder: Path, inputs: Collection[str], values: dict[str, Any]) -> None:
        self._model, self._folder = model, folder
        self._nodes = name_nodes(model.graph)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.values = values
        self._producers = {result: name for name, node in self._nodes.items() for result in node.output}
        self._varying = set(inputs)
        for node in self._nodes.values():
            if node.op_type not in _READS_SHAPE and self._varying.intersection(list_reads(node)):
                self._varying.update(node.output)

    def write_cut(
        self, operators: Collection[str], path: Path, is_dynamic: bool = False, disguise: Alter | None = None
    ) -> list[np.ndarray]:
        cut, feeds = self.make_cut(operators, is_dynamic)
        for tensor in walk_messages(cut, onnx.TensorProto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                onnx.external_data_helper.load_external_data_for_tensor(tensor, str(self._folder))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
            if disguise:
                tensor.CopyFrom(numpy_helper.from_array(disguise(numpy_helper.to_array(tensor)), tensor.name))
        if disguise:
            _forget_names(cut)
        is_large = sum(len(tensor.raw_data) for tensor in cut.graph.initializer) > onnx.checker.MAXIMUM_PROTOBUF // 2
        onnx.save_model(cut, path, save_as_external_data=is_large, location=f"{path.name}.data")
        return [disguise(array) if disguise else array for array in feeds.values()]

    def make_cut(self, operators: Collection[str], is_dynamic: bool = False) -> tuple[Any, dict[str, np.ndarray]]:
        """Return the cut, whose weights may still be external, and its inputs by name."""
        model, chosen = self._model, self._close_over(operators)
        nodes = [node for name, node in self._nodes.items() if name in chosen]
        made = {result: None for node in nodes for result in node.output if result}
        read = dict.fromkeys(value for node in nodes for value in list_reads(node))
        wanted = {value for name, node in self._nodes.items() if name not in chosen for value in list_reads(node)}
        wanted.update(value.name for value in model.graph.output)
        feeds = {value: self.values[value] for value in read if value not in made and value in self._varying}
        constants = [
            self._constants.get(value) or numpy_helper.from_array(self.values[value], value)
            for value in read
            if value not in made and value not in feeds and (value in self._constants or value in self.values)
        ]
        results = [y for y in made if y in wanted and isinstance(self.values.get(y), np.ndarray)]
        graph = helper.make_graph(
            nodes,
            "cut",
            [self._declare(value, is_dynamic) for value in feeds],
            [self._declare(value, is_dynamic) for value in results],
            constants,
            sparse_initializer=[tensor for tensor in model.graph.sparse_initializer if tensor.values.name in read],
        )
        version = max(model.ir_version, _INITIALISERS_APART)
        imports, functions = model.opset_import, model.functions
        return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=version), feeds

    def _close_over(self, operators: Collection[str]) -> set[str]:
        """Add the nodes whose results cannot be fed: Constants, and those that make a sequence or an optional."""
        chosen, pending = set(operators), list(operators)
        while pending:
            for value in list_reads(self._nodes[pending.pop()]):
                producer = self._producers.get(value)
                if producer and producer not in chosen and not isinstance(self.values.get(value), np.ndarray):
                    chosen.add(producer)
                    pending.append(producer)
        return chosen

    def _declare(self, name: str, is_dynamic: bool) -> Any:
        array = self.values[name]
        shape = array.shape
        if is_dynamic:
            known = self._inferred_shapes.get(name, ())
            shape = known if len(known) == array.ndim else (None,) * array.ndim
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    @cached_property
    def _inferred_shapes(self) -> dict[str, tuple[int | None, ...]]:
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        return {
            value.name: tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim)
            for value in (*graph.output, *graph.value_info, *graph.input)
        }


def _forget_names(model: Any) -> None:
    names: dict[str, str] = {"": ""}

    def rename(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    for kind in (onnx.ValueInfoProto, onnx.TensorProto, onnx.GraphProto, onnx.NodeProto):
        for message in walk_messages(model.graph, kind):
            message.name = rename(message.name)
            message.ClearField("doc_string")
            message.ClearField("metadata_props")
            if kind is onnx.NodeProto:
                message.input[:] = map(rename, list(message.input))
                message.output[:] = map(rename, list(message.output))
