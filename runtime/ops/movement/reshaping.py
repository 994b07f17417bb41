"""Ops that read a tensor's shape, or give the same elements another one."""

from __future__ import annotations

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.movement.base import RANK_8, Movement, edge, listed, presume, require_index_types
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Dim, Shape, axes_of, axis_of, identical, require, volume
from twinfer.runtime.traits import Trait


@op(1, 3)
class ShapeOf(Movement):
    output_type: DType = DType.i64

    traits = Trait.EXACT | Trait.READS_SHAPE

    def validate(self) -> None:
        require_index_types(output_type=self.output_type)

    def dtypes(self, x: DType, *controls: DType) -> DType:
        return self.output_type

    def shapes(self, x: Operand) -> Shape:
        return (x.rank,)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.array(x.shape)

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.map((x.rank,), lambda i: fn.pick(i[0], x.shape), self.output_type)

    samples = (
        Sample(normal(2, 3, 5)),
        edge(normal(*RANK_8), output_type=DType.i32, versions=[3]),
        edge(normal(4, 0, 7)),
        edge(normal()),
    )


@op(16)
class Identity(Movement):
    traits = Trait.VIEW

    def shapes(self, x: Operand) -> Shape:
        return x.shape

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return x

    samples = (Sample(wide(3, 7)), edge(normal()), edge(normal(0, 2)))


