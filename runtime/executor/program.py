"""A traced partition as launches, with its memory planned."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twinfer.kernels.backend import Backend, CompiledKernel, Launch, Memory, MissingFeatureError, Stream
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import F64, Expr
from twinfer.runtime.codegen.fusion import fuse
from twinfer.runtime.codegen.layout import Step, steps
from twinfer.runtime.codegen.trace import Conditions, Trace
from twinfer.runtime.dtypes import DType
from twinfer.runtime.executor.memory import Resident, Scratch, Weights
from twinfer.runtime.graph import Value
from twinfer.runtime.interpreter import blame_layer, check_size
from twinfer.runtime.lowering.tensors import Input, Tensor, Weight


class KernelTime(NamedTuple):
    layers: tuple[str, ...]
    """These are the IR layers that the kernel computes."""
    seconds: float


class UncompilableError(Exception):
    """The back end lacks a feature that the kernel of these layers needs."""

    def __init__(self, message: str, layers: tuple[str, ...]) -> None:
        super().__init__(message)
        self.layers = layers


@dataclass
class Linker:
    """What the programs of one compiled model share: the back end, the weights and the kernels."""

    backend: Backend
    progress: Callable[[str, int, int], None] | None = None
    fuses: bool = True
    kernels: dict[CompiledKernel, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.weights = Weights(self.backend)


class _Stored(NamedTuple):
    dtype: DType
    extents: tuple[Expr, ...]
    layer: str

    def measure(self, known: dict[Expr, Any]) -> tuple[tuple[int, ...], int]:
        """Return its shape and its size in bytes."""
        shape = tuple(evaluate(extent, known) for extent in self.extents)
        with blame_layer(f"layer {self.layer!r}"):
            return shape, check_size(shape, self.dtype)


class Plan(NamedTuple):
    """A program's numbers for one set of input shapes."""

    arguments: tuple[int, ...]
    outputs: list[tuple[tuple[int, ...], int]]
    scratch: list[int]


class Program:
    """Its memories are listed as: the inputs that kernels read, the outputs, scratch blocks, and weights."""

    def __init__(self, traced: Trace, values: Sequence[Value], linker: Linker, checkpoint: Callable[[], None]) -> None:
        """`checkpoint` is called between kernels as they compile, and raises if the call should stop."""
        self.length, self.values, self._linker = traced.length, values, linker
        outputs: list[Tensor] = []
        for value in values:
            outputs.append(traced.stored(value, outputs))
        written = [tensor for tensor in outputs if not tensor.is_empty]
        work = steps(fuse(written, traced.k.scope, linker.fuses), set(written), traced.k)
        if not linker.backend.has_f64 and any(value.dtype is DType.f64 for value in traced.tensors):
            _refuse_f64(work)
        self.conditions = Conditions.of(traced)
        self._layers = [step.layers for step in work]
        self._outputs = [_Stored(x.dtype, x.extents, x.layer) for x in outputs]

        touched = {tensor for step in work for tensor in step.tensors}
        self._read = [n for n, tensor in enumerate(traced.inputs) if tensor in touched]
        positions = {x: n for n, x in enumerate([*(traced.inputs[n] for n in self._read), *outputs])}
        blocks = _share_blocks(work, set(outputs), traced.k.scope.known)
        self._blocks = [
            list({(x.dtype, x.extents): _Stored(x.dtype, x.extents, x.layer) for x in b}.values()) for b in blocks
        ]
        first_block = len(positions)
        positions.update((x, n) for n, block in enumerate(blocks, first_block) for x in block)

        self.plan(traced.k.scope.known, ())  # refuse what is too large before compiling it
        self._arguments: dict[Expr, int] = {}
        self._weights: list[Memory] = []
        launches = [self._link(step, positions, first_block + len(blocks)) for step in work]
        linker.kernels.update(dict.fromkeys(launch.compiled for launch in launches))

        def report(done: int, total: int) -> None:
            if linker.progress:
                linker.progress("kernels", done, total)
            checkpoint()

        self._commands = linker.backend.prepare(launches, report) if launches else None

    def _link(self, step: Step, positions: Mapping[Tensor, int], first_weight: int) -> Launch:
        def keep(memory: Memory) -> int:
            self._weights.append(memory)
            return first_weight + len(self._weights) - 1

        backend, weights = self._linker.backend, self._linker.weights
        try:
            compiled = backend.schedule(step.call.kernel)
        except MissingFeatureError as error:
            raise UncompilableError(str(error), step.layers) from error
        memories = [
            positions[x]
            if not isinstance(x, Weight)
            else keep(backend.allocate(1, backend.loading_stream) if n in compiled.unused else weights.upload(x))
            for n, x in enumerate(step.tensors)
        ]
        constants = {n: x for n, x in enumerate(step.tensors) if isinstance(x, Weight)}
        memories += [keep(weights.rearrange(constants[change.source], change)) for change in compiled.relayouts]
        arguments = [self._arguments.setdefault(e, len(self._arguments)) for e in step.call.arguments]
        return Launch(compiled, tuple(memories), tuple(arguments))

    def plan(self, known: dict[Expr, Any], arguments: Sequence[Expr] | None = None) -> Plan:
        values = (evaluate(e, known) for e in (self._arguments if arguments is None else arguments))
        return Plan(
            tuple(min(max(value, -(2**62)), 2**62) for value in values),
            [output.measure(known) for output in self._outputs],
            [max(tensor.measure(known)[1] for tensor in block) for block in self._blocks],
        )

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Resident],
        scratch: Scratch,
        stream: Stream,
        times: list[KernelTime] | None = None,
    ) -> list[Resident]:
        backend = self._linker.backend
        results = [backend.allocate(size, stream) for _, size in plan.outputs]
        if self._commands is not None:
            blocks = scratch.reserve(plan.scratch)
            memories = [*(inputs[n].memory() for n in self._read), *results, *blocks, *self._weights]
            if times is None:
                self._commands.run(memories, plan.arguments, stream)
            else:
                times += map(KernelTime, self._layers, self._commands.profile(memories, plan.arguments, stream))
        parts = zip(self._outputs, plan.outputs, results, strict=True)
        return [Resident(backend, stream, output.dtype, shape, memory=memory) for output, (shape, _), memory in parts]


def _refuse_f64(work: Sequence[Step]) -> None:
    """Refuse kernels that compute a model's own f64 tensors. Emulation is slow, and only for what ops do inside."""
    for step in work:
        if any(e.type is F64 for e in step.call.kernel.walk()):
            raise UncompilableError("the device has no 64-bit floats", step.layers)


def _share_blocks(work: Sequence[Step], outputs: set[Tensor], known: dict[Expr, Any]) -> list[list[Tensor]]:
    """Sort the intermediate tensors into blocks, so that those in one block are never alive together."""
    last_step = {
        x: n
        for n, step in enumerate(work)
        for x in step.tensors
        if x not in outputs and not isinstance(x, Input | Weight)
    }
    blocks: list[list[Tensor]] = []
    sizes: list[int] = []
    for n, step in enumerate(work):
        tensor = step.tensors[0]
        if tensor not in last_step or any(block[-1] is tensor for block in blocks):
            continue
        size = math.prod(evaluate(extent, known) for extent in tensor.extents) * tensor.dtype.numpy.itemsize
        free = [b for b, block in enumerate(blocks) if last_step[block[-1]] < n]
        if free:
            best = min(free, key=lambda b: (sizes[b] < size, abs(sizes[b] - size)))
            blocks[best].append(tensor)
            sizes[best] = max(sizes[best], size)
        else:
            blocks.append([tensor])
            sizes.append(size)
    return blocks
