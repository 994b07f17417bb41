"""Queues, batches and swaps, on a device that the test can hold still."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from building import layer, model
from prometheus_client.parser import text_string_to_metric_families
from server_process import until
from serving import ANY, adder, data_of, files_of, infer, local_server, ok, refusal, tensor, upload

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import Device, DeviceInfo, Executable
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeviceError, InputError, NoRoomError
from twinfer.runtime.workers.host import Host

REFERENCE = catalog.find(DeviceId.parse("REF"))


class Held(Device):
    """The reference, which records its calls, refuses 13, and waits for `go`."""

    info = DeviceInfo("REF", "held", "test")

    def __init__(self):
        self.go, self.calls, self.compiles, self.broken = threading.Event(), [], 0, False
        self.go.set()

    def compile(self, graph, precision=None, progress=None):
        self.compiles += 1
        if self.broken:
            raise DeviceError("the compiler is broken")
        return HeldExecutable(self, REFERENCE.compile(graph))


class HeldExecutable(Executable):
    def __init__(self, device, inner):
        self.device, self.inner = device, inner

    def run(self, inputs, state=None, deadline=None):
        go = self.device.go
        self.device.calls.append(inputs[0].tolist())
        go.wait()
        if inputs[0].tolist().count(13):
            raise InputError("unlucky")
        return self.inner.run(inputs, state)


@pytest.fixture
def device(monkeypatch):
    held = Held()
    monkeypatch.setattr(catalog, "find", lambda _: held)
    return held


@pytest.fixture
def client(models, device):
    with local_server(models, max_queue=4) as client, ThreadPoolExecutor(8) as client.pool:
        yield client
        device.go.set()


def waiting(client):
    return sum(len(queue.waiting) for queue in list(client.core.scheduler.queues()))


def block(client, device):
    """Start a call, and hold the device inside it."""
    device.go.clear()
    device.calls.clear()
    call = client.pool.submit(infer, client, "m", tensor([0]))
    until(lambda: device.calls)
    return call


def enqueue(client, data, shape=None, name="m", **parameters):
    before = waiting(client)
    call = client.pool.submit(infer, client, name, tensor(data, shape=shape), **parameters)
    until(lambda: waiting(client) > before)
    return call


def test_a_full_queue_says_when_to_retry_and_health_still_answers(client, device):
    upload(client, "m", adder())
    calls = [block(client, device), *(enqueue(client, [n]) for n in (1, 2, 3, 4))]
    refused = infer(client, "m", tensor([5]))
    assert "already wait" in refusal(refused, 429)
    assert refused.headers["Retry-After"] == "1"
    assert ok(client.get("/v2/health/ready")) == {"live": True, "ready": True}
    device.go.set()
    assert [data_of(call.result()) for call in calls] == [[1], [2], [3], [4], [5]]


def test_a_call_that_runs_out_of_time_in_the_queue_never_runs(client, device):
    upload(client, "m", adder())
    first = block(client, device)
    assert "timeout of 1000 µs" in refusal(infer(client, "m", tensor([1]), timeout=1000), 408)
    device.go.set()
    assert [data_of(first.result()), data_of(infer(client, "m", tensor([2])))] == [[1], [3]]
    assert device.calls == [[0], [2]]


def raiser(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_dispatch_that_gets_no_thread_fails_alone(client, monkeypatch, calls_before):
    upload(client, "m", adder())
    for _ in range(calls_before):
        ok(infer(client, "m", tensor([1])))
    with monkeypatch.context() as scarce:
        scarce.setattr("twinfer.runtime.workers.transport._WAITERS.submit", raiser(RuntimeError("no new thread")))
        refusal(infer(client, "m", tensor([1])), 500)
    assert data_of(infer(client, "m", tensor([2]))) == [3]


def test_a_batch_that_gets_no_memory_fails_alone(client, device, monkeypatch):
    upload(client, "m", adder(), max_batch_size=4, dynamic_batching={})
    first, batched = block(client, device), [enqueue(client, [n]) for n in (1, 2)]
    with monkeypatch.context() as scarce:
        scarce.setattr("twinfer.service.scheduling.dispatch.np", SimpleNamespace(concatenate=raiser(MemoryError())))
        device.go.set()
        assert [call.result().status_code for call in (first, *batched)] == [200, 500, 500]
    assert data_of(infer(client, "m", tensor([2]))) == [3]


def test_the_servers_own_deadline_is_a_504(models, device):
    with local_server(models, timeout=0.05) as client:
        upload(client, "m", adder())
        device.go.clear()
        reply = infer(client, "m", tensor([1]), timeout=60_000_000)
        device.go.set()
    assert "deadline" in refusal(reply, 504)


def test_urgent_calls_go_first(client, device):
    upload(client, "m", adder())
    calls = [block(client, device), *(enqueue(client, [n], priority=p) for n, p in [(1, 0), (2, 2), (3, 1), (4, 2)])]
    device.go.set()
    assert all(call.result().is_success for call in calls)
    assert device.calls == [[0], [3], [2], [4], [1]]


def test_waiting_calls_are_batched_up_to_the_limit(client, device):
    assert upload(client, "m", adder(shape=(1,)), max_batch_size=4, dynamic_batching={})["inputs"][0]["shape"] == [-1]
    calls = [block(client, device), *(enqueue(client, data) for data in ([1, 2], [3, 4, 5], [6], [7]))]
    device.go.set()
    assert [data_of(call.result()) for call in calls] == [[1], [2, 3], [4, 5, 6], [7], [8]]
    assert device.calls == [[0], [1, 2, 6, 7], [3, 4, 5]]
    (statistics,) = ok(client.get("/v2/models/m/stats"))["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == (8, 3)
    assert [batch["batch_size"] for batch in statistics["batch_stats"]] == [1, 3, 4]
    assert "0..4" in refusal(infer(client, "m", tensor([1] * 5)))


def test_a_batch_waits_to_fill_and_takes_only_calls_of_one_shape(client, device):
    delay = {"max_queue_delay_microseconds": 60_000_000}
    upload(client, "m", adder(shape=(1, ANY)), max_batch_size=2, dynamic_batching=delay)
    calls = [enqueue(client, [1], [1, 1])]
    calls.append(client.pool.submit(infer, client, "m", tensor([2, 3], shape=[1, 2])))
    until(calls[0].done)
    calls.append(client.pool.submit(infer, client, "m", tensor([4, 5], shape=[1, 2])))
    assert [data_of(call.result()) for call in calls] == [[2], [3, 4], [5, 6]]
    assert device.calls == [[[1]], [[2, 3], [4, 5]]]


def test_one_bad_call_does_not_fail_its_batch(client, device):
    upload(client, "m", adder(), max_batch_size=4, dynamic_batching={})
    calls = [block(client, device), enqueue(client, [13]), enqueue(client, [1])]
    device.go.set()
    assert (refusal(calls[1].result()), data_of(calls[2].result())) == ("unlucky", [2])


def test_a_model_whose_output_has_no_batch_cannot_opt_in(client):
    x = parameter("x", DType.i64, (1, 2))
    parts = files_of(model([x], layer("ReduceSum", x, [0]))) | {"config": b'{"max_batch_size": 4}'}
    assert "does not follow the batch" in refusal(client.post("/v2/models/m/versions", files=parts))


def test_a_new_version_takes_over_only_when_it_is_warm(client, device):
    upload(client, "m", adder(1))
    assert data_of(infer(client, "m", tensor([0]))) == [1]
    device.go.clear()
    uploading = client.pool.submit(upload, client, "m", adder(2))
    until(lambda: len(device.calls) == 2)
    assert ok(client.get("/v2/models/m"))["version"] == "1"
    during = enqueue(client, [0])
    device.go.set()
    assert (data_of(during.result()), uploading.result()["version"]) == ([1], "2")
    assert (data_of(infer(client, "m", tensor([0]))), device.compiles) == ([2], 2)


def test_a_new_version_that_the_device_cannot_run_does_not_take_over(client, device):
    upload(client, "m", adder(1), warm_up=True)
    assert device.compiles == 1
    device.broken = True
    assert "the compiler is broken" in upload(client, "m", adder(2))["warnings"][0]
    assert data_of(infer(client, "m", tensor([0]))) == [1]
    device.broken = False
    assert ok(client.post("/v2/repository/models/m/load"))["version"] == "2"


def test_calls_in_flight_finish_when_their_model_is_deleted(client, device):
    upload(client, "m", adder())
    calls = [block(client, device), enqueue(client, [1])]
    ok(client.delete("/v2/models/m"))
    device.go.set()
    assert [data_of(call.result()) for call in calls] == [[1], [2]]
    until(lambda: not list(client.core.scheduler.queues()))


@pytest.mark.parametrize("hold_back", [0, 60])
def test_calls_that_share_a_dispatch_keep_their_order_and_their_own_outcomes(client, device, monkeypatch, hold_back):
    monkeypatch.setattr("twinfer.service.scheduling.model_queue._DISPATCH_SECONDS", 1e6)
    monkeypatch.setattr("twinfer.runtime.workers.host._HOLD_BACK_SECONDS", hold_back)
    upload(client, "m", adder())
    calls = [block(client, device), *(enqueue(client, [n]) for n in (1, 13, 2))]
    device.go.set()
    assert [call.result().status_code for call in calls] == [200, 200, 400, 200]
    assert (data_of(calls[3].result()), device.calls) == ([3], [[0], [1], [13], [2]])


def test_over_the_budget_idle_executables_go_and_sequences_stay(models, device, monkeypatch):
    monkeypatch.setattr("twinfer.runtime.workers.transport.Host", lambda: Host(memory_budget=1))
    with local_server(models, examples=True) as client:
        assert data_of(infer(client, "running-sum", tensor([1]), sequence_id=1, sequence_start=True)) == [1]
        upload(client, "a", adder(1))
        upload(client, "b", adder(2))
        assert [data_of(infer(client, name, tensor([0]))) for name in "aaba"] == [[1], [1], [2], [1]]
        assert data_of(infer(client, "running-sum", tensor([1]), sequence_id=1)) == [2]
        assert device.compiles == 4


def test_a_device_that_is_full_drops_idle_executables(client, device, monkeypatch):
    alive, run = weakref.WeakSet(), HeldExecutable.run

    def run_with_room_for_one(executable, inputs, *rest):
        alive.add(executable)
        if len(alive) > 1 or inputs[0].size > 1:
            raise NoRoomError("the card is full")
        return run(executable, inputs, *rest)

    monkeypatch.setattr(HeldExecutable, "run", run_with_room_for_one)
    upload(client, "a", adder(1))
    upload(client, "b", adder(2))
    assert [data_of(infer(client, name, tensor([0]))) for name in "aba"] == [[1], [2], [1]]
    assert refusal(infer(client, "b", tensor([0, 0]))) == "the card is full"


def test_a_model_compiles_aside_while_another_is_served(models, device, monkeypatch):
    monkeypatch.setattr("twinfer.service.scheduling.scheduler._IN_USE_SECONDS", 1e6)
    with local_server(models, device="CPU") as client, ThreadPoolExecutor() as pool:
        upload(client, "old", adder(1))
        upload(client, "new", adder(2))
        assert data_of(infer(client, "old", tensor([0]))) == [1]
        held, device.go = device.go, threading.Event()
        cold = pool.submit(infer, client, "new", tensor([5]))
        until(lambda: len(device.calls) == 2)
        held, device.go = device.go, held
        assert data_of(infer(client, "old", tensor([0]))) == [1]
        held.set()
        assert data_of(cold.result()) == [7]


@pytest.mark.parametrize(("budget", "compiles"), [("100MB", 2), ("100GB", 3)])
def test_a_model_compiles_aside_only_if_the_budget_has_room(models, device, monkeypatch, budget, compiles):
    monkeypatch.setattr("twinfer.service.scheduling.scheduler._IN_USE_SECONDS", 1e6)
    with local_server(models, device="CPU", memory_budget=budget) as client:
        for n, name in enumerate("ab"):
            upload(client, name, adder(n))
            assert data_of(infer(client, name, tensor([0]))) == [n]
    assert device.compiles == compiles


def test_first_calls_to_many_models_are_precompiled_one_at_a_time(models, device, monkeypatch):
    monkeypatch.setattr("twinfer.service.scheduling.scheduler._IN_USE_SECONDS", 1e6)
    monkeypatch.setattr("twinfer.service.scheduling.precompile._PATIENCE_SECONDS", 1e6)
    with local_server(models, device="CPU") as client, ThreadPoolExecutor() as client.pool:
        for n, name in enumerate("abcd"):
            upload(client, name, adder(n))
        assert data_of(infer(client, "a", tensor([0]))) == [0]
        device.go.clear()
        calls = [enqueue(client, [0], name=name) for name in "bcd"]
        until(lambda: len(device.calls) > 1)
        compiles = device.compiles
        device.go.set()
        assert (compiles, [data_of(call.result()) for call in calls]) == (2, [[1], [2], [3]])


def test_outputs_too_large_to_send_are_refused(models, monkeypatch):
    monkeypatch.setenv("TWINFER_MAX_TENSOR_BYTES", "8000000")
    x = parameter("x", DType.i64, (1,))
    with local_server(models) as client:
        upload(client, "m", model([x], layer("Broadcast", constant("one", 1), x)))
        assert "a quarter of" in refusal(infer(client, "m", tensor([300_000])))


def test_metrics_count_calls_and_forget_deleted_models(client):
    def samples():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    upload(client, 'a"b', adder())
    for data in ([1], [2], [13]):
        infer(client, 'a"b', tensor(data))
    found = samples()
    assert [found["twinfer_inferences_total", 'a"b', outcome, "1"] for outcome in ("success", "fail")] == [2, 1]
    assert (
        found["twinfer_inference_seconds_count", 'a"b', "1"]
        == found["twinfer_http_requests_total", "infer", "200"]
        == 2
    )
    ok(client.delete('/v2/models/a"b'))
    assert not any('a"b' in key for key in samples())
