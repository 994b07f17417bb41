"""Tensors as text for people to read."""

from collections.abc import Sequence

import numpy as np

from twinfer.runtime.diff.compare import plain_value
from twinfer.runtime.dtypes import DType
from twinfer.service.datatypes import datatype_of
from twinfer.service.schemas.results import OutputPreview
from twinfer.service.wire import classification

_VALUES_SHOWN = 64
_CLASSES_SHOWN = 5


def spell_value(value: np.generic | bytes) -> str:
    """Return an element with every digit that it has."""
    return str(value if isinstance(value, np.floating) else plain_value(value))


def preview_output(name: str, array: np.ndarray, labels: Sequence[str]) -> OutputPreview:
    dtype, flat = DType.of(array), array.reshape(-1)
    datatype, values = datatype_of(dtype), list(map(spell_value, flat[:_VALUES_SHOWN]))
    preview = OutputPreview(name=name, datatype=datatype.name, shape=list(array.shape), values=values)
    if dtype.is_number:
        finite = flat[np.isfinite(flat)] if dtype.is_float else flat
        preview.not_finite = flat.size - finite.size
        if finite.size:
            preview.minimum, preview.maximum = spell_value(finite.min()), spell_value(finite.max())
        if labels and flat.size == len(labels):
            preview.classes = [line.decode() for line in classification.best(flat, datatype, _CLASSES_SHOWN, labels)]
    return preview
