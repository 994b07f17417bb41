"""Measures how often a flaky fault shows, so that no trial passes by chance."""

from __future__ import annotations

import math

from twinfer.runtime.diff.request import MAX_REPEAT
from twinfer.runtime.triage.result import Flakiness
from twinfer.runtime.triage.trials import Failure, TrialRunner

_MISS_CHANCE = 1e-4
"""A faulty cut may pass all of its runs this often. A search has some tens of such cuts."""
_FAILURES_COUNTED = {"crashed": 3, "timeout": 1}
"""A crash costs a new process and a hang a wait, so few of them are counted."""
_WRONG_RUNS_COUNTED = 8
_PATIENCE = 20
"""Measuring may take this many times the runs that the caller asked for."""
_FEWEST_RUNS_ALLOWED = 200


def count_repeats(failed: int, runs: int) -> int:
    """Return how many runs all but surely show a fault that failed so often, at the least rate that is plausible."""
    least_rate = max((math.sqrt(failed) - 1) ** 2 if failed else 0, 0.1) / runs  # Poisson's lower limit, at about 97%
    return min(math.ceil(math.log(_MISS_CHANCE) / math.log1p(-least_rate)), MAX_REPEAT)


def measure_flakiness(runner: TrialRunner, failure: Failure) -> Flakiness | None:
    """Run a failing case until it has failed often enough, and set the runner's repeats. None is for a steady fault."""
    most_runs = min(max(_PATIENCE * runner.repeats, _FEWEST_RUNS_ALLOWED), MAX_REPEAT)
    wanted = _FAILURES_COUNTED.get(failure.status, _WRONG_RUNS_COUNTED)
    failed, runs = runner.count_failures(failure.case, wanted, most_runs)
    if failed == runs:
        return None
    if failed == 1 < wanted and runner.count_failures(failure.case, 1, 1) == (1, 1):
        return None  # it fails the first run after each compile, as a stale output does, and every trial has that run
    runner.repeats = count_repeats(failed, runs)
    return Flakiness(failed, runs, runner.repeats)
