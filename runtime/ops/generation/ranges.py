"""Ops that make a tensor out of its own indices."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, F64, I64, INDEX, ZERO, Expr, const
from twinfer.runtime.dtypes import FLOATS, NUMBERS, PLAIN, SIGNED, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.movement.base import (
    EVERY_TYPE,
    LARGEST,
    RANK_8,
    SMALLEST,
    as_signed,
    clamp_distance,
    edge,
    listed,
    only,
    position,
    presume,
    require_controls,
    require_single,
)
from twinfer.runtime.ops.samples import Sample, fixed, given, integers, normal
from twinfer.runtime.shapes import Dim, Shape, axis_of, ceil_div, greatest, require
from twinfer.runtime.traits import Trait


def _own(dtype: DType) -> DType:
    return dtype


@op(1, 4)
class Range(Op):
    output_type: DType | None = None
    """Version 1 has no output type, and gives its inputs' type."""

    traits = Trait.EXACT
    types = NUMBERS
    widens = False
    choices = "A step of 0 is refused. Each element is start + n * step, rounded once, so errors do not add up."

    def dtypes(self, start: DType, stop: DType, step: DType) -> DType:
        result = self.output_type or common_type(start, stop, step)
        for dtype in (start, stop, step, result):
            require(dtype.is_number, f"takes and gives numbers, not {dtype}")
        return result

    def _is_whole(self, *dtypes: DType) -> bool:
        return all(dtype.is_integer for dtype in dtypes) or self.dtypes(*dtypes).is_integer

    def shapes(self, start: Operand, stop: Operand, step: Operand) -> Shape:
        require_single(start=start, stop=stop, step=step)
        if not self._is_whole(start.dtype, stop.dtype, step.dtype):
            return (_count_real_steps(start, stop, step),)
        span, stride = stop.item() - start.item(), step.item()
        require(stride != 0, "the step is 0")
        return (greatest(ceil_div(span, stride) if presume(stride > 0) else ceil_div(-span, -stride), 0),)

    def reference(self, start: np.ndarray, stop: np.ndarray, step: np.ndarray) -> np.ndarray:
        bounds = (start, stop, step)
        if self._is_whole(*map(DType.of, bounds)):
            whole = range(*(int((x if x.dtype.kind in "iu" else DType.i64.cast(x)).item()) for x in bounds))
            values = np.arange(len(whole), dtype=np.uint64) * (whole.step % 2**64) + whole.start % 2**64
            return values if max(whole[0], whole[-1]) >= 2**63 else values.view(np.int64)
        first, limit, stride = (float(x.item()) for x in bounds)
        return first + np.arange(math.ceil((limit - first) / stride)) * stride

    def lower(self, k: Builder, start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
        dtypes = (start.dtype, stop.dtype, step.dtype)
        result, shape = self.dtypes(*dtypes), self.shapes(start, stop, step)
        first, stride = only(start), only(step)
        if self._is_whole(*dtypes):
            return k.map(shape, lambda i: i[0].to(I64) * stride.to(I64) + first.to(I64), result)
        real = F64 if DType.f64 in (*dtypes, result) else F32
        return k.map(shape, lambda i: fn.fma(i[0].to(real), stride.to(real), first.to(real)), result)

    samples = (
        Sample(given(2), given(23), given(3), versions=[1]),
        Sample(fixed(2), given(23, DType.i32), fixed(3.0, DType.f32), output_type=_own, versions=[4]),
        Sample(given(23), fixed(-4, None), given(-5), output_type=_own, types=SIGNED),
        Sample(given(-1.5), given(2.1), fixed(0.25, None), output_type=_own, types=FLOATS),
        Sample(
            given(-2.7),
            given(5.9),
            given(2.5),
            output_type=DType.i32,
            types=[DType.f32],
            versions=[4],
            differs="it rounds after the steps, not before",
        ),
        Sample(
            given(2**62 + 1), given(2**62 + 9), given(3), output_type=_own, types=[DType.i64], differs="wide values"
        ),
        Sample(given(5), given(5), given(1), output_type=_own, types=[DType.f32, DType.i32]),
        Sample(given(5), given(1), given(1), output_type=_own, types=[DType.f32, DType.i32]),
    )


def _count_real_steps(start: Operand, stop: Operand, step: Operand) -> Dim:
    """Count the elements of a range of floats, in f64 on the host, where a bound that is a converted length stays
    symbolic."""

    def real(x: Operand) -> Expr:
        return x.on_host((ZERO,) * x.rank).to(F64) if isinstance(x, Tensor) else const(x.array().item(), F64)

    def dim(e: Expr) -> Dim:
        return step.scope.dim(e.to(INDEX)) if isinstance(step, Tensor) else e.to(INDEX).value

    require(dim(real(step).ne(0)) == 1, "the step is 0")
    return greatest(dim(fn.ceil((real(stop) - real(start)) / real(step))), 0)


@op(9)
class Eye(Op):
    output_type: DType

    traits = Trait.EXACT
    types = PLAIN

    def dtypes(self, *controls: DType) -> DType:
        require_controls(controls, first=0)
        require(self.output_type is not DType.string, "output_type cannot be string")
        return self.output_type

    def shapes(self, rows: Operand, columns: Operand, diagonal: Operand, batch: Operand | None = None) -> Shape:
        require_single(num_rows=rows, num_columns=columns, diagonal_index=diagonal)
        return (*([] if batch is None else listed(batch, "batch_shape")), rows.item(), columns.item())

    def reference(
        self, rows: np.ndarray, columns: np.ndarray, diagonal: np.ndarray, batch: np.ndarray | None = None
    ) -> np.ndarray:
        matrix = np.eye(rows.item(), columns.item(), diagonal.item(), np.uint8)
        return matrix if batch is None else np.broadcast_to(matrix, (*batch.flat, *matrix.shape))

    def lower(self, k: Builder, rows: Tensor, columns: Tensor, diagonal: Tensor, batch: Tensor | None = None) -> Tensor:
        shape = self.shapes(rows, columns, diagonal, batch)
        offset = clamp_distance(diagonal.item(), shape[-2] + shape[-1])
        return k.map(shape, lambda i: (i[-1] - i[-2]).eq(offset))

    samples = (
        Sample(fixed(3), fixed(5), given(1, DType.i64), output_type=_own),
        edge(*(given(value, DType.i32) for value in ([4], 3, -2, [2, 1, 2])), output_type=_own),
        edge(fixed(2), fixed(2), given(SMALLEST, DType.i64), fixed([]), output_type=_own, differs="64-bit values"),
        edge(fixed(0), given(3, DType.i64), fixed(0), output_type=_own),
    )


@op(1, 16)
class OneHot(Op):
    axis: int = 0
    negative_indices_mode: Literal["ignore_negative", "ignore-negative", "normalize"] = "ignore_negative"
    """Files spell the default mode with an underscore, and the specification with a hyphen."""

    traits = Trait.EXACT
    cast_inputs = ((0, DType.i64),)
    types = EVERY_TYPE
    widens = False

    def dtypes(self, indices: DType, depth: DType, on: DType, off: DType) -> DType:
        require_controls((indices, depth), first=0)
        return common_type(on, off)

    def shapes(self, indices: Operand, depth: Operand, on: Operand, off: Operand) -> Shape:
        require_single(depth=depth, on_value=on, off_value=off)
        axis = axis_of(self.axis, indices.rank + 1)
        return (*indices.shape[:axis], depth.item(), *indices.shape[axis:])

    def reference(self, indices: np.ndarray, depth: np.ndarray, on: np.ndarray, off: np.ndarray) -> np.ndarray:
        stated, classes = as_signed(indices)[..., np.newaxis], np.arange(depth.item())
        hot = stated == classes
        if self.negative_indices_mode == "normalize":
            hot |= stated == classes - len(classes)
        return np.where(np.moveaxis(hot, -1, self.axis), on.reshape(()), off.reshape(()))

    def lower(self, k: Builder, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
        shape = self.shapes(indices, depth, on, off)
        axis = axis_of(self.axis, len(shape))

        def element(i: Index) -> Expr:
            stated = indices.at(*i[:axis], *i[axis + 1 :])
            hot = position(stated, shape[axis]) if self.negative_indices_mode == "normalize" else stated.to(INDEX)
            return fn.where(hot.eq(i[axis]), only(on), only(off))

        return k.map(shape, element, on.dtype)

    samples = (
        Sample(integers(-2, 6, 3, 5), fixed(4), normal(), normal().const(), axis=-1),
        edge(
            integers(-6, 6, 3, 5, dtype=DType.i32),
            given(4, DType.i32),
            normal(),
            normal(),
            axis=1,
            negative_indices_mode="normalize",
            versions=[16],
        ),
        edge(integers(0, 3, *RANK_8[1:]), fixed(3), normal(), normal(), axis=0),
        edge(given([LARGEST, 2**32 + 1, 1], DType.i64), fixed(3), normal(), normal(), axis=0, differs="64-bit indices"),
        edge(fixed(SMALLEST), given(3, DType.i64), normal(), normal(), axis=0, differs="64-bit indices"),
        edge(integers(0, 3), fixed(3), normal(), normal(), axis=0),
        edge(integers(0, 3, 0, 2), fixed(3), normal(), normal(), axis=-1),
    )
