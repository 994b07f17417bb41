"""Layouts, such as NCHW or N...C, which say what each axis of a tensor means, and conversions between two of them."""

import re
from dataclasses import dataclass

from twinfer.runtime.adaptation.layers import add_layer
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import DeclaredShape, Value

_UNNAMED, _ELLIPSIS = "?", "..."
_AXIS = re.compile(r"\.\.\.|\?|\w+", re.ASCII)
_LONG_NAMES = {"BATCH": "N", "CHANNELS": "C", "DEPTH": "D", "HEIGHT": "H", "WIDTH": "W"}


@dataclass(frozen=True)
class Layout:
    """The names of a tensor's axes. `?` is one axis without a name, and `...` is any number of them."""

    axes: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "Layout":
        """Read NCHW, or the form that an IR holds, [N,C,H,W]."""
        text = text.upper().replace(" ", "")
        listed = text.startswith("[") and text.endswith("]")
        axes = text[1:-1].split(",") if listed else re.findall(r"\.\.\.|.", text)
        axes = [_LONG_NAMES.get(axis, axis) for axis in axes]
        single = [axis for axis in axes if axis != _UNNAMED]
        if not axes or not all(map(_AXIS.fullmatch, axes)) or len(set(single)) < len(single):
            raise ModelError(f"{text!r} is not a layout, such as NCHW, N?C or N...C, that names each axis once")
        return Layout(tuple(axes))

    @staticmethod
    def stated(text: str | None) -> "Layout":
        """Read the layout that a file states. Where it states none that can be read, the batch comes first."""
        try:
            return Layout.parse(text or "")
        except ModelError:
            return Layout(("N", _ELLIPSIS))

    def __str__(self) -> str:
        return f"[{','.join(self.axes)}]"

    @property
    def rank(self) -> int | None:
        """Return the number of axes, or None if any number will do."""
        return None if _ELLIPSIS in self.axes else len(self.axes)

    @property
    def names(self) -> set[str]:
        return set(self.axes) - {_UNNAMED, _ELLIPSIS}

    def find(self, name: str, rank: int) -> int | None:
        """Return the position of an axis in a tensor of this rank, or None if it has no such axis."""
        if name not in self.axes:
            return None
        position = self.axes.index(name)
        if _ELLIPSIS in self.axes[:position]:
            position += rank - len(self.axes)
        return position if 0 <= position < rank else None

    def fits(self, rank: int) -> bool:
        return rank >= len(self.axes) - 1 if self.rank is None else rank == self.rank

    def expand(self, rank: int) -> tuple[str, ...]:
        """Return one entry for each axis of a tensor of this rank."""
        if not self.fits(rank):
            raise ModelError(f"the layout {self} does not fit a tensor of rank {rank}")
        spare = rank - len(self.axes) + 1
        return tuple(name for axis in self.axes for name in ([_UNNAMED] * spare if axis == _ELLIPSIS else [axis]))


NHWC = Layout.parse("NHWC")
YUV_PLANE = Layout.parse("[N,?,?,YUV]")
"""The layout of an input that takes NV12 or I420 data, which a decoded image file is not."""


@dataclass(frozen=True)
class Conversion:
    """The way from one layout to another: axes of size 1 are put in front, and then all are permuted."""

    source: Layout
    """The source's layout, with the names that only the target gave."""
    added: int = 0
    order: tuple[int, ...] = ()
    """For each axis of the target, where it lies before the permutation. It is empty if nothing moves."""

    @staticmethod
    def between(source: Layout, target: Layout, rank: int | None) -> "Conversion":
        """Find the conversion for a target of this rank. Axes that only one side names keep their order."""
        if source == target:
            return Conversion(source)
        rank = next((known for known in (rank, target.rank, source.rank) if known is not None), None)
        if rank is None:
            raise ModelError(f"{source} cannot be converted to {target}, as the tensor's rank is unknown")
        after = target.expand(rank)
        added: tuple[str, ...] = ()
        if len(target.names) == target.rank and len(source.names) == source.rank:
            added = tuple(axis for axis in after if axis not in source.names)
        before = added + source.axes if added else source.expand(rank)
        if len(before) != rank or not (source.names <= target.names or target.names <= source.names):
            raise ModelError(f"{source} and {target} do not name the same axes")
        shared = set(before) & target.names
        others = (position for position, axis in enumerate(before) if axis not in shared)
        order = tuple(before.index(axis) if axis in shared else next(others) for axis in after)
        named = [after[order.index(position)] if axis == _UNNAMED else axis for position, axis in enumerate(before)]
        return Conversion(Layout(tuple(named[len(added) :])), len(added), order)

    def source_shape(self, target: DeclaredShape) -> DeclaredShape:
        """Return the shape that this conversion turns into `target`."""
        if target is None or not self.order:
            return target
        return tuple(target[self.order.index(position)] for position in range(self.added, len(target)))

    def apply(self, value: Value, name: str) -> Value:
        """Add the conversion's layers, under this name, behind a value."""
        if self.added:
            value = add_layer(f"{name}/added_axes", "Unsqueeze", value, list(range(self.added)))
        return value if list(self.order) == sorted(self.order) else add_layer(name, "Transpose", value, self.order)
