"""NonZero. Kernels count, the host reads the count back, and more kernels fill a tensor of that size."""

from __future__ import annotations

import numpy as np

from twinfer.kernels.ir.expr import I64, INDEX, Expr
from twinfer.kernels.ir.indices import unflatten
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, NARROW, PLAIN, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.machine import Machine
from twinfer.runtime.op import Held, Op, Operand, op
from twinfer.runtime.ops.movement.base import RANK_8, edge, require_index_types
from twinfer.runtime.ops.samples import Sample, given, normal, uniform, wide
from twinfer.runtime.shapes import Shape, ceil_div, require
from twinfer.runtime.traits import Trait

_BLOCK = 256


@op(3)
class NonZero(Op):
    output_type: DType = DType.i64

    traits = Trait.EXACT
    types = (*PLAIN, *NARROW)
    choices = (Choice("NaN is not zero.", When.NAN), "As in OpenVINO, a scalar counts as a list of one.")

    def validate(self) -> None:
        require_index_types(output_type=self.output_type)

    def dtypes(self, x: DType) -> DType:
        require(x is not DType.string, "does not take strings")
        return self.output_type

    def shapes(self, x: Operand) -> tuple[int, None]:
        return (max(x.rank, 1), None)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.argwhere(np.atleast_1d(x)).T

    def drive(self, machine: Machine, x: Held) -> list[Held]:
        running, total = machine.apply(NonZeroCount(), x)
        return machine.apply(NonZeroPlaces(output_type=self.output_type), x, running, total, fixed=[2])

    samples = (
        Sample(uniform(0, 2, 3, 4, 5)),
        Sample(wide(3, 7), types=FLOATS),
        Sample(uniform(0, 2, 3, 401), output_type=DType.i32, types=[DType.boolean, DType.i32]),
        edge(normal(*RANK_8)),
        edge(given([[0, 0], [0, 0]])),
        edge(given(3)),
        edge(given(0)),
        edge(normal(2, 0)),
    )


@op()
class NonZeroCount(Op):
    """This op counts the elements that are not zero: as a prefix sum in row-major order, and in all."""

    def dtypes(self, x: DType) -> list[DType]:
        return [DType.i64, DType.i64]

    def shapes(self, x: Operand) -> list[Shape]:
        return [(x.size,), ()]

    def lower(self, k: Builder, x: Tensor) -> list[Tensor]:
        flat, blocks = k.reshape(x, (x.size,)), ceil_div(x.size, _BLOCK)

        def flag(i: Index) -> Expr:
            n = i[0] * _BLOCK + i[1]
            return flat.at(n, where=n < x.size).ne(0)

        within = _scan_rows(k, k.map((blocks, _BLOCK), flag, DType.i16))
        ends = _scan_rows(k, k.map((blocks,), lambda i: within.at(i[0], _BLOCK - 1), DType.i64))

        def running(i: Index) -> Expr:
            block = i[0] // _BLOCK
            return ends.at(block - 1, where=block > 0) + within.at(block, i[0] % _BLOCK).to(I64)

        return [k.map(flat.shape, running), k.map((), lambda _: ends.at(blocks - 1))]


def _scan_rows(k: Builder, x: Tensor) -> Tensor:
    def add(current: Tensor, row: Index, step: Index) -> Write:
        return Write((*row, step[0]), current.at(*row, step[0] - 1, where=step[0] > 0) + current.at(*row, step[0]))

    return k.update(x, x.shape[:-1], x.shape[-1:], add)


@op()
class NonZeroPlaces(Op):
    """This op gives the indices at which the prefix sum from NonZeroCount rises."""

    output_type: DType

    def dtypes(self, *inputs: DType) -> DType:
        return self.output_type

    def shapes(self, x: Operand, running: Operand, total: Operand) -> Shape:
        return (max(x.rank, 1), total.item())

    def lower(self, k: Builder, x: Tensor, running: Tensor, total: Tensor) -> Tensor:
        def write(_: Tensor, p: Index, __: Index) -> list[Write]:
            before = running.at(p[0] - 1, where=p[0] > 0)
            rises = before < running.at(*p)
            return [
                Write((a, before.to(INDEX)), n, rises)
                for a, n in enumerate(unflatten(p[0], x.extents) if x.rank else p)
            ]

        return k.update(k.map(self.shapes(x, running, total), lambda _: 0, self.output_type), running.shape, (), write)
