"""Says what a failure's expected values rest on, quoting only those of an op's `choices` that the case meets."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from twinfer.runtime.choices import Choice, When, list_choices
from twinfer.runtime.dtypes import DType
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.operands import LayerValues, list_values_at_fault
from twinfer.runtime.triage.trials import Failure

MOST_LAYERS = 30
"""The values inside a larger case are not looked at."""


def _has_negative_integer(arrays: Sequence[np.ndarray]) -> bool:
    return any(DType.of(array).is_integer and (array < 0).any() for array in arrays)


def _takes_integers(layer: LayerValues) -> bool:
    return not layer.operands or DType.of(layer.operands[0]).is_integer


def _may_wrap(layer: LayerValues) -> bool:
    misfits = layer.find_misfits()
    return _takes_integers(layer) and (misfits is None or bool(misfits.any()))


def _has_least_integer(layer: LayerValues) -> bool:
    return _takes_integers(layer) and bool((layer.operands[0] == DType.of(layer.operands[0]).limits[0]).any())


def _has_odd_index(layer: LayerValues) -> bool:
    return Trait.INDEXES not in layer.node.op.traits or bool(layer.find_bad_indices(allow_negative=False).any())


def _has_bad_index(layer: LayerValues) -> bool:
    return Trait.INDEXES not in layer.node.op.traits or bool(layer.find_bad_indices().any())


def _has_shorter_indices(layer: LayerValues) -> bool:
    shorter = np.less(layer.operands[1].shape, layer.operands[0].shape)
    return bool(np.delete(shorter, vars(layer.node.op)["axis"]).any())


_CONDITIONS: dict[When, Callable[[LayerValues], object]] = {
    When.ALWAYS: lambda layer: True,
    When.VERSION_1: lambda layer: layer.node.op.version == 1,
    When.EMPTY: lambda layer: any(array.size == 0 for array in layer.operands),
    When.NAN: lambda layer: layer.has_float(np.isnan),
    When.FLOAT_RESULT: lambda layer: layer.result_type.is_float,
    When.NARROW_FLOAT_RESULT: lambda layer: layer.result_type.is_float and layer.result_type.bits < 32,
    When.BYTE_FLOAT_RESULT: lambda layer: layer.result_type.is_float and layer.result_type.bits <= 8,
    When.FLOAT_TO_INTEGER: lambda layer: layer.result_type.is_integer and not _takes_integers(layer),
    When.INTEGERS: _takes_integers,
    When.INTEGERS_AS_FLOATS: _takes_integers,
    When.OVERFLOW: _may_wrap,
    When.LEAST_INTEGER: _has_least_integer,
    When.ZERO_DIVISOR: lambda layer: _takes_integers(layer) and (layer.operands[1] == 0).any(),
    When.NEGATIVE_INTEGER: lambda layer: _has_negative_integer(layer.operands[:1]),
    When.NEGATIVE_ARGUMENT: lambda layer: _has_negative_integer(layer.operands[1:]),
    When.BAD_SHIFT: lambda layer: layer.find_bad_shifts().any(),
    When.BAD_INDEX: _has_bad_index,
    When.NEGATIVE_OR_BAD_INDEX: _has_odd_index,
    When.SHORT_INDICES: _has_shorter_indices,
    When.LARGE_COUNT: lambda layer: layer.operands[1].item() > layer.operands[0].shape[vars(layer.node.op)["axis"]],
}


def find_choices(layer: LayerValues) -> list[Choice]:
    """Return those of an op's choices that a layer's values meet."""
    return [choice for choice in list_choices(layer.node.op.choices) if _CONDITIONS[choice.when](layer)]


def quote_choices(layers: Sequence[LayerValues]) -> list[str]:
    """Return the choices that these values meet, each as "Op: sentence"."""
    quoted = (f"{layer.node.op.type_name}: {choice.text}" for layer in layers for choice in find_choices(layer))
    return list(dict.fromkeys(quoted))


def has_special_values(layers: Sequence[LayerValues]) -> bool:
    """Return whether any layer computes with a NaN or an infinity. One that only moves them has one right answer."""
    computing = (layer for layer in layers if Trait.MOVES_DATA not in layer.node.op.traits)
    return any(layer.has_float(np.isnan) or layer.has_float(np.isinf) for layer in computing)


def describe_basis(failure: Failure) -> str:
    """Say what the expected values rest on."""
    if len(failure.case.layers) > MOST_LAYERS:
        return "The expected values follow the specification, and where that is silent, twinfer's documented choices."
    layers = list_values_at_fault(failure)
    if choices := quote_choices(layers):
        return f"The expected values follow the specification, and these choices of twinfer's. {' '.join(choices)}"
    if failure.is_wrong and has_special_values(layers):
        return "The expected values follow the specification, and IEEE 754 for NaN and infinities."
    return "The expected values follow the specification."
