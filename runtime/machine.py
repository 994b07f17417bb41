"""What a device offers to the ops that the host drives, such as control flow and state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph
from twinfer.runtime.op import Held, Op

State = dict[str, Any]
"""The variables of one sequence of calls, by id. The values mean something only to the executable that stored them.

A worker counts each value's `nbytes`, if it has that, against its memory budget. A step that fails ends its sequence
if a value has no `nbytes`, or has a true `changes_in_place`, since the earlier state is then lost.
"""


class Machine(Protocol):
    """A device in the middle of a call, as `Op.drive` sees it. Each method checks the call's deadline."""

    state: State

    def hold(self, array: np.ndarray, dtype: DType) -> Held:
        """Hand a tensor to the device."""

    def call(self, graph: Graph, *inputs: Held) -> list[Held]:
        """Run a graph. What is compiled is kept for as long as that Graph object lives."""

    def apply(self, op: Op, *inputs: Held, fixed: Sequence[int] = ()) -> list[Held]:
        """Run one op. Every size is symbolic, except those of the inputs at the positions in `fixed`."""
