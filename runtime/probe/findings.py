"""Which failures make one finding, and how findings rank."""

from __future__ import annotations

import re
from typing import NamedTuple, get_args

from twinfer.runtime.dtypes import DType
from twinfer.runtime.probe.report import Certainty, Group, Harm
from twinfer.runtime.triage.choices import has_special_values, quote_choices
from twinfer.runtime.triage.explain import find_cause
from twinfer.runtime.triage.operands import find_working_type, list_values_at_fault
from twinfer.runtime.triage.trials import Failure

NO_PATTERN = "values"
"""This is the cause of wrong values in which no pattern was found."""

_COMMON_TYPES = ("f32", "f16", "bf16", "i32", "i64", "i8", "u8", "boolean")
_SLIGHT_ERROR = 0.01


class FindingKey(NamedTuple):
    name: str
    """It names the reproducer's folder."""
    distinctions: tuple[object, ...] = ()


def find_data_type(failure: Failure) -> DType:
    layers = failure.case.layers
    return find_working_type(layers[0]) if layers else failure.case.graph.outputs[0].value.dtype


def name_ops(failure: Failure) -> str:
    return "+".join(node.op.type_name for node in failure.case.layers[:4])


def make_key(failure: Failure) -> FindingKey:
    """Return what failures with a known cause must share to be one finding."""
    graph, cause = failure.case.graph, find_cause(failure)
    if cause == "through_f32" and any(port.value.dtype is DType.f64 for port in (*graph.inputs, *graph.outputs)):
        return FindingKey("f64-through_f32")
    dtype = find_data_type(failure)
    is_ordinary = dtype.is_number and dtype.bits >= (16 if dtype.is_float else 8)
    kind = ("float" if dtype.is_float else "integer") if is_ordinary else dtype.name
    is_empty = any(array.size == 0 for array in failure.case.leaves().values())
    name = f"{name_ops(failure)}-{kind}{'-empty' if is_empty else ''}-{failure.signal or cause}"
    if failure.status == "failed":
        return FindingKey(name, (re.sub(r"\d+", "", failure.error.strip().rpartition("\n")[2]),))
    return FindingKey(name, (assess(failure, False)[0],))


def assess(failure: Failure, is_undefined: bool) -> tuple[Certainty, Harm]:
    """Return how sure it is that the device is at fault, and what the fault costs a user."""
    if failure.is_costly:
        return "doubtful" if is_undefined else "certain", "crash"
    layers = list_values_at_fault(failure)
    is_special = failure.is_wrong and has_special_values(layers)
    certainty: Certainty = (
        "doubtful" if is_undefined else "likely" if is_special or quote_choices(layers) else "certain"
    )
    if not failure.is_wrong:
        return certainty, "error"
    cause, error = find_cause(failure), failure.mismatches[0].comparison.relative_error
    if is_special and cause not in ("shape", "stale", "varies"):
        return certainty, "special values"
    is_slight = cause == "off_by_one" or (cause in (NO_PATTERN, "through_f32") and (error or 1) < _SLIGHT_ERROR)
    return certainty, "lost precision" if is_slight else "wrong values"


def rank(groups: list[Group]) -> None:
    """Sort findings by certainty, then by harm, then with the types that models use first, then by their cases."""

    def place(group: Group) -> tuple[object, ...]:
        certainty, harm = get_args(Certainty).index(group.certainty), get_args(Harm).index(group.harm)
        return certainty, harm, group.type not in _COMMON_TYPES, -len(group.cases), group.fault.reproducer or ""

    groups.sort(key=place)
