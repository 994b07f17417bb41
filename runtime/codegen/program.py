"""A trace as a list of kernels with its memory planned. It is plain data, and is bound to no device yet."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import compile_evaluator, evaluate
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.kernel import Kernel
from twinfer.runtime import limits
from twinfer.runtime.boundary import Constant
from twinfer.runtime.codegen.fusion import fuse
from twinfer.runtime.codegen.layout import lay_out
from twinfer.runtime.codegen.memory_planning import share_blocks
from twinfer.runtime.codegen.trace import Conditions, Trace
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Value
from twinfer.runtime.interpreter import blame_layer, check_size
from twinfer.runtime.lowering.tensors import Tensor, Weight


class StoredTensor(NamedTuple):
    dtype: DType
    extents: tuple[Expr, ...]
    layer: str

    @property
    def size(self) -> Expr:
        return indices.product(self.extents) * self.dtype.numpy.itemsize

    def check(self, known: dict[Expr, Any]) -> None:
        with blame_layer(f"layer {self.layer!r}"):
            check_size([evaluate(extent, known) for extent in self.extents], self.dtype)


class Invocation(NamedTuple):
    kernel: Kernel
    operands: tuple[int | Constant, ...]
    """Each of the kernel's buffers is a weight, or has a position among the program's memories."""
    arguments: tuple[int, ...]
    """Each of the kernel's symbols has a position among the program's arguments."""
    layers: tuple[str, ...]


class Plan(NamedTuple):
    """A plan holds a program's numbers for one set of input shapes."""

    arguments: tuple[int, ...]
    outputs: list[tuple[tuple[int, ...], int]]
    scratch: list[int]


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    """A program's memories are listed as: the inputs that kernels read, the outputs, and scratch blocks."""

    length: int
    """It covers this many of its partition's layers."""
    conditions: Conditions
    read_inputs: tuple[int, ...]
    outputs: tuple[StoredTensor, ...]
    blocks: tuple[Collection[StoredTensor], ...]
    arguments: tuple[Expr, ...]
    invocations: tuple[Invocation, ...]

    @property
    def memory_count(self) -> int:
        return len(self.read_inputs) + len(self.outputs) + len(self.blocks)

    def plan(self, known: dict[Expr, Any]) -> Plan:
        """Raise LimitError if some tensor would be too large."""
        numbers = iter(self._evaluate(known))
        arguments = tuple([min(max(n, -(2**62)), 2**62) for n in islice(numbers, len(self.arguments))])
        outputs = [(tuple(islice(numbers, len(output.extents))), next(numbers)) for output in self.outputs]
        scratch = [max(islice(numbers, len(block))) for block in self.blocks]
        sizes = [*scratch, *[size for _, size in outputs]]
        if sizes and (min(sizes) <= 0 or max(sizes) > limits.tensor_bytes() or self._has_high_rank):
            for tensor in chain(self.outputs, *self.blocks):
                tensor.check(known)
        return Plan(arguments, outputs, scratch)

    @cached_property
    def _evaluate(self) -> Callable[[dict[Expr, Any]], list[Any]]:
        outputs = (e for output in self.outputs for e in (*output.extents, output.size))
        return compile_evaluator([*self.arguments, *outputs, *(tensor.size for tensor in chain(*self.blocks))])

    @cached_property
    def _has_high_rank(self) -> bool:
        return any(len(tensor.extents) > limits.RANK for tensor in chain(self.outputs, *self.blocks))


def lower_program(traced: Trace, results: Sequence[Value], fuses: bool) -> LoweredProgram:
    outputs: list[Tensor] = []
    for value in results:
        outputs.append(traced.materialise(value, outputs))
    written = [tensor for tensor in outputs if not tensor.is_empty]
    work = lay_out(fuse([*written, *traced.k.effects], traced.k.scope, fuses), set(written), traced.k)

    touched = {tensor for step in work for tensor in step.tensors}
    read = tuple(n for n, tensor in enumerate(traced.inputs) if tensor in touched)
    positions = {x: n for n, x in enumerate([*(traced.inputs[n] for n in read), *outputs])}
    blocks = share_blocks(work, set(outputs), traced.k.scope.known)
    positions |= {x: n for n, block in enumerate(blocks, len(positions)) for x in block}

    arguments: dict[Expr, int] = {}
    invocations = tuple(
        Invocation(
            step.call.kernel,
            tuple(x.constant if isinstance(x, Weight) else positions[x] for x in step.tensors),
            tuple(arguments.setdefault(e, len(arguments)) for e in step.call.arguments),
            step.layers,
        )
        for step in work
    )
    sizes = tuple(tuple({(x.dtype, x.extents): _describe(x) for x in block}.values()) for block in blocks)
    stored = tuple(map(_describe, outputs))
    return LoweredProgram(traced.length, Conditions.of(traced), read, stored, sizes, tuple(arguments), invocations)


def _describe(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tensor.dtype, tensor.extents, tensor.layer)
