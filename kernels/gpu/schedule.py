"""What scheduling a kernel gives: functions as source, and which of them to launch for given sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from twinfer.kernels.backend import Relayout
from twinfer.kernels.gpu.function import GpuFunction
from twinfer.kernels.ir.expr import Expr


class Grid(NamedTuple):
    """A function is to run with this many work-groups."""

    function: GpuFunction
    groups: int
    splits: int | None = None
    """If this is set, the function gets it in place of the plan's."""


class LaunchPlan(NamedTuple):
    """A launch runs these grids in order. `splits` follows its arguments, and scratch memory follows its memories."""

    grids: tuple[Grid, ...]
    splits: int = 1
    scratch_bytes: int = 0


class Choice(NamedTuple):
    """Any of these plans does the work, and may be run again without harm. The autotuner takes the fastest."""

    key: str
    """Choices with the same key list like plans in the same order, and share one measurement."""
    plans: tuple[LaunchPlan, ...]


class Schedule(ABC):
    functions: Sequence[GpuFunction]
    """These are all the functions that any launch may use."""
    relayouts: tuple[Relayout, ...] = ()

    @abstractmethod
    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan | Choice:
        """Return what to launch for these values of the kernel's symbols."""
