"""Runs a graph on a back end: stretches of layers as programs, and between them the steps that the host steers."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from twinfer.kernels.backend import Backend, BackendError, MissingFeatureError
from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant, Parameter, parameter
from twinfer.runtime.codegen.trace import trace
from twinfer.runtime.devices.base import Executable, KernelTime, Outcome, Progress, State
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeviceError, NoRoomError, UnsupportedError
from twinfer.runtime.executor.memory import Resident
from twinfer.runtime.executor.program import Plan, Program, Target
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.interpreter import blaming, check_deadline, owned, run_reference
from twinfer.runtime.op import Held, Op, as_list
from twinfer.runtime.passes.folding import fold_constants

MOST_PROGRAMS, MOST_PLANS, MOST_APPLIED = 32, 256, 512

K = TypeVar("K")
V = TypeVar("V")


class CompiledExecutable(Executable):
    def __init__(self, graph: Graph, backend: Backend, progress: Progress | None = None, fuses: bool = True) -> None:
        self._graph, self.target = graph, Target(backend, progress, fuses)
        self.schedules: weakref.WeakKeyDictionary[Graph, _Schedule] = weakref.WeakKeyDictionary()
        self.applied: OrderedDict[Hashable, Graph] = OrderedDict()

    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        if state is None:
            return self._run(_Machine(self, {}, deadline), inputs)
        # The state may keep an input, and a call that fails must leave it as it was.
        machine = _Machine(self, dict(state), deadline)
        outcome = self._run(machine, [owned(array) for array in inputs])
        state.update(machine.state)
        return outcome

    def profile(self, inputs: Sequence[np.ndarray]) -> list[KernelTime]:
        times: list[KernelTime] = []
        self._run(_Machine(self, {}, None, times), inputs)
        return times

    def sources(self) -> dict[str, str]:
        suffix = self.target.backend.source_suffix
        return {f"kernel{n}{suffix}": routine.source for n, routine in enumerate(self.target.routines)}

    def _run(self, machine: _Machine, arrays: Sequence[np.ndarray]) -> Outcome:
        with _device_errors():
            inputs = [machine.hold(a, port.value.dtype) for port, a in zip(self._graph.inputs, arrays, strict=True)]
            outputs = []
            for result in machine.call(self._graph, *inputs):
                outputs.append(result.array() if result in machine.fresh else owned(result.array()))
                machine.fresh.discard(result)
        return Outcome(outputs, len(machine.fallbacks))


@contextlib.contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except MissingFeatureError as error:
        raise UnsupportedError(str(error)) from None
    except BackendError as error:
        raise DeviceError(str(error)) from error
    except MemoryError:
        raise NoRoomError("the device does not have enough memory for this call") from None


@dataclass
class _Machine:
    """One call in progress."""

    executable: CompiledExecutable
    state: State
    deadline: float | None
    times: list[KernelTime] | None = None
    fallbacks: set[Node] = field(default_factory=set)
    fresh: set[Held] = field(default_factory=set)
    """Results of the latest program, which nothing else can have kept, so the caller may have them uncopied."""

    def hold(self, array: np.ndarray, dtype: DType) -> Resident:
        check_deadline(self.deadline)
        values = dtype.cast(array)
        return Resident(self.executable.target.backend, dtype, values.shape, values)

    def call(self, graph: Graph, *inputs: Held) -> list[Held]:
        check_deadline(self.deadline)
        schedules = self.executable.schedules
        if graph not in schedules:
            schedules[graph] = _Schedule(fold_constants(graph), self.executable.target)
        return schedules[graph].run(self, inputs)

    def apply(self, op: Op, *inputs: Held, fixed: Sequence[int] = ()) -> list[Held]:
        types = tuple((held.dtype, held.shape if n in fixed else None) for n, held in enumerate(inputs))

        def graph() -> Graph:
            ports = tuple(Port(f"x{n}", parameter(f"x{n}", *declared)) for n, declared in enumerate(types))
            node = Node(op.type_name, op, tuple(port.value for port in ports))
            return Graph(ports, tuple(Port(f"y{value.port}", value) for value in node.outputs))

        return self.call(_remembered(self.executable.applied, (op, types), graph, MOST_APPLIED), *inputs)

    def step(self, node: Node, inputs: Sequence[Held]) -> list[Held]:
        with blaming(node):
            if node.op.drive is not None:
                results = as_list(node.op.drive(self, *inputs))
            else:
                self.fallbacks.add(node)
                results = [self.hold(x.array(), x.dtype) for x in run_reference(node.op, inputs)]
        self.fresh = set()
        return results


def _is_on_host(node: Node) -> bool:
    return node.op.lower is None or DType.string in (*node.dtypes, *(value.dtype for value in node.inputs))


def _levels(graph: Graph) -> dict[Node, int]:
    """Even for kernels, odd for the host. Layers go as early as they can, except those of constants alone:
    a weight that was decompressed before a host step would have to be stored."""
    levels: dict[Node, int] = {}
    frozen = {node for node in graph.nodes if isinstance(node.op, Constant)}
    for node in graph.nodes:
        if not isinstance(node.op, Constant | Parameter):
            level = max((levels.get(value.node, 0) for value in node.inputs), default=0)
            levels[node] = level + (level + _is_on_host(node)) % 2
            if not _is_on_host(node) and frozen.issuperset(value.node for value in node.inputs):
                frozen.add(node)
    needed_by: dict[Node, int] = {}
    for node in reversed(levels):
        if node in frozen and node in needed_by:
            levels[node] = needed_by[node] // 2 * 2
        for value in node.inputs:
            needed_by[value.node] = min(needed_by.get(value.node, levels[node]), levels[node])
    return levels


class _Schedule:
    """A graph's layers in an order that keeps stretches long, and the programs traced for them so far."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target, self._static = target, infer(graph)
        self._inputs, self._outputs = ([port.value for port in ports] for ports in (graph.inputs, graph.outputs))
        levels = _levels(graph)
        self._nodes = sorted(levels, key=levels.__getitem__)
        self._last_use = {value: n for n, node in enumerate(self._nodes) for value in node.inputs}
        self._last_use.update(dict.fromkeys(self._outputs, len(self._nodes)))
        self._stretches: dict[int, _Stretch] = {}
        self._constants: dict[Value, Resident] = {}

    def run(self, machine: _Machine, inputs: Sequence[Held]) -> list[Held]:
        values = dict(zip(self._inputs, inputs, strict=True))

        def fetch(value: Value) -> Held:
            if value not in values and value not in self._constants:
                self._constants[value] = machine.hold(value.node.op.reference(), value.dtype)
            return values[value] if value in values else self._constants[value]

        position = 0
        while position < len(self._nodes):
            check_deadline(machine.deadline)
            node = self._nodes[position]
            if position not in self._stretches and _is_on_host(node):
                used, length = node.inputs, 1
                values.update(zip(node.outputs, machine.step(node, [fetch(v) for v in used]), strict=True))
            else:
                stretch = self._stretch(position)
                used, operands = stretch.inputs, [values[value] for value in stretch.inputs]
                program, plan = self._planned(stretch, operands)
                results = program.run(plan, operands, machine.times)  # type: ignore[arg-type]
                values.update(zip(program.values, results, strict=True))
                machine.fresh, length = set(results), program.length
            position += length
            for value in used:
                if self._last_use[value] < position:
                    values.pop(value, None)
        return [fetch(value) for value in self._outputs]

    def _stretch(self, start: int) -> _Stretch:
        if start not in self._stretches:
            end = next((n for n in range(start, len(self._nodes)) if _is_on_host(self._nodes[n])), len(self._nodes))
            nodes = self._nodes[start:end]
            inside = set(nodes)
            used = dict.fromkeys(value for node in nodes for value in node.inputs if value.node not in inside)
            inputs = tuple(value for value in used if not isinstance(value.node.op, Constant))
            self._stretches[start] = _Stretch(start, nodes, inputs)
        return self._stretches[start]

    def _planned(self, stretch: _Stretch, operands: Sequence[Held]) -> tuple[Program, Plan]:
        def planned() -> tuple[Program, Plan]:
            for program in reversed(stretch.programs):
                if (known := program.conditions.symbols_for(operands)) is not None:
                    return program, program.plan(known)
            traced = trace(stretch.nodes, dict(zip(stretch.inputs, operands, strict=True)), self._static)
            end = stretch.start + traced.length
            live = [
                v for node in stretch.nodes[: traced.length] for v in node.outputs if self._last_use.get(v, 0) >= end
            ]
            program = Program(traced, live, self._target)
            stretch.programs[:] = [*stretch.programs[1 - MOST_PROGRAMS :], program]
            return program, program.plan(traced.k.scope.known)

        while True:
            watched = stretch.watched
            key = (*(held.shape for held in operands), *(operands[n].array().tobytes() for n in watched))
            program, plan = _remembered(stretch.plans, key, planned, MOST_PLANS)
            if program.conditions.watched.issubset(watched):
                return program, plan
            stretch.watched = sorted(program.conditions.watched.union(watched))
            stretch.plans.clear()


@dataclass
class _Stretch:
    """Layers that have kernels, from some position up to the next one that the host steers."""

    start: int
    nodes: Sequence[Node]
    inputs: tuple[Value, ...]
    programs: list[Program] = field(default_factory=list)
    plans: OrderedDict[Hashable, tuple[Program, Plan]] = field(default_factory=OrderedDict)
    watched: list[int] = field(default_factory=list)
    """The inputs whose values are part of a plan's key."""


def _remembered(cache: OrderedDict[K, V], key: K, make: Callable[[], V], most: int) -> V:
    """From a cache that drops whatever was used least recently."""
    if key in cache:
        cache.move_to_end(key)
    else:
        cache[key] = make()
        if len(cache) > most:
            cache.popitem(last=False)
    return cache[key]
