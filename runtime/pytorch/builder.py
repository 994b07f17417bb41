"""What an operator's translation is written with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from twinfer.runtime.boundary import Constant
from twinfer.runtime.graph import Value
from twinfer.runtime.pytorch.aliases import Aliases, Held, Pair, View
from twinfer.runtime.pytorch.elements import get_element_type
from twinfer.runtime.pytorch.layers import Layers
from twinfer.runtime.pytorch.sizes import Sizes, get_fixed, is_fixed, is_same

Operand = Any
"""An operand is a Value, a traced tensor, an integer or a list of integers. The integers may be symbolic."""


class Builder:
    """A Builder makes layers of traced tensors, which are fake: they have a type and a shape, but no data."""

    def __init__(self) -> None:
        self.layers = Layers()
        self.sizes = Sizes(self.layers)
        self.aliases = Aliases()
        self.refuse = self.layers.refuse
        self.is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let operators give only fake tensors, and no layers."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def layer(self, type_name: str, *operands: Operand, **attributes: Any) -> Value:
        return self.outputs(type_name, *operands, **attributes)[0]

    def outputs(self, type_name: str, *operands: Operand, **attributes: Any) -> tuple[Value, ...]:
        return self.layers.make(type_name, *map(self.read, operands), **attributes).outputs

    def read(self, x: Any, dtype: torch.dtype | None = None) -> Value:
        """Return an operand or a number as a value, of this type if one is given."""
        if isinstance(x, Tensor):
            held = self.aliases.read(x)
            if isinstance(held, Pair):
                raise self.refuse("twinfer has no translation of it for complex tensors")
            x = held
        if isinstance(x, Value):
            return x if dtype is None else self.layers.convert(x, get_element_type(dtype))
        if isinstance(x, Sequence):
            return self.sizes.compute_list(x)
        return self.sizes.compute(x, get_element_type(dtype or torch.int64))

    def read_constant(self, x: Tensor | Value) -> Any:
        """Return the array that an operand holds in every call, or None if it is computed."""
        op = self.read(x).node.op
        return op.reference() if isinstance(op, Constant) else None

    def bind(self, tensor: Tensor, held: Held, view: View | None = None) -> Tensor:
        self.aliases.bind(tensor, held, view)
        self.sizes.learn_shape(tensor.shape, held.real if isinstance(held, Pair) else held)
        return tensor

    def wrap(self, held: Held, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """Return a value as a tensor, to which PyTorch's operators can be applied."""
        with self.paused():
            tensor = torch.empty(shape, dtype=dtype)
        return self.bind(tensor, held if isinstance(held, Pair) else self.read(held, dtype))

    def map(self, type_name: str, x: Tensor, *operands: Operand, **attributes: Any) -> Tensor:
        """Apply a layer whose result has the shape and the type of its first operand."""
        return self.wrap(self.layer(type_name, x, *operands, **attributes), x.shape, x.dtype)

    def lift(self, x: Any, dtype: torch.dtype) -> Tensor:
        """Return a tensor or a number as a tensor of this type."""
        if isinstance(x, Tensor):
            return x.to(dtype)
        if not dtype.is_complex:
            return self.wrap(self.read(x.real if isinstance(x, complex) else x, dtype), (), dtype)
        parts = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        return self.wrap(Pair(*(self.read(part, dtype) for part in parts)), (), dtype)

    def split(self, z: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """Return the real and the imaginary part of a tensor or a number, in the precision of `dtype`."""
        part_type = (dtype or z.dtype).to_real()
        if not isinstance(z, Tensor):
            z = self.lift(z, part_type.to_complex())
        held = self.aliases.read(z)
        real, imag = held if isinstance(held, Pair) else (held, self.fill(z.shape, 0, part_type))
        return self.wrap(real, z.shape, part_type), self.wrap(imag, z.shape, part_type)

    def pack(self, x: Tensor) -> Value:
        """Return a tensor as IR holds it, which for a complex one is with a last axis of its two parts."""
        held = self.aliases.read(x)
        if not isinstance(held, Pair):
            return held
        return self.layer("Concat", *(self.layer("Unsqueeze", part, [x.ndim]) for part in held), axis=x.ndim)

    def unpack(self, value: Value, rank: int) -> Pair:
        return Pair(self.layer("Gather", value, 0, rank), self.layer("Gather", value, 1, rank))

    def fill(self, shape: Sequence[Any], number: Any, dtype: torch.dtype) -> Value:
        if is_fixed(*shape) and any(is_same(size, 0) for size in shape):
            empty = get_element_type(dtype).cast([]).reshape([get_fixed(size) for size in shape])
            return self.layers.constant(empty, get_element_type(dtype))
        scalar = self.read(number, dtype)
        return self.layer("Broadcast", scalar, shape) if len(shape) else scalar

    def reshape(self, x: Tensor | Value, shape: Sequence[Any]) -> Value:
        """Reshape without asking for a size that the layer can copy or work out."""
        before = x.shape if isinstance(x, Tensor) else None
        if before is not None and len(before) == len(shape) and all(map(is_same, before, shape)):
            return self.read(x)
        varying = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
        if not varying and isinstance(weight := self.read(x).node.op, Constant):
            return Value(self.layers.add(replace(weight, shape=tuple(map(get_fixed, shape)))))
        if any(is_same(size, 0) for size in shape):
            return self.layer("Reshape", x, shape)
        if len(varying) == 1:
            return self.layer("Reshape", x, [-1 if axis in varying else size for axis, size in enumerate(shape)])
        if varying and before is not None and all(a < len(before) and is_same(before[a], shape[a]) for a in varying):
            target = [0 if axis in varying else size for axis, size in enumerate(shape)]
            return self.layer("Reshape", x, target, special_zero=True)
        return self.layer("Reshape", x, shape)


def find_axis(dim: int, x: Tensor) -> int:
    """Return a dimension as counted from the front. A scalar has the one dimension 0."""
    return int(dim) % max(x.ndim, 1)


def find_axes(dims: int | Sequence[int] | None, x: Tensor) -> list[int]:
    """Return the dimensions that a reduction covers: all of them if it names none, and none of a scalar."""
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(find_axis(dim, x) for dim in named) if x.ndim else []


def widen(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which PyTorch computes results of this type."""
    if dtype is torch.bool:
        return torch.uint8
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def as_number(dtype: torch.dtype) -> torch.dtype:
    """Return a type that layers of arithmetic take, which booleans are not."""
    return torch.uint8 if dtype is torch.bool else dtype


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Lay a vector along one axis, so that it broadcasts over the others."""
    return vector.reshape([vector.shape[0], *[1] * (rank - axis - 1)])
