"""Unique, which every device leaves to the reference."""

from __future__ import annotations

import numpy as np

from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.op import Op, Operand, op, require_integers
from twinfer.runtime.ops.movement.base import EVERY_TYPE, RANK_8, axis_in, edge, require_index_types
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim
from twinfer.runtime.traits import Trait


@op(10)
class Unique(Op):
    sorted: bool = True
    index_element_type: DType = DType.i64
    count_element_type: DType = DType.i64

    traits = Trait.EXACT
    types = EVERY_TYPE
    choices = (
        Choice("All NaNs count as one value, which sorts last.", When.NAN),
        "0 and -0 count as one value, of which the first is kept.",
    )

    def validate(self) -> None:
        require_index_types(index_element_type=self.index_element_type, count_element_type=self.count_element_type)

    def dtypes(self, x: DType, axis: DType | None = None) -> list[DType]:
        require_integers(axis=axis)
        return [x, self.index_element_type, self.index_element_type, self.count_element_type]

    def shapes(self, x: Operand, axis: Operand | None = None) -> list[tuple[Dim | None, ...]]:
        if axis is None:
            return [(None,), (None,), (x.size,), (None,)]
        a = axis_in(axis, x)
        return [(*x.shape[:a], None, *x.shape[a + 1 :]), (None,), (x.shape[a],), (None,)]

    def reference(self, x: np.ndarray, axis: np.ndarray | None = None) -> list[np.ndarray]:
        x, a = (x.reshape(-1), 0) if axis is None else (x, axis.item())
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NumPy takes no axis for strings or NaN
        _, first, inverse, counts = np.unique(ranks, return_index=True, return_inverse=True, return_counts=True, axis=a)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        return [x.take(first[order], a), first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]]

    samples = (
        Sample(normal(4, 5)),
        edge(given([3, 1, 3, 2, 1, 3]), sorted=False, index_element_type=DType.i32, count_element_type=DType.i32),
        edge(given([[2, 1, 2, 1], [0, 5, 0, 4]]), fixed(-1)),
        edge(given([[2, 1], [0, 5], [2, 1]]), fixed([0]), sorted=False),
        Sample(wide(3, 9), types=(*FLOATS, DType.u64), differs="NaN and 64-bit values"),
        edge(normal(*RANK_8), fixed(2)),
        edge(normal()),
        edge(normal(0, 3), fixed(0)),
        edge(normal(3, 0), fixed(0)),
    )
