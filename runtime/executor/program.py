"""A lowered program linked to a back end: its kernels compiled, and its weights on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from twinfer.kernels.backend import Backend, CompiledKernel, Launch, Memory, MissingFeatureError, Stream
from twinfer.runtime.boundary import Constant
from twinfer.runtime.codegen.program import Invocation, LoweredProgram, Plan
from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.executor.memory import Resident, Scratch, Weights
from twinfer.runtime.graph import Value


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


class Program:
    """Its memories are those of the lowered program, and then the weights."""

    def __init__(self, lowered: LoweredProgram, values: Sequence[Value], linker: Linker) -> None:
        self.lowered = lowered
        self.values = values
        self._linker = linker
        self._weights: list[Memory] = []
        launches = list(map(self._link, lowered.invocations))
        linker.kernels.update(dict.fromkeys(launch.compiled for launch in launches))

        def report(done: int, total: int) -> None:
            if linker.progress:
                linker.progress("kernels", done, total)
            poll_deadline()

        self._commands = linker.backend.prepare(launches, report) if launches else None
        if self._commands is not None:
            self._commands.keep(self._weights)

    def _link(self, invocation: Invocation) -> Launch:
        def keep(memory: Memory) -> int:
            self._weights.append(memory)
            return self.lowered.memory_count + len(self._weights) - 1

        poll_deadline()
        backend, weights = self._linker.backend, self._linker.weights
        try:
            compiled = backend.schedule(invocation.kernel)
        except MissingFeatureError as error:
            raise UncompilableError(str(error), invocation.layers) from error

        def load(n: int, weight: Constant) -> Memory:
            return backend.allocate(1, backend.loading_stream) if n in compiled.unused else weights.upload(weight)

        memories = [x if isinstance(x, int) else keep(load(n, x)) for n, x in enumerate(invocation.operands)]
        constants = {n: x for n, x in enumerate(invocation.operands) if isinstance(x, Constant)}
        memories += [keep(weights.rearrange(constants[change.source], change)) for change in compiled.relayouts]
        return Launch(compiled, tuple(memories), invocation.arguments)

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
            memories = [*(inputs[n].memory() for n in self.lowered.read_inputs), *results, *blocks]
            if times is None:
                self._commands.run(memories, plan.arguments, stream, poll_deadline)
            else:
                layers = (invocation.layers for invocation in self.lowered.invocations)
                times += map(KernelTime, layers, self._commands.profile(memories, plan.arguments, stream))
        parts = zip(self.lowered.outputs, plan.outputs, results, strict=True)
        return [Resident(backend, stream, output.dtype, shape, memory=memory) for output, (shape, _), memory in parts]
