"""A compiled model: the programs and the weights that all of its execution contexts share.

Programs are compiled when a call first needs them. Nothing here belongs to one call, and any thread may ask.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Reversible, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from cachetools import LRUCache

from twinfer.kernels.backend import Backend, MissingFeatureError
from twinfer.kernels.ir.expr import F64, Expr
from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, parameter
from twinfer.runtime.codegen.program import LoweredProgram, Plan, lower_program
from twinfer.runtime.codegen.trace import trace
from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.dtypes import DType
from twinfer.runtime.executor.kv_cache import KvCache
from twinfer.runtime.executor.memory import Resident
from twinfer.runtime.executor.partitioning import ExecutionOrder, Partition, has_type
from twinfer.runtime.executor.program import Linker, Program, UncompilableError
from twinfer.runtime.executor.program_cache import ProgramCache
from twinfer.runtime.graph import DeclaredShape, Graph, Node, Port, Value
from twinfer.runtime.lowering.tensors import Weight
from twinfer.runtime.op import Held, Op

MOST_PROGRAMS, MOST_PLANS, MOST_APPLIED = 32, 256, 512

_compiler = threading.RLock()
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Let one thread at a time compile, since a back end's caches serve the whole process. Warm calls do not wait."""
    while not _compiler.acquire(timeout=_POLL_SECONDS):
        poll_deadline()
    try:
        yield
    finally:
        _compiler.release()


class CompiledModel:
    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        progress: Callable[[str, int, int], None] | None = None,
        fuses: bool = True,
        paged: Graph | None = None,
    ) -> None:
        """`graph` has been through the passes but "page". `paged` is what that made of it, if it found a cache."""
        self.graph = graph
        self.cache = KvCache(paged, backend) if paged else None
        self.backend = backend
        self._linker = Linker(backend, progress, fuses)
        self._graphs: weakref.WeakKeyDictionary[Graph, CompiledGraph] = weakref.WeakKeyDictionary()
        self._applied: LRUCache[Hashable, Graph] = LRUCache(MOST_APPLIED)
        self._lock = threading.Lock()

    def compile_graph(self, graph: Graph) -> CompiledGraph:
        """Return what is kept for the model's graph or for a body, for as long as that Graph object lives."""
        if (compiled := self._graphs.get(graph)) is None:
            with _compiling():
                if (compiled := self._graphs.get(graph)) is None:
                    compiled = self._graphs[graph] = CompiledGraph(graph, self._linker)
        return compiled

    def wrap_op(self, op: Op, operands: tuple[tuple[DType, DeclaredShape], ...]) -> Graph:
        """Return a graph of this one op, which is the same object each time, so that it is compiled once."""
        with self._lock:
            if (graph := self._applied.get((op, operands))) is None:
                inputs = tuple(Port(f"x{n}", parameter(f"x{n}", *declared)) for n, declared in enumerate(operands))
                node = Node(op.type_name, op, tuple(port.value for port in inputs))
                outputs = tuple(Port(f"y{value.port}", value) for value in node.outputs)
                graph = self._applied[op, operands] = Graph(inputs, outputs)
        return graph

    def sources(self) -> dict[str, str]:
        kernels = list(self._linker.kernels)
        return {f"kernel{n}{self.backend.source_suffix}": kernel.source for n, kernel in enumerate(kernels)}


class CompiledGraph:
    """One graph's execution order, and the partitions that have been compiled for it."""

    def __init__(self, graph: Graph, linker: Linker) -> None:
        self.order = ExecutionOrder(graph)
        self.linker = linker
        self.infer_shapes = cache(partial(infer, replace(graph)))  # a copy, since the original must be able to die
        self._partitions: dict[int, CompiledPartition] = {}
        self._constants: dict[Value, Resident] = {}

    def find_partition(self, start: int) -> CompiledPartition | None:
        """Return the partition that starts at a position, or None if the layer there is a host step."""
        if (found := self._partitions.get(start)) is None and self.order.nodes[start] not in self.order.host_steps:
            with _compiling():
                partition = self.order.cut_partition(start)
                if partition.nodes:
                    found = self._partitions.setdefault(start, CompiledPartition(partition, self))
        return found

    def hold_constant(self, value: Value) -> Resident:
        if value not in self._constants:
            backend = self.linker.backend
            values = value.node.op.reference()
            self._constants[value] = Resident(backend, backend.loading_stream, value.dtype, values.shape, values)
        return self._constants[value]

    def fall_back(self, partition: Partition, error: UncompilableError) -> None:
        """Leave to the reference the layers that need a feature which the back end lacks: 64-bit floats."""
        typed = [node for node in partition.nodes if has_type(node, DType.f64)]
        nodes = typed or [node for node in partition.nodes if node.name in error.layers]
        if not nodes or any(node.op.reference is None for node in nodes):
            raise MissingFeatureError(str(error))
        with _compiling():
            self.order.host_steps.update(nodes)
            self._partitions.pop(partition.start, None)


