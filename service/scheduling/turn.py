"""One lane's turn on its device. It blocks, so it runs in a thread."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import CrashError, Run, ServingWorkers
from twinfer.service.scheduling.lane import Call, Lane


class Turn(NamedTuple):
    outcomes: Sequence[Run | Exception]
    """For the first calls, and usually for all."""
    batched: bool = False


def take_turn(workers: ServingWorkers, lane: Lane, calls: Sequence[Call], load_timeout: float) -> Turn:
    """A kill from outside says nothing against the calls, so they get another try, unless they need the lost state."""
    turn = _attempt(workers, lane, calls, load_timeout)
    if _was_killed(turn.outcomes[0]) and not any(call.step and not call.step.start for call in calls):
        return _attempt(workers, lane, calls, load_timeout)
    return turn


def _was_killed(outcome: Run | Exception) -> bool:
    return isinstance(outcome, CrashError) and outcome.signal in ("SIGKILL", "SIGTERM")


def _attempt(workers: ServingWorkers, lane: Lane, calls: Sequence[Call], load_timeout: float) -> Turn:
    try:
        if not lane.warm:  # on the server's time, or callers with short deadlines would never get it compiled
            workers.load(str(lane.device), lane.model.source, load_timeout)
        if lane.batches and len(calls) > 1 and (runs := _together(workers, lane, calls)):
            return Turn(runs, batched=True)
        each = [(call.inputs, call.step) for call in calls]
        return Turn(workers.run_each(lane.device, lane.model.source, each, _time_left(calls)))
    except Exception as error:
        return Turn([error] * len(calls))


def _time_left(calls: Sequence[Call]) -> float:
    return max(call.deadline for call in calls) - time.monotonic()


def _together(workers: ServingWorkers, lane: Lane, calls: Sequence[Call]) -> list[Run] | None:
    """None if they must run one by one after all: one call's bad input must not fail the others."""
    inputs = [np.concatenate(arrays) for arrays in zip(*(call.inputs for call in calls), strict=True)]
    try:
        run = workers.run(str(lane.device), lane.model.source, inputs, _time_left(calls))
    except InputError:
        return None
    ends = np.cumsum([call.rows for call in calls])
    if any(output.shape[:1] != (ends[-1],) for output in run.outputs):
        return None
    parts = [np.split(output, ends[:-1]) for output in run.outputs]
    return [run._replace(outputs=list(outputs)) for outputs in zip(*parts, strict=True)]
