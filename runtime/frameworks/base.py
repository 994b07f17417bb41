"""What a model offers in any framework. Tensors go in and out as IR holds them, so complex ones are pairs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.graph import Graph
from twinfer.runtime.machine import State

Alter = Callable[[np.ndarray], np.ndarray]
"""It gives other values of the same type and shape."""


@dataclass(frozen=True)
class Operator:
    """An operator is one node of the source graph."""

    name: str
    type: str
    results: tuple[str, ...] = ()
    """The values that it computes have these names."""
    line: str | None = None
    """It comes from this line of the author's code, if the file says."""


@dataclass(frozen=True)
class Outline:
    """An outline is all that is known of a source model where its framework is not loaded."""

    signature: Signature
    operators: tuple[Operator, ...]
    """Producers come first."""
    examples: tuple[np.ndarray, ...] = ()
    """The file holds these inputs, or none at all."""


@dataclass(frozen=True, eq=False)
class SourceGraph(Graph):
    """This stands for a source model on its way to the framework's device, which reads the file itself."""

    path: str = ""


class SourceModel(ABC):
    outline: Outline

    @abstractmethod
    def run(self, inputs: Sequence[np.ndarray], state: State | None = None) -> list[np.ndarray]:
        """Return the outputs, or raise InputError if the framework refuses the inputs."""

    @abstractmethod
    def run_altered(self, inputs: Sequence[np.ndarray], alter: Alter) -> list[np.ndarray]:
        """Run the model, and alter each input and each operator's result on the way."""

    def run_independently(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Return the outputs by a second implementation of the format, if it has one that can run the model."""
        return None

    @abstractmethod
    def record(self, inputs: Sequence[np.ndarray]) -> Recording:
        """Run the model, and keep every value."""

    @abstractmethod
    def print_graph(self) -> str:
        """Return the graph as text for a bug report."""


class Recording(ABC):
    """A recording holds the values of one run, from which any cut of the model can be fed."""

    @abstractmethod
    def write_cut(
        self, operators: Collection[str], path: Path, is_dynamic: bool = False, disguise: Alter | None = None
    ) -> list[np.ndarray]:
        """Save these operators as a model of their own, and return the inputs that they had.

        What they read of other operators becomes an input, or a constant if the model's inputs do not affect it.
        With `disguise`, the weights and the inputs are altered by it, and no name of the model's is kept.
        """
