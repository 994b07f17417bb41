"""Ops that repeat a tensor."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from twinfer.runtime.choices import Choice, When
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Tensor
from twinfer.runtime.op import Operand, op
from twinfer.runtime.ops.movement.base import RANK_8, Movement, edge, listed
from twinfer.runtime.ops.samples import Sample, fixed, given, normal, wide
from twinfer.runtime.shapes import Shape, broadcast, greatest, require
from twinfer.runtime.traits import Trait


@op(1, 3)
class Broadcast(Movement):
    mode: Literal["numpy", "explicit", "none", "bidirectional"] = "numpy"
    """The mode "none" is another word for "explicit"."""

    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT

    @classmethod
    def list_file_defaults(cls, version: int, input_count: int) -> dict[str, Any]:
        return {"mode": "none"} if version == 1 and input_count == 3 else {}

    @property
    def _is_explicit(self) -> bool:
        return self.mode in ("explicit", "none")

    def _map_axes(self, x: Operand, rank: int, mapping: Operand | None) -> list[int]:
        """Return the output axis for each axis of the input."""
        require(x.rank <= rank, f"a tensor of rank {x.rank} cannot be broadcast to rank {rank}")
        if not self._is_explicit:
            return list(range(rank - x.rank, rank))
        if mapping is None:
            raise OperandError("the explicit mode needs axes_mapping as a third input")
        axes = [int(axis) for axis in listed(mapping, "axes_mapping")] if x.rank else []
        require(
            len(axes) == x.rank and axes == sorted(set(axes) & set(range(rank))),
            f"axes_mapping {axes} must name {x.rank} of the output's {rank} axes, in rising order",
        )
        return axes

    def shapes(self, x: Operand, target: Operand, mapping: Operand | None = None) -> Shape:
        shape = tuple(listed(target, "the target shape"))
        for dim in shape:
            require(dim >= 0, f"the target shape {list(shape)} has a negative size")
        if self.mode == "bidirectional":
            return broadcast(x.shape, shape)
        for dim, axis in zip(x.shape, self._map_axes(x, len(shape), mapping), strict=True):
            require((dim == 1) | (dim == shape[axis]), f"shape {list(x.shape)} does not broadcast to {list(shape)}")
        return shape

    def reference(self, x: np.ndarray, target: np.ndarray, mapping: np.ndarray | None = None) -> np.ndarray:
        shape = tuple(target.reshape(-1).tolist())
        if self._is_explicit and mapping is not None and x.ndim:
            x = np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in mapping])
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))

    def lower(self, k: Builder, x: Tensor, target: Tensor, mapping: Tensor | None = None) -> Tensor:
        shape = self.shapes(x, target, mapping)
        if self._is_explicit:
            x = k.reshape(x, placed([1] * len(shape), self._map_axes(x, len(shape), mapping), x.shape))
        return k.broadcast(x, shape)

    samples = (
        Sample(wide(3, 1, 4), fixed([2, 3, 2, 4])),
        edge(normal(3, 1), fixed([2, 3, 5, 4]), fixed([1, 3]), mode="explicit"),
        edge(normal(4, 1, 3), given([2, 1], DType.i32), mode="bidirectional", versions=[3]),
        edge(normal(), fixed(RANK_8)),
        edge(normal(), fixed([]), differs="a scalar target crashes it"),
        edge(normal(1, 3), given([0, 3], DType.i64)),
    )


@op(1)
class Tile(Movement):
    traits = Trait.COPY | Trait.SELECTS | Trait.BOUNDED_BY_INPUT
    choices = Choice("A negative number of repeats counts as 0.", When.NEGATIVE_ARGUMENT)

    def shapes(self, x: Operand, repeats: Operand) -> Shape:
        counts = listed(repeats, "the repeats")
        rank = max(x.rank, len(counts))
        dims, counts = [1] * (rank - x.rank) + [*x.shape], [1] * (rank - len(counts)) + counts
        return tuple(dim * greatest(count, 0) for dim, count in zip(dims, counts, strict=True))

    def reference(self, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.tile(x, repeats.reshape(-1).tolist())

    def lower(self, k: Builder, x: Tensor, repeats: Tensor) -> Tensor:
        shape = self.shapes(x, repeats)
        return k.map(shape, lambda i: x.at(*(i[a - x.rank] % dim for a, dim in enumerate(x.shape))), x.dtype)

    samples = (
        Sample(wide(3, 4), fixed([2, 1, 3])),
        edge(normal(*RANK_8), fixed([2, 2], DType.i32)),
        edge(normal(2, 3), given([3, 2], DType.i64)),
        edge(normal(), fixed([4])),
        edge(normal(2, 3), fixed([0, 2])),
        edge(normal(2, 3), given([2, -1], DType.i64)),
    )
