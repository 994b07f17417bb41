"""What an index may be, for the ops whose second input holds positions in their first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from twinfer.runtime.graph import Node, Value
from twinfer.runtime.traits import Trait


def index_limits(node: Node, table: Sequence[int], value_of: Callable[[Value], np.ndarray | None]) -> list[int]:
    """Return the sizes of the table's axes that the indices address, or of all that they may if that is unknown."""
    if Trait.INDEXES_BY_TUPLES in node.op.traits:
        return list(table[getattr(node.op, "batch_dims", 0) :])
    axis = value_of(node.inputs[-1]) if Trait.AXIS_IS_LAST_INPUT in node.op.traits else getattr(node.op, "axis", 0)
    return list(table) if axis is None or not table else [table[int(np.asarray(axis).item())]]
