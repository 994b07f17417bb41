"""GatherTree traces the finished beams of a beam search back through their parents."""

from __future__ import annotations

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import I64, INDEX, Expr
from twinfer.runtime.dtypes import NUMBERS, DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.samples import Feed, Sample, given
from twinfer.runtime.shapes import Shape, require, same_shape
from twinfer.runtime.traits import Trait


def _whole(below: int, *shape: int) -> Feed:
    return Feed(lambda rng, _: rng.integers(0, below, shape))


@op(1)
class GatherTree(Op):
    types = (DType.i32, DType.f32, DType.i64, DType.f16)
    traits = Trait.COPY
    choices = "A parent outside the beams is taken as the nearest beam, and lengths are clamped to the steps."
    samples = (
        Sample(_whole(9, 7, 3, 4), _whole(4, 7, 3, 4), given([7, 4, 9]), given(2)),
        Sample(_whole(9, 1, 2, 1), _whole(1, 1, 2, 1), given([1, 1]), given(10)),
    )

    def dtypes(self, ids: DType, parents: DType, lengths: DType, end: DType) -> DType:
        return common_type(ids, parents, lengths, end, among=NUMBERS)

    def shapes(self, ids: Operand, parents: Operand, lengths: Operand, end: Operand) -> Shape:
        require(ids.rank == 3, f"step_ids must have rank 3, not {ids.rank}")
        require(end.rank == 0, f"end_token must be a scalar, not of shape {list(end.shape)}")
        same_shape(lengths.shape, ids.shape[1:2], "the shape of max_seq_len and the batch")
        return same_shape(ids.shape, parents.shape, "the shapes of step_ids and parent_ids")

    def reference(self, ids: np.ndarray, parents: np.ndarray, lengths: np.ndarray, end: np.ndarray) -> np.ndarray:
        steps, batch, width = ids.shape
        parents, lengths = (
            DType.i64.cast(np.clip(x.astype(np.float64), 0, top)) for x, top in ((parents, width - 1), (lengths, steps))
        )
        beams = np.tile(np.arange(width), (batch, 1))
        final = np.empty_like(ids)
        for step in reversed(range(steps)):
            is_running = (step < lengths)[:, None]
            final[step] = np.where(is_running, np.take_along_axis(ids[step], beams, 1), end)
            beams = np.where(is_running, np.take_along_axis(parents[step], beams, 1), beams)
        return np.where(np.logical_or.accumulate(final == end), end, final)

    def lower(self, k: Builder, ids: Tensor, parents: Tensor, lengths: Tensor, end: Tensor) -> Tensor:
        steps, batch, width = ids.shape

        def is_running(step: Expr, row: Expr) -> Expr:
            return step < lengths.at(row).to(INDEX)

        def clamp_beam(beam: Expr) -> Expr:
            return fn.clamp(beam.to(INDEX), 0, width - 1)

        def trace_back(beams: Tensor, p: Index, s: Index) -> Write:
            step = steps - 1 - s[0]
            parent = parents.at(step, p[0], clamp_beam(beams.at(step, *p)))
            return Write((step - 1, *p), clamp_beam(parent).to(I64), is_running(step, p[0]))

        beams = k.update(k.map(ids.shape, lambda i: i[2]), (batch, width), (steps - 1,), trace_back)
        traced = k.map(ids.shape, lambda i: ids.at(*i[:2], clamp_beam(beams.at(*i))), ids.dtype)

        def find_first_end(i: Index) -> Expr:
            return k.reduce("min", (steps,), lambda r: fn.where(traced.at(*r, *i).eq(end.at()), r[0], steps).to(I64))

        ends = k.map((batch, width), find_first_end)
        return k.map(
            ids.shape,
            lambda i: fn.where(is_running(*i[:2]) & (i[0].to(I64) < ends.at(*i[1:])), traced.at(*i), end.at()),
        )
