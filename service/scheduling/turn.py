"""One lane's turn on its device."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import CrashError, Run, ServingWorkers, Trip
from twinfer.service.scheduling.lane import Call, Lane

_QUICK_BYTES = 4 << 20
"""The event loop copies tensors up to this size itself, in about a millisecond."""


class Turn(NamedTuple):
    outcomes: Sequence[Run | Exception]
    """For the first calls, and usually for all."""
    batched: bool = False


async def take_turn(
    workers: ServingWorkers,
    lane: Lane,
    calls: Sequence[Call],
    load_timeout: float,
    in_thread: Callable[[Callable[[], Turn]], asyncio.Future[Turn]],
) -> Turn:
    """Whatever may block goes to a thread. A usual turn does not, as the hop would cost more than a small call.

    A kill from outside says nothing against the calls, so they get another try, unless they need the lost state.
    """
    attempt = partial(_attempt, workers, lane, calls, load_timeout)
    try:
        if trip := _sent(workers, lane, calls):
            turn = _finished(trip) if await _answered(trip) else await in_thread(partial(_finished, trip))
        else:
            turn = await in_thread(attempt)
    except Exception as error:
        turn = Turn([error] * len(calls))
    if _was_killed(turn.outcomes[0]) and not any(call.step and not call.step.start for call in calls):
        return await in_thread(attempt)
    return turn


def _sent(workers: ServingWorkers, lane: Lane, calls: Sequence[Call]) -> Trip | None:
    size = sum([np.inf if array.dtype.hasobject else array.nbytes for call in calls for array in call.inputs])
    worker = workers.by_device.get(lane.device.name)
    if not (worker and lane.warm) or size > _QUICK_BYTES or (lane.batches and len(calls) > 1):
        return None
    return worker.send_each(lane.device, lane.model.source, [(c.inputs, c.step) for c in calls], _time_left(calls))


async def _answered(trip: Trip) -> bool:
    """Waits until the worker answers, dies or runs out of time. True if the trip can be finished at once."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    with suppress(OSError), ExitStack() as held:  # with no descriptors to spare, a thread does the waiting
        watched = os.dup(trip.transport.fileno())  # the original is closed if the server stops meanwhile
        held.callback(os.close, watched)
        held.callback(loop.call_later(trip.transport.due - time.monotonic(), woken.set).cancel)
        loop.add_reader(watched, woken.set)
        held.callback(loop.remove_reader, watched)
        os.set_blocking(watched, True)  # uvloop has just unset that, for the original too
        await woken.wait()
    return trip.transport.has_answered(_QUICK_BYTES)


def _finished(trip: Trip) -> Turn:
    return Turn(trip.finish())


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