@op(1)
class Reshape(Movement):
    special_zero: bool = False

    traits = Trait.VIEW
    choices = Choice(
        "For an empty tensor, -1 is worked out from the axes that are not copied, and is 0 if another target size is.",
        When.EMPTY,
    )

    def shapes(self, x: Operand, target: Operand) -> Shape:
        stated = listed(target, "the target shape")
        if target.rank == 0 and identical(stated[0], 1):  # how OpenVINO lets a file ask for a scalar
            stated = []
        copied = [a for a, dim in enumerate(stated) if self._copies(x, a, dim)]
        shape: Shape = placed(stated, copied, [x.shape[a] for a in copied])
        free = [a for a, dim in enumerate(shape) if not presume(dim >= 0)]
        require(
            len(free) <= 1 and all(shape[a] == -1 for a in free),
            f"the target shape {stated} may hold one -1 and no other negative size",
        )
        if free:
            total = volume(dim for a, dim in enumerate(x.shape) if a not in copied)
            known = volume(dim for a, dim in enumerate(shape) if a not in copied + free)
            shape = placed(shape, free, [total // known if presume(known != 0) else 0])
        require(volume(shape) == x.size, f"shape {list(x.shape)} does not have the element count of {stated}")
        return shape

    def _copies(self, x: Operand, axis: int, dim: Dim) -> bool:
        is_zero = self.special_zero and not presume(dim != 0)
        require(not is_zero or axis < x.rank, f"0 copies axis {axis}, which a tensor of rank {x.rank} does not have")
        return is_zero

    def reference(self, x: np.ndarray, target: np.ndarray) -> np.ndarray:
        sizes = target.reshape(-1).tolist() if target.ndim or target != 1 else []
        return x.reshape([x.shape[a] if self.special_zero and not size else size for a, size in enumerate(sizes)])

    def lower(self, k: Builder, x: Tensor, target: Tensor) -> Tensor:
        return k.reshape(x, self.shapes(x, target))

    samples = (
        Sample(wide(2, 3, 4), fixed([4, -1])),
        edge(normal(2, 5, 6), fixed([0, -1, 2], DType.i32), special_zero=True),
        edge(normal(2, 5, 6), given([3, 0, -1, 2], DType.i64), special_zero=True),
        edge(normal(9, 8), fixed(RANK_8, DType.u8)),
        edge(normal(1, 1), fixed([])),
        edge(normal(), fixed([1, -1])),
        edge(normal(2, 5, 0), fixed([0, 4])),
        edge(normal(0, 3, 4), fixed([0, -1]), special_zero=True),
    )


@op(1, 15)
class Squeeze(Movement):
    allow_axis_skip: bool = False

    traits = Trait.VIEW

    def dtypes(self, x: DType, *controls: DType) -> DType:
        return x  # old files give the axes as floats

    def _find_dropped_axes(self, x: Operand, axes: Operand | None) -> set[int]:
        named = {axis_of(axis, x.rank or 1) for axis in ([] if axes is None else listed(axes, "the axes"))}
        if not x.rank:  # OpenVINO lets a scalar name axis 0, as PyTorch does
            return set()
        decide = presume if named and not self.allow_axis_skip else bool
        return {a for a in sorted(named) or range(x.rank) if decide(x.shape[a] == 1)}

    def shapes(self, x: Operand, axes: Operand | None = None) -> Shape:
        dropped = self._find_dropped_axes(x, axes)
        return tuple(dim for a, dim in enumerate(x.shape) if a not in dropped)

    def reference(self, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        if axes is None or not axes.size or not x.ndim:
            return x.squeeze()
        return x.squeeze(tuple({int(a) % x.ndim for a in axes.flat if x.shape[int(a)] == 1}))

    def lower(self, k: Builder, x: Tensor, axes: Tensor | None = None) -> Tensor:
        kept = sorted(set(range(x.rank)) - self._find_dropped_axes(x, axes))
        return k.map([x.shape[a] for a in kept], lambda i: x.at(*placed([0] * x.rank, kept, i)), x.dtype)

    samples = (
        Sample(wide(1, 3, 1, 4), fixed([0, -2])),
        edge(normal(*RANK_8)),
        edge(normal(1, 3, 1), fixed([])),
        edge(normal(1, 3, 1), fixed([1, 2, -1]), allow_axis_skip=True, versions=[15]),
        edge(normal(1), given(0, DType.i32)),
        edge(normal(0, 1, 2), fixed([1])),
        edge(normal(), fixed([0])),
    )


@op(1)
class Unsqueeze(Movement):
    traits = Trait.VIEW

    def dtypes(self, x: DType, *controls: DType) -> DType:
        return x  # old files give the axes as floats

    def _place_axes(self, x: Operand, axes: Operand) -> tuple[int, list[int]]:
        """Return the output's rank, and where the input's axes are in the output."""
        named = {int(axis) for axis in listed(axes, "the axes")}
        rank = x.rank + len(named)
        return rank, sorted(set(range(rank)) - set(axes_of(named, rank)))

    def shapes(self, x: Operand, axes: Operand) -> Shape:
        rank, kept = self._place_axes(x, axes)
        return placed([1] * rank, kept, x.shape)

    def reference(self, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        return np.expand_dims(x, tuple({int(axis) for axis in axes.flat}))

    def lower(self, k: Builder, x: Tensor, axes: Tensor) -> Tensor:
        _, kept = self._place_axes(x, axes)
        return k.map(self.shapes(x, axes), lambda i: x.at(*(i[a] for a in kept)), x.dtype)

    samples = (
        Sample(wide(3, 4), fixed([-1, 0])),
        edge(normal(2, 3, 2, 2, 3), fixed([6, 1, 3], DType.i32)),
        edge(normal(), fixed(0)),
        edge(normal(2, 3), given([1], DType.i64), differs="it needs constant axes"),
        edge(normal(0, 2), fixed([1])),
    )


@op(1)
class Transpose(Movement):
    traits = Trait.VIEW

    def _read_order(self, x: Operand, order: Operand) -> list[int]:
        axes = [int(axis) for axis in listed(order, "the order")] or list(reversed(range(x.rank)))
        require(sorted(axes) == list(range(x.rank)), f"the order {axes} is no permutation of {x.rank} axes")
        return axes

    def shapes(self, x: Operand, order: Operand) -> Shape:
        return tuple(x.shape[a] for a in self._read_order(x, order))

    def reference(self, x: np.ndarray, order: np.ndarray) -> np.ndarray:
        return x.transpose(order.reshape(-1).tolist() or None)

    def lower(self, k: Builder, x: Tensor, order: Tensor) -> Tensor:
        return k.transpose(x, self._read_order(x, order))

    samples = (
        Sample(wide(2, 3, 5), fixed([2, 0, 1])),
        edge(normal(2, 3, 4), fixed([])),
        edge(normal(*RANK_8), fixed([7, 2, 0, 5, 1, 4, 6, 3], DType.i32)),
        edge(normal(37, 19), given([1, 0], DType.i64)),
        edge(normal(), fixed([])),
        edge(normal(3, 0), fixed([1, 0])),
    )
