"""Finds where a case leaves its ops' domains. The specification defines no one answer there, so devices may differ."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twinfer.runtime.choices import When
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.choices import find_choices
from twinfer.runtime.triage.operands import LayerValues, find_wrong_elements, list_layer_values
from twinfer.runtime.triage.trials import Failure

_NEGATIVE_INDICES_SINCE = {
    "Gather": 8,
    "GatherElements": 6,
    "GatherND": 5,
    "ScatterElementsUpdate": 12,
    "ScatterNDUpdate": 15,
}
_ZERO_FILL_SINCE = {"Gather": 8}
"""From this version on, the specification says that an index out of range gives zeros."""
_SATURATING = (When.FLOAT_TO_INTEGER, When.INTEGERS_AS_FLOATS)


@dataclass(frozen=True)
class Violation:
    reason: str
    excuses: Callable[[Failure], bool] = lambda failure: not failure.is_costly
    """It tells whether a failure is within the device's freedom. Dying and hanging never are."""
    is_undefined: bool = True
    """If this is False the input is valid, and the specification only leaves part of the answer open."""
    repair: Callable[[], ReferenceCase | None] = lambda: None
    """It builds the same case inside the domain, if there is a way."""
    caveat: str | None = None
    """A report of a failure that is not excused says this, if the input is valid."""


class _Elements(NamedTuple):
    reason: str
    mask: np.ndarray


def find_violation(case: ReferenceCase) -> Violation | None:
    for layer in list_layer_values(case):
        if found := _check_random(layer) or _check_indices(case, layer) or _check_elements(case, layer):
            return found
        if layer.node.op.type_name.startswith("Reduce") and layer.result.size and not layer.operands[0].size:
            return Violation("it reduces no elements")
    return None


def _check_random(layer: LayerValues) -> Violation | None:
    """Leave a random op's numbers to the device, but not their shape or their range."""
    if layer.node.op.type_name == "RandomUniform":
        low, high = sorted(float(limit.item()) for limit in layer.operands[1:3])
    elif layer.node.op.type_name == "Multinomial":
        low, high = 0, layer.operands[0].shape[-1] - 1
    else:
        return None

    def is_in_range(failure: Failure) -> bool:
        if not failure.is_wrong or any(mismatch.comparison.disagreement for mismatch in failure.mismatches):
            return False
        drawn = failure.outputs[-1][0].astype(np.float64)
        return bool(((drawn >= low) & (drawn <= high)).all())

    reason = f"the op is random, so any numbers from {low:g} to {high:g} would do"
    caveat = f"The expected numbers are only an example: {reason}."
    return Violation(reason, is_in_range, is_undefined=False, caveat=caveat)


def _check_indices(case: ReferenceCase, layer: LayerValues) -> Violation | None:
    op = layer.node.op
    if Trait.INDEXES not in op.traits:
        return None
    indices = layer.operands[1]
    allow_negative = op.version >= _NEGATIVE_INDICES_SINCE.get(op.type_name, np.inf)
    bad = layer.find_bad_indices(allow_negative)
    if not bad.any():
        return _check_repeats(layer)

    def repair() -> ReferenceCase | None:
        limits = np.maximum(layer.find_index_limits(), 1)
        inside = np.where(bad, np.nan_to_num(indices.astype(np.float64) % limits).astype(indices.dtype), indices)
        return _replace_operand(case, layer, 1, inside)

    if op.version >= _ZERO_FILL_SINCE.get(op.type_name, np.inf):
        return Violation("an index is out of range", lambda failure: failure.status == "failed", False, repair)
    is_outside = layer.find_bad_indices().any()
    reason = "an index is out of range" if is_outside else "an index is negative, which this version does not allow"
    return Violation(reason, repair=repair)


