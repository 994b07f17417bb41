"""An ONNX model on ONNX Runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from twinfer.runtime.analysis.signature import Signature, TensorSpec
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, ModelError, UnsupportedError
from twinfer.runtime.frameworks.base import Alter, Operator, Outline, SourceModel
from twinfer.runtime.frameworks.onnx_cuts import OnnxRecording
from twinfer.runtime.frameworks.onnx_file import check_external_data, name_nodes, read_onnx
from twinfer.runtime.graph import Extent
from twinfer.runtime.machine import State


class OnnxModel(SourceModel):
    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        self._proto = read_onnx(path)
        check_external_data(self._proto, path)
        graph = self._proto.graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = tuple(_describe(value, "input") for value in graph.input if value.name not in constants)
        outputs = tuple(_describe(value, "output") for value in graph.output)
        operators = (
            Operator(name, f"{node.domain}.{node.op_type}".lstrip("."), tuple(filter(None, node.output)))
            for name, node in name_nodes(graph).items()
            if node.op_type != "Constant"
        )
        self.outline = Outline(Signature(inputs, outputs), tuple(operators))

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None) -> list[np.ndarray]:
        return _run(self._session, self._name_inputs(inputs))

    def run_altered(self, inputs: Sequence[np.ndarray], alter: Alter) -> list[np.ndarray]:
        recording = self.record([*map(alter, inputs)])
        for operator in self.outline.operators:
            cut, feeds = recording.make_cut([operator.name])
            if cut.graph.output:
                outputs = _run(_open_session(cut, self._folder), feeds)
                recording.values.update(zip((y.name for y in cut.graph.output), map(alter, outputs), strict=True))
        return [recording.values[spec.name] for spec in self.outline.signature.outputs]

    def run_independently(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        from onnx.reference import ReferenceEvaluator

        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it lacks operators, and fails in many ways
            outputs = ReferenceEvaluator(self._proto).run(None, _as_text(self._name_inputs(inputs)))
            return [_as_bytes(np.asarray(output)) for output in outputs]
        return None

    def record(self, inputs: Sequence[np.ndarray]) -> OnnxRecording:
        exposed = onnx.ModelProto()
        exposed.CopyFrom(self._proto)
        listed = {value.name for value in exposed.graph.output}
        results = (name for operator in self.outline.operators for name in operator.results)
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name not in listed)
        feeds = self._name_inputs(inputs)
        outputs = _run(_open_session(exposed, self._folder), feeds)
        return OnnxRecording(
            self._proto,
            self._folder,
            feeds,
            feeds | dict(zip((y.name for y in exposed.graph.output), outputs, strict=True)),
        )

    def print_graph(self) -> str:
        return "\n".join(line[:200] for line in onnx.printer.to_text(self._proto).splitlines())

    @cached_property
    def _session(self) -> Any:
        return _open_session(self._proto, self._folder)

    def _name_inputs(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {spec.name: array for spec, array in zip(self.outline.signature.inputs, inputs, strict=True)}


def _describe(value: Any, side: str) -> TensorSpec:
    if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
        raise ModelError(f"{side} {value.name!r} is a {kind.removesuffix('_type')}, and IR has only tensors")
    tensor = value.type.tensor_type
    try:
        dtype = DType.of(np.empty(0, helper.tensor_dtype_to_np_dtype(tensor.elem_type)))
    except (KeyError, ValueError, InputError):
        if side == "input" or tensor.elem_type:
            raise ModelError(f"{side} {value.name!r} has ONNX type {tensor.elem_type}, which IR lacks") from None
        dtype = DType.f32  # an output need not state its type
    dims = (dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else Extent() for dim in tensor.shape.dim)
    return TensorSpec(value.name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def _open_session(model: Any, folder: Path) -> Any:
    """Have ONNX Runtime compute each operator as it is written, since its fusions change the arithmetic."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base class of their own
        raise UnsupportedError(f"ONNX Runtime does not load the model: {error}") from None


def _run(session: Any, feeds: dict[str, np.ndarray]) -> list[Any]:
    try:
        outputs = session.run(None, _as_text(feeds))
    except Exception as error:
        raise InputError(f"ONNX Runtime refuses the inputs: {error}") from None
    return [_as_bytes(output) if isinstance(output, np.ndarray) else output for output in outputs]


def _as_text(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    decode = np.vectorize(bytes.decode, [object])
    return {name: decode(array) if array.dtype.hasobject else array for name, array in feeds.items()}


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.vectorize(str.encode, [object])(array) if array.dtype.kind in "OU" else array
