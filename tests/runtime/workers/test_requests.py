"""Several requests in flight on one worker process, each call with its own deadline and cancellation."""

import asyncio
import contextlib
import time
from functools import partial

import numpy as np
import pytest
from asking import ask_on_loop
from planting import stored
from serving import counter
from slow_source import SlowToRead

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError
from twinfer.runtime.workers import Call, ProcessTransport, Request, Worker

REF = DeviceId.parse("REF")
ENDLESS = -1


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(partial(ProcessTransport, 30))) as worker:
        yield worker
        assert worker.deaths == 0


@pytest.fixture(scope="module")
def request_of(worker, tmp_path_factory):
    files = stored(counter(), tmp_path_factory.mktemp("counter"))
    worker.load(REF, files)
    return lambda *calls: Request("run", time.monotonic() + 120, REF, files, calls=calls)


def count_to(limit, seconds=120):
    return Call([np.array([limit])], time.monotonic() + seconds)


def test_cancelling_one_call_leaves_the_others_running(worker, request_of):
    async def scenario():
        calls = [count_to(ENDLESS), count_to(ENDLESS)]
        first, second = (asyncio.create_task(ask_on_loop(worker, request_of(call))) for call in calls)
        assert (await ask_on_loop(worker, request_of(count_to(3))))[0].outputs[0] == 3
        calls[0].cancel()
        assert "given up" in str((await first)[0])
        assert (await ask_on_loop(worker, request_of(count_to(4))))[0].outputs[0] == 4
        assert not second.done()
        calls[1].cancel()
        assert "given up" in str((await second)[0])

    asyncio.run(scenario())


def test_a_call_keeps_its_own_deadline_in_a_shared_request(worker, request_of):
    assert isinstance(worker.ask(request_of(count_to(ENDLESS, 0.05), count_to(1)))[0], DeadlineError)


def test_a_slow_call_does_not_hold_back_the_answer_before_it(worker, request_of):
    (run,) = worker.ask(request_of(count_to(2), count_to(ENDLESS)))
    assert run.outputs[0] == 2


def test_a_call_that_was_cancelled_before_it_was_sent_never_runs(worker, request_of):
    call = count_to(1)
    call.cancel()
    assert "given up" in str(worker.ask(request_of(call))[0])


def test_a_call_that_overruns_its_own_deadline_does_not_cost_a_living_worker():
    with contextlib.closing(Worker(partial(ProcessTransport, 1.5))) as worker:
        worker.describe(REF)
        request = Request("run", time.monotonic() + 120, REF, SlowToRead(), calls=[count_to(1, 0.5)])
        assert isinstance(worker.ask(request)[0], DeadlineError)
        assert worker.deaths == 0
