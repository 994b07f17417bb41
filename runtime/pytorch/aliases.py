"""What each traced tensor holds now. IR has no memory, so a write makes a new value, and views are taken afresh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from twinfer.runtime.graph import Value


class Pair(NamedTuple):
    """A Pair is a complex tensor. Its parts are joined only where IR needs them so."""

    real: Value
    imag: Value


Held = Value | Pair


class View(NamedTuple):
    parent: Slot
    operator: Any
    call: tuple[Sequence[Any], Mapping[str, Any]]
    """These are the operator's arguments after the parent."""
    part: int | None
    """The view is this one of a list that the operator returns."""

    def take(self, parent: torch.Tensor) -> torch.Tensor:
        """Take the same view of a tensor like the parent."""
        result = self.operator(parent, *self.call[0], **self.call[1])
        return result if self.part is None else result[self.part]


@dataclass(eq=False)
class Slot:
    tensor: torch.Tensor
    held: Held
    view: View | None = None
    version: int = 0
    """A root counts the writes to it and to its views. A view has the count at which `held` was right."""
    offset: Any = 0
    """A root began at this element of its storage, or at an unknown one if this is None."""

    @property
    def root(self) -> Slot:
        slot = self
        while slot.view:
            slot = slot.view.parent
        return slot


class Aliases:
    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}

    def __getitem__(self, tensor: torch.Tensor) -> Slot:
        return self._slots[id(tensor)]

    def bind(self, tensor: torch.Tensor, held: Held, view: View | None = None) -> None:
        self._slots[id(tensor)] = Slot(tensor, held, view, view.parent.root.version if view else 0)

    def move(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Let another tensor stand for a slot, and so be the parent of its views."""
        slot = self._slots[id(new)] = self._slots.pop(id(old))
        slot.tensor = new

    def read(self, tensor: torch.Tensor) -> Held:
        slot = self[tensor]
        if slot.view and slot.version != slot.root.version:
            slot.held, slot.version = self.read(slot.view.take(slot.view.parent.tensor)), slot.root.version
        return slot.held

    def write(self, tensor: torch.Tensor, contents: torch.Tensor) -> None:
        """Give new contents to a tensor that is no view."""
        slot = self[tensor]
        slot.held = self.read(contents)
        slot.version += 1
