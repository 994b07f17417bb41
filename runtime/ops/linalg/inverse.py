"""The inverse of a matrix."""

from __future__ import annotations

import math

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.samples import Feed, Sample, given
from twinfer.runtime.shapes import Shape, require, same


def _draw_invertible(*shape: int) -> Feed:
    """Draw matrices that are well conditioned, but cannot be inverted without pivoting."""
    return Feed(lambda rng, _: rng.standard_normal(shape) + shape[-1] * rng.permutation(np.eye(shape[-1])))


@op(14)
class Inverse(Op):
    adjoint: bool = False

    choices = "A matrix that holds NaN or an infinity, or whose elimination meets a pivot of zero, gives all NaN."

    def dtypes(self, x: DType) -> DType:
        return common_type(x, among=FLOATS)

    def shapes(self, x: Operand) -> Shape:
        require(x.rank >= 2, f"the input must be a matrix or a stack of them, not of shape {list(x.shape)}")
        same(x.shape[-2], x.shape[-1], "the numbers of rows and columns")
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        is_sound = (np.isfinite(x).all((-2, -1)) & (np.linalg.slogdet(x).sign != 0))[..., None, None]
        inverse = np.where(is_sound, np.linalg.inv(np.where(is_sound, x, np.eye(x.shape[-1]))), np.nan)
        return inverse.mT if self.adjoint else inverse

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        n, solved = x.shape[-1], _eliminate(k, x)

        def is_usable(i: Index) -> Expr:
            return (abs(x.at(*i)) < math.inf) & solved.at(*i[:-1], i[-2]).ne(0)

        is_sound = k.reduce_axes("min", k.map(x.shape, is_usable), [x.rank - 2, x.rank - 1], keep=False)

        def element(i: Index) -> Expr:
            batch, (row, column) = i[:-2], i[:-3:-1] if self.adjoint else i[-2:]
            value = solved.at(*batch, row, column + n) / solved.at(*batch, row, row)
            return fn.where(is_sound.at(*batch), value, math.nan)

        return k.map(x.shape, element)

    samples = (
        Sample(_draw_invertible(2, 3, 5, 5)),
        Sample(_draw_invertible(19, 19), adjoint=True),
        Sample(given([[0, 2], [4, 0]])),
        Sample(given([[[4]], [[-0.5]]]), types=[DType.f32]),
        Sample(given([[[1, 2], [2, 4]], [[1, math.inf], [0, 1]], [[1, 2], [3, 4]]]), differs="two have no inverse"),
    )


def _eliminate(k: Builder, x: Tensor) -> Tensor:
    """Return [x | I] after Gauss-Jordan elimination. Of the left half only the diagonal, the pivots, means anything."""
    n = x.shape[-1]

    def augment(i: Index) -> Expr:
        return x.at(*i, where=i[-1] < n, other=i[-1].eq(i[-2] + n).to(x.scalar))

    def writes(current: Tensor, batch: Index, step: Index) -> list[Write]:
        # For each column: a pass that swaps in the pivot's row, then one to clear each other row. A pass runs
        # leftwards and stops at the column, so the values that steer it hold until its end.
        column = step[0]
        is_swap = step[1].eq(0)
        j = 2 * n - 1 - step[2]

        def at(row: Expr, place: Expr) -> Expr:
            return current.at(*batch, row, place)

        def choose_pivot(offset: Expr, best: Expr) -> list[Expr]:
            row = fn.minimum(column + offset, n - 1)
            return [fn.where(abs(at(row, column)) > abs(at(best, column)), row, best)]

        (pivot,) = k.fold(fn.where(is_swap, n - column, 0), [column], choose_pivot)
        row = fn.where(is_swap, pivot, fn.maximum(step[1] - 1, 0))
        cleared = at(row, j) - at(row, column) / at(column, column) * at(column, j)
        reaches = fn.where(is_swap, j >= column, j > column)
        return [
            Write((*batch, row, j), fn.where(is_swap, at(column, j), cleared), row.ne(column) & reaches),
            Write((*batch, column, j), at(row, j), is_swap & reaches),
        ]

    return k.update(k.map((*x.shape[:-1], 2 * n), augment), x.shape[:-2], (n, n + 1, 2 * n), writes)
