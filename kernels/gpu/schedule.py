"""What scheduling a kernel gives: functions in OpenCL C, and which of them to launch for given sizes."""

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


class LaunchPlan(NamedTuple):
    """A launch runs these grids in order. `splits` follows its arguments, and scratch memory follows its memories."""

    grids: tuple[Grid, ...]
    splits: int = 1
    scratch_bytes: int = 0


class Schedule(ABC):
    functions: Sequence[GpuFunction]
    """These are all the functions that any launch may use."""
    relayouts: tuple[Relayout, ...] = ()

    @abstractmethod
    def plan(self, sizes: dict[Expr, Any]) -> LaunchPlan:
        """Return what to launch for these values of the kernel's symbols."""
