"""Triage compares a device with the reference. This checks the user's own baseline too, which may be the wrong side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.result import Outlier
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.trials import Failure, TrialRunner


class Dissent(NamedTuple):
    """The user's baseline and the reference disagree."""

    outlier: Outlier | None
    """This side differs from the other two. It is None if no two agree."""
    sentence: str


def check_expected(
    runner: TrialRunner, whole: ReferenceCase, expected: Mapping[int, np.ndarray], failure: Failure | None
) -> Dissent | None:
    """Compare the user's outputs for the last step, by position, with the reference's and the device's latest."""
    last = len(whole.calls) - 1
    right = whole.calls[last].expected

    def match(actual: np.ndarray, n: int, precision: str | None) -> bool:
        return agree(actual, expected[n], runner.tolerance or whole.bound(last, n, actual, precision, expected[n]))

    if not (disputed := [n for n in expected if not match(right[n], n, None)]):
        return None
    names = _list_names(whole, disputed)
    device_agrees = bool(runner.outputs) and all(match(runner.outputs[n], n, runner.precision) for n in disputed)
    if device_agrees and failure and all(mismatch.output in disputed for mismatch in failure.mismatches):
        return Dissent(
            "reference",
            f"The device agrees with `expected`, and it is the reference that differs at {names}, so no layer is "
            "blamed. A triage without `expected` shows where the two part.",
        )
    if failure is None and not device_agrees:
        return Dissent(
            "expected",
            f"The device agrees with the reference, and both differ from `expected` at {names}. The difference was "
            "there before any device ran: in the model's conversion, in the inputs, or in `expected` itself.",
        )
    return Dissent(None, f"The reference itself differs from `expected` at {names}; layers were judged by it.")


def check_baseline(runner: TrialRunner, baseline: DeviceId, whole: ReferenceCase, is_right: bool) -> Dissent | None:
    """Run the model on the user's baseline. `is_right` says whether the device under test matched the reference."""
    with runner.beside(baseline) as other:
        failure = other.test(whole)
    if failure is None or is_rounding(failure):
        return None
    if not failure.is_wrong:
        return Dissent(None, f"The baseline {baseline} gave no result ({failure.status}), so the reference stood in.")
    names = _list_names(whole, [mismatch.output for mismatch in failure.mismatches])
    if not is_right:
        return Dissent(None, f"The baseline {baseline} differs from the reference too, at {names}.")
    return Dissent(
        "baseline",
        f"The baseline {baseline} is the wrong side: it differs from the reference at {names}, and the device does "
        f"not. Triage {baseline} to find its layers.",
    )


def _list_names(whole: ReferenceCase, outputs: Sequence[int]) -> str:
    return ", ".join(repr(whole.graph.outputs[n].name) for n in dict.fromkeys(outputs))
