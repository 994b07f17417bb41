"""Says what a failure's expected values rest on, quoting only those of an op's `choices` that the case meets."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.operands import LayerValues, list_values_at_fault
from twinfer.runtime.triage.trials import Failure

MOST_LAYERS = 30
"""The values inside a larger case are not looked at."""

_SENTENCE_END = re.compile(r"(?<=\.)\s+")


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


_TOPICS: dict[str, Callable[[LayerValues], object]] = {
    r"^Floats round": lambda layer: layer.result_type.is_float,
    r"^A float becomes an integer": lambda layer: layer.result_type.is_integer and not _takes_integers(layer),
    r"in f8e4m3|^The last two take": lambda layer: layer.result_type.is_float and layer.result_type.bits <= 8,
    r"^Narrow floats": lambda layer: layer.result_type.is_float and layer.result_type.bits < 32,
    r"^Version 1|in version 1": lambda layer: layer.node.op.version == 1,
    r"of nothing is (-?inf|NaN)|an empty tensor": lambda layer: any(array.size == 0 for array in layer.operands),
    r"divided by zero": lambda layer: _takes_integers(layer) and (layer.operands[1] == 0).any(),
    r"^The least integer": _has_least_integer,
    r"^Integers? (sums )?wrap": _may_wrap,
    r"^A count that is negative": lambda layer: layer.find_bad_shifts().any(),
    r"^A right shift": lambda layer: "Right" in layer.node.op.type_name and _has_negative_integer(layer.operands[:1]),
    r"^A negative index": _has_odd_index,
    r"^An index that is out of range": _has_bad_index,
    r"^Off the axis": _has_shorter_indices,
    r"^A k above": lambda layer: layer.operands[1].item() > layer.operands[0].shape[vars(layer.node.op)["axis"]],
    r"^A negative integer": lambda layer: _has_negative_integer(layer.operands),
    r"^A negative|negative power": lambda layer: _has_negative_integer(layer.operands[1:]),
    r"^(On integers|Integers|The squares of integers|Blends of integers)": _takes_integers,
    r"^(All |A |A score that is )?NaNs? (?!beats)": lambda layer: layer.has_float(np.isnan),
}
"""A sentence is about the first of these that it matches, and applies if the test holds. Any other always applies."""


def _applies(sentence: str, layer: LayerValues) -> bool:
    return next((bool(test(layer)) for pattern, test in _TOPICS.items() if re.search(pattern, sentence)), True)


def list_choices(layers: Sequence[LayerValues]) -> list[str]:
    """Return the documented choices that these values meet, each as "Op: sentence"."""
    quoted = (
        f"{layer.node.op.type_name}: {sentence}"
        for layer in layers
        for sentence in _SENTENCE_END.split(" ".join(layer.node.op.choices.split()))
        if sentence and _applies(sentence, layer)
    )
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
    if choices := list_choices(layers):
        return f"The expected values follow the specification, and these choices of twinfer's. {' '.join(choices)}"
    if failure.is_wrong and has_special_values(layers):
        return "The expected values follow the specification, and IEEE 754 for NaN and infinities."
    return "The expected values follow the specification."
