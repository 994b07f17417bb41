"""Many timers share one of the event loop's."""

import asyncio
import math
import time
from functools import partial

import uvloop

from twinfer.runtime.timers import Timers


def test_each_timer_rings_once_and_not_early_unless_it_is_cancelled_or_moved():
    rung = []

    async def scenario():
        timers, now, done = Timers(asyncio.get_running_loop()), time.monotonic(), asyncio.Event()
        delays = {"never": math.inf, "far": 1e6, "late": 0.03, "early": 0.02, "cancelled": 0.01, "moved": 0.01}

        def ring(name):
            rung.append((name, time.monotonic() >= now + delays[name]))

        callbacks = {name: partial(ring, name) for name in delays}
        for name, delay in delays.items():
            timers.set(callbacks[name], now + delay)
        timers.cancel(callbacks["cancelled"])
        delays["moved"] = 0.04
        timers.set(callbacks["moved"], now + 0.04)
        timers.set(done.set, now + 0.05)
        await asyncio.wait_for(done.wait(), 60)

    uvloop.run(scenario())
    assert sorted(rung) == [("early", True), ("late", True), ("moved", True)]


def test_a_callback_that_fails_or_cancels_another_leaves_the_rest_to_ring():
    rung, errors = [], []

    async def scenario():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
        timers, done, cancelled = Timers(loop), asyncio.Event(), partial(rung.append, "cancelled")
        for callback in (lambda: timers.cancel(cancelled), cancelled, lambda: 1 / 0, done.set):
            timers.set(callback, 0.0)
        await asyncio.wait_for(done.wait(), 60)

    uvloop.run(scenario())
    assert (rung, errors) == ([], [ZeroDivisionError])
