"""An execution context: what one call at a time needs, beside the compiled model that all contexts share."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from twinfer.kernels.backend import BackendError, MissingFeatureError, Stream
from twinfer.runtime.deadline import WatchedDeadline, poll_deadline
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeviceError, InputError, NoRoomError, UnsupportedError
from twinfer.runtime.executor.memory import Resident, Scratch
from twinfer.runtime.executor.model import CompiledModel
from twinfer.runtime.executor.program import KernelTime, UncompilableError
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.interpreter import blame_layer, copy_array, run_reference
from twinfer.runtime.machine import State
from twinfer.runtime.op import Held, Op, as_list
from twinfer.runtime.ops.control.state import list_held


class ExecutionContext:
    """It owns scratch memory and a stream. A call brings its own state and its own deadline."""

    def __init__(self, model: CompiledModel, stream: Stream) -> None:
        self.model = model
        self.stream = stream
        self.scratch = Scratch(model.backend, stream)

    def run(
        self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None
    ) -> tuple[list[np.ndarray], int]:
        """Return the outputs, which the caller owns, and how many layers fell back to the reference.

        A call that fails may leave `state` half changed.
        """
        with WatchedDeadline(deadline), TranslatedErrors():
            return self._run_call(inputs, state, None)

    def profile(self, inputs: Sequence[np.ndarray], state: State | None = None) -> list[KernelTime]:
        times: list[KernelTime] = []
        with TranslatedErrors():
            self._run_call(inputs, state, times)
        return times

    def run_graph(
        self,
        graph: Graph,
        inputs: Sequence[np.ndarray | Resident],
        state: State | None = None,
        times: list[KernelTime] | None = None,
    ) -> tuple[list[np.ndarray], int]:
        """Run a graph that shares the model's weights, under the watched deadline."""
        machine = _NativeMachine(self, {} if state is None else state, times)
        if state is None:
            return machine.run(graph, inputs), len(machine.fallbacks)
        # A sequence may move between contexts, so its old tensors must outlive this stream's work on them.
        previous = list(state.values())
        try:
            return machine.run(graph, inputs), len(machine.fallbacks)
        finally:
            self.stream.synchronise()
            del previous
            lent = [array for array in inputs if isinstance(array, np.ndarray)]
            for held in list_held(state):
                if isinstance(held, Resident) and held.stream is self.stream:
                    held.detach(lent)
                    held.stream = self.model.backend.loading_stream

    def call_graph(
        self, graph: Graph, inputs: Sequence[np.ndarray | Resident], times: list[KernelTime] | None = None
    ) -> tuple[list[Held], int]:
        """Start a graph that has no variables, and leave its outputs on the device. Reading one waits for them all."""
        machine = _NativeMachine(self, {}, times)
        return machine.start(graph, inputs), len(machine.fallbacks)

    def _run_call(
        self, inputs: Sequence[np.ndarray], state: State | None, times: list[KernelTime] | None
    ) -> tuple[list[np.ndarray], int]:
        cache = self.model.cache
        if cache and (past := cache.find_past(inputs, state or {})):
            rows, tokens = past
            trial = cache.omit_from(state or {})
            # The graph as it was written decides whether these shapes are wrong, or only unlike a usual cache's.
            with contextlib.suppress(InputError), cache.pool.extend(rows, tokens, self.stream) as longer:
                outcome = self.run_graph(cache.graph, [*inputs, *cache.list_inputs(longer, tokens)], trial, times)
                if state is not None:
                    state.update(trial)
                    cache.store(longer, state)
                return outcome
        return self.run_graph(self.model.graph, inputs, state, times)


@dataclass
class _NativeMachine:
    """One call in progress."""

    context: ExecutionContext
    state: State
    times: list[KernelTime] | None = None
    fallbacks: set[Node] = field(default_factory=set)
    fresh: set[Held] = field(default_factory=set)
    """Nothing else can have kept these results of the latest program, so the caller may have them uncopied."""

    def run(self, graph: Graph, given: Sequence[np.ndarray | Resident]) -> list[np.ndarray]:
        outputs = []
        for result in self.start(graph, given):
            outputs.append(result.array() if result in self.fresh else copy_array(result.array()))
            self.fresh.discard(result)
        return outputs

    def start(self, graph: Graph, given: Sequence[np.ndarray | Resident]) -> list[Held]:
        ports = zip(graph.inputs, given, strict=True)
        return self.call(
            graph, *[x if isinstance(x, Resident) else self.hold(x, port.value.dtype) for port, x in ports]
        )

    def hold(self, array: np.ndarray, dtype: DType) -> Resident:
        poll_deadline()
        values = dtype.cast(array)
        return Resident(self.context.model.backend, self.context.stream, dtype, values.shape, values)

    def apply(self, op: Op, *inputs: Held, fixed: Sequence[int] = ()) -> list[Held]:
        operands = tuple((held.dtype, held.shape if n in fixed else None) for n, held in enumerate(inputs))
        return self.call(self.context.model.wrap_op(op, operands), *inputs)

    def call(self, graph: Graph, *inputs: Held) -> list[Held]:
        poll_deadline()
        compiled = self.context.model.compile_graph(graph)
        order = compiled.order
        values = dict(zip(order.inputs, inputs, strict=True))

        def fetch(value: Value) -> Held:
            return values[value] if value in values else compiled.hold_constant(value)

        position = 0
        while position < len(order.nodes):
            poll_deadline()
            if (found := compiled.find_partition(position)) is None:
                node = order.nodes[position]
                used = node.inputs
                values.update(zip(node.outputs, self._run_on_host(node, [fetch(x) for x in used]), strict=True))
                position += 1
            else:
                used = found.partition.inputs
                operands = [values[value] for value in used]
                try:
                    program, plan = found.plan(operands)
                except UncompilableError as error:
                    compiled.fall_back(found.partition, error)
                    continue
                results = program.run(plan, operands, self.context.scratch, self.context.stream, self.times)  # type: ignore[arg-type]
                values.update(zip(program.values, results, strict=True))
                self.fresh = set(results)
                position += program.lowered.length
            for value in used:
                if order.last_use[value] < position:
                    values.pop(value, None)
        return [fetch(value) for value in order.outputs]

    def _run_on_host(self, node: Node, inputs: Sequence[Held]) -> list[Held]:
        with blame_layer(node):
            results = None
            if node.op.drive is not None:
                try:
                    results = as_list(node.op.drive(self, *inputs))
                except MissingFeatureError:  # one of its parts has f64 tensors, and no reference of its own
                    if node.op.reference is None:
                        raise
            if results is None:
                self.fallbacks.add(node)
                results = [self.hold(x.array(), x.dtype) for x in run_reference(node.op, inputs)]
        self.fresh = set()
        return results


class TranslatedErrors:
    """Inside this context, a back end's errors become the runtime's. A generator would cost each call more."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, MissingFeatureError):
            raise UnsupportedError(str(error)) from None
        if isinstance(error, BackendError):
            raise DeviceError(str(error)) from error
        if isinstance(error, MemoryError):
            raise NoRoomError("the device does not have enough memory for this call") from None
