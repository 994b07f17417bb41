"""One lane's turn on its device. It blocks, so it runs in a thread."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinfer.runtime.errors import InputError, TwinferError
from twinfer.runtime.workers import CrashError, Run, ServingWorkers
from twinfer.service.scheduling.lane import Call, Lane


class Turn(NamedTuple):
    outcomes: Sequence[Run | Exception]
    """One for each call."""
    batched: bool = False


def take_turn(workers: ServingWorkers, lane: Lane, calls: Sequence[Call], load_timeout: float) -> Turn:
    """A worker that was killed from outside says nothing against its calls, so those without state get another try."""
    turn = _attempt(workers, lane, calls, load_timeout)
    again = [n for n, outcome in enumerate(turn.outcomes) if _was_killed(outcome) and calls[n].step is None]
    if not again:
        return turn
    retried = _attempt(workers, lane, [calls[n] for n in again], load_timeout)
    outcomes = dict(enumerate(turn.outcomes)) | dict(zip(again, retried.outcomes, strict=True))
    return Turn(list(outcomes.values()), retried.batched)


def _was_killed(outcome: Run | Exception) -> bool:
    return isinstance(outcome, CrashError) and outcome.signal in ("SIGKILL", "SIGTERM")


def _attempt(workers: ServingWorkers, lane: Lane, calls: Sequence[Call], load_timeout: float) -> Turn:
    try:
        if not lane.warm:  # on the server's time, or callers with short deadlines would never get it compiled
            workers.load(str(lane.device), lane.model.source, load_timeout)
        if lane.batches and len(calls) > 1 and (runs := _together(workers, lane, calls)):
            return Turn(runs, batched=True)
        return Turn([_alone(workers, lane, call) for call in calls])
    except Exception as error:
        return Turn([error] * len(calls))


def _alone(workers: ServingWorkers, lane: Lane, call: Call) -> Run | TwinferError:
    try:
        timeout = call.deadline - time.monotonic()
        return workers.run(str(lane.device), lane.model.source, call.inputs, timeout, None, call.step)
    except TwinferError as error:
        return error


def _together(workers: ServingWorkers, lane: Lane, calls: Sequence[Call]) -> list[Run] | None:
    """None if they must run one by one after all: one call's bad input must not fail the others."""
    inputs = [np.concatenate(arrays) for arrays in zip(*(call.inputs for call in calls), strict=True)]
    timeout = max(call.deadline for call in calls) - time.monotonic()
    try:
        run = workers.run(str(lane.device), lane.model.source, inputs, timeout)
    except InputError:
        return None
    ends = np.cumsum([call.rows for call in calls])
    if any(output.shape[:1] != (ends[-1],) for output in run.outputs):
        return None
    parts = [np.split(output, ends[:-1]) for output in run.outputs]
    return [run._replace(outputs=list(outputs)) for outputs in zip(*parts, strict=True)]
