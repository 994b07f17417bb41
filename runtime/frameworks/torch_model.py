"""An exported program in eager PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from twinfer.runtime.analysis.signature import Signature, TensorSpec
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks.base import Alter, Operator, Outline, Recording, SourceModel
from twinfer.runtime.frameworks.torch_cuts import TorchRecording, is_operator, mutates
from twinfer.runtime.graph import Extent
from twinfer.runtime.machine import State
from twinfer.runtime.pytorch.elements import get_element_type, to_array, to_tensor
from twinfer.runtime.pytorch.programs import load_program, name_outputs
from twinfer.runtime.pytorch.sources import Source

_UNINITIALISED = ("aten.empty", "aten.new_empty")
"""These operators' results are set to zero, so that runs repeat."""

Watch = Callable[[torch.fx.Node, dict[torch.fx.Node, Any]], Any]
"""It is shown a node, and the values so far."""


class TorchModel(SourceModel):
    def __init__(self, path: Path) -> None:
        self._program = program = load_program(path)
        nodes = {node.name: node for node in program.graph.nodes}
        signature = program.graph_signature
        user_inputs = [spec.arg for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
        self._inputs = [nodes[arg.name] for arg in user_inputs if not isinstance(arg, ConstantArgument)]
        returned = zip(signature.output_specs, program.graph.output_node().args[0], strict=True)
        self._outputs = {
            position: result
            for position, (spec, result) in enumerate(returned)
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(result, torch.fx.Node | int | float)
        }
        has_writes = any(map(mutates, program.graph.nodes)) or signature.buffers_to_mutate
        stored = {**program.state_dict, **program.constants}
        kinds = (InputKind.BUFFER, InputKind.CONSTANT_TENSOR) if has_writes else ()
        self._buffers = {spec.target: stored[spec.target] for spec in signature.input_specs if spec.kind in kinds}
        """The program may write to these, so each call has copies."""
        inputs = tuple(self._describe(node.name, node.meta["val"]) for node in self._inputs)
        results = [y.meta["val"] if isinstance(y, torch.fx.Node) else y for y in self._outputs.values()]
        named = name_outputs(program, results, [arg.name for arg in user_inputs])
        outputs = tuple(map(self._describe, named, named.values()))
        operators = tuple(
            Operator(node.name, source.operator, (node.name,), source.line)
            for node in program.graph.nodes
            if is_operator(node) and (source := Source.of(node))
        )
        given = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
        examples = [x for x, arg in zip(given, user_inputs, strict=False) if not isinstance(arg, ConstantArgument)]
        has_examples = len(given) == len(user_inputs) and not any(getattr(x, "is_meta", False) for x in examples)
        self.outline = Outline(
            Signature(inputs, outputs), operators, (*map(_copy_out, examples),) if has_examples else ()
        )

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None) -> list[np.ndarray]:
        return self._interpret(inputs, state=state)

    def run_altered(self, inputs: Sequence[np.ndarray], alter: Alter) -> list[np.ndarray]:
        def alter_results(node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> None:
            read = {x.untyped_storage().data_ptr() for x in _list_tensors([values[n] for n in node.all_input_nodes])}
            for result in _list_tensors(values[node]) if node.op == "call_function" else ():
                if mutates(node) or result.untyped_storage().data_ptr() not in read:
                    result.copy_(to_tensor(alter(to_array(result)), result.dtype))

        return self._interpret([*map(alter, inputs)], after=alter_results)

    def record(self, inputs: Sequence[np.ndarray]) -> Recording:
        recording = TorchRecording(self._program.graph, self._inputs)
        self._interpret(inputs, recording.note_reads, recording.note_result)
        return recording

    def print_graph(self) -> str:
        return "\n".join(line.partition(";")[0] for line in self._program.graph_module.code.strip().splitlines())

    def _describe(self, name: str, value: Any) -> TensorSpec:
        if not isinstance(value, torch.Tensor):
            return TensorSpec(name, _find_number_type(value), ())
        dims = [size if isinstance(size, int) else self._bound(size) for size in value.shape]
        dtype = get_element_type(value.dtype)
        return TensorSpec(name, dtype, (*dims, 2) if value.is_complex() else tuple(dims))

    def _bound(self, size: torch.SymInt) -> Extent:
        """Return a symbolic size's range. Export assumes 2 or more where it was told nothing, and still takes less."""
        if (bounds := self._program.range_constraints.get(size.node.expr)) is None:
            return Extent()
        low, high = (int(end) if end.is_Integer and abs(end) < 2**62 else None for end in (bounds.lower, bounds.upper))
        return Extent(low if low and low > 2 else 0, high)

    def _interpret(
        self,
        inputs: Sequence[np.ndarray],
        before: Watch | None = None,
        after: Watch | None = None,
        state: State | None = None,
    ) -> list[np.ndarray]:
        written = {target: buffer.clone() for target, buffer in (state or self._buffers).items()}
        interpreter = _Interpreter(self._program.graph_module, before, after)
        try:
            with torch.no_grad():
                results = interpreter.run(*self._list_arguments(inputs, written), enable_io_processing=False)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise InputError(f"PyTorch refuses the inputs: {str(error).strip().partition(chr(10))[0]}") from None
        if state is not None:
            specs = zip(self._program.graph_signature.output_specs, results, strict=True)
            state.update(written | {spec.target: y for spec, y in specs if spec.kind is OutputKind.BUFFER_MUTATION})
        return [_copy_out(results[position]) for position in self._outputs]

    def _list_arguments(self, inputs: Sequence[np.ndarray], buffers: State) -> Iterator[Any]:
        """Yield a value for each placeholder."""
        given = iter(zip(inputs, self._inputs, strict=True))
        stored = {**self._program.state_dict, **self._program.constants, **buffers}
        for spec in self._program.graph_signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                yield spec.arg.value
            elif spec.kind is InputKind.USER_INPUT:
                array, node = next(given)
                like = node.meta["val"]
                yield to_tensor(array.copy(), like.dtype) if isinstance(like, torch.Tensor) else array.item()
            elif spec.kind is InputKind.TOKEN:
                yield torch.empty(0)
            else:
                yield stored[spec.target]


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, before: Watch | None, after: Watch | None) -> None:
        super().__init__(module)
        self._before, self._after = before, after

    def run_node(self, node: torch.fx.Node) -> Any:
        if self._before:
            self._before(node, self.env)
        result = self.env[node] = super().run_node(node)
        if str(node.target).startswith(_UNINITIALISED):
            result.zero_()
        if self._after:
            self._after(node, self.env)
        return result


def _find_number_type(number: Any) -> DType:
    if isinstance(number, bool | torch.SymBool):
        return DType.boolean
    return DType.f64 if isinstance(number, float | torch.SymFloat) else DType.i64


def _copy_out(value: Any) -> np.ndarray:
    return to_array(value).copy() if isinstance(value, torch.Tensor) else _find_number_type(value).cast(value)


def _list_tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]
