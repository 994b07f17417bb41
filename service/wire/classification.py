"""Triton's classification extension: an output's best classes, as text."""

from collections.abc import Sequence

import numpy as np

from twinfer.runtime.errors import InputError, LimitError
from twinfer.service.datatypes import Datatype

_MAX_LINES = 1_000_000


def best(scores: np.ndarray, datatype: Datatype, count: int, labels: Sequence[str]) -> np.ndarray:
    """Return the best classes as [batch, count], or [count] for a vector. A tie goes to the lower index, NaN last."""
    if datatype.paired or not datatype.element.is_number:
        raise InputError(f"classification needs real numbers, not {datatype.name}")
    batch = scores.shape[:1] if scores.ndim > 1 else ()
    if not scores.size:
        return np.empty((*batch, 0), object)
    rows = scores.reshape(*batch or [1], -1)
    if len(rows) * min(count, rows.shape[1]) > _MAX_LINES:
        raise LimitError(f"the classification would have more than the limit of {_MAX_LINES} entries")
    # Negating an integer can overflow, while inverting its bits reverses the order exactly.
    keys = -rows.astype(np.float64) if datatype.element.is_float else ~rows
    ranked = np.argsort(keys, axis=1, kind="stable")[:, :count]
    lines = [_line(row[index], index, labels) for row, order in zip(rows, ranked, strict=True) for index in order]
    return np.array(lines, object).reshape(*batch, -1)


def _line(score: np.generic, index: int, labels: Sequence[str]) -> bytes:
    label = f":{labels[index]}" if index < len(labels) else ""
    return f"{score!s}:{index}{label}".encode()
