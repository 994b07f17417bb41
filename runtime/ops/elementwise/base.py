"""What the ops that work on one element at a time have in common: type checks and broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any, ClassVar, Literal

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Op, Operand, common_type, op
from twinfer.runtime.ops.samples import Sample, normal, wide
from twinfer.runtime.shapes import Dim, Shape, broadcast, require, same_shape

ANY_FLOAT = tuple(dtype for dtype in DType if dtype.is_float)
ANY_INTEGER = tuple(dtype for dtype in DType if dtype.is_integer)
ANY_NUMBER = ANY_FLOAT + ANY_INTEGER

AT_THE_LIMITS = "it computes integers in f32 or 32 bits, and treats NaN and infinities in its own way"
NOT_IN_PLUGIN = "its CPU plugin does not implement this"


@op()
class Elementwise(Op):
    """A definition gives two functions of one value from each input: `formula` for arrays, `element` for kernels."""

    accepts: ClassVar[Sequence[DType]] = ANY_FLOAT
    formula: ClassVar[Any]
    element: ClassVar[Any]

    def dtypes(self, *operands: DType) -> DType:
        return common_type(*operands, among=self.accepts)

    def _apply_formula(self, *operands: np.ndarray) -> np.ndarray:
        return self.formula(*operands)

    def _lower_element(self, k: Builder, *operands: Tensor) -> Tensor:
        return k.elementwise(self.element, *operands)

    # Left untyped, so that a definition that overrides them may name its inputs.
    reference: ClassVar[Any] = _apply_formula
    lower: ClassVar[Any] = _lower_element


@op()
class Unary(Elementwise):
    def shapes(self, x: Operand) -> Shape:
        return x.shape

    samples: ClassVar[Sequence[Sample]] = (
        Sample(normal(3, 37, scale=2)),
        Sample(wide(41), differs=AT_THE_LIMITS),
        Sample(normal(), types=[DType.f32]),
    )


@op()
class Broadcasting(Elementwise):
    auto_broadcast: Literal["numpy", "none", "pdpd"] = "numpy"
    broadcast_axis: int | None = field(default=None, metadata={"xml": "auto_broadcast.auto_broadcast_axis"})

    leader: ClassVar[int] = 0
    """Under "pdpd" broadcasting, the other inputs take the shape of the input at this position."""

    def joint_shape(self, *operands: Operand) -> Shape:
        shapes = self._align_shapes([x.shape for x in operands])
        if self.auto_broadcast == "numpy":
            return broadcast(*shapes)
        joint = shapes[self.leader]
        for shape in shapes:
            if self.auto_broadcast == "none":
                joint = same_shape(joint, shape, "auto_broadcast is none, but the shapes")
            else:
                require_spreads(shape, joint, "under auto_broadcast pdpd, the shape")
        return joint

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        shapes = self._align_shapes([x.shape for x in operands])
        return self.formula(*map(np.reshape, operands, shapes))

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        return k.elementwise(self.element, *self.align_operands(k, *operands))

    def align_operands(self, k: Builder, *operands: Tensor) -> list[Tensor]:
        shapes = self._align_shapes([x.shape for x in operands])
        return [x if x.rank == len(shape) else k.reshape(x, shape) for x, shape in zip(operands, shapes, strict=True)]

    def _align_shapes(self, shapes: list[Shape]) -> list[Shape]:
        """Return the shapes with axes of 1 added or dropped at the end, so that NumPy's rule pairs the right axes."""
        start, rank = self.broadcast_axis, len(shapes[self.leader])
        if self.auto_broadcast != "pdpd" or start is None or start == -1:
            return shapes
        require(0 <= start <= rank, f"the broadcast axis {start} is outside rank {rank}")
        for n, shape in enumerate(shapes):
            fits = n == self.leader or all(dim == 1 for dim in shape[rank - start :])
            require(fits, f"the shape {list(shape)} does not fit in rank {rank} from axis {start}")
        return [s if n == self.leader else (*s, *[1] * rank)[: rank - start] for n, s in enumerate(shapes)]


@op()
class Binary(Broadcasting):
    def shapes(self, a: Operand, b: Operand) -> Shape:
        return self.joint_shape(a, b)

    samples: ClassVar[Sequence[Sample]] = (
        Sample(normal(2, 1, 19), normal(3, 1)),
        Sample(wide(67), wide(67), auto_broadcast="none", differs=AT_THE_LIMITS),
    )


def require_spreads(shape: Sequence[Dim], target: Sequence[Dim], what: str) -> None:
    """Refuse a shape that does not broadcast to the target, or that would widen it."""
    message = f"{what} {list(shape)} does not broadcast to {list(target)}"
    require(len(shape) <= len(target), message)
    for dim, full in zip(reversed(shape), reversed(target), strict=False):
        require((dim == 1) | (dim == full), message)
