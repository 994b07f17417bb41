"""Pad, which also crops."""

from __future__ import annotations

from typing import Literal

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.op import Operand, common_type, op
from twinfer.runtime.ops.movement.base import (
    LARGEST,
    RANK_8,
    Movement,
    blank,
    clamp_distance,
    edge,
    one_per_axis,
    only,
    require_controls,
    require_single,
)
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, greatest, identical, require


@op(1, 12)
class Pad(Movement):
    pad_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    choices = Choice("A negative pad crops in version 1 too.", When.VERSION_1)

    def dtypes(self, x: DType, *controls: DType) -> DType:
        require_controls(controls[:2], first=1)
        return common_type(x, *controls[2:]) if self.pad_mode == "constant" else x

    def shapes(self, x: Operand, begin: Operand, end: Operand, value: Operand | None = None) -> Shape:
        if self.pad_mode == "constant":
            require_single(pad_value=value)
        pads = zip(x.shape, one_per_axis(begin, x, "pads_begin"), one_per_axis(end, x, "pads_end"), strict=True)
        return tuple(self._compute_length(*axis) for axis in pads)

    def _compute_length(self, extent: Dim, before: Dim, after: Dim) -> Dim:
        length = greatest(extent + before + after, 0)
        if self.pad_mode == "edge":
            require((extent > 0) | (length == 0), "an empty axis has no edge to repeat")
        elif self.pad_mode != "constant":
            most = greatest(extent - 1, 0) if self.pad_mode == "reflect" else extent
            require(
                (before <= most) & (after <= most),
                f"{self.pad_mode} padding of an axis of {extent} may be {most} at most, not {before} and {after}",
            )
        return length

    def reference(
        self, x: np.ndarray, begin: np.ndarray, end: np.ndarray, value: np.ndarray | None = None
    ) -> np.ndarray:
        if not x.ndim:
            return x
        sources = [self._find_sources(n, begin.item(a), end.item(a)) for a, n in enumerate(x.shape)]
        if self.pad_mode == "constant":  # one more element on each axis, which -1 finds
            framed = np.full([n + 1 for n in x.shape], blank(x) if value is None else value.reshape(()))
            framed[tuple(map(slice, x.shape))] = x
            x = framed
        return x[np.ix_(*sources)]

    def _find_sources(self, extent: int, before: int, after: int) -> np.ndarray:
        length = before + extent + after
        if self.pad_mode in ("reflect", "symmetric"):
            mirrored = np.pad(np.arange(extent), (max(before, 0), max(after, 0)), self.pad_mode)
            return mirrored[max(-before, 0) :][:length]
        places = np.arange(length) - min(max(before, -extent), length)
        if self.pad_mode == "edge":
            return places.clip(0, extent - 1)
        return np.where((places >= 0) & (places < extent), places, -1)

    def lower(self, k: Builder, x: Tensor, begin: Tensor, end: Tensor, value: Tensor | None = None) -> Tensor:
        shape = self.shapes(x, begin, end, value)
        offsets = [clamp_distance(pad, old + new) for pad, old, new in zip(begin.ints(), x.shape, shape, strict=True)]
        padded = [a for a in range(x.rank) if not (identical(offsets[a], 0) and identical(shape[a], x.shape[a]))]

        def element(i: Index) -> Expr:
            source = [n - offset for n, offset in zip(i, offsets, strict=True)]
            if self.pad_mode != "constant":
                return x.at(*(self._fold_index(n, x.shape[a]) if a in padded else n for a, n in enumerate(source)))
            inside = fn.every(fn.inside(source[a], x.shape[a]) for a in padded)
            return x.at(*source, where=inside, other=0 if value is None else only(value))

        return k.map(shape, element, x.dtype)

    def _fold_index(self, n: Expr, extent: Dim) -> Expr:
        if self.pad_mode == "edge":
            return fn.clamp(n, 0, extent - 1)
        repeated = int(self.pad_mode == "symmetric")
        n = fn.maximum(n, -n - repeated)
        return fn.minimum(n, 2 * extent - 2 + repeated - n)

    samples = (
        Sample(wide(3, 4), fixed([0, 1]), fixed([2, 3]), normal().const()),
        edge(normal(3), fixed([1]), fixed([2]), normal(), differs="it pads with 0 unless the value is constant"),
        edge(normal(2, 19), given([1, 3], DType.i32), given([0, 2], DType.i32)),
        *(
            sample
            for mode in ("edge", "reflect", "symmetric")
            for sample in (
                edge(normal(2, 3, 4), fixed([0, 2, 1]), fixed([1, 0, 3]), pad_mode=mode),
                edge(normal(3, 4), given([2, -1], DType.i64), fixed([-1, 3]), pad_mode=mode, versions=[12]),
            )
        ),
        edge(normal(*RANK_8), fixed([0, 1, -1, 0, 0, 0, 0, 2]), fixed([0, 0, 1, 0, -1, 0, 1, 0]), versions=[12]),
        edge(normal(3), given([-LARGEST], DType.i64), fixed([LARGEST]), normal(), differs="64-bit pads"),
        edge(normal(), fixed([]), fixed([]), differs="it refuses a scalar"),
        edge(normal(0, 2), fixed([1, 0]), fixed([1, 1]), normal()),
        edge(normal(3, 2), fixed([-2, 0]), fixed([-2, 0]), versions=[12]),
    )