class CompiledPartition:
    """The programs traced for a partition so far, and their plans for the calls seen lately."""

    def __init__(self, partition: Partition, graph: CompiledGraph) -> None:
        self.partition = partition
        self._order = graph.order
        self._linker = graph.linker
        self._infer_shapes = graph.infer_shapes
        self._disk = ProgramCache(partition, graph.order, graph.linker.fuses)
        self._unlinked = self._disk.load()
        self._programs: dict[LoweredProgram, Program] = {}
        self._plans: LRUCache[Hashable, tuple[Program, Plan]] = LRUCache(MOST_PLANS)
        self._watched: tuple[int, ...] = ()
        """The values of these inputs are part of a plan's key."""
        self._lock = threading.Lock()

    def plan(self, operands: Sequence[Held]) -> tuple[Program, Plan]:
        key = self._make_key(operands, self._watched)
        with self._lock:
            found = self._plans.get(key)
        if found is None:
            found = self._plan_anew(operands)
            watched = tuple(sorted(found[0].lowered.conditions.watched.union(self._watched)))
            key = self._make_key(operands, watched)
            with self._lock:
                self._watched, self._plans[key] = watched, found
        return found

    @staticmethod
    def _make_key(operands: Sequence[Held], watched: tuple[int, ...]) -> Hashable:
        return watched, *[held.shape for held in operands], *[operands[n].array().tobytes() for n in watched]

    def _plan_anew(self, operands: Sequence[Held]) -> tuple[Program, Plan]:
        if found := self._reuse_program(operands):
            return found
        with _compiling():
            return self._reuse_program(operands) or self._compile(operands)

    def _reuse_program(self, operands: Sequence[Held]) -> tuple[Program, Plan] | None:
        programs = self._programs
        found = _find_match(programs, operands)
        return found and (programs[found[0]], found[0].plan(found[1]))

    def _compile(self, operands: Sequence[Held]) -> tuple[Program, Plan]:
        lowered, known = _find_match(self._unlinked, operands) or self._lower(operands)
        plan = lowered.plan(known)  # it refuses what is too large, before that is compiled
        if not self._linker.backend.has_f64:
            _refuse_f64(self.partition.nodes[: lowered.length], lowered)
        results = self._order.find_results(self.partition.start, self.partition.start + lowered.length)
        program = Program(lowered, results, self._linker)
        self._programs = dict([*self._programs.items(), (lowered, program)][-MOST_PROGRAMS:])
        return program, plan

    def _lower(self, operands: Sequence[Held]) -> tuple[LoweredProgram, dict[Expr, Any]]:
        start, nodes, inputs = self.partition
        traced = trace(nodes, dict(zip(inputs, operands, strict=True)), self._infer_shapes())
        lowered = lower_program(traced, self._order.find_results(start, start + traced.length), self._linker.fuses)
        weights = (x for value, x in traced.tensors.items() if isinstance(value.node.op, Constant))
        self._disk.store(lowered, {x.constant for x in weights if isinstance(x, Weight) and x.was_consulted})
        return lowered, traced.k.scope.known


def _find_match(
    programs: Reversible[LoweredProgram], operands: Sequence[Held]
) -> tuple[LoweredProgram, dict[Expr, Any]] | None:
    """Return the latest program that holds for these operands, with the values of its symbols."""
    for lowered in reversed(programs):
        if (known := lowered.conditions.symbols_for(operands)) is not None:
            return lowered, known
    return None


def _refuse_f64(nodes: Sequence[Node], lowered: LoweredProgram) -> None:
    """Refuse kernels that compute a model's own f64 tensors. Emulation is slow, and only for what ops do inside."""
    if any(has_type(node, DType.f64) for node in nodes):
        for invocation in lowered.invocations:
            if any(e.type is F64 for e in invocation.kernel.walk()):
                raise UncompilableError("the device has no 64-bit floats", invocation.layers)
