"""Matrix products."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from twinfer.kernels.ir.expr import I64, INDEX, Expr
from twinfer.runtime.choices import WRAPS
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.elementwise.base import ANY_NUMBER, AT_THE_LIMITS
from twinfer.runtime.ops.samples import F32_ONLY, Sample, given, normal, wide
from twinfer.runtime.shapes import Shape, broadcast, require, same, same_shape
from twinfer.runtime.traits import Trait

T = TypeVar("T")


def product(k: Builder, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Multiply two stacks of matrices, whose leading axes broadcast."""
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    left, right = (k.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    rows, depth = _transpose_pair(a.shape[-2:], transpose_a)
    other_depth, columns = _transpose_pair(b.shape[-2:], transpose_b)

    def element(i: Index) -> Expr:
        *outer, row, column = i
        return k.dot(
            [same(depth, other_depth, "the inner sizes")],
            lambda r: left.at(*outer, *_transpose_pair((row, *r), transpose_a)),
            lambda r: right.at(*outer, *_transpose_pair((*r, column), transpose_b)),
        )

    return k.map((*batch, rows, columns), element)


def _transpose_pair(pair: tuple[T, ...], transpose: bool) -> tuple[T, ...]:
    return pair[::-1] if transpose else pair


@op(1)
class MatMul(Op):
    transpose_a: bool = False
    transpose_b: bool = False

    traits = Trait.PRODUCT | Trait.ALL_DATA
    types = NUMBERS
    choices = WRAPS

    def dtypes(self, a: DType, b: DType) -> DType:
        return common_type(a, b, among=ANY_NUMBER)

    def shapes(self, a: Operand, b: Operand) -> Shape:
        require(a.rank >= 1 and b.rank >= 1, "the inputs must not be scalars")
        *rows, depth = _transpose_pair(a.shape[-2:], self.transpose_a)
        other_depth, *columns = _transpose_pair(b.shape[-2:], self.transpose_b)
        same(depth, other_depth, f"the inner sizes of {list(a.shape)} and {list(b.shape)}")
        return (*broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns)

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.mT if self.transpose_a and a.ndim > 1 else a) @ (b.mT if self.transpose_b and b.ndim > 1 else b)

    def lower(self, k: Builder, a: Tensor, b: Tensor) -> Tensor:
        left = a if a.rank > 1 else k.reshape(a, _transpose_pair((1, *a.shape), self.transpose_a))
        right = b if b.rank > 1 else k.reshape(b, _transpose_pair((*b.shape, 1), self.transpose_b))
        result = product(k, left, right, self.transpose_a, self.transpose_b)
        return result if min(a.rank, b.rank) > 1 else k.reshape(result, self.shapes(a, b))

    samples = (
        Sample(normal(7, 3), normal(3, 19)),
        Sample(normal(2, 13, 37), normal(35, 37).const(), transpose_b=True, types=[DType.f32, DType.f16]),
        Sample(normal(2, 1, 9, 7), normal(3, 9, 18), transpose_a=True, types=F32_ONLY),
        Sample(normal(9, 5).const(), normal(2, 17, 9), transpose_a=True, transpose_b=True, types=F32_ONLY),
        Sample(normal(9), normal(2, 9, 5), transpose_a=True, types=F32_ONLY),
        Sample(normal(2, 5, 9), normal(9), transpose_b=True, types=F32_ONLY),
        Sample(normal(1031), normal(1031), types=F32_ONLY),
        Sample(normal(3, 0), normal(0, 5), types=F32_ONLY),
        Sample(normal(0, 3, 4), normal(4, 5), types=F32_ONLY),
        Sample(wide(5, 3), wide(3, 6), types=[DType.f32, DType.i64, DType.u64, DType.i8], differs=AT_THE_LIMITS),
    )


@op(17)
class GroupedMatMul(Op):
    traits = Trait.PRODUCT
    types = NUMBERS
    choices = (
        "Each group's weights are stored as [N, K], as OpenVINO has them; a draft of the specification says [K, N]. "
        "Offsets are taken in rising order, and the rows past the last one give zeros."
    )

    def dtypes(self, a: DType, b: DType, offsets: DType | None = None) -> DType:
        require_integers(offsets=offsets)
        return common_type(a, b, among=ANY_NUMBER)

    def shapes(self, a: Operand, b: Operand, offsets: Operand | None = None) -> Shape:
        require(b.rank == 3, f"the weights must be [groups, columns, depth], not {list(b.shape)}")
        require(a.rank == (3 if offsets is None else 2), "the first input must have rank 2 with offsets, or 3 without")
        same(a.shape[-1], b.shape[-1], f"the inner sizes of {list(a.shape)} and {list(b.shape)}")
        same_shape(a.shape[:1] if offsets is None else offsets.shape, b.shape[:1], "the numbers of groups")
        return (*a.shape[:-1], b.shape[1])

    def reference(self, a: np.ndarray, b: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
        if offsets is None:
            return a @ b.mT
        result, ends = np.zeros((len(a), b.shape[1]), a.dtype), np.sort(np.maximum(offsets, 0)).tolist()
        for start, end, weights in zip([0, *ends], ends, b, strict=False):
            result[start:end] = a[start:end] @ weights.T
        return result

    def lower(self, k: Builder, a: Tensor, b: Tensor, offsets: Tensor | None = None) -> Tensor:
        if offsets is None:
            return product(k, a, b, transpose_b=True)
        passed = k.map((a.shape[0], *offsets.shape), lambda i: (offsets.at(i[1]).to(INDEX) <= i[0]).to(I64))
        groups = k.reduce_axes("sum", passed, [1], keep=False)

        def element(i: Index) -> Expr:
            group = groups.at(i[0]).to(INDEX)
            is_used = group < b.shape[0]
            return k.reduce(
                "sum", a.shape[1:], lambda r: a.at(i[0], *r, where=is_used) * b.at(group, i[1], *r, where=is_used)
            )

        return k.map(self.shapes(a, b, offsets), element)

    samples = (
        Sample(normal(10, 7), normal(4, 5, 7).const(), given([3, 3, 8, 10], DType.i32)),
        Sample(normal(3, 4, 7), normal(3, 19, 7).const(), types=F32_ONLY),
        Sample(
            normal(6, 3), normal(3, 2, 3), given([4, -1, 2], DType.i64), types=F32_ONLY, differs="the offsets are bad"
        ),
        Sample(
            normal(6, 3), normal(2, 2, 3), given([2, 2**62], DType.i64), types=F32_ONLY, differs="the offsets are bad"
        ),
    )
