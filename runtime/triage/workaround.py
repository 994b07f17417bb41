"""Finds a plugin option under which a failure goes away."""

from __future__ import annotations

from twinfer.runtime.devices.catalog import family_of
from twinfer.runtime.triage.trials import Failure, TrialRunner


def find_workaround(runner: TrialRunner, failure: Failure) -> dict[str, str] | None:
    """Try the device's accuracy options one by one, and return the first with which the case matches."""
    for remedy in family_of(runner.device).remedies(runner.device):
        runner.announce(f"trying {', '.join(remedy)}")
        if runner.offers(device := runner.device.with_options(remedy)) and runner.test(failure.case, device) is None:
            return remedy
    return None
