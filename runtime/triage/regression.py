"""Tries a fault's case on the user's baseline, such as an earlier release, to prove that it is right there."""

from __future__ import annotations

import contextlib

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.result import BaselineTrial
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.trials import BudgetError, TrialRunner


def try_baseline(runner: TrialRunner, baseline: DeviceId, case: ReferenceCase) -> BaselineTrial | None:
    """Run a case that fails on the runner's device on the baseline. Return None if the budget is spent."""
    with runner.beside(baseline) as other, contextlib.suppress(BudgetError):
        failure = other.test(case)
        outcome = "right"
        if failure and not is_rounding(failure):
            outcome = "wrong" if failure.is_wrong else failure.status
        there, here = (f"{side.info.id}{side.device.suffix} ({side.info.driver})" for side in (other, runner))
        if outcome == "right":
            sentence = f"It is right on {there}, and fails on {here}."
        elif outcome == "wrong":
            sentence = f"It is wrong on {there} as well as on {here}."
        else:
            sentence = f"It fails on {here}, and gives no result on {there} either ({outcome})."
        return BaselineTrial(other.info.id + baseline.suffix, other.info.driver, outcome, sentence)
    return None


def is_right(trial: BaselineTrial | None) -> bool:
    return trial is not None and trial.outcome == "right"
