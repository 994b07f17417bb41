"""What every device offers, whoever wrote it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from twinfer.runtime.errors import InputError, UnsupportedError
from twinfer.runtime.graph import Graph
from twinfer.runtime.machine import State as State
from twinfer.runtime.passes.pipeline import Capabilities

if TYPE_CHECKING:
    from twinfer.runtime.executor.context import ExecutionContext

Progress = Callable[[str, int, int], None]
"""It is told what is being compiled, how many steps are done, and how many there are."""


@dataclass(frozen=True)
class DeviceInfo:
    id: str
    name: str
    driver: str
    emulated: bool = False
    details: Mapping[str, str | int | bool] = field(default_factory=dict)
    """These are whatever else a bug report should say: instruction set, threads, memory, library versions."""


@dataclass(frozen=True)
class Outcome:
    outputs: list[np.ndarray]
    """They are in the model's order, and the caller owns them."""
    fallback_layers: int = 0
    """The reference computed this many distinct layers in the device's place, constant folding aside."""


class Executable(ABC):
    """A model on a device. It takes one call at a time, and dropping it frees what it holds."""

    precision: str | None = None
    """A device that may not take the precision asked of it names the one that it took, such as "bf16"."""
    native_context: ExecutionContext | None = None
    """Our own devices have this, through which the generation engine runs graphs over the model's weights."""

    @abstractmethod
    def run(self, inputs: Sequence[np.ndarray], state: State | None = None, deadline: float | None = None) -> Outcome:
        """Run on arrays in the model's order, each already checked against its input's type and shape.

        Kernels may be compiled here, the first time that a kind of shape is seen. `state` is read and
        updated; without one, variables start fresh. `deadline` is a `time.monotonic()` reading.
        The inputs are only lent: whatever outlives the call must be a copy.
        """

    def open_context(self, threads: int | None = None) -> Executable:
        """Return another execution context over the same programs and weights, which may run beside this one.

        A device that has no such contexts returns this executable itself, and calls must then wait for each other.
        """
        return self

    def read_variables(self, state: State) -> dict[str, np.ndarray]:
        """Return copies of what a state's variables hold, by id, if the device has its own way to tell."""
        return {}

    def profile(self, inputs: Sequence[np.ndarray], state: State | None = None) -> list[Any]:
        """Run a call, and return each kernel's `layers` and `seconds` in the order in which they ran."""
        raise UnsupportedError("the device cannot time its kernels one by one")

    def sources(self) -> dict[str, str]:
        """Return the kernel source generated so far, by file name."""
        return {}


class Device(ABC):
    info: DeviceInfo

    @property
    def capabilities(self) -> Capabilities | None:
        """Return what chooses this device's passes, or None if it runs none of twinfer's."""
        return None

    def with_options(self, options: Mapping[str, str]) -> Device:
        """Return this device with these plugin options set."""
        raise InputError(f"{self.info.id} takes no options")

    @abstractmethod
    def compile(self, graph: Graph, precision: str | None = None, progress: Progress | None = None) -> Executable:
        """`precision` is the suffix of a device id, such as "f16". None keeps the declared types."""
