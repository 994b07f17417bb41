"""Where a worker reads a model from."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.weights import bin_beside


class ModelSource(Hashable, Protocol):
    """A source gives a worker its graph. It is small, picklable and hashable, and equal ones give the same graph."""

    def read(self) -> Graph: ...


@runtime_checkable
class RoutedSource(ModelSource, Protocol):
    """This model reaches each device in a form of its own, such as through one converter or another."""

    def route_to(self, device: DeviceId) -> ModelSource:
        """Return what the device is to run, or raise the reason why there is nothing."""


@dataclass(frozen=True)
class ModelFiles:
    xml: str | os.PathLike[str]
    weights: str | os.PathLike[str] | None = None
    """None looks beside the XML."""
    revision: str = ""
    """This tells apart different models that have been stored under one path."""

    def __post_init__(self) -> None:
        # Absolute, as a worker has its own working directory; plain strings, as they cross to it on every call.
        object.__setattr__(self, "xml", os.path.abspath(self.xml))
        object.__setattr__(self, "weights", self.weights and os.path.abspath(self.weights))

    def read(self) -> Graph:
        return read_model(Path(self.xml), Path(self.weights) if self.weights else None)

    def files(self) -> dict[str, Path]:
        weights = Path(self.weights or bin_beside(Path(self.xml)))
        return {"model.xml": Path(self.xml)} | ({"model.bin": weights} if weights.exists() else {})

    def copied_to(self, folder: Path) -> ModelFiles:
        return ModelFiles(folder / "model.xml")