def _check_repeats(layer: LayerValues) -> Violation | None:
    """Find a scatter that writes one element twice, in an order that the specification leaves open."""
    op, indices = layer.node.op, layer.operands[1]
    if not op.type_name.startswith("Scatter") or getattr(op, "reduction", "none") != "none":
        return None
    if not indices.size or layer.result_type is DType.string:
        return None
    places = indices.astype(np.int64) % layer.find_index_limits()
    if op.type_name == "ScatterElementsUpdate":
        repeats = (np.diff(np.sort(places, axis := int(layer.operands[-1].item())), axis=axis) == 0).any()
    else:
        rows = places.reshape(-1, places.shape[-1] if Trait.INDEXES_BY_TUPLES in op.traits else 1)
        repeats = len(np.unique(rows, axis=0)) < len(rows)
    if not repeats:
        return None
    updates = layer.operands[2].astype(np.float64)

    def holds_other_updates(failure: Failure) -> bool:
        if (wrong := find_wrong_elements(failure, layer.node)) is None:
            return False
        actual = failure.sides(failure.mismatches[0])[0][wrong].astype(np.float64)
        return bool(np.isin(actual, updates).all()) and wrong.sum() <= updates.size // 2

    return Violation("an element is written twice, in an order that is left open", holds_other_updates, False)


def _list_undefined_elements(layer: LayerValues) -> Iterator[_Elements]:
    operands, op = layer.aligned_operands, layer.node.op
    if not operands or not layer.result_type.is_number or not DType.of(operands[0]).is_number:
        return
    if op.type_name in ("Divide", "Mod", "FloorMod"):
        yield _Elements("it divides by zero", operands[1] == 0)
        if layer.result_type.is_integer and (least := layer.result_type.limits[0]):
            yield _Elements("it divides the least integer by -1", (operands[0] == least) & (operands[1] == -1))
    if Trait.SHIFTS in op.traits:
        counts = np.broadcast_to(layer.find_bad_shifts(), layer.result.shape)
        yield _Elements("a shift count is negative, or the type's width or more", counts)
    if (exact := layer.exact_result) is None:
        return
    is_finite = np.all([np.isfinite(operand.astype(np.float64)) for operand in operands], axis=0)
    has_no_value = ~np.isfinite(exact) if layer.result_type.is_integer else np.isnan(exact)
    yield _Elements("an operand is outside the function's domain", is_finite & has_no_value)
    yield _Elements("the result's type has no NaN", np.isnan(exact) & ~np.isnan(layer.result.astype(np.float64)))
    if any(choice.when in _SATURATING for choice in find_choices(layer)):
        misfits = layer.find_misfits()
        yield _Elements("the result does not fit its integer type", np.asarray(misfits))


def _check_elements(case: ReferenceCase, layer: LayerValues) -> Violation | None:
    found = [elements for elements in _list_undefined_elements(layer) if elements.mask.any()]
    if not found:
        return None
    undefined = np.any([elements.mask for elements in found], axis=0)

    def is_only_there(failure: Failure) -> bool:
        wrong = find_wrong_elements(failure, layer.node)
        if wrong is None:  # an error, or a wrong result further on
            return not failure.is_costly and not any(m.comparison.disagreement for m in failure.mismatches)
        return not (wrong & ~undefined).any()

    def repair() -> ReferenceCase | None:
        for position in reversed(range(len(layer.aligned_operands or ()))):
            operand = layer.operands[position]
            sources = np.broadcast_to(np.arange(operand.size).reshape(operand.shape), undefined.shape)
            for harmless in (1, 0):
                changed = operand.copy()
                changed.flat[sources[undefined].reshape(-1)] = DType.of(operand).cast(harmless)
                if (candidate := _replace_operand(case, layer, position, changed)) and _is_defined(candidate):
                    return candidate
        return None

    return Violation(found[0].reason, is_only_there, repair=repair)


def _is_defined(case: ReferenceCase) -> bool:
    violation = find_violation(case)
    return violation is None or not violation.is_undefined


def _replace_operand(case: ReferenceCase, layer: LayerValues, position: int, array: np.ndarray) -> ReferenceCase | None:
    """Return the case with other values for an operand, or None if that is computed or the reference refuses them."""
    if (source := layer.node.inputs[position].node) in case.leaves():
        with contextlib.suppress(TwinferError):
            return case.with_leaves({source: array})
    return None
