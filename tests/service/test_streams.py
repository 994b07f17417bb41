"""Calls side by side, on a device with four threads whose calls the test can hold still."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from server_process import until
from serving import adder, data_of, infer, local_server, ok, refusal, tensor, upload

from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.service.models.options import Options
from twinfer.service.scheduling.model_queue import ModelQueue, QueuedCall

REFERENCE = catalog.find(DeviceId.parse("REF"))
HELD = 100
"""Calls with an input of at least this wait for `go`, and heed no deadline."""


class FourThreads(Device):
    info = DeviceInfo("REF", "four threads", "test", details={"threads": 4})

    def __init__(self):
        self.go = threading.Event()
        self.threads_by_input = {}
        self.compiles = 0
        self.may_compile = threading.Event()
        self.may_compile.set()

    def compile(self, graph, precision=None, progress=None):
        self.compiles += 1
        self.may_compile.wait()
        return Context(self, REFERENCE.compile(graph), None)


class Context(Executable):
    def __init__(self, device, inner, threads):
        self.device, self.inner, self.threads = device, inner, threads
        self.in_use = threading.Lock()

    def open_context(self, threads=None):
        return Context(self.device, self.inner, threads)

    def run(self, inputs, state=None, deadline=None):
        assert self.in_use.acquire(blocking=False), "two calls share a context"
        try:
            self.device.threads_by_input[inputs[0].item()] = self.threads
            if inputs[0].item() >= HELD:
                self.device.go.wait()
            return self.inner.run(inputs, state)
        finally:
            self.in_use.release()


@pytest.fixture
def device(monkeypatch):
    device = FourThreads()
    monkeypatch.setattr(catalog, "find", lambda _: device)
    monkeypatch.setattr("twinfer.service.scheduling.model_queue._QUICK_CALL_SECONDS", 0)
    return device


@pytest.fixture
def client(models, device):
    with local_server(models, examples=True) as client, ThreadPoolExecutor(8) as client.pool:
        yield client
        device.go.set()


def count_waiting(client):
    return sum(len(queue.waiting) for queue in list(client.core.scheduler.queues()))


def send(client, device, name, x, **parameters):
    """Start a call, and return once it is on the device or in a queue behind every stream."""
    callers = sum(queue.callers for queue in list(client.core.scheduler.queues()))
    call = client.pool.submit(infer, client, name, tensor([x]), **parameters)
    until(lambda: sum(queue.callers for queue in list(client.core.scheduler.queues())) > callers)
    ok(client.get("/v2"))
    until(lambda: x in device.threads_by_input or count_waiting(client))
    return call


@pytest.mark.parametrize(
    ("options", "caps_on_threads"),
    [
        ({}, [None] * 4),
        ({"plugin_config": {"PERFORMANCE_HINT": "THROUGHPUT"}}, [None] * 4),
        ({"plugin_config": {"PERFORMANCE_HINT": "LATENCY"}}, [None]),
        ({"plugin_config": {"NUM_STREAMS": "2"}}, [2, 2]),
        ({"nireq": 2}, [None] * 2),
    ],
)
def test_a_crowd_gets_as_many_streams_as_the_options_allow(client, device, options, caps_on_threads):
    assert upload(client, "m", adder(), **options)["warnings"] == []
    assert data_of(infer(client, "m", tensor([0]))) == [1]
    calls = [send(client, device, "m", HELD + n) for n in range(5)]
    assert [count for x, count in device.threads_by_input.items() if x >= HELD] == caps_on_threads
    assert count_waiting(client) == 5 - len(caps_on_threads)
    device.go.set()
    assert [data_of(call.result()) for call in calls] == [[HELD + n + 1] for n in range(5)]
    assert device.compiles == 1


def test_calls_that_fill_every_stream_hold_up_no_other_model(client, device):
    upload(client, "long", adder(1))
    upload(client, "short", adder(2))
    assert data_of(infer(client, "long", tensor([0]))) == [1]
    calls = [send(client, device, "long", HELD + n) for n in range(5)]
    assert data_of(infer(client, "short", tensor([1]))) == [3]
    assert not any(call.done() for call in calls)


def test_a_long_first_call_holds_up_no_model_that_was_waiting_for_its_compile(client, device):
    upload(client, "long", adder(1))
    upload(client, "short", adder(2))
    device.may_compile.clear()
    long = client.pool.submit(infer, client, "long", tensor([HELD]))
    until(lambda: device.compiles)
    short = send(client, device, "short", 1)
    device.may_compile.set()
    assert (data_of(short.result(120)), long.done()) == ([3], False)


@pytest.mark.parametrize(("callers", "taken"), [(1, 1), (2, 1), (7, 4), (16, 8)])
def test_a_dispatch_takes_half_of_a_quick_models_callers(callers, taken):
    queue = ModelQueue(SimpleNamespace(options=Options()), DeviceId.parse("REF"), callers=callers, warm=True)
    queue.record_time(1e-5)
    for _ in range(callers):
        queue.add(QueuedCall([], 0, answer=None))
    assert len(queue.take(4)) == taken


def test_a_quick_models_straggler_does_not_hold_up_its_other_calls(client, device, monkeypatch):
    monkeypatch.setattr("twinfer.service.scheduling.model_queue._QUICK_CALL_SECONDS", 1e6)
    upload(client, "m", adder())
    assert data_of(infer(client, "m", tensor([0]))) == [1]
    straggler = send(client, device, "m", HELD)
    assert (data_of(infer(client, "m", tensor([1]))), straggler.done()) == ([2], False)


def test_a_sequences_steps_keep_their_order_while_other_sequences_pass(client, device):
    for identity in "ab":
        ok(infer(client, "running-sum", tensor([0]), sequence_id=identity, sequence_start=True))
    steps = [send(client, device, "running-sum", x, sequence_id="a") for x in (HELD, 1, 2)]
    assert data_of(infer(client, "running-sum", tensor([5]), sequence_id="b")) == [5]
    device.go.set()
    assert [data_of(step.result()) for step in steps] == [[HELD], [HELD + 1], [HELD + 3]]


def test_a_step_that_times_out_says_whether_its_sequence_lives(client, device):
    def add(x, **parameters):
        return infer(client, "running-sum", tensor([x]), sequence_id=1, **parameters)

    ok(add(1, sequence_start=True))
    assert refusal(add(1, timeout=1), 408).endswith("sequence 1 is as it was before this call")
    assert data_of(add(1)) == [2]
    assert refusal(add(HELD, timeout=500_000), 408).endswith("sequence 1 has ended")
    device.go.set()
    assert "not open" in refusal(add(1))
